/* The life of one connection from a box. What the server sends goes straight into the channel; what the box
 * sends passes inspect.c first, unless no name that it could send would matter. */
#include "daemon/net/net.h"

#include "daemon/base/io.h"
#include "daemon/secrets/secrets.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    MAX_PER_SECOND = 5000,
    DRAIN_MS = 60000, /* for a server to take what a box sent before it closed */
    ALERT_MS = 2000,
};

static void end_channel(Remote *remote) {
    if (!remote->channel)
        return;
    channel_totals(remote->channel, &remote->sent, &remote->received);
    channel_abort(TAKE(remote->channel));
    waitq_wake(&remote->ended);
}

void flow_cut(Flow *flow, Error **cause) {
    mishap_note(flow, cause);
    end_channel(flow->remote);
    task_group_cancel(&flow->tasks);
}

/* These two leave fd with the caller. */
static void send_to_box(Flow *flow, int fd) {
    if (flow->remote->channel)
        channel_set_source(flow->remote->channel, 0, fcntl(fd, F_DUPFD_CLOEXEC, 0));
}

static void receive_from_box(Flow *flow, int fd) {
    if (flow->remote->channel)
        channel_set_sink(flow->remote->channel, 0, fd < 0 ? -1 : fcntl(fd, F_DUPFD_CLOEXEC, 0));
}

static bool starts_with_tls(int fd) {
    char first = 0;
    return task_wait_fd(fd, POLLIN, -1) == 0 && recv(fd, &first, 1, MSG_PEEK) == 1 && first == 0x16;
}

static bool needs_inspection(const Flow *flow) {
    return flow->to_http_proxy || !(host_is_alias(flow->host) || address_parse(flow->host, &(Address){0}) ||
                                    policy_allows_every_name(flow->net->policy));
}

static int carry(Flow *flow, Error **error) {
    if (upstream_open(flow, error) < 0)
        return -1;
    bool secret = !flow->to_http_proxy && secrets_cover(flow->net->box, flow->host, flow->port);
    if (!secret && !needs_inspection(flow)) {
        remote_splice(flow->remote, fd_take(&flow->upstream));
        return 0;
    }
    int pair[2];
    if (io_socketpair(pair, error) < 0)
        return -1;
    AUTO_CLOSE int ours = pair[0], theirs = pair[1];
    receive_from_box(flow, theirs);
    secret = secret && starts_with_tls(ours);
    send_to_box(flow, secret ? theirs : flow->upstream);
    fd_close(&theirs);
    return secret ? secrets_intercept(flow, ours, error) : inspect_relay(flow, ours, error);
}

static void carry_task(void *argument) {
    AUTO_ERROR Error *error = NULL;
    if (carry(argument, &error) < 0)
        flow_cut(argument, &error);
}

/* Clients retry a reset for minutes (npm does), but give up at once on TLS's "access denied". */
static void send_alert(Flow *flow) {
    static const char alert[] = {21, 3, 3, 0, 2, 2, 49};
    int pair[2];
    if (io_socketpair(pair, NULL) < 0)
        return;
    AUTO_CLOSE int ours = pair[0], theirs = pair[1];
    io_write_all(ours, alert, sizeof(alert), 0);
    fd_close(&ours);
    send_to_box(flow, theirs);
    receive_from_box(flow, -1);
    remote_wait(flow->remote, ALERT_MS, NULL);
}

/* A flow takes up to six descriptors, and several flooding boxes together must leave the daemon some. */
static unsigned max_flows(void) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    return (unsigned)SMALLER(files.rlim_cur / 32, MUX_MAX_GUEST_CHANNELS - 12);
}

static int admit(Flow *flow, Error **error) {
    Net *net = flow->net;
    if (net->rate_count > MAX_PER_SECOND)
        return error_kind(error, "refused", "the box is over its limit of %d new connections a second",
                          MAX_PER_SECOND);
    if (net->flow_count > max_flows())
        return error_kind(error, "refused", "the box is at its limit of %u connections at once", max_flows());
    if (net_complete_policy(net, error) < 0)
        return -1;
    return policy_check(net->policy, flow->host, flow->port, error);
}

static void run(Flow *flow) {
    AUTO_ERROR Error *refusal = NULL;
    if (admit(flow, &refusal) < 0) {
        mishap_note(flow, &refusal);
        if (flow->error)
            log_flow(flow);
        if (flow->port == 443 && flow->net->flow_count < max_flows() / 2)
            send_alert(flow);
        return;
    }
    box_hold(flow->net->box);
    list_append(&flow->net->flows, &flow->node);
    task_spawn(&flow->tasks, carry_task, flow);
    remote_wait(flow->remote, -1, NULL);
    if (flow->remote->result && task_group_busy(&flow->tasks))
        waitq_wait(&flow->tasks.emptied, DRAIN_MS);
    flow_cut(flow, &refusal);
    task_group_join(&flow->tasks);
    list_remove(&flow->node);
    box_unhold(flow->net->box);
    log_flow(flow);
}

void flow_serve(Box *box, Remote *remote, Json *request) {
    Net *net = net_of(box);
    if (now_ms() - net->rate_since >= 1000) {
        net->rate_since = now_ms();
        net->rate_count = 0;
    }
    const char *named = json_str(request, "host");
    AUTO_FREE char *host = named ? host_normal(named) : NULL;
    int64_t port = json_int(request, "port", 0);
    /* Of a flood, only the first connection over the limit is logged. */
    if (++net->rate_count <= MAX_PER_SECOND + 1 && host && port > 0 && port <= 65535) {
        Flow flow = {.net = net,
                     .remote = remote,
                     .host = host,
                     .port = (int)port,
                     .started_ms = now_ms(),
                     .upstream = -1};
        net->flow_count++;
        run(&flow);
        net->flow_count--;
        fd_close(&flow.upstream);
        free(flow.proxy_login);
        error_clear(&flow.error);
    }
    end_channel(remote);
}
