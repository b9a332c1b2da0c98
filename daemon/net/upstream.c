/* The daemon's own connection to a destination, directly or through the host's proxy. */
#include "daemon/net/net.h"

#include "daemon/base/io.h"
#include "daemon/net/http.h"

#include <ctype.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <unistd.h>

enum { CONNECT_TIMEOUT_MS = 30000, NEXT_ADDRESS_MS = 250, MAX_PROXY_ANSWER = 16 * KIB };

static int start_connect(const Address *address, int port) {
    SocketAddress to;
    socklen_t length = address_to_socket(address, port, &to);
    AUTO_CLOSE int fd = socket(to.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || (connect(fd, &to.any, length) < 0 && errno != EINPROGRESS))
        return -1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    return fd_take(&fd);
}

/* The next address joins the race when one fails or is slow, as a dead IPv6 route is. Returns the winner. */
static int dial(const Address *addresses, int count, int port, int *socket, Error **error) {
    AUTO_CLOSE int poller = epoll_create1(EPOLL_CLOEXEC);
    int fds[MAX_ADDRESSES], started = 0, pending = 0, winner = -1, cause = ETIMEDOUT;
    int64_t deadline = deadline_in(CONNECT_TIMEOUT_MS);
    while (winner < 0 && (pending || started < count) && time_left(deadline) && !task_cancelled()) {
        if (started < count) {
            int fd = fds[started] = start_connect(&addresses[started], port);
            struct epoll_event wanted = {EPOLLOUT, {.u32 = (uint32_t)started++}};
            if (fd < 0 || epoll_ctl(poller, EPOLL_CTL_ADD, fd, &wanted) < 0) {
                cause = started == 1 ? errno : cause;
                continue;
            }
            pending++;
        }
        struct epoll_event event;
        if (epoll_wait(poller, &event, 1, 0) != 1 &&
            (task_wait_fd(poller, POLLIN, started < count ? NEXT_ADDRESS_MS : time_left(deadline)) < 0 ||
             epoll_wait(poller, &event, 1, 0) != 1))
            continue;
        getsockopt(fds[event.data.u32], SOL_SOCKET, SO_ERROR, &cause, &(socklen_t){sizeof(cause)});
        epoll_ctl(poller, EPOLL_CTL_DEL, fds[event.data.u32], NULL);
        pending--;
        winner = cause ? -1 : (int)event.data.u32;
    }
    if (winner >= 0)
        *socket = fd_take(&fds[winner]);
    while (started--)
        fd_close(&fds[started]);
    if (winner < 0 && task_cancelled())
        return error_kind(error, "cancelled", "cancelled");
    errno = cause;
    return winner < 0 ? error_errno(error, "cannot connect") : winner;
}

/* As curl reads no_proxy: a name covers its subdomains too. */
static bool bypasses_proxy(const Flow *flow) {
    AUTO_FREE char *list = xstrdup(host_either_case(flow->net, "no_proxy", "NO_PROXY"));
    for (char *rest = list, *word; (word = strsep(&rest, ", "));) {
        AUTO_RULE Rule rule = {0};
        if (streq(word, "*"))
            return true;
        if (rule_parse(word + strspn(word, "*."), &rule, NULL) < 0 ||
            (rule.port > 0 && rule.port != flow->port))
            continue;
        AUTO_FREE char *suffix = rule.name ? strf(".%s", rule.name) : NULL;
        if (rule_matches_host(&rule, flow->host) || (suffix && str_ends(flow->host, suffix)))
            return true;
    }
    return false;
}

static char *basic_login(const char *encoded) {
    AUTO_BUF Buf login = {0};
    for (const char *at = encoded; *at; at++) {
        char byte = *at;
        if (byte == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2])) {
            byte = (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16);
            at += 2;
        }
        buf_add(&login, &byte, 1);
    }
    return http_basic(buf_text(&login));
}

/* Takes no byte beyond the proxy's answer, since the server may speak first. */
static int read_answer(int fd, Buf *answer) {
    while (!str_ends(buf_text(answer), "\r\n\r\n") && !str_ends(buf_text(answer), "\n\n")) {
        if (answer->length > MAX_PROXY_ANSWER ||
            io_read(fd, buf_reserve(answer, 1), 1, CONNECT_TIMEOUT_MS) != 1)
            return -1;
        buf_commit(answer, 1);
    }
    return 0;
}

static int open_tunnel(Flow *flow, Error **error) {
    AUTO_FREE char *target = host_with_port(flow->host, flow->port);
    AUTO_BUF Buf request = {0}, answer = {0};
    buf_printf(&request, "CONNECT %s HTTP/1.1\r\nHost: %s\r\n", target, target);
    if (flow->proxy_login)
        buf_printf(&request, "Proxy-Authorization: %s\r\n", flow->proxy_login);
    buf_printf(&request, "\r\n");
    if (io_write_all(flow->upstream, request.data, request.length, CONNECT_TIMEOUT_MS) < 0 ||
        read_answer(flow->upstream, &answer) < 0)
        return error_set(error, "it did not answer");
    http_parser parser;
    http_parser_init(&parser, HTTP_RESPONSE);
    http_parser_execute(&parser, &(http_parser_settings){0}, answer.data, answer.length);
    return parser.status_code / 100 == 2 ? 0
                                         : error_set(error, "it answered with status %u", parser.status_code);
}

/* The proxy gets the name, since it filters by name and may be the only one that can look it up. An address
 * would slip past its list of forbidden names. */
static int through_proxy(Flow *flow, const char *setting, Error **error) {
    AUTO_URL Url url = url_split(setting);
    AUTO_RULE Rule proxy = {0};
    if ((url.scheme && strcasecmp(url.scheme, "http") != 0) || rule_parse(url.authority, &proxy, NULL) < 0)
        return error_set(error, "its address is not of the form http://HOST:PORT");
    AUTO_FREE char *host = proxy.name ? xstrdup(proxy.name) : address_text(&proxy.network);
    Address addresses[MAX_ADDRESSES];
    int count = resolve(flow->net, host, addresses, error);
    if (count < 0 || dial(addresses, count, proxy.port > 0 ? proxy.port : 80, &flow->upstream, error) < 0)
        return -1;
    flow->proxy_login = url.login ? basic_login(url.login) : NULL;
    /* Few proxies tunnel to port 80. */
    flow->to_http_proxy = flow->port == 80;
    return flow->to_http_proxy ? 0 : open_tunnel(flow, error);
}

static int keep_permitted(const Flow *flow, Address *addresses, int count, Error **error) {
    AUTO_ERROR Error *first = NULL;
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (policy_check_address(flow->net->policy, flow->host, flow->port, &addresses[i], &first) == 0)
            addresses[kept++] = addresses[i];
    return kept ? kept : error_move(error, &first);
}

int upstream_open(Flow *flow, Error **error) {
    const char *setting = flow->port == 80 ? host_either_case(flow->net, "http_proxy", "HTTP_PROXY")
                                           : host_either_case(flow->net, "https_proxy", "HTTPS_PROXY");
    AUTO_FREE char *proxy = setting && !bypasses_proxy(flow) ? xstrdup(setting) : NULL;
    Address addresses[MAX_ADDRESSES];
    AUTO_ERROR Error *unknown = NULL;
    int found = resolve(flow->net, flow->host, addresses, &unknown);
    if (found < 0 && !(proxy && streq(unknown->kind, "unknown")))
        return error_move(error, &unknown);
    int count = found < 0 ? policy_check_unresolved(flow->net->policy, flow->host, flow->port, error)
                          : keep_permitted(flow, addresses, found, error);
    if (count < 0)
        return -1;
    if (proxy && !(count && address_reach(&addresses[0]) == REACH_HOST)) {
        if (count < found)
            return error_kind(error, "refused", "the proxy might choose one of its addresses that is closed");
        return through_proxy(flow, proxy, error) < 0 ? error_prefix(error, "the host's proxy") : 0;
    }
    int winner = dial(addresses, count, flow->port, &flow->upstream, error);
    if (winner < 0)
        return -1;
    flow->address = addresses[winner];
    flow->direct = true;
    /* The rules may have changed while it connected. */
    return policy_check_address(flow->net->policy, flow->host, flow->port, &flow->address, error);
}
