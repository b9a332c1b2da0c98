/* The life of a channel, from its request to its result. */
#include "proto/mux-private.h"

#include <fcntl.h>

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

static void channel_free(Channel *channel) {
    streams_free(channel);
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

static Channel *channel_new(Mux *mux, uint32_t id) {
    Channel *channel = xalloc(sizeof(Channel));
    channel->mux = mux;
    channel->id = id;
    channel->settle = (Watch){.mux = mux, .fd = -1, .ready = settle, .context = channel};
    streams_init(channel);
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
        sink_end(&channel->sinks[i]);
    }
}

int channel_receive(Mux *mux, const Frame *frame, Json *json) {
    if (frame->type == FRAME_OPEN)
        return receive_open(mux, frame->channel, json);
    /* Frames cross an END or an ABORT on the wire; ids are not reused, so late ones are simply dropped. */
    Channel *channel = find(mux, frame->channel);
    if (!channel || channel->peer_result)
        return 0;
    switch (frame->type) {
    case FRAME_MESSAGE:
        if (channel->handlers && channel->handlers->message)
            channel->handlers->message(channel->context, json);
        return 0;
    case FRAME_END:
        receive_end(channel, json);
        return 0;
    case FRAME_ABORT:
        end(channel, NULL);
        return 0;
    default:
        return stream_receive(channel, frame);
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

void channel_send(Channel *channel, Json *message) {
    if (channel->mux->out.length < 2 * MUX_MAX_JSON)
        mux_send_json(channel->mux, FRAME_MESSAGE, channel->id, json_text(message));
}

void channel_finish(Channel *channel, Json *result) {
    channel->handlers = NULL;
    channel->own_result = xstrdup(json_text(result));
    for (size_t i = 0; i < 2; i++) {
        sink_close(&channel->sinks[i]);
        source_finish(&channel->sources[i]);
    }
}

void channel_abort(Channel *channel) {
    send_control(channel, FRAME_ABORT, 0);
    channel_free(channel);
}
