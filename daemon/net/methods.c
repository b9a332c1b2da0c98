/* Changing a box's rules. box_section("net")["rules"] holds what `net allow` and `net deny` said, oldest
 * first, as {"allow": DESTINATION} or {"deny": DESTINATION}. */
#include "daemon/net/net.h"

enum { MAX_RULES = 4096 };

static int list_rules(Box *box, Json *result) {
    json_set_str(result, "mode", net_mode_name(box));
    Json *configured = box_setting(box, "networking.allow"),
         *ports = box_setting(box, "networking.hostPorts");
    json_set(result, "configured", configured ? json_copy(configured) : json_object_new_array());
    json_set(result, "hostPorts", ports ? json_copy(ports) : json_object_new_array());
    json_set(result, "rules", json_copy(json_ensure_array(box_section(box, "net"), "rules")));
    return 0;
}

static bool covers_host_port(const Rule *rule, Json *host_ports) {
    AUTO_FREE char *host = rule->name ? xstrdup(rule->name) : address_text(&rule->network);
    JSON_FOREACH (port, host_ports)
        if (rule_matches(rule, host, (int)json_int(port, NULL, 0)))
            return true;
    return false;
}

int net_check_allowable(const char *entry, Json *host_ports, Error **error) {
    AUTO_RULE Rule rule = {0};
    if (rule_parse(entry, &rule, error) < 0)
        return -1;
    AUTO_FREE char *text = rule_text(&rule);
    Reach reach = !rule.name && rule.prefix == 128 ? address_reach(&rule.network) : REACH_PUBLIC;
    if (reach == REACH_NEVER)
        return error_set(error, "%s is link-local or reserved, and no box may reach it", text);
    bool loopback =
        reach == REACH_HOST && (rule.network.s6_addr[12] == 127 || IN6_IS_ADDR_LOOPBACK(&rule.network));
    /* For a host port, the rule undoes a `net deny`. */
    if ((host_is_alias(rule.name) || loopback) && !covers_host_port(&rule, host_ports))
        return error_set(error, "%s is the host itself; add its port to networking.hostPorts in the config",
                         text);
    return 0;
}

static int add_normal_entry(Net *net, const char *entry, bool deny, Strv *entries, Error **error) {
    if (preset_like(entry) && !host_is_alias(entry)) {
        AUTO_STRV Strv destinations = {0};
        strv_take(entries, host_normal(entry) ?: xstrdup(entry));
        return preset_expand(net, entry, false, &destinations, &(bool){false}, error);
    }
    AUTO_RULE Rule rule = {0};
    if (rule_parse(entry, &rule, error) < 0)
        return -1;
    strv_take(entries, rule_text(&rule));
    return deny ? 0 : net_check_allowable(entry, box_setting(net->box, "networking.hostPorts"), error);
}

static int change_rules(Call *call, bool deny, Error **error) {
    Box *box = box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    if (!box)
        return -1;
    if (!deny && streq(net_mode_name(box), "none"))
        return error_set(error, "networking.mode is \"none\"; change it in the config to allow anything");
    AUTO_STRV Strv given = {0}, entries = {0};
    json_strv(call->params, "destinations", &given);
    if (given.count + json_count(json_get(box_section(box, "net"), "rules")) > (deny ? 2 : 1) * MAX_RULES)
        return error_kind(error, "limit", "a box has at most %d rules; use wildcards or ranges", MAX_RULES);
    for (size_t i = 0; i < given.count; i++)
        if (add_normal_entry(net_of(box), given.items[i], deny, &entries, error) < 0)
            return -1;
    Json *rules = json_object_new_array();
    JSON_FOREACH (rule, json_get(box_section(box, "net"), "rules"))
        if (!strv_has(&entries, json_str(rule, "allow")) && !strv_has(&entries, json_str(rule, "deny")))
            json_append(rules, json_object_get(rule));
    for (size_t i = 0; i < entries.count; i++) {
        json_append(rules, JSON_OBJECT(deny ? "deny" : "allow", entries.items[i]));
        json_append(json_ensure_array(call->result, "changed"), json_object_new_string(entries.items[i]));
    }
    json_set(box_section(box, "net"), "rules", rules);
    /* The stored and the working rules must agree, even if the caller goes away. */
    task_shield();
    int status = net_load_policy(net_of(box), error) | box_save(box, error);
    task_unshield();
    return status < 0 ? -1 : list_rules(box, call->result);
}

static int allow_run(Call *call, Error **error) {
    return change_rules(call, false, error);
}

static int deny_run(Call *call, Error **error) {
    return change_rules(call, true, error);
}

static int list_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    return box ? list_rules(box, call->result) : -1;
}

RPC_METHOD(allow_method) = {"net.allow", BOX_PARAMS "destinations:S!", allow_run};
RPC_METHOD(deny_method) = {"net.deny", BOX_PARAMS "destinations:S!", deny_run};
RPC_METHOD(list_method) = {"net.list", BOX_PARAMS, list_run};
