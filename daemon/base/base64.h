#pragma once

#include "proto/util.h"

/* Both append. Decoding fails on anything but padded base64; line breaks are allowed. */
void base64_encode(const void *bytes, size_t length, Buf *text);
int base64_decode(const char *text, Buf *bytes);
