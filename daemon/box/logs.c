/* The method "logs": the box's one log, which holds builds, the console and hooks in the order they came. */
#include "daemon/box/private.h"

#include "daemon/base/io.h"
#include "proto/text.h"

static Json *text_object(Buf *raw) {
    for (size_t i = 0; i < raw->length; i++)
        if (!raw->data[i])
            raw->data[i] = ' ';
    AUTO_FREE char *safe = text_safe_lines(buf_text(raw));
    buf_clear(raw);
    return JSON_OBJECT("text", safe);
}

typedef struct Follower {
    Call shadow; /* stands among the box's watchers */
    Buf pending;
    WaitQueue grown;
} Follower;

static void on_progress(void *context, const char *kind, const char *text) {
    Follower *follower = context;
    if (follower->pending.length < BOX_LOG_LIMIT)
        buf_printf(&follower->pending, "%s%s\n", streq(kind, "log") ? "" : "== ", text);
    waitq_wake(&follower->grown);
}

static int logs_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_EXISTING, NULL, error);
    if (!box)
        return -1;
    AUTO_FREE char *path = box_path(box, "box.log");
    Follower follower = {.shadow.progress = {on_progress, &follower}};
    io_log_read(path, BOX_LOG_LIMIT, &follower.pending);
    if (!json_flag(call->params, "follow")) {
        AUTO_JSON Json *whole = text_object(&follower.pending);
        json_merge(call->result, whole);
        return 0;
    }
    list_append(&box->watchers, &follower.shadow.watching);
    for (int status = 0; status == 0 && !box->gone;) {
        AUTO_JSON Json *part = follower.pending.length ? text_object(&follower.pending) : NULL;
        status = part ? call_notify(call, "output", part, NULL) : waitq_wait(&follower.grown, -1);
    }
    list_remove(&follower.shadow.watching);
    buf_clear(&follower.pending);
    json_set_str(call->result, "text", "");
    return 0;
}

RPC_METHOD(logs_method) = {"logs", BOX_PARAMS "follow:b", logs_run};
