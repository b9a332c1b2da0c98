/* Changed bytes rarely leave JSON valid, so half of the changes to an input that is JSON replace one value.
 */
#include "tests/fuzz/fuzz.h"

#include "proto/json.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);

static Json *odd_value(unsigned *seed) {
    static const char *const values[] = {
        "null", "true",   "0",   "-1",     "65536",    "9223372036854775807", "1e300",      "\"\"",
        "[]",   "[null]", "[7]", "[\"\"]", "[{}]",     "{\"\":null}",         "{\"a\":[]}", "\"/\"",
        "{}",   "\"a\"",  "1.5", "\"..\"", "\"%s%n\"", "\"a\\u0000\\n\""};
    return json_tokener_parse(values[(size_t)rand_r(seed) % COUNT(values)]);
}

/* Returns false for a value that has no members. */
static bool replace_member(Json *parent, unsigned *seed) {
    size_t members = json_get_object(parent, NULL) ? (size_t)json_object_object_length(parent) : 0;
    size_t count = members + json_count(parent), index = count ? (size_t)rand_r(seed) % count : 0;
    if (!count)
        return false;
    const struct lh_entry *entry = members ? json_object_get_object(parent)->head : NULL;
    for (size_t i = 0; entry && i < index; i++)
        entry = entry->next;
    Json *member = entry ? lh_entry_v(entry) : json_object_array_get_idx(parent, index);
    if (rand_r(seed) % 8 && replace_member(member, seed))
        return true;
    if (entry)
        json_set(parent, lh_entry_k(entry), odd_value(seed));
    else
        json_object_array_put_idx(parent, index, odd_value(seed));
    return true;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed) {
    /* An RPC input has a request on each line, of which the first is changed. */
    const uint8_t *newline = memchr(data, '\n', size);
    size_t length = size;
    AUTO_JSON Json *value = seed & 1 ? json_parse((char *)data, size, NULL) : NULL;
    if (seed & 1 && !value && newline)
        value = json_parse((char *)data, length = (size_t)(newline - data), NULL);
    const char *text = replace_member(value, &seed) ? json_text(value) : NULL;
    if (!text || size - length + strlen(text) > max_size)
        return LLVMFuzzerMutate(data, size, max_size);
    size_t new_length = strlen(text);
    memmove(data + new_length, data + length, size - length);
    memcpy(data, text, new_length); // NOLINT(bugprone-not-null-terminated-result)
    return size - length + new_length;
}
