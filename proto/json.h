/* json-c with getters that never trust a type. A key may be a dotted path ("vm.cores"); NULL means the value
 * itself. */
#pragma once

#include "proto/error.h"

#include <json-c/json.h>

typedef json_object Json;

#define AUTO_JSON __attribute__((cleanup(json_clear)))
void json_clear(Json **value);

/* Exactly one value, at most 32 levels deep. JSON's null is an error here. */
Json *json_parse(const char *text, size_t length, Error **error);
Json *json_load(const char *path, Error **error);
/* One line. The text lives as long as the value is unchanged. */
const char *json_text(Json *value);
const char *json_pretty(Json *value);
Json *json_copy(Json *value);

/* These borrow, accept NULL, and give NULL, 0, false or the fallback for a missing or mistyped value. */
Json *json_get(Json *object, const char *key);
Json *json_get_object(Json *object, const char *key);
const char *json_str(Json *object, const char *key); /* NULL too if the string holds a NUL */
int64_t json_int(Json *object, const char *key, int64_t fallback);
double json_number(Json *object, const char *key, double fallback);
bool json_flag(Json *object, const char *key);
size_t json_count(Json *array);
/* Appends the strings of an array. */
void json_strv(Json *object, const char *key, Strv *list);

/* These take plain keys. json_set and json_append take over the value. A NULL value or string is JSON's null.
 */
void json_set(Json *object, const char *key, Json *value);
void json_set_str(Json *object, const char *key, const char *value);
void json_set_int(Json *object, const char *key, int64_t value);
void json_set_bool(Json *object, const char *key, bool value);
/* Shares from[key] with object, if it is there. */
void json_share(Json *object, Json *from, const char *key);
/* Shares every member of from with object. */
void json_merge(Json *object, Json *from);
void json_append(Json *array, Json *value);
/* The object or array at key, made if absent. */
Json *json_ensure_object(Json *object, const char *key);
Json *json_ensure_array(Json *object, const char *key);

Json *json_from_strings(const char *const *items);
Json *json_from_pairs(const char *const *pairs, size_t count);
/* JSON_ARRAY("a", "b") and JSON_OBJECT("key", "text", ...) make new values from strings. */
#define JSON_ARRAY(...) json_from_strings((const char *const[]){__VA_ARGS__, NULL})
#define JSON_OBJECT(...)                                                                                     \
    json_from_pairs((const char *const[]){__VA_ARGS__}, COUNT(((const char *const[]){__VA_ARGS__})))

/* Visits each item of an array; anything else counts as empty. */
#define JSON_FOREACH(item, array)                                                                            \
    for (size_t item##_index = 0, item##_go = 1; item##_go && item##_index < json_count(array);              \
         item##_index++)                                                                                     \
        for (Json * (item) = (item##_go = 0, json_object_array_get_idx((array), item##_index)); !item##_go;  \
             item##_go = 1)
