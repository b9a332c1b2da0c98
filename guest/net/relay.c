/* Hands each redirected connection to the daemon, as a channel {"op": "tcp", "host", "port"}. */
#include "guest/net/net.h"

#include "guest/guest.h"
#include "proto/file.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <linux/netfilter_ipv4.h>

typedef struct Listener {
    List node;
    Mux *mux;
    Watch *watch;
    int fd;
    int host_port; /* the port of the host's loopback that it stands for; 0 for the relay */
} Listener;

static Listener relay = {.fd = -1};
static int name_server = -1;
static List host_listeners;

static int open_socket(int type, const char *address, int port) {
    struct sockaddr_in four = {AF_INET, htons((uint16_t)port), {inet_addr(address)}, {0}};
    struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_port = four.sin_port};
    bool is_six = inet_pton(AF_INET6, address, &six.sin6_addr) == 1;
    void *local = is_six ? (void *)&six : &four;
    AUTO_CLOSE int fd = socket(is_six ? AF_INET6 : AF_INET, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (type == SOCK_STREAM) {
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    }
    if (fd < 0 || bind(fd, (struct sockaddr *)local, is_six ? sizeof(six) : sizeof(four)) < 0 ||
        (type == SOCK_STREAM && listen(fd, SOMAXCONN) < 0))
        return -1;
    return fd_take(&fd);
}

int net_prepare(Error **error) {
    if (relay.fd >= 0)
        return 0;
    if (redirect_install(error) < 0)
        return -1;
    if (name_server < 0 && (name_server = open_socket(SOCK_DGRAM, NET_ADDRESS, 53)) < 0)
        return error_errno(error, "cannot open the box's name server");
    /* A container's connections are redirected to the address of its bridge. */
    if ((relay.fd = open_socket(SOCK_STREAM, "0.0.0.0", NET_RELAY_PORT)) < 0)
        return error_errno(error, "cannot listen on port %d in the box", NET_RELAY_PORT);
    return 0;
}

/* A connection that was refused or cut is reset, so that no program takes it for a complete answer. */
static void on_end(void *context, Json *result) {
    AUTO_FREE int *fd = context;
    if (!result)
        setsockopt(*fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    close(*fd);
}

static Channel *open_channel(const Listener *listener, int fd) {
    char host[NET_NAME_SIZE] = "localhost";
    int port = listener->host_port;
    if (!port) {
        struct sockaddr_in target;
        if (getsockopt(fd, SOL_IP, SO_ORIGINAL_DST, &target, &(socklen_t){sizeof(target)}) < 0)
            return NULL;
        port = ntohs(target.sin_port);
        if (!names_find(ntohl(target.sin_addr.s_addr), host))
            inet_ntop(AF_INET, &target.sin_addr, host, sizeof(host));
    }
    AUTO_JSON Json *request = JSON_OBJECT("op", "tcp", "host", host);
    json_set_int(request, "port", port);
    return channel_open(listener->mux, request, NULL);
}

static void on_connection(void *context) {
    static const ChannelHandlers handlers = {.end = on_end};
    const Listener *listener = context;
    for (int fd; (fd = accept4(listener->fd, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        int *kept = xalloc(sizeof(int));
        *kept = fd;
        int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
        Channel *channel = copy < 0 ? NULL : open_channel(listener, fd);
        if (channel) {
            channel_set_handlers(channel, &handlers, kept);
            channel_splice(channel, copy);
        } else {
            fd_close(&copy);
            on_end(kept, NULL);
        }
    }
}

static void on_query(UNUSED void *context) {
    names_serve(name_server);
}

static bool add_listener(Mux *mux, const char *address, int port) {
    int fd = open_socket(SOCK_STREAM, address, port);
    if (fd < 0)
        return false;
    Listener *listener = xalloc(sizeof(Listener));
    *listener = (Listener){.mux = mux, .fd = fd, .host_port = port};
    listener->watch = mux_watch(mux, fd, on_connection, listener);
    list_append(&host_listeners, &listener->node);
    return true;
}

static void listen_for_host(Mux *mux, Json *ports, Json *taken) {
    LIST_FOREACH (node, &host_listeners) {
        Listener *listener = CONTAINER(node, Listener, node);
        mux_unwatch(listener->watch);
        close(listener->fd);
        list_remove(node);
        free(listener);
    }
    JSON_FOREACH (item, ports) {
        int port = (int)json_int(item, NULL, 0);
        /* Some clients, Node 18 among them, try only the first address of "localhost". */
        if (add_listener(mux, "127.0.0.1", port))
            add_listener(mux, "::1", port);
        else
            json_append(taken, json_object_get(item));
    }
}

/* {"hostPorts", "resolver", "stamp": a path} -> {"taken": the host ports that the box's own loopback cannot
 * offer, "stamp": that file's text}. */
static int network_open(Mux *mux, Channel *channel, Json *request, Error **error) {
    static const char resolver[] = "nameserver " NET_ADDRESS "\n";
    if (net_prepare(error) < 0)
        return -1;
    if (!relay.mux) {
        relay.mux = mux;
        relay.watch = mux_watch(mux, relay.fd, on_connection, &relay);
        mux_watch(mux, name_server, on_query, NULL);
    }
    /* A full or read-only disk must not keep the user out of the box. */
    AUTO_BUF Buf present = {0};
    if (json_flag(request, "resolver") &&
        (file_read("/etc/resolv.conf", KIB, &present, NULL) < 0 || !streq(buf_text(&present), resolver)))
        file_write("/etc/resolv.conf", resolver, strlen(resolver), 0644, NULL);
    AUTO_JSON Json *result = json_object_new_object();
    listen_for_host(mux, json_get(request, "hostPorts"), json_ensure_array(result, "taken"));
    AUTO_BUF Buf stamp = {0};
    if (json_str(request, "stamp") && file_read(json_str(request, "stamp"), KIB, &stamp, NULL) == 0)
        json_set_str(result, "stamp", buf_text(&stamp));
    channel_finish(channel, result);
    return 0;
}

GUEST_OP(network_op) = {.name = "network", .open = network_open};
