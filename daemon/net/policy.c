#include "daemon/net/policy.h"

int policy_add(Policy *policy, const char *destination, bool deny, Error **error) {
    Rule rule;
    if (rule_parse(destination, &rule, error) < 0)
        return -1;
    rule.deny = deny;
    if (deny && rule.port == PORT_WEB)
        rule.port = PORT_ANY;
    policy->rules = xrealloc(policy->rules, (policy->count + 1) * sizeof(Rule));
    policy->rules[policy->count++] = rule;
    return 0;
}

void policy_add_host_port(Policy *policy, int port) {
    policy->host_ports[(uint16_t)port / 8] |= 1U << (uint16_t)port % 8;
}

bool policy_has_host_port(const Policy *policy, int port) {
    return port > 0 && policy->host_ports[port / 8] >> port % 8 & 1;
}

bool policy_allows_every_name(const Policy *policy) {
    for (size_t i = 0; i < policy->count; i++)
        if (policy->rules[i].deny)
            return false;
    return policy->mode == MODE_OPEN;
}

void policy_free(Policy **policy) {
    if (!*policy)
        return;
    for (size_t i = 0; i < (*policy)->count; i++)
        rule_clear(&(*policy)->rules[i]);
    free((*policy)->rules);
    free(TAKE(*policy));
}

bool host_is_alias(const char *host) {
    return streq(host, "localhost") || streq(host, "host.agentbox.internal") ||
           streq(host, "host.docker.internal");
}

static const Rule *deciding_rule(const Policy *policy, const char *host, int port) {
    for (size_t i = 0; i < policy->count; i++)
        if (rule_matches(&policy->rules[i], host, port))
            return &policy->rules[i];
    return NULL;
}

/* A wildcard or a wide range does not count: whoever owns a domain can point a name in it anywhere. */
static bool listed_exactly(const Policy *policy, const char *host, int port) {
    for (const Rule *rule = policy->rules; rule < policy->rules + policy->count; rule++)
        if (!rule->deny && rule_matches(rule, host, port) &&
            (rule->name ? rule->name[0] != '*' : address_range_private(&rule->network, rule->prefix)))
            return true;
    return false;
}

static int check_host_port(const Policy *policy, int port, Error **error) {
    return policy_has_host_port(policy, port) ? 0 : error_kind(error, "host", "it is the host itself");
}

static int check_reach(const Policy *policy, Reach reach, int port, Error **error) {
    if (reach == REACH_NEVER)
        return error_kind(error, "refused", "its address is link-local or reserved");
    return reach == REACH_HOST ? check_host_port(policy, port, error) : 0;
}

int policy_check(const Policy *policy, const char *host, int port, Error **error) {
    if (policy->mode == MODE_NONE)
        return error_kind(error, "refused", "networking.mode is \"none\"");
    const Rule *rule = deciding_rule(policy, host, port);
    if (rule && rule->deny)
        return error_kind(error, "unlisted", "closed by `agentbox net deny`");
    if (host_is_alias(host))
        return check_host_port(policy, port, error);
    Address address;
    if (address_parse(host, &address) && check_reach(policy, address_reach(&address), port, error) < 0)
        return -1;
    return rule || policy->mode == MODE_OPEN ? 0 : error_kind(error, "unlisted", "not on the allow list");
}

int policy_check_address(const Policy *policy, const char *host, int port, const Address *address,
                         Error **error) {
    AUTO_FREE char *text = address_text(address);
    const Rule *rule = deciding_rule(policy, text, port);
    if (rule && rule->deny)
        return error_kind(error, "refused", "its address %s is closed by `agentbox net deny`", text);
    Reach reach = address_reach(address);
    if (reach == REACH_PRIVATE && !listed_exactly(policy, host, port) && !listed_exactly(policy, text, port))
        return error_kind(error, "unlisted", "its address is private, which takes an exact entry");
    return check_reach(policy, reach, port, error);
}
