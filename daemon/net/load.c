/* Builds a box's policy from its rules, its config and its secrets, the strongest first. */
#include "daemon/net/net.h"

#include "daemon/secrets/secrets.h"

const char *net_mode_name(const Box *box) {
    const char *mode = json_str(box_setting(box, "networking.mode"), NULL);
    return mode ? mode : "allowlist";
}

typedef struct Loader {
    Net *net;
    Policy *policy;
    bool ask_tools, lacking;
} Loader;

static int add_entry(Loader *loader, const char *entry, bool deny, Error **error) {
    if (!preset_like(entry))
        return policy_add(loader->policy, entry, deny, error);
    AUTO_STRV Strv destinations = {0};
    if (preset_expand(loader->net, entry, loader->ask_tools, &destinations, &loader->lacking, error) < 0)
        return -1;
    for (size_t i = 0; i < destinations.count; i++)
        policy_add(loader->policy, destinations.items[i], deny, NULL);
    return 0;
}

static void add_git_source(Policy *policy, const Box *box) {
    const char *url = json_str(box_setting(box, "project.source.git.url"), NULL);
    if (!url || !streq(json_str(box_setting(box, "project.source.type"), NULL), "git"))
        return;
    size_t before_colon = strcspn(url, ":/");
    AUTO_FREE char *scp_like = strf("ssh://%.*s", (int)before_colon, url);
    if (url[before_colon] == ':')
        policy_add(policy, strstr(url, "://") ? url : scp_like, false, NULL);
}

static int add_all(Loader *loader, Error **error) {
    Box *box = loader->net->box;
    const char *mode = net_mode_name(box);
    loader->policy->mode = streq(mode, "open")        ? MODE_OPEN
                           : streq(mode, "allowlist") ? MODE_ALLOWLIST
                                                      : MODE_NONE;
    JSON_FOREACH (port, box_setting(box, "networking.hostPorts"))
        policy_add_host_port(loader->policy, (int)json_int(port, NULL, 0));
    AUTO_JSON Json *rules = json_copy(json_ensure_array(box_section(box, "net"), "rules"));
    for (size_t i = json_count(rules); i--;) {
        Json *rule = json_object_array_get_idx(rules, i);
        const char *denied = json_str(rule, "deny"), *entry = denied ? denied : json_str(rule, "allow");
        /* A preset that a later release has dropped must not lock the user out. */
        if (entry)
            add_entry(loader, entry, denied, NULL);
    }
    AUTO_STRV Strv listed = {0}, with_secrets = {0};
    json_strv(box_setting(box, "networking.allow"), NULL, &listed);
    for (size_t i = 0; i < listed.count; i++)
        if (add_entry(loader, listed.items[i], false, error) < 0)
            return error_prefix(error, "networking.allow");
    secrets_hosts(box, &with_secrets);
    for (size_t i = 0; i < with_secrets.count; i++)
        policy_add(loader->policy, with_secrets.items[i], false, NULL);
    add_git_source(loader->policy, box);
    return 0;
}

static void cut_what_is_closed(Net *net) {
    LIST_FOREACH (node, &net->flows) {
        Flow *flow = CONTAINER(node, Flow, node);
        AUTO_ERROR Error *refusal = NULL;
        if (policy_check(net->policy, flow->host, flow->port, &refusal) < 0 ||
            (flow->direct &&
             policy_check_address(net->policy, flow->host, flow->port, &flow->address, &refusal) < 0))
            flow_cut(flow, &refusal);
    }
}

static int load(Net *net, bool ask_tools, Error **error) {
    Loader loader = {.net = net, .policy = xalloc(sizeof(Policy)), .ask_tools = ask_tools};
    if (add_all(&loader, error) < 0) {
        policy_free(&loader.policy);
        return -1;
    }
    policy_free(&net->policy);
    net->policy = loader.policy;
    net->policy_lacks_tools = loader.lacking || task_cancelled();
    if (!net->policy_lacks_tools)
        cut_what_is_closed(net);
    return 0;
}

static int load_locked(Net *net, bool only_if_lacking, Error **error) {
    if (task_lock(&net->policy_lock, error) < 0)
        return -1;
    bool complete = net->policy && !net->policy_lacks_tools;
    /* Asking a tool takes longer than a sandbox takes to start, so it waits for the first connection. */
    int status = only_if_lacking && complete ? 0 : load(net, only_if_lacking || net->flow_count, error);
    task_unlock(&net->policy_lock);
    return status;
}

int net_load_policy(Net *net, Error **error) {
    return load_locked(net, false, error);
}

int net_complete_policy(Net *net, Error **error) {
    return load_locked(net, true, error);
}
