/* The daemon's end of the stream to a box's helper, for tasks. Whatever comes back is the word of a hostile
 * guest. */
#pragma once

#include "daemon/base/task.h"
#include "proto/mux.h"

typedef struct Link Link;

/* One channel: an operation in the helper, or a request that the helper made. */
typedef struct Remote {
    Channel *channel; /* NULL once it has ended */
    Json *result;     /* the helper's; NULL until the end, and if the channel was cut */
    uint64_t sent, received;
    WaitQueue ended;
} Remote;

typedef struct LinkHandlers {
    void (*changed)(void *context); /* a session began or ended, or the stream was lost */
    void (*request)(void *context, Remote *remote, Json *request); /* takes over remote */
} LinkHandlers;

Link *link_new(const LinkHandlers *handlers, void *context);
void link_free(Link *link);
/* Takes over fd and the bulk file (or -1), and greets the helper. */
int link_connect(Link *link, int fd, int bulk, Error **error);
void link_disconnect(Link *link);
bool link_connected(const Link *link);
/* Why the daemon dropped the stream, or NULL if it simply ended. */
const char *link_fault(const Link *link);
/* A number that is new for each session, or 0 while there is none. */
unsigned link_session(const Link *link);
/* Waits for a session, or with up = false for the end of the stream. */
int link_wait(Link *link, bool up, int timeout_ms);

/* request is {"op": NAME, ...}, for one of the helper's operations. Follow it with one of the next three
 * calls. */
Remote *link_open(Link *link, Json *request, Error **error);
/* Takes over descriptors for the operation's stdin, stdout and stderr; -1 means none. */
void remote_attach(Remote *remote, int in, int out, int err);
/* Takes over a connected socket, which then talks to the other end. The channel ends when both directions
 * have. */
void remote_splice(Remote *remote, int socket);
/* Returns a non-blocking socket that writes to the operation's stdin and reads its stdout; a worker may use
 * it. */
int remote_socket(Remote *remote, Error **error);

void remote_send(Remote *remote, Json *message);
/* Waits for the end. Fails if the channel was cut or the result is {"error": TEXT}. */
int remote_wait(Remote *remote, int timeout_ms, Error **error);
/* Aborts the channel if it is still open. */
void remote_clear(Remote **remote);
#define AUTO_REMOTE __attribute__((cleanup(remote_clear)))

/* What link_call() sends and collects. Everything may be left out. */
typedef struct Exchange {
    const void *input;
    size_t input_length;
    int *input_fd; /* instead of input: a pipe or socket, which is taken over */
    /* Gets stdout (stream 0) and stderr (stream 1) as they come. It may wait, and fails the call by returning
     * -1. */
    int (*on_output)(void *context, unsigned stream, const char *bytes, size_t length, Error **error);
    void *context;
    Buf *output;         /* gets stdout */
    size_t output_limit; /* 0: 16 MiB */
    int timeout_ms;      /* for the whole call; 0: a minute; -1: none */
    Json **result;
} Exchange;

/* Runs one operation to its end. exchange may be NULL. */
int link_call(Link *link, Json *request, const Exchange *exchange, Error **error);
/* The same for a channel that is already open. */
int remote_exchange(Remote *remote, const Exchange *exchange, Error **error);
