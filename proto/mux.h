/* Many channels on one byte stream; the daemon and the helper run this same code.
 *
 * A channel joins descriptors on one side to descriptors on the other. Each side has up to two sources, which
 * are read and sent, and two sinks, which get what the peer's sources of the same number sent. Every stream
 * has its own window, so one slow reader stalls nothing else, and a peer that overruns a window loses the
 * session. Nothing here waits for a peer, and callbacks run only inside mux_run(), mux_detach() and
 * mux_free(). */
#pragma once

#include "proto/json.h"

#define MUX_WINDOW (256 * KIB)
#define MUX_WIDE_WINDOW MIB          /* of a busy stream to or from a VM */
#define MUX_MAX_WIDE 16              /* sinks with that window, on each side */
#define MUX_BULK_HALF MIB            /* the slots of one direction */
#define MUX_MAX_JSON (8 * MIB)       /* in a frame from the daemon */
#define MUX_MAX_GUEST_JSON (1 * MIB) /* in a frame from the helper */
#define MUX_MAX_CHANNELS 1024        /* that the daemon may have open */
#define MUX_MAX_GUEST_CHANNELS 512   /* that the helper may have open */

typedef struct Mux Mux;
typedef struct Channel Channel;

typedef struct MuxHandlers {
    /* A session began (true) or ended (false). Its channels end with it. */
    void (*session)(void *context, bool up);
    /* The peer opened a channel. Attach descriptors and handlers, now or later, or finish or abort it. */
    void (*open)(void *context, Channel *channel, Json *request);
    /* The stream ended (cause is NULL) or the peer is of no use. Its descriptor is closed. */
    void (*lost)(void *context, const char *cause);
} MuxHandlers;

typedef struct ChannelHandlers {
    void (*message)(void *context, Json *message);
    /* The channel is over and is freed on return. result is the peer's, delivered after all its data, or NULL
     * after an abort or a lost session. Not called once this side has finished or aborted the channel. */
    void (*end)(void *context, Json *result);
} ChannelHandlers;

typedef enum MuxRole {
    MUX_DAEMON,
    MUX_HELPER,      /* on a socket */
    MUX_HELPER_PORT, /* on a virtio port, where end of input only means that the daemon is away */
} MuxRole;

Mux *mux_new(MuxRole role, const MuxHandlers *handlers, void *context, Error **error);
void mux_free(Mux *mux);
/* Before the stream: takes over a VM's bulk file, of twice MUX_BULK_HALF. The helper has it as a disk, opened
 * with O_DIRECT, and may have its first half mapped at `shared` too. It is used if both sides have it. */
void mux_set_bulk(Mux *mux, int fd, char *shared);
/* Takes over fd as the byte stream, in place of any earlier one, and starts a session on it. */
void mux_attach(Mux *mux, int fd);
void mux_detach(Mux *mux);
/* Readable when mux_run() has work. */
int mux_fd(const Mux *mux);
/* Waits up to timeout_ms (-1: for ever), then does a bounded amount of work. */
void mux_run(Mux *mux, int timeout_ms);

/* Calls ready() from mux_run() when fd gets input. Edge-triggered: read until EAGAIN. Does not own fd. */
typedef struct Watch Watch;
Watch *mux_watch(Mux *mux, int fd, void (*ready)(void *context), void *context);
void mux_unwatch(Watch *watch);

Channel *channel_open(Mux *mux, Json *request, Error **error);
void channel_set_handlers(Channel *channel, const ChannelHandlers *handlers, void *context);
/* These take over a pipe, socket or terminal. With -1, a source is empty and a sink discards. */
void channel_set_source(Channel *channel, unsigned stream, int fd);
void channel_set_sink(Channel *channel, unsigned stream, int fd);
/* Joins a socket to stream 0 both ways. The channel then ends by itself once both directions have. */
void channel_splice(Channel *channel, int socket);
/* The data bytes so far. */
void channel_totals(const Channel *channel, uint64_t *sent, uint64_t *received);
/* Whether data is waiting for one of our sinks' readers. */
bool channel_backlogged(const Channel *channel);
void channel_send(Channel *channel, Json *message);
/* Sends what the sources hold now, then result. What is written to their pipes later is read and dropped, so
 * that a background process that inherited them lives on. After this call, and after an abort, the channel is
 * not yours. */
void channel_finish(Channel *channel, Json *result);
void channel_abort(Channel *channel);
