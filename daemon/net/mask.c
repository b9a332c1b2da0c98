/* The reader can see when bytes are held back. If that depended on all of a word, a box could have a server
 * repeat its guesses, and learn a value byte by byte. So it depends on the first few bytes alone, and those
 * are never held back by themselves, which would stall a stream whose piece happens to end in them. */
#include "daemon/net/mask.h"

#include "daemon/base/base64.h"

#include <ctype.h>

enum {
    SHORTEST = 4, /* blotting out less would garble ordinary text */
    MAX_SHOWN = 3,
};

static void add_word(Mask *mask, const char *word) {
    if (strlen(word) >= SHORTEST && !strv_has(&mask->words, word))
        strv_add(&mask->words, word);
}

/* Inside longer data, a value starts at one of three offsets. The letters that it shares with its neighbours
 * are left out. */
static void add_base64(Mask *mask, const char *value) {
    for (size_t offset = 0; offset < 3; offset++) {
        AUTO_FREE char *shifted = strf("%*s%s", (int)offset, "", value);
        AUTO_BUF Buf text = {0};
        base64_encode(shifted, strlen(shifted), &text);
        text.data[strlen(shifted) * 8 / 6] = '\0';
        add_word(mask, text.data + (offset * 8 + 5) / 6);
    }
}

void mask_add(Mask *mask, const char *value) {
    if (strlen(value) < SHORTEST || strv_has(&mask->words, value))
        return;
    AUTO_BUF Buf json = {0}, json_with_slashes = {0}, url = {0};
    for (const unsigned char *at = (const unsigned char *)value; *at; at++) {
        buf_printf(&json, strchr("\"\\", *at) ? "\\%c" : "%c", *at);
        buf_printf(&json_with_slashes, strchr("\"\\/", *at) ? "\\%c" : "%c", *at);
        buf_printf(&url, isalnum(*at) || strchr("-._~", *at) ? "%c" : "%%%02X", *at);
    }
    add_word(mask, value);
    add_word(mask, buf_text(&json));
    add_word(mask, buf_text(&json_with_slashes));
    add_word(mask, buf_text(&url));
    add_base64(mask, value);
}

void mask_in_place(const Mask *mask, char *bytes, size_t length) {
    for (size_t i = 0; length && i < mask->words.count; i++) {
        const char *word = mask->words.items[i];
        size_t size = strlen(word);
        for (char *at = bytes; (at = memmem(at, length - (size_t)(at - bytes), word, size)); at += size)
            memset(at, '*', size);
    }
}

static bool may_belong(const char *word, char byte) {
    return isalnum((unsigned char)byte) || (byte && (strchr("-._~+/=%", byte) || strchr(word, byte)));
}

/* How many of the last bytes could be an unfinished word. */
static size_t doubtful(const char *word, const Buf *tail) {
    const char *end = tail->data + tail->length;
    size_t size = strlen(word), run = 0;
    while (run < SMALLER(size - 1, tail->length) && may_belong(word, *(end - run - 1)))
        run++;
    const char *start = memmem(end - run, run, word, SMALLER(size / 4, MAX_SHOWN) + 1);
    return start ? (size_t)(end - start) : 0;
}

void mask_feed(Mask *mask, const char *bytes, size_t length, bool last, Buf *out) {
    Buf *tail = &mask->tail;
    buf_add(tail, bytes, length);
    mask_in_place(mask, tail->data, tail->length);
    size_t held = 0;
    for (size_t i = 0; !last && i < mask->words.count; i++) {
        size_t size = doubtful(mask->words.items[i], tail);
        held = LARGER(held, size);
    }
    size_t end = LARGER(tail->length - held, mask->shown);
    buf_add(out, tail->data + mask->shown, end - mask->shown);
    size_t done = tail->length - (last ? 0 : SMALLER(LARGER(held, MAX_SHOWN), tail->length));
    buf_consume(tail, done);
    mask->shown = end - done;
}

void mask_clear(Mask *mask) {
    strv_clear(&mask->words);
    buf_clear(&mask->tail);
}
