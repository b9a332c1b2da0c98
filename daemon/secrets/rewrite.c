/* The box writes the request, and may try to make the server hand the value back. So a request names no other
 * host, the value goes into no field that servers repeat or store, and the response must be one in which the
 * value could be found and blotted out. */
#include "daemon/secrets/rewrite.h"

#include "daemon/secrets/secrets.h"

#include <fnmatch.h>

enum { MAX_SWAPS = 16 /* in one request */, MAX_UNANSWERED = 4096 };

static bool name_among(const char *name, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, name, FNM_CASEFOLD) != 0)
        patterns++;
    return *patterns;
}

/* No credential goes in these, and what does comes back: in lower case, in a log, or from another host. */
static bool keeps_placeholder(const char *name) {
    static const char *const patterns[] = {"Accept*",    "Access-Control-*",  "Connection",    "Content-*",
                                           "Expect",     "Idempotency-Key",   "If-*",          "Origin",
                                           "Range",      "Referer",           "*Request-Id",   "Trace*",
                                           "User-Agent", "Transfer-Encoding", "X-Forwarded-*", "X-*-Meta-*",
                                           NULL};
    return name_among(name, patterns);
}

static unsigned swap(char **text, const char *placeholder, const char *value) {
    AUTO_BUF Buf swapped = {0};
    unsigned count = 0;
    const char *rest = *text;
    for (const char *at; count <= MAX_SWAPS && (at = strstr(rest, placeholder)); count++) {
        buf_printf(&swapped, "%.*s%s", (int)(at - rest), rest, value);
        rest = at + strlen(placeholder);
    }
    char *whole = strf("%s%s", buf_text(&swapped), rest);
    free(*text);
    *text = whole;
    return count;
}

static int put_secret(Rewriter *rewriter, const char *name, unsigned *swaps, Error **error) {
    AUTO_ERROR Error *missing = NULL;
    AUTO_FREE char *placeholder = secret_placeholder(name);
    AUTO_FREE char *value = secret_value(rewriter->flow->net->box, name, &missing);
    if (value)
        mask_add(&rewriter->mask, value);
    const Strv *fields = &rewriter->requests.fields;
    for (size_t i = 0; i + 1 < fields->count; i += 2) {
        char **field = &fields->items[i + 1];
        AUTO_FREE char *login = http_basic_login(*field);
        char **text = login && strstr(login, placeholder) ? &login : field;
        if (!strstr(*text, placeholder) || keeps_placeholder(fields->items[i]))
            continue;
        if (!value)
            return error_move(error, &missing);
        if ((*swaps += swap(text, placeholder, value)) > MAX_SWAPS)
            return error_kind(error, "refused", "a request holds more than %d placeholders", MAX_SWAPS);
        if (text == &login) {
            free(*field);
            *field = http_basic(login);
        }
    }
    return 0;
}

static int check_request(const Rewriter *rewriter, Error **error) {
    const HttpFilter *request = &rewriter->requests;
    AUTO_STRV Strv hosts = {0};
    http_named_hosts(request, &hosts);
    if (!hosts.count)
        return error_kind(error, "refused", "its HTTP request names no host");
    for (size_t i = 0; i < hosts.count; i++)
        if (!streq(hosts.items[i], rewriter->flow->host))
            return error_kind(error, "refused", "its HTTP request names another host (%s)", hosts.items[i]);
    if (request->parser.method == HTTP_TRACE || request->parser.method == HTTP_CONNECT)
        return error_kind(error, "refused", "TRACE and CONNECT are not sent to a host that has a secret");
    if (rewriter->methods.length >= MAX_UNANSWERED)
        return error_kind(error, "refused", "more than %d requests await an answer", MAX_UNANSWERED);
    return 0;
}

static int on_request(HttpFilter *request, Error **error) {
    /* The first two can choose another site; the others ask for compression. */
    static const char *const dropped[] = {"Forwarded", "X-Forwarded-Host", "Accept-Encoding", "TE",
                                          "Sec-WebSocket-Extensions"};
    Rewriter *rewriter = request->context;
    if (check_request(rewriter, error) < 0)
        return -1;
    buf_add(&rewriter->methods, &(char){(char)request->parser.method}, 1);
    for (size_t i = 0; i < COUNT(dropped); i++)
        http_drop_field(request, dropped[i]);
    strv_add(&request->fields, "Accept-Encoding", "identity");
    AUTO_STRV Strv names = {0};
    secrets_for(rewriter->flow->net->box, rewriter->flow->host, rewriter->flow->port, &names);
    unsigned swaps = 0;
    for (size_t i = 0; i < names.count; i++)
        if (put_secret(rewriter, names.items[i], &swaps, error) < 0)
            return -1;
    return 0;
}

static bool is_compressed(const HttpFilter *response) {
    static const char *const names[] = {"Content-Encoding", "Transfer-Encoding", NULL};
    static const char *const codings[] = {"*gzip*", "*deflate*", "*compress*", "*br*", "*zstd*", NULL};
    for (size_t i = 0; i + 1 < response->fields.count; i += 2)
        if (name_among(response->fields.items[i], names) &&
            name_among(response->fields.items[i + 1], codings))
            return true;
    return false;
}

static int on_response(HttpFilter *response, Error **error) {
    Buf *methods = &((Rewriter *)response->context)->methods;
    unsigned status = response->parser.status_code;
    if (status < 200)
        return 1;
    bool to_head = methods->length && methods->data[0] == HTTP_HEAD;
    buf_consume(methods, methods->length != 0);
    if (to_head || status == 204 || status == 304)
        return 1;
    if (is_compressed(response))
        return error_kind(
            error, "refused",
            "the server compressed its response unasked, so a secret in it could not be hidden");
    return 0;
}

void rewriter_start(Rewriter *rewriter, const Flow *flow) {
    *rewriter =
        (Rewriter){.flow = flow,
                   .requests = {.on_head = on_request, .context = rewriter, .upgrades = UPGRADE_WEBSOCKET},
                   .responses = {.on_head = on_response, .context = rewriter, .mask = &rewriter->mask}};
    http_filter_start(&rewriter->requests, HTTP_REQUEST);
    http_filter_start(&rewriter->responses, HTTP_RESPONSE);
}

void rewriter_clear(Rewriter *rewriter) {
    http_filter_clear(&rewriter->requests);
    http_filter_clear(&rewriter->responses);
    mask_clear(&rewriter->mask);
    buf_clear(&rewriter->methods);
}
