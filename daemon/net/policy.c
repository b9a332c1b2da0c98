#include "daemon/net/policy.h"

#include <fnmatch.h>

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
    bool alias = host_is_alias(host);
    for (const Rule *rule = policy->rules; rule < policy->rules + policy->count; rule++)
        if (rule_matches(rule, alias && host_is_alias(rule->name) ? rule->name : host, port))
            return rule;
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
    const Rule *rule = deciding_rule(policy, "localhost", port);
    if (!policy_has_host_port(policy, port))
        return error_kind(error, "host", "it is the host itself");
    if (rule && rule->deny && host_is_alias(rule->name))
        return error_kind(error, "refused", "it is the host itself, which `agentbox net deny` has closed");
    return 0;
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

/* What a name must lead to, wherever it is looked up. Any other name could lead anywhere. */
static Reach name_reach(const char *name) {
    static const char *const never[] = {
        "*.localhost",   "localhost.localdomain", "localhost[46]", "localhost[46].localdomain[46]",
        "ip6-localhost", "ip6-loopback",          "metadata.goog", "metadata.google.internal"};
    static const char *const inner[] = {".arpa", ".corp",  ".home",        ".internal", ".intranet",
                                        ".lan",  ".local", ".localdomain", ".private",  ".svc"};
    const char *dot = strrchr(name, '.');
    /* Resolvers differ on which spellings of a number they take for an address. */
    if (str_after(dot ? dot + 1 : name, "0x"))
        return REACH_NEVER;
    for (size_t i = 0; i < COUNT(never); i++)
        if (fnmatch(never[i], name, 0) == 0)
            return REACH_NEVER;
    for (size_t i = 0; i < COUNT(inner); i++)
        if (str_ends(name, inner[i]))
            return REACH_PRIVATE;
    return dot ? REACH_PUBLIC : REACH_PRIVATE;
}

int policy_check_unresolved(const Policy *policy, const char *name, int port, Error **error) {
    Reach reach = name_reach(name);
    if (reach == REACH_PRIVATE && !listed_exactly(policy, name, port))
        return error_kind(error, "unlisted", "its name is private, which takes an exact entry");
    return reach == REACH_NEVER ? error_kind(error, "refused", "its name is reserved") : 0;
}
