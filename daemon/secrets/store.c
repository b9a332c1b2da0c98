/* Which secrets a box has, and where their values are. Those of `secret set` lie in box_section("secrets")
 * ["values"], which no snapshot holds; those of the config are read from the host each time and never stored.
 */
#include "daemon/secrets/secrets.h"

#include "daemon/base/paths.h"
#include "proto/file.h"

#include <ctype.h>
#include <sys/stat.h>

enum { MAX_VALUE = 8 * KIB, MAX_SECRETS = 256, MAX_HOSTS = 64, MAX_NAME = 128 };

static Json *stored(Box *box) {
    return json_ensure_object(box_section(box, "secrets"), "values");
}

/* By name. One that was set by command hides the config's. */
static Json *all_secrets(Box *box) {
    Json *all = json_object_new_object(), *configured = json_get_object(box_setting(box, "secrets"), NULL);
    if (configured)
        json_merge(all, configured);
    json_merge(all, stored(box));
    return all;
}

/* Not a secret, and the same everywhere, so it stays valid in a fork and when the value changes. */
char *secret_placeholder(const char *name) {
    AUTO_FREE char *hash = sha256_hex(name, strlen(name));
    return strf("agentbox-placeholder-%s-%.12s", name, hash);
}

void secrets_variables(Box *box, Json *variables) {
    AUTO_JSON Json *all = all_secrets(box);
    json_object_object_foreach (all, name, secret) {
        AUTO_FREE char *placeholder = secret ? secret_placeholder(name) : NULL;
        json_set_str(variables, name, placeholder);
    }
}

void secrets_hosts(Box *box, Strv *destinations) {
    AUTO_JSON Json *all = all_secrets(box);
    json_object_object_foreach (all, name, secret)
        if (*name)
            json_strv(secret, "hosts", destinations);
}

void secrets_for(Box *box, const char *host, int port, Strv *names) {
    AUTO_JSON Json *all = all_secrets(box);
    json_object_object_foreach (all, name, secret)
        JSON_FOREACH (item, json_get(secret, "hosts")) {
            AUTO_RULE Rule rule = {0};
            if (port != 80 && rule_parse(json_object_get_string(item), &rule, NULL) == 0 &&
                rule_matches(&rule, host, port) && !strv_has(names, name))
                strv_add(names, name);
        }
}

bool secrets_cover(Box *box, const char *host, int port) {
    AUTO_STRV Strv names = {0};
    secrets_for(box, host, port, &names);
    return names.count;
}

/* Without the byte order mark and the white space that editors and `echo` add. */
static char *clean_value(const char *bytes, size_t length, Error **error) {
    const char *end = bytes + length;
    bytes += length >= 3 && memcmp(bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    while (bytes < end && isspace((unsigned char)*bytes))
        bytes++;
    while (bytes < end && isspace((unsigned char)end[-1]))
        end--;
    const char *at = bytes;
    while (at < end && !iscntrl((unsigned char)*at))
        at++;
    if (bytes == end)
        error_set(error, "the value is empty");
    else if (end - bytes > MAX_VALUE)
        error_kind(error, "limit", "the value is longer than the limit of %d bytes", MAX_VALUE);
    else if (at < end)
        error_set(error, "the value must be one line of UTF-8 text, since it goes into an HTTP header");
    else
        return xstrndup(bytes, (size_t)(end - bytes));
    return NULL;
}

typedef struct FileSource {
    char *path;
    Strv shown; /* host paths that the box gets to see */
    Buf content;
} FileSource;

static int read_source(void *argument, Error **error) {
    FileSource *source = argument;
    AUTO_FREE char *real = realpath(source->path, NULL);
    struct stat status;
    if (!real || stat(real, &status) < 0)
        return error_errno(error, "cannot read %s", source->path);
    if (!S_ISREG(status.st_mode))
        return error_set(error, "%s is not a plain file", source->path);
    for (size_t i = 0; i < source->shown.count; i++) {
        AUTO_FREE char *shown = realpath(source->shown.items[i], NULL);
        if (shown && (path_below(real, shown) || path_below(source->path, shown)))
            return error_set(error, "%s lies in %s, which the box can read; move it out", source->path,
                             shown);
    }
    return file_read(real, 2 * MAX_VALUE, &source->content, error);
}

static char *host_path(const char *base, const char *typed) {
    const char *in_home = streq(typed, "~") ? "" : str_after(typed, "~/");
    return *typed == '/' ? xstrdup(typed) : strf("%s/%s", in_home ? paths.home : base, in_home ?: typed);
}

static char *file_value(Box *box, const char *file, Error **error) {
    AUTO_FREE char *path = host_path(paths.home, file);
    AUTO_STRV Strv shown = {0};
    strv_add(&shown, box->project);
    strv_take(&shown, host_path(box->project, json_str(box_setting(box, "project.source"), "path") ?: "."));
    JSON_FOREACH (mount, box_setting(box, "mounts"))
        strv_take(&shown, host_path(box->project, json_str(mount, "hostPath") ?: "."));
    JSON_FOREACH (share, box_setting(box, "hostShares"))
        strv_take(&shown, host_path(paths.home, json_str(share, "hostPath") ?: box->project));
    FileSource source = {path, shown};
    int status = task_offload(read_source, &source, error);
    AUTO_BUF Buf content = source.content;
    return status < 0 ? NULL : clean_value(buf_text(&content), content.length, error);
}

char *secret_value(Box *box, const char *name, Error **error) {
    AUTO_JSON Json *all = all_secrets(box);
    Json *secret = json_get(all, name);
    const char *variable = json_str(secret, "env"), *file = json_str(secret, "file");
    const char *text = variable ? host_variable(net_of(box), variable) : json_str(secret, "value");
    char *value = file ? file_value(box, file, error) : text ? clean_value(text, strlen(text), error) : NULL;
    if (!value && variable)
        error_set(error, "$%s is not set on the host", variable);
    else if (!value)
        error_set(error, "it was removed");
    if (!value)
        error_prefix(error, "the secret %s has no value", name);
    return value;
}

static int normal_hosts(Json *hosts, Json *normal, Error **error) {
    if (!json_count(hosts) || json_count(hosts) > MAX_HOSTS)
        return error_set(error, "a secret needs from 1 to %d hosts", MAX_HOSTS);
    JSON_FOREACH (item, hosts) {
        const char *host = json_str(item, NULL) ?: "";
        AUTO_RULE Rule rule = {0};
        if (rule_parse(host, &rule, error) < 0)
            return -1;
        if (preset_like(host) && !host_is_alias(host))
            return error_set(error, "\"%s\" is no host name; a secret takes no presets", host);
        if (rule.port == 80 || str_after(host, "http://"))
            return error_set(error, "a secret is sent over HTTPS only");
        if (rule.name ? rule.name[0] == '*' && !strchr(rule.name + 2, '.') : rule.prefix < 128)
            return error_set(error, "\"%s\" is too wide for a secret", host);
        AUTO_FREE char *text = rule_text(&rule);
        json_append(normal, json_object_new_string(text));
    }
    return 0;
}

static void learn_values(Box *box, const Call *call) {
    AUTO_JSON Json *all = all_secrets(box);
    AUTO_STRV Strv variables = {0};
    json_object_object_foreach (all, name, secret)
        if (*name && json_str(secret, "env"))
            strv_add(&variables, json_str(secret, "env"));
    host_learn(net_of(box), call, &variables);
}

int secrets_prepare(Box *box, const Call *call, Error **error) {
    AUTO_JSON Json *all = all_secrets(box), *normal = json_object_new_array();
    json_object_object_foreach (all, name, secret)
        if (normal_hosts(json_get(secret, "hosts"), normal, error) < 0)
            return error_prefix(error, "secrets.%s", name);
    learn_values(box, call);
    return json_count(normal) ? authority_ensure(box, error) : 0;
}

static int secrets_up(Box *box, UNUSED Error **error) {
    AUTO_JSON Json *all = all_secrets(box);
    json_object_object_foreach (all, name, secret) {
        AUTO_ERROR Error *cause = NULL;
        free(secret ? secret_value(box, name, &cause) : NULL);
        if (cause)
            progress_notice(&box->progress, "%s", cause->message);
    }
    return 0;
}

static int secrets_before_exec(Box *box, Exec *exec, UNUSED Error **error) {
    learn_values(box, exec->call);
    return 0;
}

BOX_SERVICE(secrets_service) = {
    .order = ORDER_NETWORK + 2, .up = secrets_up, .before_exec = secrets_before_exec};

static int list_secrets(Box *box, Json *result) {
    AUTO_JSON Json *all = all_secrets(box);
    Json *list = json_ensure_array(result, "secrets");
    json_object_object_foreach (all, name, secret) {
        const char *source = json_str(secret, "env") ? "env" : json_str(secret, "file") ? "file" : "stored";
        AUTO_FREE char *placeholder = secret_placeholder(name);
        Json *entry = JSON_OBJECT("name", name, "source", source, "placeholder", placeholder);
        json_share(entry, secret, "hosts");
        json_share(entry, secret, source);
        json_append(list, entry);
    }
    return 0;
}

static int commit(Box *box, Call *call, Error **error) {
    task_shield();
    int status = box_save(box, error) < 0 ? -1 : net_refresh(box, error);
    task_unshield();
    return status < 0 ? -1 : list_secrets(box, call->result);
}

static int check_name(const char *name, Error **error) {
    size_t length = strspn(name, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_");
    /* The name is not repeated: people type NAME=VALUE here. */
    if (!length || name[length] || length > MAX_NAME || isdigit((unsigned char)*name))
        return error_set(error, "a secret's name is that of a variable: letters, digits and _; "
                                "its value goes on standard input");
    return 0;
}

static int set_run(Call *call, Error **error) {
    const char *name = json_str(call->params, "name");
    Json *given = json_get(call->params, "value");
    AUTO_JSON Json *secret = json_object_new_object();
    if (check_name(name, error) < 0 ||
        normal_hosts(json_get(call->params, "hosts"), json_ensure_array(secret, "hosts"), error) < 0)
        return -1;
    AUTO_FREE char *value =
        clean_value(json_object_get_string(given), (size_t)json_object_get_string_len(given), error);
    Box *box = value ? box_for_call(call, BOX_OR_DEFAULT, NULL, error) : NULL;
    if (!box || authority_ensure(box, error) < 0)
        return -1;
    if (!json_get(stored(box), name) && json_object_object_length(stored(box)) >= MAX_SECRETS)
        return error_kind(error, "limit", "a box has at most %d secrets", MAX_SECRETS);
    json_set_str(secret, "value", value);
    json_set(stored(box), name, TAKE(secret));
    return commit(box, call, error);
}

static int remove_run(Call *call, Error **error) {
    const char *name = json_str(call->params, "name");
    Box *box = check_name(name, error) < 0 ? NULL : box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    if (!box)
        return -1;
    if (!json_get(stored(box), name) && json_get(box_setting(box, "secrets"), name))
        return error_set(error, "the secret %s comes from the config; remove it there", name);
    if (!json_get(stored(box), name))
        return error_set(error, "this box has no secret named %s", name);
    json_object_object_del(stored(box), name);
    return commit(box, call, error);
}

static int list_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    return box ? list_secrets(box, call->result) : -1;
}

RPC_METHOD(set_method) = {"secret.set", BOX_PARAMS "name:s! hosts:S! value:d!", set_run};
RPC_METHOD(remove_method) = {"secret.remove", BOX_PARAMS "name:s!", remove_run};
RPC_METHOD(list_method) = {"secret.list", BOX_PARAMS, list_run};
