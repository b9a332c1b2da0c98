/* Unix sockets at paths of any length, and where the daemon's is. */
#pragma once

#include "proto/error.h"

#include <sys/types.h>

#define SOCKET_MAX_FDS 4

/* $AGENTBOX_SOCKET, or agentboxd.sock in the user's runtime folder. */
char *socket_daemon_path(void);
/* A folder for the user's sockets that does not depend on the environment. The caller makes it. */
char *socket_user_folder(void);

/* A blocking, connected socket. On failure the error carries errno. */
int socket_connect(const char *path, Error **error);
/* A non-blocking listener that replaces whatever was at path. */
int socket_listen(const char *path, Error **error);
bool socket_peer_is_us(int fd);

/* Writes all of bytes to a blocking socket, with descriptors attached to the first of them. */
int socket_send(int fd, const char *bytes, size_t length, const int *fds, size_t fd_count);
/* read(), which also appends received descriptors to fds[*fd_count], up to SOCKET_MAX_FDS in all. */
ssize_t socket_receive(int fd, void *bytes, size_t length, int *fds, size_t *fd_count);
