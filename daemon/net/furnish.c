/* What a box needs so that its tools work as the host's do: the authorities that the host trusts, the box's
 * own if it has secrets, and the host's mirrors. A stamp in the box tells whether it has all that already. */
#include "daemon/net/net.h"

#include "daemon/base/paths.h"
#include "daemon/secrets/secrets.h"
#include "proto/text.h"

#include <fnmatch.h>

#define RUN_FOLDER "/run/agentbox"
#define SYSTEM_BUNDLE "/etc/ssl/certs/ca-certificates.crt"
#define SANDBOX_BUNDLE RUN_FOLDER "/ca-bundle.pem"

typedef struct Furniture {
    const char *folder;
    Buf certificates;
    Json *variables, *files;
} Furniture;

static void furniture_clear(Furniture *furniture) {
    buf_clear(&furniture->certificates);
    json_object_put(furniture->variables);
    json_object_put(furniture->files);
}

static bool guest_is(const Box *box, const char *kind) {
    return streq(json_str(box_manifest(box), "guest"), kind);
}

/* NixOS puts its own bundle back at each boot, so only Debian's stamp may last. */
static const char *folder_of(const Box *box) {
    return guest_is(box, "debian") ? "/etc/agentbox" : RUN_FOLDER;
}

char *net_stamp_path(const Box *box) {
    return strf("%s/net.stamp", folder_of(box));
}

static void add_file(Furniture *furniture, const char *path, const char *text, const char *mode) {
    json_append(furniture->files, JSON_OBJECT("path", path, "text", text, "mode", mode));
}

static int plan_trust(Net *net, Furniture *furniture, Error **error) {
    bool sandbox = guest_is(net->box, "host");
    const char *authority = secrets_authority(net->box);
    /* A sandbox sees the host's own bundle. */
    if (sandbox && !authority && !host_has_own_bundle(net)) {
        if (host_variable(net, "NODE_EXTRA_CA_CERTS"))
            json_set_str(furniture->variables, "NODE_EXTRA_CA_CERTS", host_system_bundle());
        return 0;
    }
    if (host_certificates(net, &furniture->certificates, error) < 0)
        return -1;
    buf_printf(&furniture->certificates, "%s", authority ? authority : "");
    /* These tools bring a bundle of their own, or in a sandbox cannot find ours. */
    static const char *const readers[] = {"SSL_CERT_FILE",     "NIX_SSL_CERT_FILE", "REQUESTS_CA_BUNDLE",
                                          "PIP_CERT",          "CURL_CA_BUNDLE",    "GIT_SSL_CAINFO",
                                          "CARGO_HTTP_CAINFO", "DENO_CERT",         "AWS_CA_BUNDLE"};
    for (size_t i = 0; i < COUNT(readers); i++)
        json_set_str(furniture->variables, readers[i], sandbox ? SANDBOX_BUNDLE : SYSTEM_BUNDLE);
    AUTO_FREE char *extra = strf("%s/extra-ca.pem", furniture->folder);
    json_set_str(furniture->variables, "NODE_EXTRA_CA_CERTS", extra);
    /* With GnuTLS, wget reads none of those variables. */
    if (sandbox) {
        add_file(furniture, RUN_FOLDER "/wgetrc", "ca_certificate = " SANDBOX_BUNDLE "\n", "0644");
        json_set_str(furniture->variables, "SYSTEM_WGETRC", RUN_FOLDER "/wgetrc");
    }
    if (guest_is(net->box, "debian"))
        add_file(furniture, "/etc/ca-certificates/update.d/agentbox",
                 "#!/bin/sh\n# update-ca-certificates has just made the bundle anew.\n"
                 "grep -q \"agentbox's certificates\" " SYSTEM_BUNDLE " ||\n"
                 "    cat /etc/agentbox/extra-ca.pem >>" SYSTEM_BUNDLE "\n",
                 "0755");
    return 0;
}

static void plan_pip(const Net *net, Json *variables) {
    AUTO_STRV Strv pairs = {0};
    mirrors_find(net, "pypi", &pairs);
    for (size_t i = 0; i < pairs.count; i += 2) {
        if (!streq(pairs.items[i], "PIP_INDEX_URL") &&
            fnmatch("index[-_]url", pairs.items[i], FNM_CASEFOLD) != 0)
            continue;
        json_set_str(variables, "PIP_INDEX_URL", pairs.items[i + 1]);
        /* Else pip ignores an index that has no TLS. */
        AUTO_URL Url url = url_split(pairs.items[i + 1]);
        if (strcasecmp(url.scheme, "http") == 0)
            json_set_str(variables, "PIP_TRUSTED_HOST", url.authority);
        return;
    }
}

static void plan_mirrors(const Net *net, Furniture *furniture) {
    AUTO_STRV Strv npm = {0}, go = {0};
    plan_pip(net, furniture->variables);
    mirrors_find(net, "go", &go);
    mirrors_find(net, "npm", &npm);
    if (go.count)
        json_set_str(furniture->variables, "GOPROXY", go.items[1]);
    if (!npm.count)
        return;
    /* As npm's weakest file, so that a project's own .npmrc still wins. In it, the last line does. */
    AUTO_BUF Buf npmrc = {0};
    for (size_t i = npm.count; i; i -= 2)
        buf_printf(&npmrc, "%s=%s\n", npm.items[i - 2][0] == '@' ? npm.items[i - 2] : "registry",
                   npm.items[i - 1]);
    AUTO_FREE char *path = strf("%s/npmrc", furniture->folder);
    add_file(furniture, path, buf_text(&npmrc), "0644");
    json_set_str(furniture->variables, "NPM_CONFIG_GLOBALCONFIG", path);
}

/* For logins over SSH, which do not pass through the daemon's exec. */
static void plan_profile(Box *box, Furniture *furniture) {
    AUTO_JSON Json *variables = json_object_new_object();
    net_variables(box, furniture->variables, variables);
    AUTO_BUF Buf script = {0};
    json_object_object_foreach (variables, name, value) {
        AUTO_FREE char *word = text_shell_word(json_str(value, NULL));
        buf_printf(&script, "export %s=%s\n", name, word);
    }
    add_file(furniture, "/etc/profile.d/agentbox-net.sh", buf_text(&script), "0644");
}

static int deliver(Box *box, Furniture *furniture, const char *stamp, Error **error) {
    AUTO_JSON Json *trust =
        JSON_OBJECT("op", "trust", "bundle", guest_is(box, "host") ? SANDBOX_BUNDLE : SYSTEM_BUNDLE, "extra",
                    json_str(furniture->variables, "NODE_EXTRA_CA_CERTS"));
    Exchange exchange = {.input = furniture->certificates.data,
                         .input_length = furniture->certificates.length};
    if (exchange.input_length && link_call(box->link, trust, &exchange, error) < 0)
        return -1;
    AUTO_FREE char *stamp_path = net_stamp_path(box);
    add_file(furniture, stamp_path, stamp, "0644");
    AUTO_JSON Json *files = JSON_OBJECT("op", "system.files");
    json_set(files, "files", json_object_get(furniture->files));
    return link_call(box->link, files, NULL, error);
}

static int furnish(Net *net, Error **error) {
    Box *box = net->box;
    __attribute__((cleanup(furniture_clear))) Furniture furniture = {
        .folder = folder_of(box), .variables = json_object_new_object(), .files = json_object_new_array()};
    if (plan_trust(net, &furniture, error) < 0)
        return -1;
    plan_mirrors(net, &furniture);
    if (!guest_is(box, "host"))
        plan_profile(box, &furniture);
    json_object_put(net->box_variables);
    net->box_variables = json_object_get(furniture.variables);
    if (!furniture.certificates.length && !json_count(furniture.files))
        return 0;

    AUTO_FREE char *all = strf("%s%s", buf_text(&furniture.certificates), json_text(furniture.files));
    AUTO_FREE char *stamp = sha256_hex(all, strlen(all));
    AUTO_ERROR Error *cause = NULL;
    if (streq(stamp, net->guest_stamp))
        return 0;
    free(TAKE(net->guest_stamp));
    if (deliver(box, &furniture, stamp, &cause) == 0)
        net->guest_stamp = TAKE(stamp);
    else if (cause->kind)
        return error_move(error, &cause);
    else /* A box with a full disk must still start, or nobody could empty it. */
        progress_notice(&box->progress, "The box's certificates are not up to date: %s", cause->message);
    return 0;
}

int net_furnish(Net *net, Error **error) {
    if (task_lock(&net->guest_lock, error) < 0)
        return -1;
    int status = furnish(net, error);
    task_unlock(&net->guest_lock);
    return status;
}

void net_variables(Box *box, Json *planned, Json *variables) {
    json_object_object_foreach (planned, name, value)
        if (!json_get(box_setting(box, "environment.variables"), name))
            json_set(variables, name, json_object_get(value));
    secrets_variables(box, variables);
}
