#include "proto/json.h"

#include "proto/file.h"

#include <limits.h>

void json_clear(Json **value) {
    json_object_put(*value);
    *value = NULL;
}

Json *json_parse(const char *text, size_t length, Error **error) {
    json_tokener *parser = json_tokener_new();
    /* In json-c 0.18.0, strict parsing takes every byte above 127 for a control character. */
    json_tokener_set_flags(parser, json_c_version_num() == 18 << 8 ? 0 : JSON_TOKENER_STRICT);
    AUTO_JSON Json *value = json_tokener_parse_ex(parser, text, (int)SMALLER(length, INT_MAX));
    enum json_tokener_error status = json_tokener_get_error(parser);
    size_t end = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
    if (value && end >= length)
        return TAKE(value);
    const char *cause = status == json_tokener_continue  ? "it ends too soon"
                        : status == json_tokener_success ? "one object was expected"
                                                         : json_tokener_error_desc(status);
    error_set(error, "invalid JSON at byte %zu: %s", end, cause);
    return NULL;
}

Json *json_load(const char *path, Error **error) {
    AUTO_BUF Buf text = {0};
    if (file_read(path, 16 * MIB, &text, error) < 0)
        return NULL;
    Json *value = json_parse(buf_text(&text), text.length, error);
    if (!value)
        error_prefix(error, "%s", path);
    return value;
}

const char *json_text(Json *value) {
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
}

const char *json_pretty(Json *value) {
    return json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE | JSON_C_TO_STRING_PRETTY |
                                                     JSON_C_TO_STRING_SPACED);
}

Json *json_copy(Json *value) {
    Json *copy = NULL;
    if (value)
        json_object_deep_copy(value, &copy, NULL);
    return copy;
}

Json *json_get(Json *object, const char *key) {
    while (key && object) {
        const char *dot = strchr(key, '.');
        AUTO_FREE char *first = dot ? xstrndup(key, (size_t)(dot - key)) : NULL;
        object = json_object_object_get(object, dot ? first : key);
        key = dot ? dot + 1 : NULL;
    }
    return object;
}

static Json *get_typed(Json *object, const char *key, json_type type) {
    Json *value = json_get(object, key);
    return json_object_is_type(value, type) ? value : NULL;
}

Json *json_get_object(Json *object, const char *key) {
    return get_typed(object, key, json_type_object);
}

const char *json_str(Json *object, const char *key) {
    Json *value = get_typed(object, key, json_type_string);
    const char *text = json_object_get_string(value);
    return text && strlen(text) == (size_t)json_object_get_string_len(value) ? text : NULL;
}

int64_t json_int(Json *object, const char *key, int64_t fallback) {
    Json *value = get_typed(object, key, json_type_int);
    return value ? json_object_get_int64(value) : fallback;
}

double json_number(Json *object, const char *key, double fallback) {
    Json *value = json_get(object, key);
    bool numeric = json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    return numeric ? json_object_get_double(value) : fallback;
}

bool json_flag(Json *object, const char *key) {
    return json_object_get_boolean(get_typed(object, key, json_type_boolean));
}

size_t json_count(Json *array) {
    return json_object_is_type(array, json_type_array) ? json_object_array_length(array) : 0;
}

void json_strv(Json *object, const char *key, Strv *list) {
    Json *array = json_get(object, key);
    JSON_FOREACH (item, array)
        strv_add(list, json_str(item, NULL));
}

void json_set(Json *object, const char *key, Json *value) {
    json_object_object_add(object, key, value);
}

void json_set_str(Json *object, const char *key, const char *value) {
    json_set(object, key, value ? json_object_new_string(value) : NULL);
}

void json_set_int(Json *object, const char *key, int64_t value) {
    json_set(object, key, json_object_new_int64(value));
}

void json_set_bool(Json *object, const char *key, bool value) {
    json_set(object, key, json_object_new_boolean(value));
}

void json_share(Json *object, Json *from, const char *key) {
    Json *value = json_object_object_get(from, key);
    if (value)
        json_set(object, key, json_object_get(value));
}

void json_merge(Json *object, Json *from) {
    if (!json_get_object(from, NULL))
        return;
    json_object_object_foreach (from, key, value)
        json_set(object, key, json_object_get(value));
}

void json_append(Json *array, Json *value) {
    json_object_array_add(array, value);
}

Json *json_ensure_object(Json *object, const char *key) {
    if (!json_object_is_type(json_object_object_get(object, key), json_type_object))
        json_set(object, key, json_object_new_object());
    return json_object_object_get(object, key);
}

Json *json_ensure_array(Json *object, const char *key) {
    if (!json_object_is_type(json_object_object_get(object, key), json_type_array))
        json_set(object, key, json_object_new_array());
    return json_object_object_get(object, key);
}

Json *json_from_strings(const char *const *items) {
    Json *array = json_object_new_array();
    for (; items && *items; items++)
        json_append(array, json_object_new_string(*items));
    return array;
}

Json *json_from_pairs(const char *const *pairs, size_t count) {
    Json *object = json_object_new_object();
    for (size_t i = 0; i + 1 < count; i += 2)
        json_set_str(object, pairs[i], pairs[i + 1]);
    return object;
}
