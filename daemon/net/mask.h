/* Blots values out of a stream, keeping its length. */
#pragma once

#include "proto/util.h"

typedef struct Mask {
    Strv words;
    Buf tail;     /* what may yet turn out to begin a word */
    size_t shown; /* how much of the tail has been passed on already */
} Mask;

/* Adds a value in the spellings that servers repeat it in: plain, JSON, percent-encoded and base64. */
void mask_add(Mask *mask, const char *value);
void mask_in_place(const Mask *mask, char *bytes, size_t length);
/* Appends to out what may be seen. Of a word that is split between calls, up to three bytes may be. With
 * `last`, nothing is held back. */
void mask_feed(Mask *mask, const char *bytes, size_t length, bool last, Buf *out);
void mask_clear(Mask *mask);
