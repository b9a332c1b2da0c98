#include "proto/mux-private.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct Source {
    Watch watch;
    Channel *channel;
    size_t credit;
    size_t left; /* of a finishing channel: what may still be read */
    bool done;
} Source;

typedef struct Sink {
    Watch watch;
    Channel *channel;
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

typedef struct Drain {
    Watch watch;
    List node;
} Drain;

static bool opened_by_daemon(uint32_t id) {
    return id & 1;
}

static size_t *counter(Mux *mux, uint32_t id) {
    return opened_by_daemon(id) == (mux->role == MUX_DAEMON) ? &mux->own_count : &mux->peer_count;
}

static bool at_limit(Mux *mux, uint32_t id) {
    return *counter(mux, id) >= (opened_by_daemon(id) ? MUX_MAX_CHANNELS : MUX_MAX_GUEST_CHANNELS);
}

static Channel *find(Mux *mux, uint32_t id) {
    LIST_FOREACH (node, &mux->channels[id / 2 % MUX_BUCKETS])
        if (CONTAINER(node, Channel, bucket)->id == id)
            return CONTAINER(node, Channel, bucket);
    return NULL;
}

static void send_control(Channel *channel, FrameType type, ptrdiff_t stream) {
    mux_send(channel->mux, &(Frame){.type = type, .channel = channel->id, .stream = (uint8_t)stream});
}

static void channel_free(Channel *channel) {
    for (size_t i = 0; i < 2; i++) {
        watch_close(&channel->sources[i].watch);
        watch_close(&channel->sinks[i].watch);
        buf_clear(&channel->sinks[i].pending);
    }
    watch_stop(&channel->settle);
    list_remove(&channel->bucket);
    --*counter(channel->mux, channel->id);
    free(channel->own_result);
    json_object_put(channel->peer_result);
    free(channel);
}

static void end(Channel *channel, Json *result) {
    if (channel->handlers && channel->handlers->end)
        channel->handlers->end(channel->context, result);
    channel_free(channel);
}

static void settle(void *context) {
    Channel *channel = context;
    bool sent = channel->sources[0].watch.fd < 0 && channel->sources[1].watch.fd < 0;
    if (channel->peer_result) {
        if (!channel_backlogged(channel))
            end(channel, channel->peer_result);
    } else if (channel->own_result ? sent : channel->spliced && sent && channel->sinks[0].done) {
        mux_send_json(channel->mux, FRAME_END, channel->id, channel->own_result ? channel->own_result : "{}");
        AUTO_JSON Json *nothing = json_object_new_object();
        end(channel, nothing);
    }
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

void channel_close_drains(Mux *mux) {
    LIST_FOREACH (node, &mux->drains)
        drain_free(CONTAINER(node, Drain, node));
}

static void source_close(Source *source) {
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
    size_t room = SMALLER(SMALLER(source->credit, source->left), FRAME_MAX_PAYLOAD);
    ssize_t n = room ? read(source->watch.fd, frame_begin(&mux->out), room) : -1;
    if (n > 0) {
        Frame frame = {
            .type = FRAME_DATA, .channel = channel->id, .stream = (uint8_t)stream, .length = (size_t)n};
        frame_finish(&mux->out, mux->tag, &frame);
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

static void sink_close(Sink *sink) {
    if (sink->watch.fd >= 0)
        shutdown(sink->watch.fd, SHUT_WR);
    watch_close(&sink->watch);
    buf_clear(&sink->pending);
    sink->done = true;
    watch_queue(&sink->channel->settle);
}

/* Returns how many bytes went, or -1 once the sink is closed because its reader has gone. */
static ssize_t sink_write(Sink *sink, const char *bytes, size_t length) {
    Channel *channel = sink->channel;
    ptrdiff_t stream = sink - channel->sinks;
    ssize_t n = sink->done ? (ssize_t)length : sink->watch.fd < 0 ? 0 : write(sink->watch.fd, bytes, length);
    if (n < 0 && errno != EAGAIN) {
        send_control(channel, FRAME_SHUT, stream);
        sink_close(sink);
        return -1;
    }
    sink->written += (size_t)LARGER(n, 0);
    if (sink->written >= MUX_WINDOW / 4) {
        uint32_t credit = htole32((uint32_t)sink->written);
        mux_send(channel->mux, &(Frame){.type = FRAME_CREDIT,
                                        .channel = channel->id,
                                        .stream = (uint8_t)stream,
                                        .payload = (const char *)&credit,
                                        .length = sizeof(credit)});
        sink->written = 0;
    }
    return LARGER(n, 0);
}

static void sink_ready(void *context) {
    Sink *sink = context;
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

static int sink_receive(Sink *sink, const Frame *frame) {
    if (sink->eof || sink->pending.length + frame->length > MUX_WINDOW)
        return -1;
    sink->channel->received += frame->length;
    ssize_t n = sink->pending.length ? 0 : sink_write(sink, frame->payload, frame->length);
    if (n >= 0 && (size_t)n < frame->length) {
        buf_add(&sink->pending, frame->payload + n, frame->length - (size_t)n);
        /* A terminal may take part of a write without ever having been full. */
        if (n > 0)
            watch_queue(&sink->watch);
    }
    return 0;
}

static int source_receive_credit(Source *source, const Frame *frame) {
    uint32_t credit;
    if (frame->length != sizeof(credit))
        return -1;
    memcpy(&credit, frame->payload, sizeof(credit));
    if (le32toh(credit) > MUX_WINDOW - source->credit)
        return -1;
    source->credit += le32toh(credit);
    if (source->watch.fd >= 0)
        watch_queue(&source->watch);
    return 0;
}

static Channel *channel_new(Mux *mux, uint32_t id) {
    Channel *channel = xalloc(sizeof(Channel));
    channel->mux = mux;
    channel->id = id;
    channel->settle = (Watch){.mux = mux, .fd = -1, .ready = settle, .context = channel};
    for (size_t i = 0; i < 2; i++) {
        channel->sources[i] =
            (Source){.watch.fd = -1, .channel = channel, .credit = MUX_WINDOW, .left = SIZE_MAX};
        channel->sinks[i] = (Sink){.watch.fd = -1, .channel = channel};
    }
    list_append(&mux->channels[id / 2 % MUX_BUCKETS], &channel->bucket);
    ++*counter(mux, id);
    return channel;
}

static int receive_open(Mux *mux, uint32_t id, Json *request) {
    if (counter(mux, id) != &mux->peer_count || find(mux, id))
        return -1;
    if (at_limit(mux, id) || !mux->handlers->open) {
        mux_send(mux, &(Frame){.type = FRAME_ABORT, .channel = id});
        return 0;
    }
    Channel *channel = channel_new(mux, id);
    /* Whoever opens a channel has one stream to send, so nothing need be buffered for a second. */
    channel->sinks[1].done = true;
    mux->handlers->open(mux->context, channel, request);
    return 0;
}

static void receive_end(Channel *channel, Json *result) {
    channel->peer_result = json_object_get(result);
    for (size_t i = 0; i < 2; i++) {
        source_close(&channel->sources[i]);
        channel->sinks[i].eof = true;
        sink_ready(&channel->sinks[i]);
    }
}

int channel_receive(Mux *mux, const Frame *frame, Json *json) {
    if (frame->type == FRAME_OPEN)
        return receive_open(mux, frame->channel, json);
    /* Frames cross an END or an ABORT on the wire; ids are not reused, so late ones are simply dropped. */
    Channel *channel = find(mux, frame->channel);
    if (!channel || channel->peer_result)
        return 0;
    Source *source = &channel->sources[frame->stream];
    Sink *sink = &channel->sinks[frame->stream];
    switch (frame->type) {
    case FRAME_DATA:
        return sink_receive(sink, frame);
    case FRAME_CREDIT:
        return source_receive_credit(source, frame);
    case FRAME_EOF:
        sink->eof = true;
        sink_ready(sink);
        return 0;
    case FRAME_SHUT:
        source_close(source);
        return 0;
    case FRAME_MESSAGE:
        if (channel->handlers && channel->handlers->message)
            channel->handlers->message(channel->context, json);
        return 0;
    case FRAME_END:
        receive_end(channel, json);
        return 0;
    default:
        end(channel, NULL);
        return 0;
    }
}

void channel_end_all(Mux *mux) {
    for (size_t i = 0; i < MUX_BUCKETS; i++)
        for (List *node; (node = list_first(&mux->channels[i]));)
            end(CONTAINER(node, Channel, bucket), NULL);
}

Channel *channel_open(Mux *mux, Json *request, Error **error) {
    const char *text = json_text(request);
    if (!mux->tag)
        error_set(error, "the helper in the box is not connected");
    else if (at_limit(mux, mux->next_id))
        error_kind(error, "limit", "the box has reached its limit of %zu commands and connections at once",
                   mux->own_count);
    else if (strlen(text) > MUX_MAX_JSON)
        error_kind(error, "limit", "the request is larger than the limit of %zu MiB", MUX_MAX_JSON / MIB);
    else if (mux->out.length > 2 * MUX_MAX_JSON)
        error_set(error, "the helper in the box has stopped reading");
    else {
        while (find(mux, mux->next_id))
            mux->next_id += 2;
        Channel *channel = channel_new(mux, mux->next_id);
        mux->next_id += 2;
        mux_send_json(mux, FRAME_OPEN, channel->id, text);
        return channel;
    }
    return NULL;
}

void channel_set_handlers(Channel *channel, const ChannelHandlers *handlers, void *context) {
    channel->handlers = handlers;
    channel->context = context;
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

void channel_splice(Channel *channel, int socket) {
    int copy = fcntl(socket, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        fd_close(&socket);
    channel->spliced = true;
    channel_set_source(channel, 0, socket);
    channel_set_sink(channel, 0, copy);
    channel_set_sink(channel, 1, -1);
}

void channel_totals(const Channel *channel, uint64_t *sent, uint64_t *received) {
    *sent = channel->sent;
    *received = channel->received;
}

bool channel_backlogged(const Channel *channel) {
    return channel->sinks[0].pending.length || channel->sinks[1].pending.length;
}

void channel_send(Channel *channel, Json *message) {
    if (channel->mux->out.length < 2 * MUX_MAX_JSON)
        mux_send_json(channel->mux, FRAME_MESSAGE, channel->id, json_text(message));
}

void channel_finish(Channel *channel, Json *result) {
    channel->handlers = NULL;
    channel->own_result = xstrdup(json_text(result));
    for (size_t i = 0; i < 2; i++) {
        sink_close(&channel->sinks[i]);
        Source *source = &channel->sources[i];
        if (source->watch.fd < 0)
            continue;
        /* The bound keeps a background writer from delaying the result. A terminal also holds bytes that
         * FIONREAD does not count, and one byte more lets the read see the end of a pipe. */
        int held = 0;
        ioctl(source->watch.fd, FIONREAD, &held);
        source->left = (size_t)held + (isatty(source->watch.fd) ? 128 * KIB : 1);
        watch_queue(&source->watch);
    }
}

void channel_abort(Channel *channel) {
    send_control(channel, FRAME_ABORT, 0);
    channel_free(channel);
}
