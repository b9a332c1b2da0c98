/* The wire format between daemon and helper; frame_next() is the only code that parses it.
 *
 *   frame    = tag:u32 channel:u32 length:u32 type:u8 stream:u8 0:u16 payload tag:u32    (little-endian)
 *   greeting = magic:16 version:u32 tag:u32
 *
 * The byte stream outlives both ends: the daemon restarts, the helper is killed, a snapshot is restored in
 * the middle of a frame. So a session starts with a greeting after a frame's worth of zeros. The zeros
 * complete any partial frame with a wrong closing tag, so that it is dropped whole, and the reader hunts for
 * the magic. */
#pragma once

#include "proto/util.h"

#define FRAME_VERSION 1
#define FRAME_MAX_PAYLOAD (64 * KIB)

typedef enum FrameType {
    FRAME_OPEN = 1, /* JSON request: starts a channel */
    FRAME_MESSAGE,  /* JSON: a signal, a window size */
    FRAME_END,      /* JSON result: the sender has sent all its data and forgets the channel */
    FRAME_PART,     /* the beginning of the JSON in the next frame */
    FRAME_ABORT,    /* the sender gives the channel up; buffered data is dropped */
    FRAME_DATA,
    FRAME_EOF,
    FRAME_CREDIT, /* u32: that many more bytes may be sent */
    FRAME_SHUT,   /* nobody reads this stream any more */
    FRAME_SLOTS,  /* u32: that many more slots of the bulk file are free */
    FRAME_BULK,   /* u32: that many bytes of data are in the next slot */
    FRAME_GREETING,
} FrameType;

typedef struct Frame {
    FrameType type;
    uint32_t channel;
    uint8_t stream;
    const char *payload;
    size_t length;
    uint32_t version, tag; /* of a greeting */
} Frame;

uint32_t frame_new_tag(void);
void frame_add_greeting(Buf *out, uint32_t tag, bool padded);
void frame_add(Buf *out, uint32_t tag, const Frame *frame);
/* For reading straight into a frame: fill what frame_begin() returns, then call frame_finish(). */
char *frame_begin(Buf *out);
void frame_finish(Buf *out, uint32_t tag, const Frame *frame);

/* The payload of a type that carries a u32, or -1 if it is none. */
int64_t frame_number(const Frame *frame);

/* Parses the start of in: frames of the session `tag`, or with tag 0 the next greeting. Returns 1 for a
 * frame, 0 for too few bytes, -1 for bytes that are no frame. The caller consumes *used bytes once it is done
 * with the payload. */
int frame_next(const Buf *in, uint32_t tag, Frame *frame, size_t *used);
