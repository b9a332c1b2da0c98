/* What mux.c (the session), channel.c, stream.c and bulk.c know of each other. */
#pragma once

#include "proto/frame.h"
#include "proto/mux.h"

#define MUX_BUCKETS 256

struct Watch {
    Mux *mux;
    int fd;
    void (*ready)(void *context);
    void *context;
    List queued; /* in mux->ready or mux->stalled */
};

typedef struct Bulk {
    int disk, scratch[2];
    char *shared;
    bool agreed, sending;    /* this side has offered slots; it has been offered some, and can fill them */
    uint32_t sent, received; /* slots so far */
    bool hasty;              /* the helper has just sent a slot that was not full */
    unsigned free;           /* slots that this side may fill */
    unsigned unanswered;     /* slots received since the stream was last written to */
} Bulk;

struct Mux {
    MuxRole role;
    const MuxHandlers *handlers;
    void *context;
    int poller, kicker;
    bool running, kicked;

    Watch stream;
    bool readable, writable;
    Buf in, out, json;
    Bulk bulk;
    uint32_t tag; /* of the session; 0 between sessions */
    uint32_t offered_tag;
    unsigned restarts;
    int64_t restarts_since;

    List ready;   /* watches with work to do */
    List stalled; /* sources that wait for room in out */
    List drains;  /* pipes of finished channels */
    List channels[MUX_BUCKETS];
    uint32_t next_id;
    size_t own_count, peer_count, wide_count;
};

typedef struct Source {
    Watch watch;
    Channel *channel;
    size_t credit;
    size_t left; /* of a finishing channel: what may still be read */
    bool wide, wide_pipe, done;
} Source;

typedef struct Sink {
    Watch watch;
    Channel *channel;
    size_t window;
    int pipe[2]; /* of a wide sink in a VM: holds pages from the bulk disk, ahead of pending */
    size_t piped;
    Buf pending;
    size_t written; /* and not yet credited */
    bool eof, done;
} Sink;

struct Channel {
    Mux *mux;
    uint32_t id;
    List bucket;
    Source sources[2];
    Sink sinks[2];
    const ChannelHandlers *handlers;
    void *context;
    bool spliced;
    uint64_t sent, received;
    Watch settle;      /* has no descriptor: queued to see whether the channel is over */
    char *own_result;  /* waits for the sources to drain */
    Json *peer_result; /* waits for the sinks to drain */
};

void watch_start(Watch *watch, Mux *mux, int fd, uint32_t events, void (*ready)(void *), void *context);
void watch_queue(Watch *watch);
/* Stops watching and returns the descriptor, or -1. */
int watch_stop(Watch *watch);
void watch_close(Watch *watch);

void mux_send(Mux *mux, const Frame *frame);
void mux_send_number(Mux *mux, Frame frame, size_t number);
void mux_send_json(Mux *mux, FrameType type, uint32_t channel, const char *text);
bool mux_congested(const Mux *mux);

/* Acts on one frame from the peer; -1 if it breaks the protocol. json is set for the types that carry it. */
int channel_receive(Mux *mux, const Frame *frame, Json *json);
void channel_end_all(Mux *mux);

void send_control(Channel *channel, FrameType type, ptrdiff_t stream);
void streams_init(Channel *channel);
void streams_free(Channel *channel);
/* For the frames that belong to one stream. */
int stream_receive(Channel *channel, const Frame *frame);
void source_close(Source *source);
/* Sends what it holds now, and no more. */
void source_finish(Source *source);
void sink_close(Sink *sink);
void sink_end(Sink *sink);
void mux_close_drains(Mux *mux);

/* Makes a pipe for a wide window, unless it exists. */
bool wide_pipe_open(int ends[2]);
void wide_pipe_close(int ends[2]);
void bulk_begin(Mux *mux);
int bulk_receive_slots(Mux *mux, const Frame *frame);
/* After each run. */
void bulk_pace(Mux *mux);
int bulk_receive(Mux *mux, const Frame *frame);
/* Sends up to room bytes of the source as data with frame's channel and stream. Returns as read() does. */
ssize_t bulk_send(Mux *mux, Frame frame, const Source *source, size_t room);
/* Gets the data that a FRAME_BULK stands for. What `pipe` takes of it is counted in the result, and the rest
 * becomes the payload of *frame. After -1, what went into the pipe must not be used. */
ssize_t bulk_fetch(Mux *mux, Frame *frame, int pipe);
