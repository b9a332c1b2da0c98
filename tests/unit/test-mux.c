/* Both ends of the guest protocol on a socket pair, and the daemon's end against raw bytes. */
#include "tests/unit/unit.h"

#include "proto/frame.h"
#include "proto/mux.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

typedef struct Side {
    Mux *mux;
    bool up, lost, ended;
    unsigned sessions, opened;
    Channel *channel;
    Json *json; /* the last request or result */
} Side;

static Side host, guest;
static int raw = -1; /* the guest's end of the stream */
static char *bulk;   /* the bulk file, mapped */

static void on_session(void *context, bool up) {
    Side *side = context;
    side->up = up;
    side->sessions += up;
}

static void on_end(void *context, Json *result) {
    Side *side = context;
    side->ended = true;
    json_clear(&side->json);
    side->json = json_object_get(result);
}

static const ChannelHandlers channel_handlers = {.end = on_end};

static void on_open(void *context, Channel *channel, Json *request) {
    Side *side = context;
    side->channel = channel;
    side->opened++;
    json_clear(&side->json);
    side->json = json_object_get(request);
    channel_set_handlers(channel, &channel_handlers, side);
}

static void on_lost(void *context, UNUSED const char *cause) {
    ((Side *)context)->lost = true;
}

static const MuxHandlers handlers = {on_session, on_open, on_lost};

static void settle(void) {
    for (int i = 0; i < 40; i++) {
        mux_run(host.mux, 0);
        if (guest.mux)
            mux_run(guest.mux, 0);
    }
}

static int connect_host(UNUSED void **state) {
    int pair[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
    host = guest = (Side){0};
    host.mux = mux_new(MUX_DAEMON, &handlers, &host, NULL);
    mux_attach(host.mux, pair[0]);
    raw = pair[1];
    return 0;
}

static int connect_both(void **state) {
    connect_host(state);
    guest.mux = mux_new(MUX_HELPER, &handlers, &guest, NULL);
    mux_attach(guest.mux, dup(raw));
    settle();
    return host.up && guest.up ? 0 : -1;
}

static int disconnect(UNUSED void **state) {
    mux_free(host.mux);
    mux_free(guest.mux);
    json_clear(&host.json);
    json_clear(&guest.json);
    fd_close(&raw);
    if (bulk)
        munmap(TAKE(bulk), 2 * MUX_BULK_HALF);
    return 0;
}

static Channel *open_channel(const char *text) {
    AUTO_JSON Json *request = JSON_OBJECT("op", text);
    Channel *channel = channel_open(host.mux, request, NULL);
    channel_set_handlers(channel, &channel_handlers, &host);
    settle();
    return channel;
}

/* The test writes to *in and reads *out. */
static void make_stream(Channel *sender, Channel *receiver, unsigned stream, int *in, int *out) {
    int from[2], to[2];
    assert_int_equal(pipe2(from, O_NONBLOCK) | pipe2(to, O_NONBLOCK), 0);
    channel_set_source(sender, stream, from[0]);
    channel_set_sink(receiver, stream, to[1]);
    *in = from[1];
    *out = to[0];
}

static size_t fill(int fd) {
    static const char block[4 * KIB];
    size_t total = 0;
    for (size_t before = 1; total != before; settle()) {
        before = total;
        for (ssize_t n; (n = write(fd, block, sizeof(block))) > 0;)
            total += (size_t)n;
    }
    return total;
}

static size_t drain(int fd) {
    static char block[64 * KIB];
    size_t total = 0;
    for (ssize_t n; settle(), (n = read(fd, block, sizeof(block))) > 0;)
        total += (size_t)n;
    return total;
}

TEST(a_large_request_arrives_whole) {
    AUTO_FREE char *text = memset(xalloc(MIB + 1), 'x', MIB);
    open_channel(text);
    assert_string_equal(json_str(guest.json, "op"), text);
}

TEST(a_stalled_stream_is_bounded_and_blocks_no_other) {
    Channel *channel = open_channel("x");
    AUTO_CLOSE int in = -1, out = -1, error_in = -1, error_out = -1;
    make_stream(guest.channel, channel, 0, &in, &out);
    make_stream(guest.channel, channel, 1, &error_in, &error_out);
    size_t written = fill(in);
    assert_in_range(written, MUX_WINDOW, 2 * MUX_WINDOW);
    assert_int_equal(write(error_in, "abc", 3), 3);
    assert_int_equal(drain(error_out), 3);

    AUTO_JSON Json *result = JSON_OBJECT("a", "b");
    channel_finish(guest.channel, result);
    settle();
    assert_false(host.ended);
    assert_int_equal(drain(out), written);
    assert_string_equal(json_str(host.json, "a"), "b");
    /* A background writer is not broken off. */
    assert_int_equal(write(in, "late", 4), 4);
}

TEST(a_session_resumes_after_any_part_of_a_frame) {
    int host_end[2];
    for (size_t cut = 1; cut < 24; cut++) {
        /* A new daemon, on a stream on which the old one died in the middle of a frame. */
        assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, host_end), 0);
        mux_attach(guest.mux, host_end[1]);
        AUTO_BUF Buf old = {0};
        uint32_t tag = frame_new_tag();
        frame_add_greeting(&old, tag, false);
        frame_add(&old, tag, &(Frame){.type = FRAME_OPEN, .channel = 1, .payload = "{ }", .length = 3});
        size_t length = old.length - cut;
        assert_int_equal(write(host_end[0], old.data, length), length);
        mux_attach(host.mux, host_end[0]);
        settle();
        assert_true(host.up && guest.up);
        assert_int_equal(guest.opened, cut - 1);
        open_channel("fresh");
        assert_string_equal(json_str(guest.json, "op"), "fresh");
    }
}

/* Answers the daemon's latest greeting by hand, and returns the session's tag. */
static uint32_t greet(void) {
    AUTO_BUF Buf in = {0};
    AUTO_BUF Buf out = {0};
    for (ssize_t n; settle(), (n = read(raw, buf_reserve(&in, MIB), MIB)) > 0;)
        buf_commit(&in, (size_t)n);
    Frame frame;
    assert_int_equal(frame_next(&in, 0, &frame, &(size_t){0}), 1);
    frame_add_greeting(&out, frame.tag, false);
    assert_int_equal(write(raw, out.data, out.length), out.length);
    settle();
    assert_true(host.up);
    return frame.tag;
}

static void send_raw(uint32_t tag, Frame frame) {
    AUTO_BUF Buf out = {0};
    frame_add(&out, tag, &frame);
    assert_int_equal(write(raw, out.data, out.length), out.length);
    settle();
}

TEST(a_guest_that_breaks_a_rule_loses_its_session) {
    static const char big[FRAME_MAX_PAYLOAD + 1];
    const Frame lies[] = {
        {.type = FRAME_OPEN, .channel = 3, .payload = "{}", .length = 2},
        {.type = FRAME_OPEN, .channel = 2, .payload = "[]", .length = 2},
        {.type = FRAME_CREDIT, .channel = 1, .payload = "\0\0\x10\0", .length = 4},
        {.type = FRAME_SLOTS, .payload = "\3\0\0\0", .length = 4},
        {.type = FRAME_BULK, .channel = 1, .payload = "\1\0\0\0", .length = 4},
        {.type = FRAME_CREDIT, .channel = 1},
        {.type = FRAME_DATA, .channel = 1, .stream = 2},
        {.type = FRAME_DATA, .channel = 1, .payload = big, .length = sizeof(big)},
        {.type = FRAME_GREETING},
    };
    for (size_t i = 0; i <= COUNT(lies) + 1; i++) {
        uint32_t tag = greet();
        open_channel("x");
        host.ended = false;
        if (i < COUNT(lies))
            send_raw(tag, lies[i]);
        /* Then: more than the window, and JSON without end. */
        for (size_t sent = 0; i >= COUNT(lies) && host.up && sent < 2 * MIB; sent += FRAME_MAX_PAYLOAD)
            send_raw(tag, (Frame){i == COUNT(lies) ? FRAME_DATA : FRAME_PART, 1, 0, big, FRAME_MAX_PAYLOAD});
        assert_false(host.up);
        assert_true(host.ended && !host.json);
    }
}

TEST(a_guest_has_a_limit_of_channels_and_of_restarts) {
    uint32_t tag = greet();
    for (uint32_t i = 1; i <= MUX_MAX_GUEST_CHANNELS + 10; i++)
        send_raw(tag, (Frame){.type = FRAME_OPEN, .channel = 2 * i, .payload = "{}", .length = 2});
    assert_int_equal(host.opened, MUX_MAX_GUEST_CHANNELS);
    AUTO_BUF Buf flood = {0};
    for (int i = 0; i < 100; i++)
        frame_add_greeting(&flood, 0, false);
    assert_int_equal(write(raw, flood.data, flood.length), flood.length);
    settle();
    assert_true(host.lost);
}

/* Gives both sides a bulk file, and starts a new session. */
static void add_bulk_file(bool shared) {
    char path[] = "bulk-XXXXXX";
    int file = mkstemp(path), disk = open(path, O_RDONLY | O_DIRECT);
    unlink(path);
    assert_int_equal(ftruncate(file, 2 * MUX_BULK_HALF), 0);
    bulk = mmap(NULL, 2 * MUX_BULK_HALF, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    mux_set_bulk(host.mux, file, NULL);
    mux_set_bulk(guest.mux, disk, shared ? bulk : NULL);
    static char sector[512] __attribute__((aligned(4096)));
    if (pread(disk, sector, sizeof(sector), 0) < 0)
        skip();
    int pair[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair), 0);
    mux_attach(guest.mux, pair[1]);
    mux_attach(host.mux, pair[0]);
    settle();
}

/* In pieces of every size, with a reader that keeps falling behind. */
static void expect_intact(int in, int out) {
    enum { TOTAL = 12 * MIB };
    AUTO_FREE char *sent = xalloc(TOTAL), *got = xalloc(TOTAL);
    for (uint32_t i = 0; i < TOTAL / sizeof(i); i++)
        memcpy(sent + i * sizeof(i), &i, sizeof(i));
    fcntl(in, F_SETPIPE_SZ, MIB);
    size_t written = 0, received = 0;
    for (size_t turn = 1; received < TOTAL; turn++) {
        assert_in_range(turn, 1, 10000);
        size_t piece = turn * 104729 % (turn % 3 ? 700 * KIB : 5 * KIB);
        ssize_t n = write(in, sent + written, SMALLER(piece, TOTAL - written));
        written += (size_t)LARGER(n, 0);
        mux_run(host.mux, 0);
        mux_run(guest.mux, 0);
        n = turn / 20 % 2 ? 0 : read(out, got + received, TOTAL - received);
        received += (size_t)LARGER(n, 0);
    }
    assert_memory_equal(got, sent, TOTAL);
}

static bool is_blank(const char *half) {
    return !half[0] && memcmp(half, half + 1, MUX_BULK_HALF - 1) == 0;
}

TEST(large_data_crosses_the_bulk_file_intact) {
    for (int shared = 0; shared < 2; shared++) {
        disconnect(NULL);
        connect_both(NULL);
        add_bulk_file(shared);
        Channel *channel = open_channel("x");
        AUTO_CLOSE int in = -1, out = -1, guest_in = -1, guest_out = -1;
        make_stream(channel, guest.channel, 0, &in, &guest_out);
        make_stream(guest.channel, channel, 0, &guest_in, &out);
        expect_intact(in, guest_out);
        expect_intact(guest_in, out);
        assert_false(is_blank(bulk + MUX_BULK_HALF));
        assert_int_equal(is_blank(bulk), !shared);
    }
}

TEST(a_slot_of_another_file_is_not_taken_for_data) {
    add_bulk_file(false);
    Channel *channel = open_channel("x");
    AUTO_CLOSE int in = -1, out = -1;
    make_stream(channel, guest.channel, 0, &in, &out);
    expect_intact(in, out);
    static const char block[64 * KIB];
    assert_int_equal(write(in, block, sizeof(block)), sizeof(block));
    mux_run(host.mux, 0);
    memset(bulk, 0, 2 * MUX_BULK_HALF);
    mux_run(guest.mux, 0);
    assert_false(guest.up);
    assert_int_equal(read(out, &(char){0}, 1), 0);
    settle();
    assert_true(host.ended && host.up && guest.up);
}

TEST(a_guest_cannot_name_more_slots_than_there_are) {
    mux_set_bulk(host.mux, memfd_create("bulk", 0), NULL);
    uint32_t tag = greet();
    send_raw(tag, (Frame){.type = FRAME_SLOTS, .payload = "\2\0\0\0", .length = 4});
    for (size_t count = 2; count <= 3; count++) {
        AUTO_BUF Buf flood = {0};
        for (size_t i = 0; i < count; i++)
            frame_add(&flood, tag, &(Frame){FRAME_BULK, 1, 0, "\0\0\1\0", 4});
        assert_int_equal(write(raw, flood.data, flood.length), flood.length);
        settle();
        assert_int_equal(host.up, count == 2);
    }
}

int main(void) {
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_large_request_arrives_whole, connect_both, disconnect),
        cmocka_unit_test_setup_teardown(a_stalled_stream_is_bounded_and_blocks_no_other, connect_both,
                                        disconnect),
        cmocka_unit_test_setup_teardown(a_session_resumes_after_any_part_of_a_frame, connect_both,
                                        disconnect),
        cmocka_unit_test_setup_teardown(a_guest_that_breaks_a_rule_loses_its_session, connect_host,
                                        disconnect),
        cmocka_unit_test_setup_teardown(a_guest_has_a_limit_of_channels_and_of_restarts, connect_host,
                                        disconnect),
        cmocka_unit_test_setup_teardown(large_data_crosses_the_bulk_file_intact, connect_both, disconnect),
        cmocka_unit_test_setup_teardown(a_slot_of_another_file_is_not_taken_for_data, connect_both,
                                        disconnect),
        cmocka_unit_test_setup_teardown(a_guest_cannot_name_more_slots_than_there_are, connect_host,
                                        disconnect),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
