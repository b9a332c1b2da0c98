/* Parses a stream of HTTP/1 messages and writes it anew, so that the receiver cannot find other messages in
 * it than we did. Heads may be changed on the way; bodies pass as they come. */
#pragma once

#include "daemon/net/mask.h"
#include "proto/error.h"

#include <http_parser.h>

typedef struct HttpFilter HttpFilter;

/* What may follow a request to change protocols. But for the first, text is still taken for HTTP, since the
 * server may have declined. */
typedef enum Upgrades { UPGRADE_ANY, UPGRADE_WEBSOCKET, UPGRADE_NONE } Upgrades;

struct HttpFilter {
    /* Sees each complete head, and may wait. Returns -1 to fail, or 1 if the message has no body after all.
     */
    int (*on_head)(HttpFilter *filter, Error **error);
    void *context;
    Mask *mask; /* optional */
    Upgrades upgrades;

    http_parser parser;
    Buf start;   /* a request's target, or a response's reason */
    Strv fields; /* name, value, name, value, ... */
    Buf out;     /* for the caller to send and consume */

    Buf token;
    bool in_value, chunked, upgraded, raw;
    Error **error;
};

#define AUTO_FILTER __attribute__((cleanup(http_filter_clear)))

/* Call once, after setting the first fields. */
void http_filter_start(HttpFilter *filter, enum http_parser_type type);
/* No bytes mean the end of the stream. */
int http_filter_feed(HttpFilter *filter, const char *bytes, size_t length, Error **error);
void http_filter_clear(HttpFilter *filter);

/* Removes every field of that name from the present head. */
void http_drop_field(HttpFilter *filter, const char *name);
/* Appends every host that the present request names, in normal form; one that is not valid becomes "?". */
void http_named_hosts(const HttpFilter *filter, Strv *hosts);
/* "Basic ..." for "user:password", and the reverse, which gives NULL for any other value. */
char *http_basic(const char *login);
char *http_basic_login(const char *value);
