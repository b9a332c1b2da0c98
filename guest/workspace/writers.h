/* Threads that write a batch's small files. Making a file is nearly all kernel time, which spreads over cores
 * as long as they work in different folders. The files of one batch do not depend on each other, and their
 * folders come first. */
#pragma once

#include "proto/sync.h"

typedef struct Writers Writers;

/* NULL where there is one core, or no thread can be had. */
Writers *writers_start(const Tree *tree);
/* Reads the body of the SYNC_PUT just received, of at most TREE_CHUNK bytes, and appends to results the place
 * for its answer. */
void writers_add(Writers *writers, Wire *wire, const SyncHeader *request, const char *path, Buf *results);
/* Lets what was added so far begin. */
void writers_dispatch(Writers *writers);
/* Waits for all, fills in their answers, and frees it. Accepts NULL. */
void writers_finish(Writers *writers, Buf *results);
