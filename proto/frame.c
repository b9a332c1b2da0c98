#include "proto/frame.h"

#include <endian.h>

enum { HEADER = 16, TRAILER = 4, MAGIC_SIZE = 16, GREETING = MAGIC_SIZE + 8 };
static const char magic[MAGIC_SIZE] = "\x89"
                                      "agentbox-link\r\n";

static uint32_t load(const char *at) {
    uint32_t value;
    memcpy(&value, at, sizeof(value));
    return le32toh(value);
}

static void store(char *at, uint32_t value) {
    value = htole32(value);
    memcpy(at, &value, sizeof(value));
}

uint32_t frame_new_tag(void) {
    uint32_t tag;
    random_fill(&tag, sizeof(tag));
    /* No byte is zero, so padding cannot complete even a tag that was partly sent. */
    return tag | 0x01010101;
}

void frame_add_greeting(Buf *out, uint32_t tag, bool padded) {
    size_t padding = padded ? HEADER + FRAME_MAX_PAYLOAD + TRAILER : 0;
    char *at = buf_reserve(out, padding + GREETING);
    memset(at, 0, padding);
    memcpy(at + padding, magic, MAGIC_SIZE);
    store(at + padding + MAGIC_SIZE, FRAME_VERSION);
    store(at + padding + MAGIC_SIZE + 4, tag);
    buf_commit(out, padding + GREETING);
}

char *frame_begin(Buf *out) {
    return buf_reserve(out, HEADER + FRAME_MAX_PAYLOAD + TRAILER) + HEADER;
}

void frame_finish(Buf *out, uint32_t tag, const Frame *frame) {
    char *at = out->data + out->length;
    store(at, tag);
    store(at + 4, frame->channel);
    store(at + 8, (uint32_t)frame->length);
    store(at + 12, frame->type | (uint32_t)frame->stream << 8);
    store(at + HEADER + frame->length, tag);
    buf_commit(out, HEADER + frame->length + TRAILER);
}

void frame_add(Buf *out, uint32_t tag, const Frame *frame) {
    char *payload = buf_reserve(out, HEADER + frame->length + TRAILER) + HEADER;
    if (frame->length)
        memcpy(payload, frame->payload, frame->length);
    frame_finish(out, tag, frame);
}

int64_t frame_number(const Frame *frame) {
    return frame->length == sizeof(uint32_t) ? (int64_t)load(frame->payload) : -1;
}

static int hunt(const Buf *in, Frame *frame, size_t *used) {
    if (in->length < GREETING)
        return 0;
    const char *at = memmem(in->data, in->length, magic, MAGIC_SIZE);
    *used = at ? (size_t)(at - in->data) : in->length - MAGIC_SIZE;
    if (!at || in->length - *used < GREETING)
        return 0;
    *frame =
        (Frame){.type = FRAME_GREETING, .version = load(at + MAGIC_SIZE), .tag = load(at + MAGIC_SIZE + 4)};
    *used += GREETING;
    return 1;
}

int frame_next(const Buf *in, uint32_t tag, Frame *frame, size_t *used) {
    *used = 0;
    if (!tag)
        return hunt(in, frame, used);
    if (in->length < HEADER)
        return 0;
    size_t length = load(in->data + 8);
    uint32_t type = load(in->data + 12) & 0xff, stream = load(in->data + 12) >> 8;
    if (load(in->data) != tag || length > FRAME_MAX_PAYLOAD || type < FRAME_OPEN || type >= FRAME_GREETING ||
        stream > 1)
        return -1;
    if (in->length < HEADER + length + TRAILER)
        return 0;
    if (load(in->data + HEADER + length) != tag)
        return -1;
    *frame = (Frame){.type = (FrameType)type,
                     .channel = load(in->data + 4),
                     .stream = (uint8_t)stream,
                     .payload = in->data + HEADER,
                     .length = length};
    *used = HEADER + length + TRAILER;
    return 1;
}
