#include "client/mcp/call.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { REPORT_EVERY_MS = 1000, MAX_ACTIVITY = 200, MAX_NOTICES = 2 * KIB, CHUNK = 64 * KIB };

static void finish(ToolCall *call, Buf *text, bool failed) {
    Excerpt bounded = {.limit = MCP_MAX_RESULT};
    AUTO_BUF Buf whole = {0};
    if (call->notices.total) {
        excerpt_render(&call->notices, &whole);
        excerpt_add(&bounded, whole.data, whole.length);
        buf_clear(&whole);
    }
    excerpt_add(&bounded, text->data, text->length);
    excerpt_render(&bounded, &whole);
    excerpt_clear(&bounded);
    Json *block = JSON_OBJECT("type", "text");
    json_set(block, "text", json_object_new_string_len(buf_text(&whole), (int)whole.length));
    call->result = json_object_new_object();
    json_append(json_ensure_array(call->result, "content"), block);
    json_set_bool(call->result, "isError", failed);
}

static void fail(ToolCall *call, const char *message) {
    AUTO_BUF Buf text = {0};
    buf_printf(&text, "%s", message ? message : "failed");
    finish(call, &text, true);
}

static int send_request(ToolCall *call, Error **error) {
    int theirs[3] = {-1, -1, -1}, status = daemon_connect(&call->daemon, true, error);
    for (size_t i = 0; call->use.streams && status == 0 && i < COUNT(theirs); i++) {
        int ends[2];
        if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) < 0) {
            status = error_errno(error, "cannot make a pipe");
            break;
        }
        theirs[i] = ends[i > 0];
        if (i)
            call->pipes[i - 1] = ends[0];
        else
            close(ends[1]);
    }
    if (status == 0)
        status = daemon_request(&call->daemon, call->use.method, call->use.params, theirs,
                                call->use.streams ? COUNT(theirs) : 0, error);
    for (size_t i = 0; i < COUNT(theirs); i++)
        fd_close(&theirs[i]);
    return status;
}

ToolCall *call_start(Json *request, const Tool *tool, Json *box) {
    ToolCall *call = xalloc(sizeof(ToolCall));
    *call = (ToolCall){.request = json_object_get(request),
                       .daemon = DAEMON_INIT,
                       .pipes = {-1, -1},
                       .notices.limit = MAX_NOTICES,
                       .started_ms = now_ms(),
                       .report_ms = now_ms() + REPORT_EVERY_MS};
    AUTO_ERROR Error *error = NULL;
    Json *arguments = json_ensure_object(json_get(request, "params"), "arguments");
    if (tool_use_init(&call->use, tool, arguments, box, &error) < 0 || send_request(call, &error) < 0)
        fail(call, error->message);
    return call;
}

void call_free(ToolCall *call) {
    if (!call->result) {
        AUTO_JSON Json *params = json_object_new_object();
        json_set_int(params, "id", call->daemon.last_id);
        daemon_notify(&call->daemon, "cancel", params, NULL);
    }
    list_remove(&call->node);
    daemon_close(&call->daemon);
    fd_close(&call->pipes[0]);
    fd_close(&call->pipes[1]);
    tool_use_clear(&call->use);
    excerpt_clear(&call->notices);
    json_clear(&call->request);
    json_clear(&call->result);
    free(call->activity);
    free(call);
}

void call_watch(const ToolCall *call, struct pollfd *fds) {
    fds[0] = (struct pollfd){call->pipes[0], POLLIN};
    fds[1] = (struct pollfd){call->pipes[1], POLLIN};
    fds[2] = (struct pollfd){call->daemon.fd, POLLIN};
}

/* Keeps the last line that is not empty. */
static void note_activity(ToolCall *call, const char *bytes, size_t length) {
    const char *end = bytes + length, *start;
    while (end > bytes && strchr("\r\n", end[-1]))
        end--;
    for (start = end; start > bytes && end - start < MAX_ACTIVITY && !strchr("\r\n", start[-1]);)
        start--;
    if (start < end) {
        free(call->activity);
        call->activity = xstrndup(start, (size_t)(end - start));
    }
}

/* Returns whether there may be more to read right now. */
static bool read_output(ToolCall *call, size_t stream) {
    static char chunk[CHUNK];
    if (call->pipes[stream] < 0)
        return false;
    ssize_t n = read(call->pipes[stream], chunk, sizeof(chunk));
    if (n > 0) {
        excerpt_add(&call->use.output[stream], chunk, (size_t)n);
        note_activity(call, chunk, (size_t)n);
    } else if (n == 0 || errno != EAGAIN) {
        fd_close(&call->pipes[stream]);
    }
    return n > 0;
}

static void on_progress(ToolCall *call, const char *kind, const char *text) {
    if (streq(kind, "notice")) {
        AUTO_FREE char *line = strf("[agentbox: %s]\n", text);
        excerpt_add(&call->notices, line, strlen(line));
        return;
    }
    note_activity(call, text, strlen(text));
    if (streq(kind, "step"))
        call->report_ms = 0;
}

/* Most methods want a box that exists, and a model cannot run `up`. A look at its files makes the default
 * box. */
static void make_box(ToolCall *call) {
    AUTO_JSON Json *params = json_object_new_object();
    AUTO_ERROR Error *error = NULL;
    json_share(params, call->use.params, "project");
    json_share(params, call->use.params, "progress");
    call->stage = STAGE_MAKING;
    if (daemon_request(&call->daemon, "fs.ls", params, NULL, 0, &error) < 0)
        fail(call, error->message);
}

static void ask_again(ToolCall *call) {
    AUTO_ERROR Error *error = NULL;
    call->stage = STAGE_AGAIN;
    if (daemon_request(&call->daemon, call->use.method, call->use.params, NULL, 0, &error) < 0)
        fail(call, error->message);
}

static bool lacks_default_box(const ToolCall *call, Json *message) {
    const char *box = json_str(call->use.params, "box");
    return call->stage == STAGE_FIRST && !call->use.streams && (!box || streq(box, "default")) &&
           streq(json_str(message, "error.data.kind"), "no-box");
}

static void on_message(ToolCall *call, Json *message) {
    if (streq(json_str(message, "method"), "progress") && json_str(message, "params.text")) {
        on_progress(call, json_str(message, "params.kind"), json_str(message, "params.text"));
    } else if (lacks_default_box(call, message)) {
        make_box(call);
    } else if (json_get(message, "error")) {
        fail(call, json_str(message, "error.message"));
    } else if (json_get(message, "result") && call->stage == STAGE_MAKING) {
        ask_again(call);
    } else if (json_get(message, "result")) {
        /* The daemon answers only once all the output is in the pipes. */
        while (read_output(call, 0) || read_output(call, 1))
            ;
        AUTO_BUF Buf text = {0};
        call->use.tool->render(&call->use, json_get(message, "result"), &text);
        finish(call, &text, call->use.streams && json_int(message, "result.exitCode", 0));
    }
}

void call_advance(ToolCall *call, const struct pollfd *fds) {
    for (size_t i = 0; i < COUNT(call->pipes); i++)
        if (fds[i].revents)
            read_output(call, i);
    AUTO_ERROR Error *error = NULL;
    if (!fds[2].revents)
        return;
    daemon_fill(&call->daemon, &error);
    for (Json *message = NULL;
         !error && !call->result && jsonrpc_read(&call->daemon.reader, &message, &error);
         json_clear(&message))
        on_message(call, message);
    if (error)
        fail(call, error->message);
}

Json *call_progress(ToolCall *call, int *wait_ms) {
    Json *meta = json_get(call->request, "params._meta");
    if (!json_get(meta, "progressToken"))
        return NULL;
    int64_t now = now_ms();
    bool due = now >= call->report_ms;
    call->report_ms = due ? now + REPORT_EVERY_MS : call->report_ms;
    if (*wait_ms < 0 || call->report_ms - now < *wait_ms)
        *wait_ms = (int)(call->report_ms - now);
    if (!due)
        return NULL;
    /* It is sent even without news, because clients give up on a silent call. */
    AUTO_FREE char *safe = text_safe(call->activity ? call->activity : "running");
    AUTO_FREE char *text = strf("%s (%lld s)", safe, (long long)(now - call->started_ms) / 1000);
    Json *params = JSON_OBJECT("message", text);
    json_share(params, meta, "progressToken");
    json_set_int(params, "progress", ++call->reports);
    return params;
}
