/* Both directions of a connection to a host that has a secret. "|" parts the reads, and one that starts with
 * "<" is the server's. "$" is the placeholder from the box, and the value from the server. */
#include "tests/fuzz/fuzz.h"

#include "daemon/secrets/rewrite.h"
#include "daemon/secrets/secrets.h"

#define HOST "api.test"
#define VALUE "sk-7Qx/9+Lm2vT4pZ8c"

static int on_request(HttpFilter *request, UNUSED Error **error) {
    AUTO_STRV Strv hosts = {0};
    http_named_hosts(request, &hosts);
    CHECK(hosts.count);
    for (size_t i = 0; i < hosts.count; i++)
        CHECK(streq(hosts.items[i], HOST));
    ++*(size_t *)request->context;
    return 0;
}

/* A server finds no more requests than were checked, and each is for the secret's host. */
static void serve(const Buf *sent, size_t checked) {
    size_t found = 0;
    AUTO_FILTER HttpFilter server = {.on_head = on_request, .context = &found};
    http_filter_start(&server, HTTP_REQUEST);
    http_filter_feed(&server, buf_text(sent), sent->length, NULL);
    CHECK(found <= checked);
}

static void expand(const char *part, size_t size, const char *word, Buf *bytes) {
    for (const char *at = part; at < part + size; at++)
        buf_add(bytes, *at == '$' ? word : at, *at == '$' ? strlen(word) : 1);
}

static void run(char *input, size_t length) {
    AUTO_JSON Json *record = json_object_new_object();
    Box box = {.record = record};
    Json *secret = JSON_OBJECT("value", VALUE);
    json_set(secret, "hosts", JSON_ARRAY(HOST));
    json_set(json_ensure_object(box_section(&box, "secrets"), "values"), "KEY", secret);
    Net net = {.box = &box};
    Flow flow = {.net = &net, .host = HOST, .port = 443};
    AUTO_REWRITER Rewriter rewriter;
    rewriter_start(&rewriter, &flow);

    AUTO_FREE char *placeholder = secret_placeholder("KEY");
    AUTO_ERROR Error *error = NULL;
    size_t size, checked = 0;
    for (char *rest = input, *part; !error && (part = fuzz_part(&rest, input + length, '|', &size));) {
        /* A server cannot repeat what it has not been sent. */
        bool response = *part == '<' && checked;
        AUTO_BUF Buf bytes = {0};
        size = fuzz_unescape(part, size);
        expand(part + response, size - response, response ? VALUE : placeholder, &bytes);
        size_t waiting = rewriter.methods.length;
        HttpFilter *filter = response ? &rewriter.responses : &rewriter.requests;
        CHECK(!bytes.length || http_filter_feed(filter, bytes.data, bytes.length, &error) == 0 || error);
        checked += response ? 0 : rewriter.methods.length - waiting;
    }
    http_filter_feed(&rewriter.responses, "", 0, NULL);
    const Buf *seen = &rewriter.responses.out;
    CHECK(!memmem(buf_text(seen), seen->length, VALUE, strlen(VALUE)));
    CHECK(!error || !strstr(error->message, VALUE));
    serve(&rewriter.requests.out, checked);
}

FUZZ_TARGET(http_target) = {"http", run};
