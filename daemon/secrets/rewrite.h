/* The HTTP of one connection to a host that has secrets: values go into the requests, and out of the
 * responses. */
#pragma once

#include "daemon/net/http.h"
#include "daemon/net/net.h"

typedef struct Rewriter {
    HttpFilter requests, responses; /* for the caller to feed */
    const Flow *flow;
    Mask mask;
    Buf methods; /* of the requests that await a response */
} Rewriter;

#define AUTO_REWRITER __attribute__((cleanup(rewriter_clear)))

void rewriter_start(Rewriter *rewriter, const Flow *flow);
void rewriter_clear(Rewriter *rewriter);
