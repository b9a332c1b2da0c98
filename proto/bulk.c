/* The way into a VM for large data. A virtio port takes it a page at a time, and the guest copies each. So
 * the daemon writes it to the next slot of a small file, which the guest has as a read-only disk, and sends
 * only its length. QEMU then puts the bytes straight into pages that the helper passes on without touching
 * them.
 *
 * A slot ends with a stamp of the session and its own number. Saved memory may hold a FRAME_BULK that is yet
 * to be fetched, and is restored with another file; the stamp keeps that file's bytes from passing as data.
 */
#include "proto/mux-private.h"

#include <endian.h>
#include <fcntl.h>
#include <unistd.h>

enum {
    SLOTS = 2,
    SLOT_SIZE = MUX_BULK_SIZE / SLOTS,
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

static off_t offset_of(const Bulk *bulk) {
    return (off_t)(bulk->serial % SLOTS) * SLOT_SIZE;
}

static uint64_t stamp_of(const Mux *mux) {
    return htole64((uint64_t)mux->tag << 32 | mux->bulk.serial);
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

void mux_set_bulk_disk(Mux *mux, int fd) {
    fd_close(&mux->bulk.disk);
    wide_pipe_close(mux->bulk.scratch);
    mux->bulk.disk = fd;
}

void bulk_begin(Mux *mux) {
    Bulk *bulk = &mux->bulk;
    bulk->serial = bulk->free = 0;
    bulk->agreed = mux->role != MUX_DAEMON && bulk->disk >= 0;
    if (bulk->agreed)
        mux_send_number(mux, (Frame){.type = FRAME_SLOTS}, SLOTS);
}

int bulk_receive_slots(Mux *mux, const Frame *frame) {
    int64_t count = frame_number(frame);
    if (mux->role != MUX_DAEMON || count < 1 || count > SLOTS - mux->bulk.free)
        return -1;
    mux->bulk.agreed = mux->bulk.disk >= 0;
    mux->bulk.free += mux->bulk.agreed ? (unsigned)count : 0;
    return 0;
}

bool bulk_congested(const Mux *mux) {
    return mux->role == MUX_DAEMON && mux->bulk.agreed && !mux->bulk.free;
}

static bool fill_slot(Mux *mux, size_t length) {
    size_t size = padded(length);
    uint64_t stamp = stamp_of(mux);
    /* The buffer has held other boxes' data. */
    memset(slot + length, 0, size - length);
    memcpy(slot + size - STAMP, &stamp, STAMP);
    return pwrite(mux->bulk.disk, slot, size, offset_of(&mux->bulk)) == (ssize_t)size;
}

ssize_t bulk_send(Mux *mux, Frame frame, int fd, size_t room) {
    ssize_t n = read(fd, slot, SMALLER(room, MAX_DATA));
    if (n >= MIN_DATA && fill_slot(mux, (size_t)n)) {
        frame.type = FRAME_BULK;
        mux_send_number(mux, frame, (size_t)n);
        mux->bulk.serial++;
        mux->bulk.free--;
        return n;
    }
    /* Also when the host has no room for the file. */
    for (ssize_t done = 0; done < n; done += (ssize_t)frame.length) {
        frame.payload = slot + done;
        frame.length = SMALLER((size_t)(n - done), FRAME_MAX_PAYLOAD);
        mux_send(mux, &frame);
    }
    return n;
}

/* Through a pipe of our own, so that the stamp can be read off the end. Returns how much of the data is in
 * `pipe`; the rest of the slot is in the buffer, unless *whole is false. */
static size_t move_pages(Bulk *bulk, size_t length, int pipe, bool *whole) {
    ssize_t size = (ssize_t)padded(length), moved = 0;
    *whole = splice(bulk->disk, &(off_t){offset_of(bulk)}, bulk->scratch[1], NULL, (size_t)size, 0) == size;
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
    uint64_t stamp = stamp_of(mux);
    bool whole = false;
    size_t moved = pipe < 0 || !wide_pipe_open(mux->bulk.scratch)
                       ? 0
                       : move_pages(&mux->bulk, (size_t)length, pipe, &whole);
    /* A guest that is short of memory has no pages to give. */
    if (!whole && pread(mux->bulk.disk, slot, size, offset_of(&mux->bulk)) != (ssize_t)size)
        return -1;
    frame->payload = slot + moved;
    frame->length = (size_t)length - moved;
    return memcmp(slot + size - STAMP, &stamp, STAMP) == 0 ? (ssize_t)moved : -1;
}

void bulk_release(Mux *mux) {
    mux->bulk.serial++;
    mux_send_number(mux, (Frame){.type = FRAME_SLOTS}, 1);
}
