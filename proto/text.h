/* Making bytes from a guest fit for a terminal or for JSON. */
#pragma once

#include "proto/util.h"

/* Appends bytes as valid UTF-8: whatever is not becomes U+FFFD. */
void text_add_utf8(Buf *text, const char *bytes, size_t length);
/* A copy that cannot drive a terminal: controls and invalid bytes become \xNN. */
char *text_safe(const char *text);
/* The same, but line feeds and tabs stay. */
char *text_safe_lines(const char *text);
/* The last `lines` lines of text. */
const char *text_tail(const char *text, unsigned lines);
/* "512 B", "1.5 GiB". */
char *text_size(uint64_t bytes);
/* The word as a POSIX shell must be given it, for commands that are shown to the user. */
char *text_shell_word(const char *word);

/* Keeps the head and the tail of a stream, `limit` bytes in all. */
typedef struct Excerpt {
    size_t limit;
    uint64_t total;
    Buf head, tail;
} Excerpt;

void excerpt_add(Excerpt *excerpt, const char *bytes, size_t length);
/* Appends it as valid UTF-8, with a line that marks the cut, if there was one. */
void excerpt_render(const Excerpt *excerpt, Buf *text);
void excerpt_clear(Excerpt *excerpt);
