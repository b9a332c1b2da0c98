/* The daemon's use of the file servers in a box; proto/fs.h has the protocol. */
#pragma once

#include "daemon/box/box.h"
#include "proto/fs.h"

/* Sends one request to a box that is ready, and waits for the reply. Requests that change files take turns,
 * so that two edits of one file both count. The reply is the guest's word, checked only for its size. */
int fs_ask(Box *box, Json *request, const Buf *input, bool changes, Json **reply, Buf *output, Error **error);
