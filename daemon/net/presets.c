/* Named sets of destinations. For apt and npm the tools themselves say where their registries are. */
#include "daemon/net/net.h"

#include "daemon/base/paths.h"
#include "daemon/base/process.h"
#include "proto/file.h"

enum { ASK_TIMEOUT_MS = 60000, REMEMBER_MS = 600000 };

typedef struct Preset {
    const char *name;
    const char *hosts[12];
    const char *question[6]; /* a command that prints registries */
} Preset;

#define GITHUB_FILES "github.com", "api.github.com", "codeload.github.com"

static const Preset presets[] = {
    {"apt", {0}, {"apt-get", "indextargets", "--format", "$(REPO_URI)"}},
    {"crates", {"crates.io", "index.crates.io", "static.crates.io", "static.rust-lang.org"}},
    {"docker",
     {"registry-1.docker.io", "auth.docker.io", "index.docker.io", "production.cloudflare.docker.com",
      "production.cloudfront.docker.com",
      "docker-images-prod.6aa30f8b08e16409b46e0173d6de2f56.r2.cloudflarestorage.com", "ghcr.io",
      "pkg-containers.githubusercontent.com"}},
    {"github",
     {GITHUB_FILES, "github.com:22", "ssh.github.com", "uploads.github.com", "*.githubusercontent.com"}},
    {"go", {"proxy.golang.org", "sum.golang.org"}},
    {"nix", {"cache.nixos.org", "channels.nixos.org", "releases.nixos.org", "tarballs.nixos.org"}},
    {"npm", {0}, {"npm", "config", "get", "registry"}},
    {"pypi", {"pypi.org", "files.pythonhosted.org"}},
    {"rubygems", {"rubygems.org", "index.rubygems.org"}},
};

static struct {
    Strv urls;
    int64_t when_ms;
} answers[COUNT(presets)];

bool preset_like(const char *text) {
    return *text && !text[strcspn(text, ".:/*")];
}

static Json *agents(void) {
    static Json *table;
    AUTO_FREE char *path = table ? NULL : strf("%s/nix/agents.json", paths.data);
    return table ? table : (table = json_load(path, NULL));
}

static void add_url_lines(const char *text, Strv *urls) {
    AUTO_FREE char *copy = xstrdup(text);
    for (char *rest = copy, *line; (line = strsep(&rest, "\n"));) {
        AUTO_RULE Rule rule = {0};
        if (!str_after(line, "http") || !strstr(line, "://") || rule_parse(line, &rule, NULL) < 0)
            continue;
        AUTO_FREE char *destination = rule_text(&rule);
        if (!strv_has(urls, destination))
            strv_add(urls, destination);
    }
}

/* In /, so that no project has a say. A tool that is absent names nothing. */
static void ask_host(const Preset *preset) {
    AUTO_BUF Buf output = {0};
    Command command = {.argv = preset->question,
                       .env = ARGV("npm_config_registry", "npm_config_update_notifier=false"),
                       .cwd = "/",
                       .output = &output,
                       .timeout_ms = ASK_TIMEOUT_MS};
    command_run(&command, NULL);
    if (task_cancelled())
        return;
    strv_clear(&answers[preset - presets].urls);
    add_url_lines(buf_text(&output), &answers[preset - presets].urls);
    answers[preset - presets].when_ms = now_ms();
}

static bool box_has_package(Box *box, const char *name) {
    AUTO_STRV Strv names = {0};
    json_strv(box_manifest(box), "debian.packages", &names);
    json_strv(box_manifest(box), "debian.npm", &names);
    json_strv(box_setting(box, "packages.extra"), NULL, &names);
    return strv_has(&names, name);
}

static void ask_box(Box *box, const char *program, Strv *urls) {
    AUTO_JSON Json *request = exec_request(box, true);
    json_set(request, "argv", JSON_ARRAY(program, "config", "get", "registry"));
    AUTO_BUF Buf output = {0};
    link_call(box->link, request, &(Exchange){.output = &output, .output_limit = 4 * KIB}, NULL);
    add_url_lines(buf_text(&output), urls);
}

/* A host need not have the tools that its boxes use. */
void presets_ask_new_box(Net *net) {
    AUTO_STRV Strv urls = {0};
    AUTO_FREE char *npm = program_find("npm");
    if (!npm)
        ask_box(net->box, "npm", &urls);
    if (box_has_package(net->box, "yarn"))
        ask_box(net->box, "yarn", &urls);
    Json *stored = json_ensure_array(box_disk(net->box), "npmRegistries");
    for (size_t i = 0; i < urls.count; i++)
        json_append(stored, json_object_new_string(urls.items[i]));
}

static void expand(Net *net, const Preset *preset, bool ask_tools, Strv *destinations, bool *lacking) {
    strv_add_array(destinations, preset->hosts);
    AUTO_STRV Strv mirrors = {0};
    mirrors_find(net, preset->name, &mirrors);
    bool settled = !preset->question[0];
    for (size_t i = 0; i < mirrors.count; i += 2) {
        strv_add(destinations, mirrors.items[i + 1]);
        settled |= mirrors.items[i][0] != '@';
    }
    if (streq(preset->name, "npm"))
        json_strv(box_disk(net->box), "npmRegistries", destinations);
    if (streq(preset->name, "apt") && json_get(box_disk(net->box), "mirrors")) {
        json_strv(box_disk(net->box), "mirrors", destinations);
        settled = true;
    }
    if (settled)
        return;
    int64_t asked = answers[preset - presets].when_ms;
    if (!asked || now_ms() - asked > REMEMBER_MS) {
        *lacking |= !ask_tools;
        if (ask_tools)
            ask_host(preset);
    }
    const Strv *urls = &answers[preset - presets].urls;
    for (size_t i = 0; i < urls->count; i++)
        strv_add(destinations, urls->items[i]);
}

int preset_expand(Net *net, const char *name, bool ask_tools, Strv *destinations, bool *lacking,
                  Error **error) {
    AUTO_STRV Strv names = {0};
    for (const Preset *preset = presets; preset < presets + COUNT(presets); preset++) {
        strv_add(&names, preset->name);
        if (strcasecmp(preset->name, name) == 0) {
            expand(net, preset, ask_tools, destinations, lacking);
            return 0;
        }
    }
    if (!agents())
        return error_set(error, "cannot read %s/nix/agents.json; install agentbox again", paths.data);
    json_object_object_foreach (agents(), agent, facts) {
        strv_add(&names, agent);
        if (strcasecmp(agent, name) == 0) {
            json_strv(facts, "hosts", destinations);
            return 0;
        }
    }
    AUTO_FREE char *known = strv_join(&names, ", ");
    return error_set(error,
                     "\"%.100s\" is no preset (%s); for a host of that name, add a port or a final dot", name,
                     known);
}
