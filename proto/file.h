/* Blocking file operations. In the daemon, all but the smallest belong on a worker. */
#pragma once

#include "proto/error.h"

#include <sys/types.h>

/* These two return -1 with errno set. fd_read_full stops short only at the end of input. */
int fd_write_all(int fd, const void *bytes, size_t length);
ssize_t fd_read_full(int fd, void *bytes, size_t length);
/* Appends all that is left of fd; more than limit bytes is an error. */
int fd_read_all(int fd, size_t limit, Buf *content, Error **error);

bool file_exists(const char *path);
/* A symlink's target, or NULL with errno set. */
char *link_read(const char *path);
int file_read(const char *path, size_t limit, Buf *content, Error **error);
/* Replaces path in one step. file_store also makes the change survive a power cut. */
int file_write(const char *path, const void *bytes, size_t length, mode_t mode, Error **error);
int file_store(const char *path, const void *bytes, size_t length, mode_t mode, Error **error);
/* Makes the new file `to`, sharing blocks where the file system can. */
int file_copy(const char *from, const char *to, mode_t mode, Error **error);
int file_sync(const char *path, Error **error);
/* The process that holds an fcntl lock on path, or 0. */
pid_t file_lock_holder(const char *path);

int dir_make(const char *path, mode_t mode, Error **error); /* with its parents */
/* Makes path, and insists that it is a real folder of ours that nobody else can enter. */
int dir_make_private(const char *path, Error **error);
/* Appends the sorted names in a folder. A missing folder is empty. */
int dir_list(const char *path, Strv *names, Error **error);
/* Removes a file or tree without following links. A missing path is fine. */
int tree_remove(const char *path, Error **error);

char *path_parent(const char *path);
const char *path_name(const char *path);
/* The part of path below folder ("" for the folder itself), or NULL if it lies elsewhere. Compares text only.
 */
const char *path_below(const char *path, const char *folder);
/* The first executable of that name on PATH, or NULL. */
char *program_find(const char *name);
