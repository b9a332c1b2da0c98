/* The registries that the user's and the system's settings name. A project's settings are never read: the box
 * can write those. */
#include "daemon/net/net.h"

#include "daemon/base/paths.h"
#include "daemon/build/files.h"

#include <fnmatch.h>

typedef struct Tool {
    const char *preset;
    const char *variables[5];
    const char *files[7]; /* the strongest first; relative to the home folder, or with "+" to its .config */
    const char *keys[4];  /* patterns, in any letter case */
} Tool;

static const Tool tools[] = {
    /* Not npm_config_registry: `npm run` sets that from the project's .npmrc. */
    {"npm",
     {"NPM_CONFIG_REGISTRY"},
     {".npmrc", "/etc/npmrc", "/usr/etc/npmrc", "/usr/local/etc/npmrc"},
     {"registry", "@*:registry"}},
    {"pypi",
     {"PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL"},
     {"+pip/pip.conf", ".pip/pip.conf", "/etc/pip.conf", "/etc/xdg/pip/pip.conf", "+uv/uv.toml",
      "/etc/uv/uv.toml"},
     {"index[-_]url", "extra[-_]index[-_]url", "url"}},
    {"crates", {0}, {".cargo/config.toml", ".cargo/config"}, {"registry", "index"}},
    {"go", {"GOPROXY"}, {"+go/env"}, {"GOPROXY"}},
    {"rubygems", {0}, {".gemrc", "/etc/gemrc", ".bundle/config"}, {":sources", "BUNDLE_MIRROR__*"}},
    {"docker", {0}, {"+docker/daemon.json", "/etc/docker/daemon.json"}, {"registry-mirrors"}},
    {"nix", {0}, {"+nix/nix.conf", "/etc/nix/nix.conf"}, {"substituters", "extra-substituters"}},
};

void mirrors_variable_names(Strv *names) {
    for (size_t i = 0; i < COUNT(tools); i++)
        strv_add_array(names, tools[i].variables);
}

static void add_urls(const char *key, const char *value, Strv *pairs) {
    AUTO_FREE char *copy = xstrdup(value);
    for (char *rest = copy, *word; (word = strsep(&rest, " \t,|\"'")) && *word != '#' && *word != ';';) {
        AUTO_URL Url url = url_split(word);
        AUTO_RULE Rule rule = {0};
        if (!url.scheme || !(str_ends(url.scheme, "http") || str_ends(url.scheme, "https")) ||
            rule_parse(word, &rule, NULL) < 0)
            continue;
        strv_add(pairs, key);
        strv_take(pairs,
                  strf("%s://%s%.*s", url.scheme, url.authority, (int)strcspn(url.path, "?#"), url.path));
    }
}

static bool has_key(const Tool *tool, const char *key) {
    for (const char *const *pattern = tool->keys; key && *pattern; pattern++)
        if (fnmatch(*pattern, key, FNM_CASEFOLD) == 0)
            return true;
    return false;
}

/* The tools' formats agree on this much: "key = value" or "key: value", and further URLs on lines below. */
static void scan_lines(const Tool *tool, char *text, Strv *pairs) {
    AUTO_STRV Strv settings = {0};
    /* Text from a web page has no-break spaces, which these tools take for spaces. */
    for (char *at = text; (at = strstr(at, "\xc2\xa0"));)
        memset(at, ' ', 2);
    const char *key = NULL;
    for (char *line; (line = strsep(&text, "\n"));) {
        line += strspn(line, " \t-\"'");
        if (!*line || *line == '#' || *line == ';')
            continue;
        if (!str_after(line + strspn(line, "abcdefghijklmnopqrstuvwxyz+"), "://")) {
            size_t length = strcspn(line, "= \t");
            key = line;
            line += length + (line[length] != '\0');
            ((char *)key)[length - (length && key[length - 1] == ':')] = '\0';
            line += strspn(line, "= \t");
        }
        if (has_key(tool, key))
            strv_add(&settings, key, line);
    }
    /* A later line overrides an earlier one. */
    for (size_t i = settings.count; i; i -= 2)
        add_urls(settings.items[i - 2], settings.items[i - 1], pairs);
}

static void scan_file(const Tool *tool, const char *name, Strv *pairs) {
    const char *config = getenv("XDG_CONFIG_HOME");
    AUTO_FREE char *path = *name == '/'               ? xstrdup(name)
                           : *name != '+'             ? strf("%s/%s", paths.home, name)
                           : config && *config == '/' ? strf("%s/%s", config, name + 1)
                                                      : strf("%s/.config/%s", paths.home, name + 1);
    AUTO_BUF Buf text = {0};
    if (file_read_typed(path, MIB, &text, NULL) < 0 || !text.length)
        return;
    if (!str_ends(path, ".json")) {
        scan_lines(tool, text.data, pairs);
        return;
    }
    AUTO_JSON Json *settings = json_parse(text.data, text.length, NULL);
    AUTO_STRV Strv urls = {0};
    json_strv(settings, tool->keys[0], &urls);
    for (size_t i = 0; i < urls.count; i++)
        add_urls(tool->keys[0], urls.items[i], pairs);
}

void mirrors_find(const Net *net, const char *preset, Strv *pairs) {
    for (const Tool *tool = tools; tool < tools + COUNT(tools); tool++) {
        if (!streq(tool->preset, preset))
            continue;
        for (const char *const *name = tool->variables; *name; name++)
            if (host_variable(net, *name))
                add_urls(*name, host_variable(net, *name), pairs);
        for (const char *const *file = tool->files; *file; file++)
            scan_file(tool, *file, pairs);
    }
}
