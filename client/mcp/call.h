/* One "tools/call" under way. It has a connection of its own, so the daemon ends the work if this process
 * dies, and the next call simply finds a daemon that was restarted. */
#pragma once

#include "client/connection.h"
#include "client/mcp/tools.h"

#include <poll.h>

enum { CALL_FDS = 3 };

typedef struct ToolCall {
    List node;
    Json *request; /* the client's */
    ToolUse use;
    Daemon daemon;
    enum { STAGE_FIRST, STAGE_MAKING, STAGE_AGAIN } stage; /* the last two only if the box did not exist */
    int pipes[2];
    Excerpt notices;
    Json *result; /* a CallToolResult, once the call is over */

    char *activity; /* the latest step or line of output */
    int64_t started_ms, report_ms, reports;
} ToolCall;

/* A call that cannot start has its result at once. */
ToolCall *call_start(Json *request, const Tool *tool, Json *box);
/* Cancels the work, if it is still going on. */
void call_free(ToolCall *call);
/* Fills in CALL_FDS descriptors to wait for; call_advance() takes them back. */
void call_watch(const ToolCall *call, struct pollfd *fds);
void call_advance(ToolCall *call, const struct pollfd *fds);
/* The params of a progress notification if one is due, else NULL. Lowers *wait_ms to when the next one is. */
Json *call_progress(ToolCall *call, int *wait_ms);
