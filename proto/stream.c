/* The data of a channel: sources, sinks and their windows. */
#include "proto/mux-private.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct Drain {
    Watch watch;
    List node;
} Drain;

void send_control(Channel *channel, FrameType type, ptrdiff_t stream) {
    mux_send(channel->mux, &(Frame){.type = type, .channel = channel->id, .stream = (uint8_t)stream});
}

static void drain_free(Drain *drain) {
    watch_close(&drain->watch);
    list_remove(&drain->node);
    free(drain);
}

static void drain_ready(void *context) {
    Drain *drain = context;
    char dropped[16 * KIB];
    ssize_t n = read(drain->watch.fd, dropped, sizeof(dropped));
    if (n > 0)
        watch_queue(&drain->watch);
    else if (n == 0 || errno != EAGAIN)
        drain_free(drain);
}

void mux_close_drains(Mux *mux) {
    LIST_FOREACH (node, &mux->drains)
        drain_free(CONTAINER(node, Drain, node));
}

void source_close(Source *source) {
    watch_close(&source->watch);
    source->done = true;
    watch_queue(&source->channel->settle);
}

static void source_abandon(Source *source) {
    Mux *mux = source->channel->mux;
    Drain *drain = xalloc(sizeof(Drain));
    watch_start(&drain->watch, mux, watch_stop(&source->watch), EPOLLIN, drain_ready, drain);
    list_append(&mux->drains, &drain->node);
    source_close(source);
}

/* Not on the host, where large pipes count against all of the user's programs. */
static bool grow_pipe(const Mux *mux, int fd) {
    return mux->role != MUX_DAEMON && fcntl(fd, F_SETPIPE_SZ, MUX_WIDE_WINDOW) > 0;
}

/* Returns as read() does. */
static ssize_t source_send(Source *source, size_t room) {
    Channel *channel = source->channel;
    Mux *mux = channel->mux;
    Frame frame = {
        .type = FRAME_DATA, .channel = channel->id, .stream = (uint8_t)(source - channel->sources)};
    if (mux->bulk.free)
        return bulk_send(mux, frame, source, room);
    ssize_t n = read(source->watch.fd, frame_begin(&mux->out), SMALLER(room, FRAME_MAX_PAYLOAD));
    frame.length = (size_t)n;
    if (n > 0)
        frame_finish(&mux->out, mux->tag, &frame);
    return n;
}

static void source_ready(void *context) {
    Source *source = context;
    Channel *channel = source->channel;
    Mux *mux = channel->mux;
    ptrdiff_t stream = source - channel->sources;
    if (source->left && !source->credit)
        return;
    if (mux_congested(mux)) {
        list_append(&mux->stalled, &source->watch.queued);
        return;
    }
    size_t room = SMALLER(source->credit, source->left);
    ssize_t n = room ? source_send(source, room) : -1;
    if (n > 0) {
        source->credit -= (size_t)n;
        channel->sent += (size_t)n;
        source->left -= channel->own_result ? (size_t)n : 0;
        watch_queue(&source->watch);
    } else if (room && (n == 0 || errno != EAGAIN)) {
        send_control(channel, FRAME_EOF, stream);
        source_close(source);
    } else if (channel->own_result) {
        source_abandon(source);
    }
}

void source_finish(Source *source) {
    if (source->watch.fd < 0)
        return;
    /* The bound keeps a background writer from delaying the result. A terminal also holds bytes that FIONREAD
     * does not count, and one byte more lets the read see the end of a pipe. */
    int held = 0;
    ioctl(source->watch.fd, FIONREAD, &held);
    source->left = (size_t)held + (isatty(source->watch.fd) ? 128 * KIB : 1);
    watch_queue(&source->watch);
}

static int source_receive_credit(Source *source, int64_t credit) {
    if (credit < 0 || (size_t)credit > MUX_WIDE_WINDOW - source->credit)
        return -1;
    source->credit += (size_t)credit;
    if (source->watch.fd < 0)
        return 0;
    if (source->credit > MUX_WINDOW && !source->wide) {
        source->wide = true;
        source->wide_pipe = grow_pipe(source->watch.mux, source->watch.fd);
    }
    watch_queue(&source->watch);
    return 0;
}

static size_t sink_backlog(const Sink *sink) {
    return sink->piped + sink->pending.length;
}

static void sink_drop_backlog(Sink *sink) {
    wide_pipe_close(sink->pipe);
    sink->piped = 0;
    buf_clear(&sink->pending);
}

void sink_close(Sink *sink) {
    if (sink->watch.fd >= 0)
        shutdown(sink->watch.fd, SHUT_WR);
    watch_close(&sink->watch);
    sink_drop_backlog(sink);
    sink->done = true;
    watch_queue(&sink->channel->settle);
}

/* Returns the credit that this adds. Only a few sinks are widened, which bounds the memory for a box. */
static size_t sink_widen(Sink *sink) {
    Mux *mux = sink->channel->mux;
    if (sink->window > MUX_WINDOW || sink->channel->received < MUX_WINDOW || !mux->bulk.agreed ||
        mux->wide_count == MUX_MAX_WIDE || sink->done)
        return 0;
    mux->wide_count++;
    sink->window = MUX_WIDE_WINDOW;
    grow_pipe(mux, sink->watch.fd);
    if (mux->role != MUX_DAEMON && !isatty(sink->watch.fd))
        wide_pipe_open(sink->pipe);
    return MUX_WIDE_WINDOW - MUX_WINDOW;
}

/* Takes the outcome of a write. Returns how many bytes went, or -1 once the sink is closed because its reader
 * has gone. */
static ssize_t sink_account(Sink *sink, ssize_t n) {
    Channel *channel = sink->channel;
    ptrdiff_t stream = sink - channel->sinks;
    if (n < 0 && errno != EAGAIN) {
        send_control(channel, FRAME_SHUT, stream);
        sink_close(sink);
        return -1;
    }
    sink->written += (size_t)LARGER(n, 0);
    if (sink->written >= sink->window / 4) {
        Frame frame = {.type = FRAME_CREDIT, .channel = channel->id, .stream = (uint8_t)stream};
        mux_send_number(channel->mux, frame, sink->written + sink_widen(sink));
        sink->written = 0;
    }
    return LARGER(n, 0);
}

static ssize_t sink_write(Sink *sink, const char *bytes, size_t length) {
    int fd = sink->watch.fd;
    return sink_account(sink, sink->done ? (ssize_t)length : fd < 0 ? 0 : write(fd, bytes, length));
}

static void sink_ready(void *context) {
    Sink *sink = context;
    while (sink->piped) {
        ssize_t n = splice(sink->pipe[0], NULL, sink->watch.fd, NULL, sink->piped, SPLICE_F_NONBLOCK);
        if (sink_account(sink, n) <= 0)
            return;
        sink->piped -= (size_t)n;
    }
    while (sink->pending.length) {
        ssize_t n = sink_write(sink, sink->pending.data, sink->pending.length);
        if (n <= 0)
            return;
        buf_consume(&sink->pending, (size_t)n);
    }
    buf_clear(&sink->pending);
    if (sink->eof && (sink->watch.fd >= 0 || sink->done))
        sink_close(sink);
}

void sink_end(Sink *sink) {
    sink->eof = true;
    sink_ready(sink);
}

static int sink_receive(Sink *sink, const Frame *frame) {
    if (sink->eof || sink_backlog(sink) + frame->length > sink->window)
        return -1;
    sink->channel->received += frame->length;
    if (!frame->length)
        return 0;
    /* Into the pipe where it can, so that the pages that follow need not be copied to stay in order. */
    bool queue = sink->piped && !sink->pending.length;
    ssize_t n = queue                ? write(sink->pipe[1], frame->payload, frame->length)
                : sink_backlog(sink) ? 0
                                     : sink_write(sink, frame->payload, frame->length);
    if (queue) {
        n = LARGER(n, 0);
        sink->piped += (size_t)n;
    }
    if (n >= 0 && (size_t)n < frame->length) {
        buf_add(&sink->pending, frame->payload + n, frame->length - (size_t)n);
        /* A terminal may take part of a write without ever having been full. */
        if (n > 0)
            watch_queue(&sink->watch);
    }
    return 0;
}

static int sink_receive_bulk(Sink *sink, Frame frame) {
    ssize_t piped = bulk_fetch(sink->channel->mux, &frame, sink->pending.length ? -1 : sink->pipe[1]);
    if (piped < 0)
        return -1;
    sink->piped += (size_t)piped;
    sink->channel->received += (size_t)piped;
    if (piped)
        watch_queue(&sink->watch);
    return sink_receive(sink, &frame);
}

int stream_receive(Channel *channel, const Frame *frame) {
    Source *source = &channel->sources[frame->stream];
    Sink *sink = &channel->sinks[frame->stream];
    switch (frame->type) {
    case FRAME_DATA:
        return sink_receive(sink, frame);
    case FRAME_BULK:
        return sink_receive_bulk(sink, *frame);
    case FRAME_CREDIT:
        return source_receive_credit(source, frame_number(frame));
    case FRAME_EOF:
        sink_end(sink);
        return 0;
    default:
        source_close(source);
        return 0;
    }
}

void streams_init(Channel *channel) {
    for (size_t i = 0; i < 2; i++) {
        channel->sources[i] =
            (Source){.watch.fd = -1, .channel = channel, .credit = MUX_WINDOW, .left = SIZE_MAX};
        channel->sinks[i] =
            (Sink){.watch.fd = -1, .channel = channel, .window = MUX_WINDOW, .pipe = {-1, -1}};
    }
}

void streams_free(Channel *channel) {
    for (size_t i = 0; i < 2; i++) {
        watch_close(&channel->sources[i].watch);
        watch_close(&channel->sinks[i].watch);
        sink_drop_backlog(&channel->sinks[i]);
        channel->mux->wide_count -= channel->sinks[i].window > MUX_WINDOW;
    }
}

bool channel_backlogged(const Channel *channel) {
    return sink_backlog(&channel->sinks[0]) || sink_backlog(&channel->sinks[1]);
}

void channel_set_source(Channel *channel, unsigned stream, int fd) {
    Source *source = &channel->sources[stream];
    if (source->done) {
        fd_close(&fd);
    } else if (fd < 0) {
        send_control(channel, FRAME_EOF, stream);
        source_close(source);
    } else {
        watch_start(&source->watch, channel->mux, fd, EPOLLIN, source_ready, source);
    }
}

void channel_set_sink(Channel *channel, unsigned stream, int fd) {
    Sink *sink = &channel->sinks[stream];
    if (fd < 0) {
        sink->done = true;
        sink_ready(sink);
        watch_queue(&channel->settle);
        return;
    }
    watch_start(&sink->watch, channel->mux, fd, EPOLLOUT, sink_ready, sink);
    if (sink->pending.length || sink->eof)
        watch_queue(&sink->watch);
}
