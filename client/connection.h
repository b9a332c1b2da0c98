/* The client's end of the daemon's socket. */
#pragma once

#include "proto/jsonrpc.h"

typedef struct Daemon {
    int fd;
    LineReader reader;
    int64_t last_id;
    /* Gets every notification but "progress", which is shown on stderr. */
    void (*on_notification)(const char *method, Json *params);
} Daemon;

#define AUTO_DAEMON __attribute__((cleanup(daemon_close)))
#define DAEMON_INIT                                                                                          \
    { .fd = -1 }

/* With start = false, a daemon that is not running is an error of the kind "absent". */
int daemon_connect(Daemon *daemon, bool start, Error **error);
void daemon_close(Daemon *daemon);
/* Sends a request, whose id becomes daemon->last_id, with any descriptors. */
int daemon_request(Daemon *daemon, const char *method, Json *params, const int *fds, size_t fd_count,
                   Error **error);
int daemon_notify(Daemon *daemon, const char *method, Json *params, Error **error);
/* Reads once; that blocks only if the socket is not readable. Take the messages with
 * jsonrpc_read(&daemon->reader). */
int daemon_fill(Daemon *daemon, Error **error);
/* Handles the messages read so far. Returns 1 with the response's result, 0 if it is yet to come, or -1. */
int daemon_response(Daemon *daemon, Json **result, Error **error);
int daemon_call(Daemon *daemon, const char *method, Json *params, Json **result, Error **error);
/* The daemon's own program: beside ours, else on PATH. */
char *daemon_program(void);
