/* The helper's side of proto/sync.h. */
#pragma once

#include "proto/sync.h"
#include "proto/tree-scan.h"

typedef struct Server {
    Wire wire;
    Tree tree;
    const char *root;
    Scanner *scanner; /* NULL when files are only copied */
} Server;

/* Serves batches until the daemon hangs up. */
void serve_batches(Server *server);
/* Answers a SYNC_GIT for the repository at `folder`. */
void serve_git(Server *server, const char *folder, const Buf *body);
