#include "proto/mux-private.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

enum {
    OUT_CONGESTED = 128 * KIB, /* sources pause here, so that a new command does not queue behind bulk data */
    OUT_LIMIT = 32 * MIB,      /* reached only by a peer that never reads */
    OUT_WORTH_A_WRITE = 4 * KIB,
    ROUNDS = 8,
    MAX_VALUES = 32768,   /* in a text from the helper */
    MAX_OWN_VALUES = 256, /* the same, on a channel that the helper opened */
    MAX_OWN_JSON = 4 * KIB,
    OBJECT_WEIGHT = 8,
    MAX_RESTARTS = 30, /* in RESTART_PERIOD_MS */
    RESTART_PERIOD_MS = 10000,
};

static void kick(Mux *mux) {
    if (!mux->running && !mux->kicked)
        mux->kicked = eventfd_write(mux->kicker, 1) == 0;
}

void watch_start(Watch *watch, Mux *mux, int fd, uint32_t events, void (*ready)(void *), void *context) {
    *watch = (Watch){.mux = mux, .fd = fd, .ready = ready, .context = context};
    fcntl(fd, F_SETFL, O_NONBLOCK);
    epoll_ctl(mux->poller, EPOLL_CTL_ADD, fd, &(struct epoll_event){events | EPOLLET, {.ptr = watch}});
}

void watch_queue(Watch *watch) {
    if (!watch->queued.next)
        list_append(&watch->mux->ready, &watch->queued);
    kick(watch->mux);
}

int watch_stop(Watch *watch) {
    list_remove(&watch->queued);
    /* Closing alone would not do: a forked child or a dup() keeps the registration alive. */
    if (watch->fd >= 0)
        epoll_ctl(watch->mux->poller, EPOLL_CTL_DEL, watch->fd, NULL);
    return fd_take(&watch->fd);
}

void watch_close(Watch *watch) {
    int fd = watch_stop(watch);
    fd_close(&fd);
}

Watch *mux_watch(Mux *mux, int fd, void (*ready)(void *context), void *context) {
    Watch *watch = xalloc(sizeof(Watch));
    watch_start(watch, mux, fd, EPOLLIN, ready, context);
    return watch;
}

void mux_unwatch(Watch *watch) {
    if (watch)
        watch_stop(watch);
    free(watch);
}

void mux_send(Mux *mux, const Frame *frame) {
    if (mux->tag)
        frame_add(&mux->out, mux->tag, frame);
    kick(mux);
}

void mux_send_number(Mux *mux, Frame frame, size_t number) {
    uint32_t payload = htole32((uint32_t)number);
    frame.payload = (const char *)&payload;
    frame.length = sizeof(payload);
    mux_send(mux, &frame);
}

void mux_send_json(Mux *mux, FrameType type, uint32_t channel, const char *text) {
    size_t left = strlen(text);
    for (; left > FRAME_MAX_PAYLOAD; text += FRAME_MAX_PAYLOAD, left -= FRAME_MAX_PAYLOAD)
        mux_send(mux, &(Frame){.type = FRAME_PART, .payload = text, .length = FRAME_MAX_PAYLOAD});
    mux_send(mux, &(Frame){.type = type, .channel = channel, .payload = text, .length = left});
}

bool mux_congested(const Mux *mux) {
    return mux->out.length >= OUT_CONGESTED || (mux->bulk.sending && !mux->bulk.free);
}

static void end_session(Mux *mux) {
    bool was_up = mux->tag;
    mux->tag = 0;
    channel_end_all(mux);
    buf_clear(&mux->out);
    buf_clear(&mux->json);
    if (was_up && mux->handlers->session)
        mux->handlers->session(mux->context, false);
}

static void begin_session(Mux *mux, uint32_t tag) {
    mux->tag = tag;
    mux->next_id = mux->role == MUX_DAEMON ? 1 : 2;
    bulk_begin(mux);
    if (mux->handlers->session)
        mux->handlers->session(mux->context, true);
}

void mux_detach(Mux *mux) {
    watch_close(&mux->stream);
    mux->readable = mux->writable = false;
    buf_clear(&mux->in);
    end_session(mux);
}

static void lose(Mux *mux, const char *cause) {
    mux_detach(mux);
    if (mux->handlers->lost)
        mux->handlers->lost(mux->context, cause);
}

/* The daemon offers a new session. The helper waits for the greeting that follows the bytes it stumbled on.
 */
static void restart(Mux *mux) {
    end_session(mux);
    if (mux->role != MUX_DAEMON)
        return;
    if (now_ms() - mux->restarts_since > RESTART_PERIOD_MS) {
        mux->restarts_since = now_ms();
        mux->restarts = 0;
    }
    if (++mux->restarts > MAX_RESTARTS) {
        lose(mux, "the helper in the box keeps breaking the protocol");
        return;
    }
    mux->offered_tag = frame_new_tag();
    frame_add_greeting(&mux->out, mux->offered_tag, true);
}

/* For a helper whose daemon does not know that the session is over. */
static void ask_for_session(Mux *mux) {
    end_session(mux);
    frame_add_greeting(&mux->out, 0, true);
}

static void receive_greeting(Mux *mux, const Frame *frame) {
    if (mux->role != MUX_DAEMON) {
        frame_add_greeting(&mux->out, frame->tag, false);
        if (frame->version == FRAME_VERSION && frame->tag)
            begin_session(mux, frame->tag);
    } else if (!frame->tag) {
        /* A helper that has just started may have missed our greeting. */
        restart(mux);
    } else if (frame->tag == mux->offered_tag && frame->version != FRAME_VERSION) {
        lose(mux, "the helper in the box belongs to another release of agentbox");
    } else if (frame->tag == mux->offered_tag) {
        begin_session(mux, frame->tag);
    }
}

/* Parsed, a text of empty objects takes 260 times its size, and some results are kept as long as their
 * channel.
 */
static bool affordable(const Buf *json, uint32_t channel) {
    size_t values = 0;
    bool quoted = false;
    for (size_t i = 0; i < json->length; i++) {
        char byte = json->data[i];
        quoted ^= byte == '"';
        i += quoted && byte == '\\';
        values += quoted ? 0 : byte == '{' || byte == '[' ? OBJECT_WEIGHT : byte == ',';
    }
    bool helpers_own = channel % 2 == 0;
    return helpers_own ? values <= MAX_OWN_VALUES && json->length <= MAX_OWN_JSON : values <= MAX_VALUES;
}

static int receive_frame(Mux *mux, const Frame *frame) {
    if (frame->type == FRAME_SLOTS)
        return bulk_receive_slots(mux, frame);
    if (frame->type == FRAME_BULK)
        return bulk_receive(mux, frame);
    if (frame->type > FRAME_PART)
        return channel_receive(mux, frame, NULL);
    if (mux->json.length + frame->length > (mux->role == MUX_DAEMON ? MUX_MAX_GUEST_JSON : MUX_MAX_JSON))
        return -1;
    buf_add(&mux->json, frame->payload, frame->length);
    if (frame->type == FRAME_PART)
        return 0;
    if (mux->role == MUX_DAEMON && !affordable(&mux->json, frame->channel))
        return -1;
    AUTO_JSON Json *json = json_parse(mux->json.data, mux->json.length, NULL);
    buf_clear(&mux->json);
    return json_get_object(json, NULL) ? channel_receive(mux, frame, json) : -1;
}

static void parse_input(Mux *mux) {
    for (int status = 1; status && mux->stream.fd >= 0;) {
        Frame frame;
        size_t used;
        status = frame_next(&mux->in, mux->tag, &frame, &used);
        bool greeting = status > 0 && frame.type == FRAME_GREETING;
        bool rejected =
            status > 0 && !greeting && (receive_frame(mux, &frame) < 0 || mux->out.length > OUT_LIMIT);
        buf_consume(&mux->in, used);
        if (greeting)
            receive_greeting(mux, &frame);
        else if (rejected && mux->role != MUX_DAEMON)
            ask_for_session(mux);
        else if (rejected || status < 0)
            restart(mux);
    }
}

static void read_stream(Mux *mux) {
    /* A virtio port gives one page for each read. */
    for (size_t total = 0; mux->readable && total < 2 * FRAME_MAX_PAYLOAD;) {
        ssize_t n = read(mux->stream.fd, buf_reserve(&mux->in, 2 * FRAME_MAX_PAYLOAD), 2 * FRAME_MAX_PAYLOAD);
        if (n > 0) {
            buf_commit(&mux->in, (size_t)n);
            total += (size_t)n;
            continue;
        }
        mux->readable = false;
        if (n < 0 && errno == EAGAIN)
            break;
        parse_input(mux);
        if (mux->role == MUX_HELPER_PORT && mux->tag) {
            /* A new daemon's greeting can overtake the news that the old one has gone, so ask for another. */
            ask_for_session(mux);
        } else if (mux->role != MUX_HELPER_PORT && mux->stream.fd >= 0) {
            lose(mux, NULL);
        }
        return;
    }
    parse_input(mux);
}

static void write_stream(Mux *mux) {
    mux->bulk.unanswered = 0;
    while (mux->writable && mux->out.length) {
        ssize_t n = write(mux->stream.fd, mux->out.data, mux->out.length);
        /* A broken stream shows on the reading side too, and is handled there. */
        if (n <= 0)
            mux->writable = false;
        else
            buf_consume(&mux->out, (size_t)n);
    }
    if (mux_congested(mux))
        return;
    LIST_FOREACH (node, &mux->stalled) {
        list_remove(node);
        list_append(&mux->ready, node);
    }
}

/* Runs the watches that are queued now; those that queue themselves again wait for the next round. */
static void run_ready(Mux *mux) {
    List mark;
    list_append(&mux->ready, &mark);
    for (List *node; (node = list_first(&mux->ready)) != &mark;) {
        Watch *watch = CONTAINER(node, Watch, queued);
        list_remove(node);
        watch->ready(watch->context);
    }
    list_remove(&mark);
}

static bool has_work(const Mux *mux) {
    return mux->readable || list_first(&mux->ready) || (mux->writable && mux->out.length);
}

void mux_run(Mux *mux, int timeout_ms) {
    struct epoll_event events[64];
    int count = epoll_wait(mux->poller, events, COUNT(events), timeout_ms);
    mux->running = true;
    mux->kicked = false;
    /* Events only queue work, so that no callback frees a watch that a later event points at. */
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr == &mux->stream) {
            mux->readable |= (events[i].events & ~(uint32_t)EPOLLOUT) != 0;
            mux->writable |= (events[i].events & EPOLLOUT) != 0;
        } else if (events[i].data.ptr) {
            watch_queue(events[i].data.ptr);
        }
    }
    for (int round = 0; round < ROUNDS && has_work(mux); round++) {
        if (mux->readable)
            read_stream(mux);
        run_ready(mux);
        /* Each write costs a VM an exit, so a command's last output and its result share one. */
        if (!list_first(&mux->ready) || mux->out.length >= OUT_WORTH_A_WRITE || round == ROUNDS - 1)
            write_stream(mux);
    }
    mux->running = false;
    bulk_pace(mux);
    if (has_work(mux))
        kick(mux);
}

void mux_attach(Mux *mux, int fd) {
    mux_detach(mux);
    watch_start(&mux->stream, mux, fd, EPOLLIN | EPOLLOUT, NULL, NULL);
    mux->restarts = 0;
    if (mux->role == MUX_DAEMON)
        restart(mux);
    else if (mux->role == MUX_HELPER_PORT)
        ask_for_session(mux);
}

int mux_fd(const Mux *mux) {
    return mux->poller;
}

Mux *mux_new(MuxRole role, const MuxHandlers *handlers, void *context, Error **error) {
    AUTO_CLOSE int poller = epoll_create1(EPOLL_CLOEXEC);
    AUTO_CLOSE int kicker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    /* Edge-triggered, so the counter never needs to be read. */
    if (poller < 0 || kicker < 0 ||
        epoll_ctl(poller, EPOLL_CTL_ADD, kicker, &(struct epoll_event){.events = EPOLLIN | EPOLLET}) < 0) {
        error_errno(error, "cannot set up the link between host and box");
        return NULL;
    }
    Mux *mux = xalloc(sizeof(Mux));
    *mux = (Mux){.role = role, .handlers = handlers, .context = context, .stream.fd = -1};
    mux->bulk = (Bulk){.disk = -1, .scratch = {-1, -1}};
    mux->poller = fd_take(&poller);
    mux->kicker = fd_take(&kicker);
    return mux;
}

void mux_free(Mux *mux) {
    if (!mux)
        return;
    mux_detach(mux);
    mux_close_drains(mux);
    mux_set_bulk(mux, -1, NULL);
    close(mux->poller);
    close(mux->kicker);
    free(mux);
}
