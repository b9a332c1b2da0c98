/* Destinations as users write them: host, *.domain, address or range, each with an optional port. */
#pragma once

#include "daemon/net/address.h"
#include "proto/error.h"

enum { PORT_WEB = 0 /* 80 and 443 */, PORT_ANY = -1 };

typedef struct Rule {
    char *name; /* "host" or "*.domain" in lower case; NULL for a range */
    Address network;
    unsigned prefix;
    int port;
    bool deny;
} Rule;

#define AUTO_RULE __attribute__((cleanup(rule_clear)))

/* Takes a URL too, of which only the host and the port count. */
int rule_parse(const char *text, Rule *rule, Error **error);
/* The one spelling of a rule. */
char *rule_text(const Rule *rule);
/* host is a name in lower case, or an address. */
bool rule_matches_host(const Rule *rule, const char *host);
/* With PORT_ANY, whatever port the rule has. */
bool rule_matches(const Rule *rule, const char *host, int port);
void rule_clear(Rule *rule);

/* A name or an address in the spelling that rules match, or NULL if text is neither. */
char *host_normal(const char *text);
/* "host:port", with brackets around IPv6. */
char *host_with_port(const char *host, int port);

typedef struct Url {
    char *scheme;    /* NULL if there is none */
    char *login;     /* "user:password", still percent-encoded, or NULL */
    char *authority; /* host and port */
    char *path;
} Url;

#define AUTO_URL __attribute__((cleanup(url_clear)))
Url url_split(const char *text);
void url_clear(Url *url);
