/* I/O that suspends the calling task, not the loop. It works on worker threads too, by blocking. */
#pragma once

#include "daemon/base/task.h"
#include "proto/json.h"

#include <sys/types.h>

/* For non-blocking descriptors; -1 with errno on failure. The time-out applies to each wait. */
ssize_t io_read(int fd, void *bytes, size_t length, int timeout_ms);
int io_write_all(int fd, const void *bytes, size_t length, int timeout_ms);
int io_accept(int listener);
/* A connected pair of non-blocking stream sockets. */
int io_socketpair(int pair[2], Error **error);
/* A non-blocking TCP listener on 127.0.0.1. *port may be 0 for any, and is set to the one that was bound. */
int io_listen_loopback(int *port, Error **error);

/* file_store() (mode 0600, making the folder), tree_remove() and file_copy() on a worker. */
int io_store(const char *path, const void *bytes, size_t length, Error **error);
int io_store_json(const char *path, Json *value, Error **error);
int io_remove(const char *path, Error **error);
int io_copy(const char *from, const char *to, Error **error);
/* Appends to a log. One that passes limit bytes is renamed to PATH.old, so a log never takes more than twice
 * that. */
void io_log_append(const char *path, size_t limit, const void *bytes, size_t length);
/* Appends the last `limit` bytes of such a log. */
void io_log_read(const char *path, size_t limit, Buf *content);
