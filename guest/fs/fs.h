/* The file server's operations. They run as the box's user, so the guest's own permissions are their only
 * guard. */
#pragma once

#include "proto/fs.h"

#include <sys/stat.h>

typedef struct FsCall {
    Json *request;
    const char *path; /* absolute */
    Buf input;
    Json *result;
    Buf output;
    size_t items; /* in output */
} FsCall;

int fs_read(FsCall *call, Error **error);
int fs_write(FsCall *call, Error **error);
int fs_edit(FsCall *call, Error **error);
int fs_ls(FsCall *call, Error **error);
int fs_glob(FsCall *call, Error **error);
int fs_grep(FsCall *call, Error **error);

/* Counts one more item of a list. False, with the result marked as truncated, if the list is full. */
bool fs_make_room(FsCall *call);
#define fs_add_field(call, ...) (buf_printf(&(call)->output, __VA_ARGS__), buf_add(&(call)->output, "", 1))
/* Returns a descriptor for a regular file. It never waits for a FIFO's other end. */
int fs_open_file(const char *path, int flags, struct stat *status, Error **error);
/* Fails with the kind "binary". */
int fs_not_text(const char *path, Error **error);
int64_t fs_modified_ms(const struct stat *status);

typedef struct WalkEntry {
    int folder; /* the descriptor that name is relative to */
    const char *name;
    const char *path;   /* absolute */
    unsigned char type; /* DT_REG and the like */
} WalkEntry;

/* Visits, in the order of their names, the entries below call->path that match a glob pattern, until visit()
 * returns false. It follows no symlink, and leaves out .git and, if the request says "skipIgnored", what
 * .gitignore names. */
int fs_walk(FsCall *call, const char *pattern, bool (*visit)(void *context, const WalkEntry *entry),
            void *context, Error **error);
