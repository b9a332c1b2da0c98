/* The way for large data between the daemon and a VM, whose virtio port costs an interrupt and a copy for
 * every few pages. The sender puts the data in the next slot of a small file, and sends only its length.
 *
 * The guest has that file as a read-only disk, from which QEMU fills pages that the helper passes on without
 * touching them. A writable disk would keep QEMU from saving memory, so the slots out of the guest, in the
 * first half of the file, are the memory of a PCI device. Not every VM has that one.
 *
 * A slot ends with a stamp of the session and its own number. Saved memory may hold a FRAME_BULK that is yet
 * to be fetched, and is restored with another file; the stamp tells that file's bytes from data. */
#include "proto/mux-private.h"

#include "proto/file.h"

#include <endian.h>
#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum {
    SLOTS = 2,
    SLOT_SIZE = MUX_BULK_HALF / SLOTS,
    PACE_US = 300,
    SECTOR = 512,
    STAMP = sizeof(uint64_t),
    MAX_DATA = SLOT_SIZE - 4 * KIB,
    MIN_DATA = 16 * KIB, /* less is quicker over the stream */
};

/* Each program runs its links on one thread. Aligned for O_DIRECT. */
static char slot[SLOT_SIZE] __attribute__((aligned(4 * KIB)));

static size_t padded(size_t length) {
    return (length + STAMP + SECTOR - 1) / SECTOR * SECTOR;
}

static off_t offset_of(bool inward, uint32_t serial) {
    return (off_t)(inward * MUX_BULK_HALF) + (off_t)(serial % SLOTS) * SLOT_SIZE;
}

static uint64_t stamp_of(const Mux *mux, uint32_t serial) {
    return htole64((uint64_t)mux->tag << 32 | serial);
}

bool wide_pipe_open(int ends[2]) {
    if (ends[0] < 0 && pipe2(ends, O_CLOEXEC | O_NONBLOCK) == 0)
        fcntl(ends[0], F_SETPIPE_SZ, MUX_WIDE_WINDOW);
    return ends[0] >= 0;
}

void wide_pipe_close(int ends[2]) {
    fd_close(&ends[0]);
    fd_close(&ends[1]);
}

void mux_set_bulk(Mux *mux, int fd, char *shared) {
    fd_close(&mux->bulk.disk);
    wide_pipe_close(mux->bulk.scratch);
    mux->bulk.disk = fd;
    mux->bulk.shared = shared;
}

static void offer_slots(Mux *mux) {
    mux->bulk.agreed = true;
    mux_send_number(mux, (Frame){.type = FRAME_SLOTS}, SLOTS);
}

void bulk_begin(Mux *mux) {
    Bulk *bulk = &mux->bulk;
    bulk->sent = bulk->received = bulk->free = bulk->unanswered = 0;
    bulk->agreed = bulk->sending = false;
    if (mux->role != MUX_DAEMON && bulk->disk >= 0)
        offer_slots(mux);
}

int bulk_receive_slots(Mux *mux, const Frame *frame) {
    Bulk *bulk = &mux->bulk;
    int64_t count = frame_number(frame);
    if (count < 1 || count > SLOTS - bulk->free)
        return -1;
    if (!bulk->agreed && bulk->disk >= 0)
        offer_slots(mux);
    bulk->sending = mux->role == MUX_DAEMON ? bulk->agreed : bulk->shared != NULL;
    bulk->free += bulk->sending ? (unsigned)count : 0;
    return 0;
}

static bool seal_slot(Mux *mux, char *data, size_t length) {
    Bulk *bulk = &mux->bulk;
    size_t size = padded(length);
    uint64_t stamp = stamp_of(mux, bulk->sent);
    /* The daemon's buffer has held other boxes' data. */
    memset(data + length, 0, size - length);
    memcpy(data + size - STAMP, &stamp, STAMP);
    return bulk->shared || pwrite(bulk->disk, data, size, offset_of(true, bulk->sent)) == (ssize_t)size;
}

/* A pipe is locked while it is read, so its pages are taken out first and its writer goes on meanwhile. */
static ssize_t read_aside(Bulk *bulk, int pipe, char *data, size_t room) {
    ssize_t n = splice(pipe, NULL, bulk->scratch[1], NULL, room, SPLICE_F_NONBLOCK);
    if (n <= 0 || fd_read_full(bulk->scratch[0], data, (size_t)n) == n)
        return n;
    wide_pipe_close(bulk->scratch);
    errno = EIO;
    return -1;
}

ssize_t bulk_send(Mux *mux, Frame frame, const Source *source, size_t room) {
    Bulk *bulk = &mux->bulk;
    char *data = bulk->shared ? bulk->shared + offset_of(false, bulk->sent) : slot;
    room = SMALLER(room, MAX_DATA);
    ssize_t n = source->wide_pipe && wide_pipe_open(bulk->scratch)
                    ? read_aside(bulk, source->watch.fd, data, room)
                    : read(source->watch.fd, data, room);
    if (n >= MIN_DATA && seal_slot(mux, data, (size_t)n)) {
        frame.type = FRAME_BULK;
        mux_send_number(mux, frame, (size_t)n);
        bulk->sent++;
        bulk->free--;
        bulk->hasty = bulk->shared && source->wide && n < MAX_DATA;
        return n;
    }
    for (ssize_t done = 0; done < n; done += (ssize_t)frame.length) {
        frame.payload = data + done;
        frame.length = SMALLER((size_t)(n - done), FRAME_MAX_PAYLOAD);
        mux_send(mux, &frame);
    }
    return n;
}

/* An emulated guest pays more for a slot's wake-ups than for its data, so a busy source may fill one. */
void bulk_pace(Mux *mux) {
    if (mux->bulk.hasty)
        usleep(PACE_US);
    mux->bulk.hasty = false;
}

/* Through a pipe of our own, so that the stamp can be read off the end. Returns how much of the data is in
 * `pipe`; the rest of the slot is in the buffer, unless *whole is false. */
static size_t move_pages(Bulk *bulk, size_t length, int pipe, bool *whole) {
    ssize_t size = (ssize_t)padded(length), moved = 0;
    *whole = splice(bulk->disk, &(off_t){offset_of(true, bulk->received)}, bulk->scratch[1], NULL,
                    (size_t)size, 0) == size;
    if (*whole)
        moved = splice(bulk->scratch[0], NULL, pipe, NULL, length, SPLICE_F_NONBLOCK);
    moved = LARGER(moved, 0);
    *whole = *whole && read(bulk->scratch[0], slot + moved, (size_t)(size - moved)) == size - moved;
    if (!*whole)
        wide_pipe_close(bulk->scratch);
    return (size_t)moved;
}

ssize_t bulk_fetch(Mux *mux, Frame *frame, int pipe) {
    int64_t length = frame_number(frame);
    if (length < 0 || length > MAX_DATA)
        return -1;
    size_t size = padded((size_t)length);
    uint64_t stamp = stamp_of(mux, mux->bulk.received);
    off_t offset = offset_of(mux->role != MUX_DAEMON, mux->bulk.received);
    bool whole = false;
    size_t moved = pipe < 0 || !wide_pipe_open(mux->bulk.scratch)
                       ? 0
                       : move_pages(&mux->bulk, (size_t)length, pipe, &whole);
    /* A guest that is short of memory has no pages to give. */
    if (!whole && pread(mux->bulk.disk, slot, size, offset) != (ssize_t)size) {
        mux_set_bulk(mux, -1, NULL); /* the next session does without */
        return -1;
    }
    frame->payload = slot + moved;
    frame->length = (size_t)length - moved;
    return memcmp(slot + size - STAMP, &stamp, STAMP) == 0 ? (ssize_t)moved : -1;
}

int bulk_receive(Mux *mux, const Frame *frame) {
    /* Else a few bytes from a guest could keep the daemon reading slots. */
    if (!mux->bulk.agreed || ++mux->bulk.unanswered > SLOTS || channel_receive(mux, frame, NULL) < 0)
        return -1;
    mux->bulk.received++;
    mux_send_number(mux, (Frame){.type = FRAME_SLOTS}, 1);
    return 0;
}
