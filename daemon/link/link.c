#include "daemon/link/link.h"

#include "daemon/base/io.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>
#include <uv.h>

/* The mux exists only while there is a stream, so a stopped box holds no descriptors. */
typedef struct Driver {
    uv_poll_t poll;
    Mux *mux;
} Driver;

struct Link {
    const LinkHandlers *handlers;
    void *context;
    Driver *driver;
    bool connected;
    const char *fault;
    unsigned session, sessions;
    WaitQueue changed;
};

static void announce(Link *link) {
    waitq_wake(&link->changed);
    link->handlers->changed(link->context);
}

static void on_session(void *context, bool up) {
    Link *link = context;
    link->session = up ? ++link->sessions : 0;
    announce(link);
}

static void on_lost(void *context, const char *cause) {
    Link *link = context;
    link->connected = false;
    link->fault = cause;
    announce(link);
}

static void on_end(void *context, Json *result) {
    Remote *remote = context;
    channel_totals(remote->channel, &remote->sent, &remote->received);
    remote->channel = NULL;
    remote->result = json_object_get(result);
    waitq_wake(&remote->ended);
}

static Remote *remote_new(Channel *channel) {
    static const ChannelHandlers handlers = {.end = on_end};
    Remote *remote = xalloc(sizeof(Remote));
    remote->channel = channel;
    channel_set_handlers(channel, &handlers, remote);
    return remote;
}

static void on_open(void *context, Channel *channel, Json *request) {
    Link *link = context;
    link->handlers->request(link->context, remote_new(channel), request);
}

static void drive(uv_poll_t *poll, UNUSED int status, UNUSED int events) {
    mux_run(((Driver *)poll)->mux, 0);
}

Link *link_new(const LinkHandlers *handlers, void *context) {
    Link *link = xalloc(sizeof(Link));
    *link = (Link){.handlers = handlers, .context = context};
    return link;
}

int link_connect(Link *link, int fd, int bulk, Error **error) {
    static const MuxHandlers handlers = {on_session, on_open, on_lost};
    link_disconnect(link);
    Mux *mux = mux_new(MUX_DAEMON, &handlers, link, error);
    if (!mux) {
        close(fd);
        fd_close(&bulk);
        return -1;
    }
    link->driver = xalloc(sizeof(Driver));
    link->driver->mux = mux;
    link->connected = true;
    uv_poll_init(uv_default_loop(), &link->driver->poll, mux_fd(mux));
    uv_poll_start(&link->driver->poll, UV_READABLE, drive);
    mux_set_bulk(mux, bulk, NULL);
    mux_attach(mux, fd);
    return 0;
}

static void free_driver(uv_handle_t *handle) {
    free(handle);
}

void link_disconnect(Link *link) {
    Driver *driver = TAKE(link->driver);
    if (!driver)
        return;
    link->connected = false;
    link->fault = NULL;
    uv_close((uv_handle_t *)&driver->poll, free_driver);
    mux_free(driver->mux);
    waitq_wake(&link->changed);
}

void link_free(Link *link) {
    if (link)
        link_disconnect(link);
    free(link);
}

bool link_connected(const Link *link) {
    return link->connected;
}

const char *link_fault(const Link *link) {
    return link->fault;
}

unsigned link_session(const Link *link) {
    return link->session;
}

int link_wait(Link *link, bool up, int timeout_ms) {
    int64_t deadline = deadline_in(timeout_ms);
    while (link->connected && !(up && link->session))
        if (waitq_wait(&link->changed, time_left(deadline)) < 0)
            return -1;
    errno = ECONNRESET;
    return up && !link->session ? -1 : 0;
}

Remote *link_open(Link *link, Json *request, Error **error) {
    if (!link->driver) {
        error_kind(error, "stopped", "the box is not running");
        return NULL;
    }
    Channel *channel = channel_open(link->driver->mux, request, error);
    return channel ? remote_new(channel) : NULL;
}

void remote_attach(Remote *remote, int in, int out, int err) {
    if (remote->channel) {
        channel_set_source(remote->channel, 0, in);
        channel_set_sink(remote->channel, 0, out);
        channel_set_sink(remote->channel, 1, err);
        return;
    }
    fd_close(&in);
    fd_close(&out);
    fd_close(&err);
}

void remote_splice(Remote *remote, int socket) {
    if (remote->channel)
        channel_splice(remote->channel, socket);
    else
        close(socket);
}

int remote_socket(Remote *remote, Error **error) {
    int pair[2];
    if (io_socketpair(pair, error) < 0)
        return -1;
    remote_attach(remote, fcntl(pair[1], F_DUPFD_CLOEXEC, 0), pair[1], -1);
    return pair[0];
}

void remote_send(Remote *remote, Json *message) {
    if (remote->channel)
        channel_send(remote->channel, message);
}

int remote_wait(Remote *remote, int timeout_ms, Error **error) {
    int64_t deadline = deadline_in(timeout_ms);
    while (remote->channel)
        if (waitq_wait(&remote->ended, time_left(deadline)) < 0)
            return errno == ECANCELED ? error_kind(error, "cancelled", "cancelled")
                                      : error_kind(error, "timeout", "the box did not answer in time");
    if (!remote->result)
        return error_kind(error, "disconnected",
                          "lost contact with the box: it stopped, or its helper was killed");
    const char *message = json_str(remote->result, "error");
    return message ? error_set(error, "%.4000s", message) : 0;
}

void remote_clear(Remote **remote) {
    if (!*remote)
        return;
    if ((*remote)->channel)
        channel_abort((*remote)->channel);
    json_object_put((*remote)->result);
    free(TAKE(*remote));
}
