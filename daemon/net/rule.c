#include "daemon/net/rule.h"

#include <ctype.h>

#define DIGITS "0123456789"
enum { MAX_NAME = 253, MAX_LABEL = 63 };

Url url_split(const char *text) {
    Url url = {0};
    const char *mark = strstr(text, "://");
    if (mark) {
        url.scheme = xstrndup(text, (size_t)(mark - text));
        text = mark + 3;
    }
    const char *path = text + strcspn(text, "/?#"), *at = memrchr(text, '@', (size_t)(path - text));
    if (at) {
        url.login = xstrndup(text, (size_t)(at - text));
        text = at + 1;
    }
    url.authority = xstrndup(text, (size_t)(path - text));
    url.path = xstrdup(path);
    return url;
}

void url_clear(Url *url) {
    free(url->scheme);
    free(url->login);
    free(url->authority);
    free(url->path);
}

char *host_normal(const char *text) {
    Address address;
    if (address_parse(text, &address))
        return address_text(&address);
    size_t length = strlen(text) - str_ends(text, ".");
    if (length > MAX_NAME)
        return NULL;
    AUTO_FREE char *name = xstrndup(text, length);
    for (char *at = name; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    for (const char *label = name;; label++) {
        size_t size = strspn(label, "abcdefghijklmnopqrstuvwxyz" DIGITS "-_");
        /* A resolver would read "127.1" as an address, and a shell command "-x" as an option. */
        if (!size || size > MAX_LABEL || *name == '-' || !label[strspn(label, DIGITS)])
            return NULL;
        label += size;
        if (*label != '.')
            return *label ? NULL : TAKE(name);
    }
}

char *host_with_port(const char *host, int port) {
    return strf(strchr(host, ':') ? "[%s]:%d" : "%s:%d", host, port);
}

static int number_in(const char *text, int least, int most) {
    long number = *text && !text[strspn(text, DIGITS)] ? strtol(text, NULL, 10) : -1;
    return number < least || number > most ? -1 : (int)number;
}

/* Cuts the port off text and returns the host. */
static char *cut_port(char *text, const char **port) {
    char *close = *text == '[' ? strchr(text, ']') : NULL, *colon = strchr(close ? close : text, ':');
    if (close && close[1] && colon != close + 1)
        return text;
    if (colon && (close || !strchr(colon + 1, ':'))) {
        *colon = '\0';
        *port = colon + 1;
    }
    if (close)
        *close = '\0';
    return text + (close != NULL);
}

/* Returns what is wrong, or NULL. */
static const char *parse(char *text, Rule *rule) {
    const char *port = NULL;
    char *bits = cut_port(text, &port), *host = strsep(&bits, "/");
    if (streq(port, "*"))
        rule->port = PORT_ANY;
    else if (port && (rule->port = number_in(port, 1, 65535)) < 0)
        return "a port is a number from 1 to 65535, or *";
    if (address_parse(host, &rule->network)) {
        int width = strchr(host, ':') ? 128 : 32, prefix = bits ? number_in(bits, 0, width) : width;
        rule->prefix = (unsigned)(128 - width + prefix);
        return prefix < 0 ? "the length of the range is not valid" : NULL;
    }
    if (streq(host, "*"))
        return "for every public address, set networking.mode to \"open\"";
    const char *domain = str_after(host, "*.");
    AUTO_FREE char *name = host_normal(domain ? domain : host);
    if (!name || bits || (domain && address_parse(name, &rule->network)))
        return "write host, *.domain, host:port, an address or a range (names in ASCII, without a path)";
    rule->name = strf("%s%s", domain ? "*." : "", name);
    return NULL;
}

static int scheme_port(const char *scheme) {
    return strcasestr(scheme, "ssh") ? 22 : strcasecmp(scheme, "git") == 0 ? 9418 : PORT_WEB;
}

int rule_parse(const char *text, Rule *rule, Error **error) {
    AUTO_URL Url url = url_split(text);
    const char *shown = url.scheme || url.login ? url.authority : text;
    AUTO_FREE char *copy = xstrdup(shown);
    Rule parsed = {.port = url.scheme ? scheme_port(url.scheme) : PORT_WEB};
    const char *fault = parse(copy, &parsed);
    if (fault)
        return error_set(error, "\"%.300s\" is not a destination: %s", shown, fault);
    *rule = parsed;
    return 0;
}

char *rule_text(const Rule *rule) {
    AUTO_FREE char *base = rule->name ? xstrdup(rule->name) : address_text(&rule->network);
    bool six = strchr(base, ':');
    AUTO_FREE char *host = rule->name || rule->prefix == 128
                               ? xstrdup(base)
                               : strf("%s/%u", base, rule->prefix - (six ? 0 : 96));
    if (rule->port == PORT_ANY)
        return strf(six ? "[%s]:*" : "%s:*", host);
    if (rule->port != PORT_WEB)
        return host_with_port(host, rule->port);
    /* A plain word would name a preset. */
    return strf("%s%s", host, strpbrk(host, ".:") ? "" : ".");
}

bool rule_matches_host(const Rule *rule, const char *host) {
    Address address;
    if (!rule->name)
        return address_parse(host, &address) && address_within(&address, &rule->network, rule->prefix);
    return rule->name[0] == '*' ? str_ends(host, rule->name + 1) : streq(host, rule->name);
}

bool rule_matches(const Rule *rule, const char *host, int port) {
    bool web = port == 80 || port == 443;
    return (rule->port == PORT_ANY || port == PORT_ANY ||
            (rule->port == PORT_WEB ? web : rule->port == port)) &&
           rule_matches_host(rule, host);
}

void rule_clear(Rule *rule) {
    free(TAKE(rule->name));
}
