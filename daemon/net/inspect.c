/* One address often serves many sites, so a box could reach any of them through an allowed name. Hence the
 * name in a TLS greeting, and in every plain HTTP request, must be allowed too. */
#include "daemon/net/net.h"

#include "daemon/base/io.h"
#include "daemon/net/http.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

enum { CHUNK = 64 * KIB, MAX_GREETING = 64 * KIB };

static int check_name(const Flow *flow, const char *name, const char *where, Error **error) {
    if (streq(name, flow->host) ||
        (!streq(name, "?") && policy_check(flow->net->policy, name, PORT_ANY, NULL) == 0))
        return 0;
    return error_kind(error, "refused", "its %s names another host (%s)", where, name);
}

/* Stops the handshake once OpenSSL has put the greeting together. */
static int on_hello(SSL *tls, UNUSED int *alert, UNUSED void *argument) {
    enum { NAME_AT = 5 }; /* after the list's length, the entry's type and its length */
    const unsigned char *list;
    size_t length;
    char *name = NULL;
    if (!SSL_client_hello_get0_ext(tls, TLSEXT_TYPE_server_name, &list, &length)) {
        name = xstrdup("");
    } else if (length > NAME_AT && (size_t)(list[3] << 8 | list[4]) == length - NAME_AT) {
        AUTO_FREE char *text = xstrndup((const char *)list + NAME_AT, length - NAME_AT);
        name = strlen(text) == length - NAME_AT ? host_normal(text) : NULL;
    }
    *(char **)SSL_get_app_data(tls) = name ? name : xstrdup("?");
    return SSL_CLIENT_HELLO_RETRY;
}

static int read_more(int fd, Buf *data) {
    ssize_t n = io_read(fd, buf_reserve(data, CHUNK), CHUNK, -1);
    buf_commit(data, (size_t)LARGER(n, 0));
    return n > 0 ? 0 : -1;
}

static int check_greeting(Flow *flow, int fd, Buf *data, Error **error) {
    static SSL_CTX *context;
    if (!context && (context = SSL_CTX_new(TLS_server_method())))
        SSL_CTX_set_client_hello_cb(context, on_hello, NULL);
    SSL *tls = SSL_new(context);
    if (!tls)
        return error_set(error, "cannot set up OpenSSL");
    AUTO_FREE char *name = NULL;
    SSL_set_app_data(tls, &name);
    SSL_set_bio(tls, BIO_new(BIO_s_mem()), BIO_new(BIO_s_null()));
    size_t fed = 0;
    do {
        ERR_clear_error();
        BIO_write(SSL_get_rbio(tls), data->data + fed, (int)(data->length - fed));
        fed = data->length;
    } while (SSL_get_error(tls, SSL_accept(tls)) == SSL_ERROR_WANT_READ && fed < MAX_GREETING &&
             read_more(fd, data) == 0);
    SSL_free(tls);
    if (!name)
        return error_kind(error, "refused", "its TLS greeting is not valid");
    return *name ? check_name(flow, name, "TLS greeting", error) : 0;
}

static int on_request(HttpFilter *filter, Error **error) {
    Flow *flow = filter->context;
    AUTO_STRV Strv hosts = {0};
    http_named_hosts(filter, &hosts);
    for (size_t i = 0; i < hosts.count; i++)
        if (check_name(flow, hosts.items[i], "HTTP request", error) < 0)
            return -1;
    if (!flow->to_http_proxy)
        return 0;
    /* Any other form of target would let the box choose where the proxy goes. */
    if (*buf_text(&filter->start) != '/')
        return error_kind(error, "refused", "its HTTP request is meant for a proxy");
    AUTO_FREE char *path = xstrdup(filter->start.data);
    buf_clear(&filter->start);
    AUTO_FREE char *authority = strf(strchr(flow->host, ':') ? "[%s]" : "%s", flow->host);
    buf_printf(&filter->start, "http://%s%s", authority, path);
    /* A proxy should go by the target alone, but the addresses of another Host were never checked. */
    http_drop_field(filter, "Host");
    strv_add(&filter->fields, "Host", authority);
    if (flow->proxy_login && filter->parser.method == HTTP_TRACE)
        return error_kind(error, "refused", "TRACE could show the proxy's password");
    http_drop_field(filter, "Proxy-Authorization");
    if (flow->proxy_login)
        strv_add(&filter->fields, "Proxy-Authorization", flow->proxy_login);
    return 0;
}

/* Port 443 is not taken at its word about the version, since not every server insists on it. */
static bool looks_like_tls(const Flow *flow, const Buf *data) {
    return data->data[0] >= SSL3_RT_CHANGE_CIPHER_SPEC && data->data[0] <= SSL3_RT_APPLICATION_DATA &&
           (flow->port == 443 || data->data[1] == SSL3_VERSION_MAJOR);
}

static bool looks_like_http(const Flow *flow, const Buf *data) {
    const char *mark = memmem(data->data, strcspn(data->data, "\n"), " HTTP/1.", 8);
    return flow->port == 80 || (mark && data->data[0] >= 'A' && data->data[0] <= 'Z');
}

/* On its own port neither protocol can slip by unread. Elsewhere any may be spoken, so the first bytes
 * decide. */
int inspect_relay(Flow *flow, int fd, Error **error) {
    AUTO_BUF Buf data = {0};
    /* A proxy leads anywhere, so it gets no byte unread. */
    Upgrades upgrades = flow->to_http_proxy ? UPGRADE_NONE
                        : flow->port == 80  ? UPGRADE_WEBSOCKET
                                            : UPGRADE_ANY;
    AUTO_FILTER HttpFilter filter = {.on_head = on_request, .context = flow, .upgrades = upgrades};
    http_filter_start(&filter, HTTP_REQUEST);
    bool open = read_more(fd, &data) == 0;
    bool tls = open && !flow->to_http_proxy && looks_like_tls(flow, &data);
    bool http = open && !tls && looks_like_http(flow, &data);
    if (tls && check_greeting(flow, fd, &data, error) < 0)
        return -1;
    for (Buf *out = http ? &filter.out : &data; open; open = read_more(fd, &data) == 0) {
        if (http && http_filter_feed(&filter, data.data, data.length, error) < 0)
            return -1;
        /* A server that has stopped reading may still have an answer on its way. */
        if (io_write_all(flow->upstream, out->data, out->length, -1) < 0)
            return 0;
        buf_consume(&filter.out, filter.out.length);
        buf_consume(&data, data.length);
    }
    shutdown(flow->upstream, SHUT_WR);
    return 0;
}
