/* Ports of a box on the host's loopback. box_section("net")["forwards"] holds for each {"guest", "wanted":
 * the host port to try first, "host": the one last used, "configured", "box": the id of the box that had
 * them}. */
#include "daemon/net/net.h"

#include "daemon/base/io.h"

enum { SSH_PORT = 22, MAX_FORWARDS = 256 };

typedef struct Forward {
    List node;
    int guest, host;
    TaskGroup tasks;
} Forward;

typedef struct Forwards {
    List open;
    TaskLock lock;
} Forwards;

static const BoxService forward_service;

static Forwards *forwards_of(Box *box) {
    void **slot = box_slot(box, &forward_service);
    return *slot ? *slot : (*slot = xalloc(sizeof(Forwards)));
}

static Json *stored(Box *box) {
    return json_ensure_array(box_section(box, "net"), "forwards");
}

static int port_at(Json *entry, const char *key) {
    return (int)json_int(entry, key, 0);
}

static bool setting_has(const Box *box, const char *path, int port) {
    JSON_FOREACH (item, box_setting(box, path))
        if (port_at(item, NULL) == port)
            return true;
    return false;
}

static Forward *find_open(Box *box, Json *entry) {
    LIST_FOREACH (node, &forwards_of(box)->open) {
        Forward *forward = CONTAINER(node, Forward, node);
        if (forward->host == port_at(entry, "host") && forward->guest == port_at(entry, "guest"))
            return forward;
    }
    return NULL;
}

/* Matches any host port if that is 0. */
static Json *find_stored(Box *box, int guest, int host) {
    JSON_FOREACH (entry, stored(box))
        if (port_at(entry, "guest") == guest && (!host || port_at(entry, "host") == host))
            return entry;
    return NULL;
}

static void close_forward(Forward *forward) {
    if (!forward)
        return;
    list_remove(&forward->node);
    task_group_cancel(&forward->tasks);
    task_group_join(&forward->tasks);
    free(forward);
}

static void forget(Box *box, Json *entry) {
    Forward *forward = find_open(box, entry);
    for (size_t i = json_count(stored(box)); i--;)
        if (json_object_array_get_idx(stored(box), i) == entry)
            json_object_array_del_idx(stored(box), i, 1);
    close_forward(forward);
}

static Json *entry_new(Box *box, int guest, int wanted) {
    Json *entry = JSON_OBJECT("box", box->id);
    json_set_int(entry, "guest", guest);
    json_set_int(entry, "wanted", wanted);
    return entry;
}

static int open_forward(Box *box, Json *entry, bool insist, const Progress *progress, Error **error) {
    /* A fork leaves the ports to its origin, even while that is stopped. */
    if (!streq(json_str(entry, "box"), box->id)) {
        json_set_str(entry, "box", box->id);
        json_set_int(entry, "wanted", 0);
        json_set_int(entry, "host", 0);
    }
    int guest = port_at(entry, "guest"), wanted = port_at(entry, "wanted"), host = 0, listener = -1;
    const int choices[] = {wanted, port_at(entry, "host")};
    for (size_t i = 0; i < COUNT(choices) && listener < 0; i++)
        if ((host = choices[i]))
            listener = io_listen_loopback(&host, insist ? error : NULL);
    if (listener < 0 && (insist || (host = 0, listener = io_listen_loopback(&host, error)) < 0))
        return -1;
    if (wanted && host != wanted)
        progress_notice(progress, "Port %d is not free on the host, so the box's port %d is at 127.0.0.1:%d.",
                        wanted, guest, host);
    json_set_int(entry, "host", host);
    Forward *forward = xalloc(sizeof(Forward));
    *forward = (Forward){.guest = guest, .host = host};
    list_append(&forwards_of(box)->open, &forward->node);
    box_forward(box, &forward->tasks, listener, guest);
    return 0;
}

static int synchronise(Box *box, Error **error) {
    AUTO_JSON Json *before = json_copy(stored(box));
    for (size_t i = json_count(stored(box)); i--;) {
        Json *entry = json_object_array_get_idx(stored(box), i);
        int guest = port_at(entry, "guest");
        if (json_flag(entry, "configured") ? !setting_has(box, "networking.ports", guest)
                                           : setting_has(box, "networking.hostPorts", guest))
            forget(box, entry);
    }
    JSON_FOREACH (item, box_setting(box, "networking.ports")) {
        int port = port_at(item, NULL);
        if (port == SSH_PORT || find_stored(box, port, 0))
            continue;
        Json *entry = entry_new(box, port, port);
        json_set_bool(entry, "configured", true);
        json_append(stored(box), entry);
    }
    JSON_FOREACH (entry, stored(box))
        if (!find_open(box, entry) && open_forward(box, entry, false, &box->progress, error) < 0)
            return -1;
    return json_object_equal(before, stored(box)) ? 0 : box_save(box, error);
}

static int forward_activate(Box *box, Error **error) {
    if (task_lock(&forwards_of(box)->lock, error) < 0)
        return -1;
    int status = synchronise(box, error);
    task_unlock(&forwards_of(box)->lock);
    return status;
}

static void forward_deactivate(Box *box) {
    for (List *node; (node = list_first(&forwards_of(box)->open));)
        close_forward(CONTAINER(node, Forward, node));
}

/* Ports do not depend on the disk. */
static void forward_reset(UNUSED Box *box) {
}

static void forward_release(Box *box) {
    free(TAKE(*box_slot(box, &forward_service)));
}

static void forward_status(Box *box, Json *status) {
    Json *ports = json_ensure_array(status, "ports");
    LIST_FOREACH (node, &forwards_of(box)->open) {
        const Forward *forward = CONTAINER(node, Forward, node);
        AUTO_FREE char *text = strf("127.0.0.1:%d -> %d", forward->host, forward->guest);
        Json *port = JSON_OBJECT("text", text);
        json_set_int(port, "guest", forward->guest);
        json_set_int(port, "host", forward->host);
        json_append(ports, port);
    }
}

BOX_SERVICE(forward_service) = {.order = ORDER_NETWORK + 1,
                                .activate = forward_activate,
                                .deactivate = forward_deactivate,
                                .up = forward_activate,
                                .reset = forward_reset,
                                .release = forward_release,
                                .status = forward_status};

static int add_forward(Box *box, Call *call, int guest, int host, Error **error) {
    if (setting_has(box, "networking.hostPorts", guest))
        return error_set(error, "port %d in the box leads to the host (networking.hostPorts)", guest);
    if (!box->active)
        return error_kind(error, "stopped", "the box has stopped");
    Json *entry = find_stored(box, guest, host);
    if (!entry) {
        if (json_count(stored(box)) >= MAX_FORWARDS)
            return error_kind(error, "limit", "a box has at most %d forwarded ports", MAX_FORWARDS);
        AUTO_JSON Json *added = entry_new(box, guest, host ? host : guest);
        if (open_forward(box, added, host, &call->progress, error) < 0)
            return -1;
        json_append(stored(box), entry = TAKE(added));
    }
    json_share(call->result, entry, "guest");
    json_share(call->result, entry, "host");
    return 0;
}

static int remove_forward(Box *box, int guest, int host, Error **error) {
    Json *entry = find_stored(box, guest, host);
    if (!entry)
        return error_set(error, "port %d is not forwarded%s", guest, host ? " to that host port" : "");
    if (json_flag(entry, "configured"))
        return error_set(error, "port %d is in networking.ports; remove it from the config", guest);
    for (; entry && !json_flag(entry, "configured"); entry = find_stored(box, guest, host))
        forget(box, entry);
    return 0;
}

static int forward_run(Call *call, Error **error) {
    int64_t guest = json_int(call->params, "port", 0), host = json_int(call->params, "hostPort", 0);
    bool removing = json_flag(call->params, "remove"), listing = !json_get(call->params, "port") && !removing;
    if (!listing && (guest < 1 || guest > 65535 || host < 0 || host > 65535))
        return error_set(error, "a port is a number from 1 to 65535");
    Box *box = box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    if (!box || (!listing && !removing && box->state != BOX_SUSPENDED && box_ready(box, call, error) < 0))
        return -1;
    if (!listing) {
        if (task_lock(&forwards_of(box)->lock, error) < 0)
            return -1;
        int status = removing ? remove_forward(box, (int)guest, (int)host, error)
                              : add_forward(box, call, (int)guest, (int)host, error);
        task_unlock(&forwards_of(box)->lock);
        if (status < 0 || box_save(box, error) < 0)
            return -1;
    }
    forward_status(box, call->result);
    return 0;
}

RPC_METHOD(forward_method) = {"forward", BOX_PARAMS "port:i hostPort:i remove:b", forward_run};
