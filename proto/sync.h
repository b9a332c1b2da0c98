/* The messages that carry files between daemon and helper, over one channel; sync_receive() is their only
 * parser.
 *
 *   message = SyncHeader path [body]          body = (length:u32 bytes)* (0 | 0xffffffff if reading failed)
 *
 * The daemon sends a batch of requests and SYNC_END. Only then does the helper write: one SYNC_RESULT or
 * SYNC_DATA for each request that has an answer, changes first and each kind in order, then SYNC_CHANGEs,
 * then SYNC_END. So a batch may be of any length, and neither side can wait for the other to read. */
#pragma once

#include "proto/error.h"
#include "proto/tree.h"

typedef enum SyncType {
    SYNC_END = 1, /* from the helper, path says what it could not scan */
    SYNC_PUT,     /* body; number is the mode (0 removes), state the expected one -> SYNC_RESULT */
    SYNC_GET,     /* -> SYNC_DATA; number is an errno */
    SYNC_PIN,     /* report this path even if it is ignored */
    SYNC_GIT,     /* body: arguments that end with NULs, an empty one, stdin -> SYNC_DATA, then SYNC_RESULT */
    SYNC_STAT,    /* follows symlinks -> SYNC_RESULT */
    SYNC_TREE,    /* -> a SYNC_PUT for all at and below path, as "." and "./NAME", then SYNC_RESULT */
    SYNC_RESULT,  /* number is an errno or git's exit status; path may explain it */
    SYNC_DATA,
    SYNC_REPOSITORY, /* among the changes: a folder that may hold a .git */
    SYNC_CHANGE,
} SyncType;

enum {
    SYNC_ANY = 1,    /* PUT: whatever the state */
    SYNC_CLEARS = 2, /* PUT: as in TreeChange */
    SYNC_SILENT = 4, /* PUT: no answer; the first failure comes as an extra one, with its path */
    SYNC_SCAN = 1,   /* END from the daemon: report changes */
    SYNC_RESCAN = 2, /* END from the daemon: trust no events */
    SYNC_BLIND = 1,  /* END from the helper: changes raise no alarm */
    SYNC_GONE = 2,   /* END from the helper: the root folder was removed or replaced */
};

typedef struct SyncHeader {
    uint8_t type, flags;
    uint16_t path_length;
    uint32_t number;
    int64_t mtime;
    uint64_t size;
    FileState state;
} SyncHeader;

/* The first failure sticks: later sends do nothing and receives fail, so a batch needs only one check. */
typedef struct Wire {
    Reader body; /* of the message last received; what is left unread is skipped */
    int in, out;
    int timeout_ms; /* for each wait on a non-blocking descriptor */
    int failure;    /* an errno */
    Buf input, output, path;
    size_t lent;
    bool in_body;
    uint64_t body_left; /* the receiver may lower this, to hold the sender to a size */
} Wire;

#define AUTO_WIRE __attribute__((cleanup(wire_clear)))

Wire wire_new(int in, int out, int timeout_ms);
void wire_clear(Wire *wire); /* closes nothing */
int wire_flush(Wire *wire);

void sync_encode(Buf *out, SyncHeader header, const char *path);
void sync_send(Wire *wire, SyncHeader header, const char *path);
/* Sends content, which may be NULL, as the body. Fails with errno if reading it did. */
int sync_send_body(Wire *wire, Reader *content);
void sync_send_bytes(Wire *wire, const void *bytes, size_t length);
/* Returns the path, which lasts until the next call, or NULL. It holds no NUL, and is otherwise unchecked. */
const char *sync_receive(Wire *wire, SyncHeader *header);
/* Carries out a SYNC_PUT, whose body is content. */
int sync_apply(Reader *content, const SyncHeader *header, Tree *tree, const char *path, FileState *result);

typedef bool (*SyncFilter)(void *context, const char *path, mode_t *mode);

typedef struct SyncWalk {
    bool follow; /* symlinks below the start; the start itself is always followed */
    SyncFilter filter;
    void *context;
    uint64_t files, bytes;
} SyncWalk;

/* Sends the file or tree at source as silent, unconditional SYNC_PUTs for `name` and below. */
int sync_send_tree(Wire *wire, const char *source, const char *name, SyncWalk *walk, Error **error);
