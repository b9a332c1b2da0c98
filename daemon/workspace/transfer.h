/* Copying a file or tree between the host and a running box. Call these from a task. */
#pragma once

#include "daemon/box/box.h"
#include "proto/sync.h"

typedef struct Transfer {
    const char *host; /* absolute */
    const char *box;  /* absolute; an upload makes its missing parents */
    bool root;        /* act as root in the box, not as its user */
    bool follow;      /* uploads: send what symlinks point to, and skip those that dangle or loop */
    bool into;        /* as cp does: if the destination is a folder, the source goes inside it */
    /* Uploads, optional, called on a worker: false leaves a file or folder out. It may change the permissions
     * in *mode. path is relative to `host`, and "" for `host` itself. */
    SyncFilter filter;
    void *context;
    const struct Workspace *survey; /* downloads, optional: what it bars is not written */

    uint64_t files, bytes; /* what was copied */
    uint64_t refused;      /* downloads: entries of git's or agentbox's config, which were left out */
} Transfer;

/* Both replace files and merge into folders. They fail with error->number ENOENT if the source is missing,
 * and an upload with the kind "files" if the box cannot write it. */
int transfer_upload(Box *box, Transfer *transfer, Error **error);
int transfer_download(Box *box, Transfer *transfer, Error **error);
/* The part of a download that blocks, and that takes the word of the box. */
int transfer_receive(Wire *wire, Transfer *transfer, Error **error);
