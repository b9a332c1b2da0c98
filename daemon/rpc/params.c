/* Holds a request's params against its method's signature, so that no method checks a type itself. */
#include "daemon/rpc/rpc.h"

static bool is_string(Json *value) {
    return json_str(value, NULL);
}

static bool is_data(Json *value) {
    return json_object_is_type(value, json_type_string);
}

static bool is_boolean(Json *value) {
    return json_object_is_type(value, json_type_boolean);
}

static bool is_integer(Json *value) {
    return json_object_is_type(value, json_type_int);
}

static bool is_number(Json *value) {
    return is_integer(value) || json_object_is_type(value, json_type_double);
}

static bool is_object(Json *value) {
    return json_object_is_type(value, json_type_object);
}

static bool is_array(Json *value) {
    return json_object_is_type(value, json_type_array);
}

static bool is_string_array(Json *value) {
    JSON_FOREACH (item, value)
        if (!is_string(item))
            return false;
    return is_array(value);
}

static bool is_string_map(Json *value) {
    if (!is_object(value))
        return false;
    json_object_object_foreach (value, key, item)
        if (!*key || !is_string(item))
            return false;
    return true;
}

static const struct {
    char letter;
    bool (*fits)(Json *value);
    const char *description;
} types[] = {
    {'s', is_string, "a string without NUL"},
    {'d', is_data, "a string"},
    {'b', is_boolean, "true or false"},
    {'i', is_integer, "a whole number"},
    {'n', is_number, "a number"},
    {'o', is_object, "an object"},
    {'a', is_array, "an array"},
    {'S', is_string_array, "an array of strings without NUL"},
    {'M', is_string_map, "an object of strings without NUL"},
};

int rpc_check_params(const char *signature, Json *params, Error **error) {
    if (!is_object(params))
        return error_set(error, "params must be an object");
    AUTO_FREE char *words = strf("progress:b %s", signature);
    AUTO_STRV Strv known = {0};
    char *position;
    for (char *name = strtok_r(words, " ", &position); name; name = strtok_r(NULL, " ", &position)) {
        char *type = strchr(name, ':');
        *type++ = '\0';
        strv_add(&known, name);
        Json *value = json_get(params, name);
        if (!value && type[1] == '!')
            return error_set(error, "the parameter \"%s\" is missing", name);
        for (size_t i = 0; value && i < COUNT(types); i++)
            if (types[i].letter == *type && !types[i].fits(value))
                return error_set(error, "the parameter \"%s\" must be %s", name, types[i].description);
    }
    for (struct lh_entry *entry = json_object_get_object(params)->head; entry; entry = entry->next)
        if (!strv_has(&known, lh_entry_k(entry))) {
            AUTO_FREE char *names = strv_join(&known, ", ");
            return error_set(error, "there is no parameter \"%.100s\"; this method takes %s",
                             (const char *)lh_entry_k(entry), names);
        }
    return 0;
}
