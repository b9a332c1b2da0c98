#include "daemon/net/http.h"

#include "daemon/base/base64.h"
#include "daemon/net/rule.h"

enum { MAX_FIELDS = 256 };

static void end_token(HttpFilter *filter) {
    strv_add(&filter->fields, buf_text(&filter->token));
    buf_consume(&filter->token, filter->token.length);
    filter->in_value = !filter->in_value;
}

static int on_start(http_parser *parser, const char *bytes, size_t length) {
    buf_add(&((HttpFilter *)parser->data)->start, bytes, length);
    return 0;
}

static int add_to_token(HttpFilter *filter, bool value, const char *bytes, size_t length) {
    if (filter->in_value != value)
        end_token(filter);
    buf_add(&filter->token, bytes, length);
    if (filter->fields.count / 2 < MAX_FIELDS)
        return 0;
    return error_kind(filter->error, "refused", "an HTTP head has more than %d fields", MAX_FIELDS);
}

static int on_name(http_parser *parser, const char *bytes, size_t length) {
    /* The parser lets spaces pass, and servers differ on what "Content-Length : 1" means. */
    if (parser->type == HTTP_REQUEST && memchr(bytes, ' ', length))
        return -1;
    return add_to_token(parser->data, false, bytes, length);
}

static int on_value(http_parser *parser, const char *bytes, size_t length) {
    return add_to_token(parser->data, true, bytes, length);
}

/* Writes the fields and the empty line, and masks all since `from`. */
static void write_fields(HttpFilter *filter, size_t from) {
    for (size_t i = 0; i + 1 < filter->fields.count; i += 2)
        buf_printf(&filter->out, "%s: %s\r\n", filter->fields.items[i], filter->fields.items[i + 1]);
    buf_add(&filter->out, "\r\n", 2);
    strv_clear(&filter->fields);
    if (filter->mask)
        mask_in_place(filter->mask, filter->out.data + from, filter->out.length - from);
}

static void drop_other_upgrades(HttpFilter *filter) {
    bool other = filter->upgrades == UPGRADE_NONE;
    for (size_t i = 0; filter->upgrades == UPGRADE_WEBSOCKET && i + 1 < filter->fields.count; i += 2)
        other |= strcasecmp(filter->fields.items[i], "Upgrade") == 0 &&
                 strcasecmp(filter->fields.items[i + 1], "websocket") != 0;
    if (other)
        http_drop_field(filter, "Upgrade");
}

static int on_head(http_parser *parser) {
    HttpFilter *filter = parser->data;
    if (filter->in_value)
        end_token(filter);
    drop_other_upgrades(filter);
    int status = filter->on_head(filter, filter->error);
    if (status < 0)
        return -1;
    size_t from = filter->out.length;
    if (parser->type == HTTP_REQUEST)
        buf_printf(&filter->out, "%s %s HTTP/%u.%u\r\n", http_method_str(parser->method),
                   buf_text(&filter->start), parser->http_major, parser->http_minor);
    else
        buf_printf(&filter->out, "HTTP/%u.%u %03u %s\r\n", parser->http_major, parser->http_minor,
                   parser->status_code, buf_text(&filter->start));
    buf_clear(&filter->start);
    write_fields(filter, from);
    filter->chunked = !status && parser->flags & F_CHUNKED;
    return status;
}

static void write_body(HttpFilter *filter, const char *bytes, size_t length, bool last) {
    AUTO_BUF Buf masked = {0};
    if (filter->mask) {
        mask_feed(filter->mask, bytes, length, last, &masked);
        bytes = masked.data;
        length = masked.length;
    }
    if (length && filter->chunked)
        buf_printf(&filter->out, "%zx\r\n", length);
    buf_add(&filter->out, bytes, length);
    if (length && filter->chunked)
        buf_add(&filter->out, "\r\n", 2);
}

static int on_body(http_parser *parser, const char *bytes, size_t length) {
    write_body(parser->data, bytes, length, false);
    return 0;
}

static int on_end(http_parser *parser) {
    HttpFilter *filter = parser->data;
    write_body(filter, "", 0, true);
    if (filter->in_value)
        end_token(filter);
    if (filter->chunked) {
        buf_printf(&filter->out, "0\r\n");
        write_fields(filter, filter->out.length);
    }
    filter->chunked = false;
    filter->upgraded = parser->upgrade;
    return 0;
}

void http_filter_start(HttpFilter *filter, enum http_parser_type type) {
    http_parser_init(&filter->parser, type);
    filter->parser.data = filter;
}

/* Data or a control frame, last or not, perhaps compressed. No server takes these bytes for white space. */
static bool starts_websocket_frame(char byte) {
    static const unsigned char known[] = {0x01, 0x02, 0x81, 0x82, 0xc1, 0xc2, 0x88, 0x89, 0x8a};
    return memchr(known, byte, sizeof(known));
}

int http_filter_feed(HttpFilter *filter, const char *bytes, size_t length, Error **error) {
    static const http_parser_settings settings = {.on_url = on_start,
                                                  .on_status = on_start,
                                                  .on_header_field = on_name,
                                                  .on_header_value = on_value,
                                                  .on_headers_complete = on_head,
                                                  .on_body = on_body,
                                                  .on_message_complete = on_end};
    filter->error = error;
    do {
        if (filter->upgraded && length) {
            filter->raw = filter->upgrades == UPGRADE_ANY ||
                          (filter->upgrades == UPGRADE_WEBSOCKET && starts_websocket_frame(*bytes));
            filter->upgraded = false;
        }
        if (filter->raw) {
            write_body(filter, bytes, length, !length);
            return 0;
        }
        size_t used = http_parser_execute(&filter->parser, &settings, bytes, length);
        if (filter->parser.http_errno)
            return error_kind(error, "refused", "the %s is not valid HTTP/1 (%s)",
                              filter->parser.type == HTTP_REQUEST ? "request" : "response",
                              http_errno_description(filter->parser.http_errno));
        bytes += used;
        length -= used;
    } while (length);
    return 0;
}

void http_filter_clear(HttpFilter *filter) {
    buf_clear(&filter->start);
    strv_clear(&filter->fields);
    buf_clear(&filter->out);
    buf_clear(&filter->token);
}

void http_drop_field(HttpFilter *filter, const char *name) {
    Strv kept = {0};
    for (size_t i = 0; i + 1 < filter->fields.count; i += 2)
        if (strcasecmp(filter->fields.items[i], name) != 0)
            strv_add(&kept, filter->fields.items[i], filter->fields.items[i + 1]);
    strv_clear(&filter->fields);
    filter->fields = kept;
}

static void add_host(const char *authority, Strv *hosts) {
    AUTO_RULE Rule rule = {0};
    AUTO_FREE char *text = xstrndup(authority, strcspn(authority, " \t"));
    const char *rest = authority + strlen(text);
    if (rest[strspn(rest, " \t")] || strpbrk(text, "/@*") || rule_parse(text, &rule, NULL) < 0)
        strv_add(hosts, "?");
    else
        strv_take(hosts, rule.name ? TAKE(rule.name) : address_text(&rule.network));
}

void http_named_hosts(const HttpFilter *filter, Strv *hosts) {
    const char *target = buf_text(&filter->start);
    if (*target != '/' && !streq(target, "*")) {
        AUTO_URL Url url = url_split(target);
        add_host(url.login ? "" : url.authority, hosts);
    }
    for (size_t i = 0; i + 1 < filter->fields.count; i += 2)
        if (strcasecmp(filter->fields.items[i], "Host") == 0)
            add_host(filter->fields.items[i + 1], hosts);
}

char *http_basic(const char *login) {
    AUTO_BUF Buf text = {0};
    base64_encode(login, strlen(login), &text);
    return strf("Basic %s", buf_text(&text));
}

char *http_basic_login(const char *value) {
    AUTO_BUF Buf login = {0};
    bool basic = strncasecmp(value, "Basic ", 6) == 0 && base64_decode(value + 6, &login) == 0;
    return basic ? xstrdup(buf_text(&login)) : NULL;
}
