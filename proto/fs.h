/* How the daemon talks to the helper's file server, the operation "fs".
 *
 * The server stays between requests, because starting a process costs more than reading a small file.
 * Requests and replies take turns on its stdin and stdout. Each is one line of JSON followed by "length" raw
 * bytes, so content is never escaped or encoded inside the box. Lists are raw too, as fields that each end in
 * NUL:
 *
 *   entry = path type size modifiedMs          match = path line text */
#pragma once

#include "proto/json.h"

#define FS_MAX_CONTENT (16 * MIB) /* in one request or reply */
#define FS_MAX_HEADER (64 * KIB)
#define FS_MAX_ITEMS 20000
#define FS_MAX_PATTERN (4 * KIB)
#define FS_SEARCH_MS 45000 /* after this a search answers with what it has */

/* Appends a message, and sets the header's "length". */
void fs_message_add(Buf *out, Json *header, const Buf *content);
/* Takes a whole message from the start of input. Returns 1, 0 if more bytes are needed, or -1. */
int fs_message_take(Buf *input, Json **header, Buf *content, Error **error);
