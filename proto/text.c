#include "proto/text.h"

#include <inttypes.h>

/* The length of the character at bytes, or 0 if it is not well-formed UTF-8. */
static size_t character_length(const unsigned char *bytes, size_t available) {
    unsigned lead = bytes[0];
    if (lead < 0x80)
        return 1;
    size_t length = lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf5 ? 4 : 0;
    if (!length || length > available)
        return 0;
    unsigned low = lead == 0xe0 ? 0xa0 : lead == 0xf0 ? 0x90 : 0x80;
    unsigned high = lead == 0xed ? 0x9f : lead == 0xf4 ? 0x8f : 0xbf;
    for (size_t i = 1; i < length; i++, low = 0x80, high = 0xbf)
        if (bytes[i] < low || bytes[i] > high)
            return 0;
    return length;
}

void text_add_utf8(Buf *text, const char *bytes, size_t length) {
    size_t start = 0;
    for (size_t at = 0; at < length;) {
        size_t n = character_length((const unsigned char *)bytes + at, length - at);
        if (!n) {
            buf_add(text, bytes + start, at - start);
            buf_add(text, "\xef\xbf\xbd", 3);
            start = at + 1;
        }
        at += LARGER(n, 1);
    }
    buf_add(text, bytes + start, length - start);
}

static char *escape_controls(const char *text, const char *kept) {
    AUTO_BUF Buf safe = {0};
    const unsigned char *at = (const unsigned char *)(text ? text : "");
    for (size_t left = strlen((const char *)at); left;) {
        size_t n = character_length(at, left);
        bool control = *at < 0x20 || *at == 0x7f || (n == 2 && *at == 0xc2 && at[1] < 0xa0);
        if (!n || (control && !strchr(kept, *at))) {
            buf_printf(&safe, "\\x%02x", *at);
            n = 1;
        } else {
            buf_add(&safe, at, n);
        }
        at += n;
        left -= n;
    }
    return xstrdup(buf_text(&safe));
}

char *text_safe(const char *text) {
    return escape_controls(text, "");
}

char *text_safe_lines(const char *text) {
    return escape_controls(text, "\n\t");
}

const char *text_tail(const char *text, unsigned lines) {
    const char *at = text + strlen(text);
    if (at > text)
        at--;
    while (at > text && (at[-1] != '\n' || --lines))
        at--;
    return at;
}

char *text_size(uint64_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    double size = (double)bytes;
    size_t unit = 0;
    for (; size >= 1024 && unit + 1 < COUNT(units); unit++)
        size /= 1024;
    return strf("%.*f %s", unit && size < 10 ? 1 : 0, size, units[unit]);
}

char *text_shell_word(const char *word) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789@%+=:,./_-";
    if (*word && !word[strspn(word, plain)])
        return xstrdup(word);
    AUTO_BUF Buf quoted = {0};
    for (; *word; word++)
        buf_add(&quoted, *word == '\'' ? "'\\''" : word, *word == '\'' ? 4 : 1);
    return strf("'%s'", buf_text(&quoted));
}

void excerpt_add(Excerpt *excerpt, const char *bytes, size_t length) {
    size_t head_limit = excerpt->limit / 2, tail_limit = excerpt->limit - head_limit;
    size_t first = SMALLER(length, head_limit - excerpt->head.length);
    excerpt->total += length;
    buf_add(&excerpt->head, bytes, first);
    buf_add(&excerpt->tail, bytes + first, length - first);
    if (excerpt->tail.length > tail_limit)
        buf_consume(&excerpt->tail, excerpt->tail.length - tail_limit);
}

void excerpt_render(const Excerpt *excerpt, Buf *text) {
    AUTO_BUF Buf whole = {0};
    buf_add(&whole, excerpt->head.data, excerpt->head.length);
    if (excerpt->total > excerpt->limit)
        buf_printf(&whole, "\n[... %" PRIu64 " bytes cut ...]\n", excerpt->total - excerpt->limit);
    buf_add(&whole, excerpt->tail.data, excerpt->tail.length);
    text_add_utf8(text, whole.data, whole.length);
}

void excerpt_clear(Excerpt *excerpt) {
    buf_clear(&excerpt->head);
    buf_clear(&excerpt->tail);
}
