/* A helper against the daemon's mux. Each line of the input is a step: a letter, a channel's digit, a
 * stream's digit and a payload. A frame's letter is in `letters`; the others are in step(). */
#include "tests/fuzz/fuzz.h"

#include "daemon/base/io.h"
#include "proto/frame.h"
#include "proto/mux.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

static const char letters[] = "?omepadfcslb"; /* by FrameType */

typedef struct Slot {
    Channel *channel;
    int socket; /* the far end of its streams */
} Slot;

typedef struct Rig {
    Mux *mux;
    int helper, bulk;
    uint32_t tag;
    Slot slots[8];
} Rig;

static void on_end(void *context, UNUSED Json *result) {
    Slot *slot = context;
    CHECK(slot->channel);
    slot->channel = NULL;
}

static void adopt(Rig *rig, Channel *channel, bool spliced) {
    static const ChannelHandlers handlers = {.end = on_end};
    Slot *slot = rig->slots;
    while (slot < rig->slots + COUNT(rig->slots) && slot->channel)
        slot++;
    if (slot == rig->slots + COUNT(rig->slots)) {
        channel_abort(channel);
        return;
    }
    int pair[2];
    CHECK(io_socketpair(pair, NULL) == 0);
    fd_close(&slot->socket);
    *slot = (Slot){channel, pair[0]};
    channel_set_handlers(channel, &handlers, slot);
    if (spliced) {
        channel_splice(channel, pair[1]);
        return;
    }
    channel_set_source(channel, 0, dup(pair[1]));
    channel_set_sink(channel, 0, pair[1]);
}

static void on_open(void *rig, Channel *channel, Json *request) {
    adopt(rig, channel, json_get(request, "op"));
}

static void turn(Rig *rig) {
    for (int i = 0; i < 16 && poll(&(struct pollfd){.fd = mux_fd(rig->mux), .events = POLLIN}, 1, 0) > 0; i++)
        mux_run(rig->mux, 0);
}

static void transmit(Rig *rig, const char *bytes, size_t length) {
    send(rig->helper, bytes, length, 0);
    turn(rig);
}

/* Reads all that the daemon has sent, and answers its last greeting. */
static void listen_and_greet(Rig *rig) {
    AUTO_BUF Buf heard = {0}, greeting = {0};
    turn(rig);
    fuzz_drain(rig->helper, &heard);
    Frame frame;
    for (size_t used; frame_next(&heard, 0, &frame, &used) > 0; buf_consume(&heard, used))
        frame_add_greeting(&greeting, rig->tag = frame.tag, false);
    transmit(rig, greeting.data, greeting.length);
}

static void step(Rig *rig, const char *line, size_t length) {
    static const char filler[FRAME_MAX_PAYLOAD];
    Frame frame = {.channel = line[1] & 15, .stream = line[2] & 3, .payload = line + 3, .length = length - 3};
    Slot *slot = &rig->slots[frame.channel % COUNT(rig->slots)];
    AUTO_BUF Buf bytes = {0};
    AUTO_JSON Json *nothing = json_object_new_object();
    const char *letter = *line ? strchr(letters, *line | 0x20) : NULL;
    if (letter) {
        /* In upper case, a frame is as large as can be. */
        frame.type = (FrameType)(letter - letters);
        frame.payload = *line & 0x20 ? frame.payload : filler;
        frame.length = *line & 0x20 ? frame.length : sizeof(filler);
        frame_add(&bytes, rig->tag, &frame);
    } else if (*line == 't') { /* a tag, then any bytes */
        buf_add(&bytes, &rig->tag, sizeof(rig->tag));
        buf_add(&bytes, frame.payload, frame.length);
    } else if (*line == '#') { /* stamps the first slot, with the channel's digit as its number */
        uint32_t stamp[] = {frame.channel, rig->tag};
        CHECK(pwrite(rig->bulk, stamp, sizeof(stamp), 512 - sizeof(stamp)) > 0);
    } else if (*line == 'g') {
        listen_and_greet(rig);
    } else if (*line == '+') { /* from here on, the daemon's side acts */
        Channel *channel = channel_open(rig->mux, nothing, NULL);
        if (channel)
            adopt(rig, channel, frame.stream);
    } else if (*line == '.' && slot->channel) {
        channel_finish(TAKE(slot->channel), nothing);
    } else if (*line == '!' && slot->channel) {
        channel_abort(TAKE(slot->channel));
    } else if (*line == '>') {
        send(slot->socket, filler, frame.stream ? sizeof(filler) : 1, 0);
    } else if (*line == '<') {
        AUTO_BUF Buf arrived = {0};
        fuzz_drain(slot->socket, &arrived);
    } else if (*line == 'x') {
        fd_close(&slot->socket);
    } else {
        buf_add(&bytes, line, length);
    }
    transmit(rig, bytes.data, bytes.length);
}

static int lowest_free_descriptor(void) {
    AUTO_CLOSE int fd = dup(STDERR_FILENO);
    return fd;
}

static void run(char *input, size_t length) {
    static const MuxHandlers handlers = {.open = on_open};
    Rig rig = {0};
    int pair[2], before = lowest_free_descriptor();
    for (size_t i = 0; i < COUNT(rig.slots); i++)
        rig.slots[i].socket = -1;
    CHECK(io_socketpair(pair, NULL) == 0 && (rig.mux = mux_new(MUX_DAEMON, &handlers, &rig, NULL)));
    rig.helper = pair[0];
    rig.bulk = memfd_create("bulk", 0);
    CHECK(ftruncate(rig.bulk, 2 * MUX_BULK_HALF) == 0);
    mux_set_bulk(rig.mux, rig.bulk, NULL);
    mux_attach(rig.mux, pair[1]);
    listen_and_greet(&rig);
    size_t size;
    for (char *rest = input, *line; (line = fuzz_part(&rest, input + length, '\n', &size));)
        if ((size = fuzz_unescape(line, size)) >= 3)
            step(&rig, line, size);
    close(rig.helper);
    turn(&rig);
    mux_free(rig.mux);
    for (size_t i = 0; i < COUNT(rig.slots); i++) {
        CHECK(!rig.slots[i].channel);
        fd_close(&rig.slots[i].socket);
    }
    CHECK(lowest_free_descriptor() == before);
}

FUZZ_TARGET(frames_target) = {"frames", run};
