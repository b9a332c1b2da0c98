/* Setting, listing and removing a box's secrets. */
#include "daemon/secrets/secrets.h"

#include <ctype.h>

enum { MAX_SECRETS = 256, MAX_NAME = 128 };

static int list_secrets(Box *box, Json *result) {
    AUTO_JSON Json *all = secrets_all(box);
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
    if (check_name(name, error) < 0 || secret_check_hosts(json_get(call->params, "hosts"), true,
                                                          json_ensure_array(secret, "hosts"), error) < 0)
        return -1;
    AUTO_FREE char *value =
        secret_clean_value(json_object_get_string(given), (size_t)json_object_get_string_len(given), error);
    Box *box = value ? box_for_call(call, BOX_OR_DEFAULT, NULL, error) : NULL;
    if (!box || authority_ensure(box, error) < 0)
        return -1;
    if (!json_get(secrets_stored(box), name) && json_object_object_length(secrets_stored(box)) >= MAX_SECRETS)
        return error_kind(error, "limit", "a box has at most %d secrets", MAX_SECRETS);
    json_set_str(secret, "value", value);
    json_set(secrets_stored(box), name, TAKE(secret));
    return commit(box, call, error);
}

static int remove_run(Call *call, Error **error) {
    const char *name = json_str(call->params, "name");
    Box *box = check_name(name, error) < 0 ? NULL : box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    if (!box)
        return -1;
    if (!json_get(secrets_stored(box), name) && json_get(box_setting(box, "secrets"), name))
        return error_set(error, "the secret %s comes from the config; remove it there", name);
    if (!json_get(secrets_stored(box), name))
        return error_set(error, "this box has no secret named %s", name);
    json_object_object_del(secrets_stored(box), name);
    return commit(box, call, error);
}

static int list_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    return box ? list_secrets(box, call->result) : -1;
}

RPC_METHOD(set_method) = {"secret.set", BOX_PARAMS "name:s! hosts:S! value:d!", set_run};
RPC_METHOD(remove_method) = {"secret.remove", BOX_PARAMS "name:s!", remove_run};
RPC_METHOD(list_method) = {"secret.list", BOX_PARAMS, list_run};
