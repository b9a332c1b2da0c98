/* What mux.c (the session) and channel.c (the streams) know of each other. */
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

struct Mux {
    MuxRole role;
    const MuxHandlers *handlers;
    void *context;
    int poller, kicker;
    bool running, kicked;

    Watch stream;
    bool readable, writable;
    Buf in, out, json;
    uint32_t tag; /* of the session; 0 between sessions */
    uint32_t offered_tag;
    unsigned restarts;
    int64_t restarts_since;

    List ready;   /* watches with work to do */
    List stalled; /* sources that wait for room in out */
    List drains;  /* pipes of finished channels */
    List channels[MUX_BUCKETS];
    uint32_t next_id;
    size_t own_count, peer_count;
};

void watch_start(Watch *watch, Mux *mux, int fd, uint32_t events, void (*ready)(void *), void *context);
void watch_queue(Watch *watch);
/* Stops watching and returns the descriptor, or -1. */
int watch_stop(Watch *watch);
void watch_close(Watch *watch);

void mux_send(Mux *mux, const Frame *frame);
void mux_send_json(Mux *mux, FrameType type, uint32_t channel, const char *text);
bool mux_congested(const Mux *mux);

/* Acts on one frame from the peer; -1 if it breaks the protocol. json is set for the types that carry it. */
int channel_receive(Mux *mux, const Frame *frame, Json *json);
void channel_end_all(Mux *mux);
void channel_close_drains(Mux *mux);
