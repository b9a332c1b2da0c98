/* Which secrets a box has. Those of `secret set` lie in box_section("secrets")["values"], which no snapshot
 * holds. */
#include "daemon/secrets/secrets.h"

#include "daemon/base/paths.h"

enum { MAX_HOSTS = 64 };

Json *secrets_stored(Box *box) {
    return json_ensure_object(box_section(box, "secrets"), "values");
}

Json *secrets_all(Box *box) {
    Json *all = json_object_new_object(), *configured = json_get_object(box_setting(box, "secrets"), NULL);
    if (configured)
        json_merge(all, configured);
    json_merge(all, secrets_stored(box));
    return all;
}

/* Not a secret, and the same everywhere, so it stays valid in a fork and when the value changes. */
char *secret_placeholder(const char *name) {
    AUTO_FREE char *hash = sha256_hex(name, strlen(name));
    return strf("agentbox-placeholder-%s-%.12s", name, hash);
}

void secrets_variables(Box *box, Json *variables) {
    AUTO_JSON Json *all = secrets_all(box);
    json_object_object_foreach (all, name, secret) {
        AUTO_FREE char *placeholder = secret ? secret_placeholder(name) : NULL;
        json_set_str(variables, name, placeholder);
    }
}

void secrets_hosts(Box *box, Strv *destinations) {
    AUTO_JSON Json *all = secrets_all(box);
    json_object_object_foreach (all, name, secret)
        if (*name)
            json_strv(secret, "hosts", destinations);
}

void secrets_for(Box *box, const char *host, int port, Strv *names) {
    AUTO_JSON Json *all = secrets_all(box);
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

int secret_check_hosts(Json *hosts, bool being_set, Json *normal, Error **error) {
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
        /* On a secret's port the box must speak first, so "every port" stalls other protocols. A box that
         * has such a secret already must still start. */
        if ((being_set && rule.port == PORT_ANY) ||
            (rule.name ? rule.name[0] == '*' && !strchr(rule.name + 2, '.') : rule.prefix < 128))
            return error_set(error, "\"%s\" is too wide for a secret", host);
        AUTO_FREE char *text = rule_text(&rule);
        json_append(normal, json_object_new_string(text));
    }
    return 0;
}

static void learn_values(Box *box, const Call *call) {
    AUTO_JSON Json *all = secrets_all(box);
    AUTO_STRV Strv variables = {0};
    json_object_object_foreach (all, name, secret)
        if (*name && json_str(secret, "env"))
            strv_add(&variables, json_str(secret, "env"));
    host_learn(net_of(box), call, &variables);
}

int secrets_prepare(Box *box, const Call *call, Error **error) {
    AUTO_JSON Json *all = secrets_all(box), *normal = json_object_new_array();
    json_object_object_foreach (all, name, secret)
        if (secret_check_hosts(json_get(secret, "hosts"), false, normal, error) < 0)
            return error_prefix(error, "secrets.%s", name);
    learn_values(box, call);
    return json_count(normal) ? authority_ensure(box, error) : 0;
}

static int secrets_up(Box *box, UNUSED Error **error) {
    AUTO_JSON Json *all = secrets_all(box);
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
