/* What a box sends first on a connection to good.test: a TLS greeting, or plain HTTP. The first letter of the
 * input chooses the way; "|" parts the writes. A server must never be asked for another name. */
#include "tests/fuzz/fuzz.h"

#include "daemon/base/io.h"
#include "daemon/net/http.h"
#include "daemon/net/net.h"

#include <openssl/ssl.h>

static bool is_good(const char *name) {
    return strcasecmp(name, "good.test") == 0 || strcasecmp(name, "good.test.") == 0;
}

static int on_name(SSL *tls, UNUSED int *alert, UNUSED void *argument) {
    const char *name = SSL_get_servername(tls, TLSEXT_NAMETYPE_host_name);
    CHECK(!name || is_good(name));
    return SSL_TLSEXT_ERR_ALERT_FATAL;
}

static void serve_tls(const Buf *passed) {
    static SSL_CTX *context;
    if (!context && (context = SSL_CTX_new(TLS_server_method())))
        SSL_CTX_set_tlsext_servername_callback(context, on_name);
    SSL *tls = SSL_new(context);
    SSL_set_bio(tls, BIO_new_mem_buf(passed->data, (int)passed->length), BIO_new(BIO_s_null()));
    SSL_accept(tls);
    SSL_free(tls);
}

static int on_proxy_request(HttpFilter *request, UNUSED Error **error) {
    CHECK(str_after(buf_text(&request->start), "http://good.test/"));
    return 0;
}

static void serve_proxy(const Buf *passed) {
    AUTO_FILTER HttpFilter proxy = {.on_head = on_proxy_request};
    http_filter_start(&proxy, HTTP_REQUEST);
    http_filter_feed(&proxy, passed->data, passed->length, NULL);
    CHECK(!proxy.raw);
}

static void run(char *input, size_t length) {
    int box[2], server[2];
    if (!length)
        return;
    CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, box) == 0 &&
          io_socketpair(server, NULL) == 0);
    AUTO_CLOSE int sender = box[0], ours = box[1], upstream = server[0], receiver = server[1];
    size_t size;
    for (char *rest = input + 1, *part; (part = fuzz_part(&rest, input + length, '|', &size));)
        send(sender, part, fuzz_unescape(part, size), 0);
    fd_close(&sender);

    __attribute__((cleanup(policy_free))) Policy *policy = xalloc(sizeof(Policy));
    CHECK(policy_add(policy, "good.test:*", false, NULL) == 0);
    Net net = {.policy = policy};
    Flow flow = {.net = &net, .host = "good.test", .upstream = upstream, .to_http_proxy = *input == 'p'};
    flow.port = *input == 'h' || *input == 'p' ? 80 : *input == 'o' ? 8080 : 443;
    AUTO_ERROR Error *error = NULL;
    CHECK(inspect_relay(&flow, ours, &error) == 0 || streq(error->kind, "refused"));
    for (const char *at = error ? error->message : ""; *at; at++)
        CHECK(*at >= ' ' && *at <= '~');

    AUTO_BUF Buf passed = {0};
    fuzz_drain(receiver, &passed);
    if (passed.length && flow.port == 443)
        serve_tls(&passed);
    if (passed.length && flow.to_http_proxy)
        serve_proxy(&passed);
}

FUZZ_TARGET(hello_target) = {"hello", run};
