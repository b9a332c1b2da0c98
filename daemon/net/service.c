/* Ties the network to a box's life, and builds its policy. */
#include "daemon/net/net.h"

#include "daemon/box/system.h"
#include "daemon/secrets/secrets.h"

static const BoxService net_service;

Net *net_of(Box *box) {
    Net **slot = (Net **)box_slot(box, &net_service);
    if (!*slot) {
        *slot = xalloc(sizeof(Net));
        **slot = (Net){.box = box,
                       .host_variables = json_object_new_object(),
                       .box_variables = json_object_new_object()};
    }
    return *slot;
}

static void net_release(Box *box) {
    AUTO_FREE Net *net = TAKE(*box_slot(box, &net_service));
    if (!net)
        return;
    policy_free(&net->policy);
    json_object_put(net->host_variables);
    json_object_put(net->box_variables);
    free(net->guest_stamp);
    for (size_t i = 0; i < COUNT(net->mishaps); i++) {
        free(net->mishaps[i].host);
        free(net->mishaps[i].reason);
    }
}

static void net_reset(Box *box) {
    free(TAKE(net_of(box)->guest_stamp));
    net_of(box)->policy_lacks_tools = true;
}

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

static int configure(Box *box, Error **error) {
    Net *net = net_of(box);
    host_learn_settings(net, box_caller(box));
    JSON_FOREACH (port, box_setting(box, "networking.ports"))
        JSON_FOREACH (host_port, box_setting(box, "networking.hostPorts"))
            if (json_object_equal(port, host_port))
                return error_set(error, "port %s is in both networking.ports and networking.hostPorts",
                                 json_text(port));
    return secrets_prepare(box, box_caller(box), error) < 0 ? -1 : net_load_policy(net, error);
}

static int connect_guest(Box *box, Error **error) {
    Net *net = net_of(box);
    AUTO_FREE char *stamp_path = net_stamp_path(box);
    AUTO_JSON Json *request = JSON_OBJECT("op", "network", "stamp", stamp_path), *result = NULL;
    json_share(request, box_setting(box, "networking"), "hostPorts");
    json_set_bool(request, "resolver", box_is_vm(box));
    if (link_call(box->link, request, &(Exchange){.result = &result}, error) < 0)
        return error_prefix(error, "cannot set up the box's network");
    JSON_FOREACH (port, json_get(result, "taken"))
        if (port_index < 16)
            progress_notice(&box->progress,
                            "In the box, the host's port %d is only at host.agentbox.internal.",
                            (int)json_int(port, NULL, 0));
    free(net->guest_stamp);
    net->guest_stamp = xstrdup(json_str(result, "stamp"));
    return net_furnish(net, error);
}

static int net_attach(Box *box, Arrival arrival, Error **error) {
    if (arrival == ARRIVED_BOOTED && box_is_vm(box) && !json_get(box_disk(box), "npmRegistries"))
        presets_ask_new_box(net_of(box));
    /* The box's disk, whose mirrors count, may be new since activate(). */
    net_of(box)->policy_lacks_tools = true;
    return connect_guest(box, error);
}

static int net_up(Box *box, Error **error) {
    return configure(box, error) < 0 ? -1 : net_furnish(net_of(box), error);
}

int net_refresh(Box *box, Error **error) {
    if (net_load_policy(net_of(box), error) < 0)
        return -1;
    return box->ready ? net_furnish(net_of(box), error) : 0;
}

/* A new daemon takes over running boxes with no client to learn from. */
static int net_before_exec(Box *box, Exec *exec, Error **error) {
    if (net_of(box)->met_client)
        return 0;
    host_learn_settings(net_of(box), exec->call);
    return net_refresh(box, error);
}

static void net_environment(Box *box, Json *variables) {
    net_variables(box, net_of(box)->box_variables, variables);
}

static void net_status(Box *box, Json *status) {
    json_set_str(status, "network", net_mode_name(box));
}

BOX_SERVICE(net_service) = {.order = ORDER_NETWORK,
                            .activate = configure,
                            .attach = net_attach,
                            .up = net_up,
                            .reset = net_reset,
                            .release = net_release,
                            .environment = net_environment,
                            .before_exec = net_before_exec,
                            .after_exec = log_explain,
                            .status = net_status,
                            .accepts = "tcp",
                            .accept = flow_serve};
