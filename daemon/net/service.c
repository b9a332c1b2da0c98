/* Ties the network to a box's life. */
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
                            .after_exec = mishaps_explain,
                            .status = net_status,
                            .accepts = "tcp",
                            .accept = flow_serve};
