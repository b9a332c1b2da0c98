/* Blots words out of a stream, keeping its length. */
#pragma once

#include "proto/util.h"

typedef struct Mask {
    Strv words;
    Buf held; /* what may yet turn out to begin a word */
} Mask;

void mask_in_place(const Mask *mask, char *bytes, size_t length);
/* Appends to out all that is certain. With `last`, nothing is held back. */
void mask_feed(Mask *mask, const char *bytes, size_t length, bool last, Buf *out);
void mask_clear(Mask *mask);
