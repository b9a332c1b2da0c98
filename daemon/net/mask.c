#include "daemon/net/mask.h"

void mask_in_place(const Mask *mask, char *bytes, size_t length) {
    for (size_t i = 0; length && i < mask->words.count; i++) {
        const char *word = mask->words.items[i];
        size_t size = strlen(word);
        for (char *at = bytes; (at = memmem(at, length - (size_t)(at - bytes), word, size)); at += size)
            memset(at, '*', size);
    }
}

static size_t doubtful_tail(const Mask *mask) {
    const char *end = mask->held.data + mask->held.length;
    size_t longest = 0;
    for (size_t i = 0; i < mask->words.count; i++)
        for (size_t size = SMALLER(strlen(mask->words.items[i]) - 1, mask->held.length); size > longest;
             size--)
            if (memcmp(end - size, mask->words.items[i], size) == 0)
                longest = size;
    return longest;
}

void mask_feed(Mask *mask, const char *bytes, size_t length, bool last, Buf *out) {
    buf_add(&mask->held, bytes, length);
    mask_in_place(mask, mask->held.data, mask->held.length);
    size_t certain = mask->held.length - (last ? 0 : doubtful_tail(mask));
    buf_add(out, mask->held.data, certain);
    buf_consume(&mask->held, certain);
}

void mask_clear(Mask *mask) {
    strv_clear(&mask->words);
    buf_clear(&mask->held);
}
