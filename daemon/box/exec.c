/* The method "exec". With three descriptors the command's streams are joined straight to them; without, its
 * output is captured, within a bound, and comes in the result. */
#include "daemon/box/exec.h"

#include "daemon/base/base64.h"
#include "daemon/box/private.h"
#include "proto/text.h"

#include <sys/stat.h>

TABLE_DECLARE(exec_modes, ExecMode);

enum {
    MAX_TIMEOUT_S = 14 * 86400,
    TIMEOUT_SLACK_MS = 25000, /* for the helper to end the tree; after that it is not waited for */
    DEFAULT_OUTPUT = 64 * KIB,
    MAX_OUTPUT = 8 * MIB,
};

static int check_params(Call *call, Error **error) {
    Json *params = call->params;
    const char *encoding = json_str(params, "encoding");
    double timeout = json_number(params, "timeout", 1);
    int64_t limit = json_int(params, "maxOutput", DEFAULT_OUTPUT);
    if (json_get(params, "argv") && json_get(params, "command"))
        return error_kind(error, "usage", "give either a program's arguments or shell text, not both");
    if (json_get(params, "argv") && !json_count(json_get(params, "argv")))
        return error_kind(error, "usage", "argv is empty");
    if (!(timeout > 0 && timeout <= MAX_TIMEOUT_S))
        return error_kind(error, "usage", "the time-out must be above 0 and at most %d seconds",
                          MAX_TIMEOUT_S);
    if (limit < 1 || limit > MAX_OUTPUT)
        return error_kind(error, "usage", "maxOutput must be between 1 and %d bytes", MAX_OUTPUT);
    if (encoding && !streq(encoding, "text") && !streq(encoding, "base64"))
        return error_kind(error, "usage", "the encoding must be \"text\" or \"base64\"");
    Json *variables = json_ensure_object(params, "env");
    for (struct lh_entry *entry = json_object_get_object(variables)->head; entry; entry = entry->next)
        if (strchr(lh_entry_k(entry), '='))
            return error_kind(error, "usage", "a variable's name cannot hold \"=\"");
    if (call->fd_count == 2 || call->fd_count > 3)
        return error_set(error, "send no descriptor, one for stdin, or three");
    for (size_t i = 0; i < call->fd_count; i++) {
        struct stat status;
        if (fstat(call->fds[i], &status) < 0 || !(S_ISSOCK(status.st_mode) || S_ISFIFO(status.st_mode)))
            return error_set(error, "the descriptors must be pipes or sockets");
    }
    return 0;
}

static Json *make_request(Box *box, Json *params, const char *inside) {
    Json *request = exec_request(box, json_flag(params, "root"));
    const char *cwd = json_str(params, "cwd");
    AUTO_FREE char *twin = strf("%s%s%s", box_workspace(box), *inside ? "/" : "", inside);
    AUTO_FREE char *place = !cwd ? TAKE(twin) : *cwd == '/' ? xstrdup(cwd) : strf("%s/%s", twin, cwd);
    json_set_str(request, "cwd", place);
    json_share(request, params, "argv");
    json_share(request, params, "command");
    json_share(request, params, "terminal");
    json_merge(json_get(request, "env"), json_get(params, "env"));
    if (json_get(params, "timeout"))
        json_set_int(request, "timeoutMs", (int64_t)LARGER(json_number(params, "timeout", 0) * 1000, 1));
    return request;
}

static void on_control(void *remote, Json *params) {
    AUTO_JSON Json *message = json_object_new_object();
    static const char *const keys[] = {"signal", "rows", "columns"};
    for (size_t i = 0; i < COUNT(keys); i++)
        if (json_int(params, keys[i], 0) > 0)
            json_share(message, params, keys[i]);
    remote_send(remote, message);
}

static int patience(const Exec *exec) {
    int64_t timeout = json_int(exec->request, "timeoutMs", 0);
    return timeout ? (int)timeout + TIMEOUT_SLACK_MS : -1;
}

static int stream(Exec *exec, Remote *remote, Error **error) {
    int *fds = exec->call->fds;
    remote_attach(remote, fd_take(&fds[0]), fd_take(&fds[1]), fd_take(&fds[2]));
    for (;;) {
        AUTO_ERROR Error *cause = NULL;
        if (remote_wait(remote, patience(exec), &cause) == 0)
            return 0;
        /* A slow reader of ours is no fault of the box. */
        if (!streq(cause->kind, "timeout") || !channel_backlogged(remote->channel))
            return error_move(error, &cause);
    }
}

static int on_output(void *excerpts, unsigned stream, const char *bytes, size_t length,
                     UNUSED Error **error) {
    excerpt_add((Excerpt *)excerpts + stream, bytes, length);
    return 0;
}

static bool in_base64(const Call *call) {
    return streq(json_str(call->params, "encoding"), "base64");
}

size_t exec_output_limit(const Call *call) {
    return (size_t)json_int(call->params, "maxOutput", DEFAULT_OUTPUT);
}

int exec_given_input(Call *call, Buf *input, Error **error) {
    Json *given = json_get(call->params, "stdin");
    if (given && !in_base64(call))
        buf_add(input, json_object_get_string(given), (size_t)json_object_get_string_len(given));
    else if (given && base64_decode(json_object_get_string(given), input) < 0)
        return error_kind(error, "usage", "stdin is not base64");
    return 0;
}

void exec_report_output(Call *call, Excerpt excerpts[2]) {
    json_set_bool(call->result, "truncated",
                  excerpts[0].total > excerpts[0].limit || excerpts[1].total > excerpts[1].limit);
    for (size_t i = 0; i < 2; i++) {
        AUTO_BUF Buf text = {0};
        if (in_base64(call)) {
            buf_add(&excerpts[i].head, excerpts[i].tail.data, excerpts[i].tail.length);
            base64_encode(excerpts[i].head.data, excerpts[i].head.length, &text);
        } else {
            excerpt_render(&excerpts[i], &text);
        }
        json_set(call->result, i ? "stderr" : "stdout",
                 json_object_new_string_len(buf_text(&text), (int)text.length));
        json_set_int(call->result, i ? "stderrBytes" : "stdoutBytes", (int64_t)excerpts[i].total);
        excerpt_clear(&excerpts[i]);
    }
}

static int capture(Exec *exec, Remote *remote, Error **error) {
    Call *call = exec->call;
    AUTO_BUF Buf input = {0};
    if (exec_given_input(call, &input, error) < 0)
        return -1;
    Excerpt excerpts[2] = {{.limit = exec_output_limit(call)}, {.limit = exec_output_limit(call)}};
    Exchange exchange = {.input = input.data,
                         .input_length = input.length,
                         .input_fd = call->fd_count ? &call->fds[0] : NULL,
                         .on_output = on_output,
                         .context = excerpts,
                         .timeout_ms = patience(exec)};
    int status = remote_exchange(remote, &exchange, error);
    exec_report_output(call, excerpts);
    return status;
}

static int run_attached(Box *box, Exec *exec, Error **error) {
    Call *call = exec->call;
    AUTO_REMOTE Remote *remote = link_open(box->link, exec->request, error);
    if (!remote)
        return -1;
    call->on_control = on_control;
    call->control_context = remote;
    int status = call->fd_count == 3 ? stream(exec, remote, error) : capture(exec, remote, error);
    call->on_control = NULL;
    if (status < 0)
        return -1;
    int64_t code = json_int(remote->result, "exitCode", -1);
    if (code < 0 || code > 255)
        return error_set(error, "the helper in the box gave no exit status");
    exec->exit_code = (int)code;
    json_set_int(call->result, "exitCode", code);
    json_set_bool(call->result, "timedOut", json_flag(remote->result, "timedOut"));
    return 0;
}

static int run_in_mode(Box *box, Exec *exec, Error **error) {
    const ExecMode *chosen = NULL;
    TABLE_FOREACH (mode, exec_modes) {
        if (!json_flag(exec->call->params, (*mode)->parameter))
            continue;
        if (chosen)
            return error_kind(error, "usage", "%s and %s exclude each other", chosen->parameter,
                              (*mode)->parameter);
        chosen = *mode;
    }
    AUTO_JSON Json *nothing = json_object_new_object();
    if (exec->call->fd_count && call_notify(exec->call, "started", nothing, error) < 0)
        return -1;
    return chosen ? chosen->run(box, exec, error) : run_attached(box, exec, error);
}

int exec_serve(Box *box, Call *call, const char *inside, Error **error) {
    if (check_params(call, error) < 0)
        return -1;
    box_hold(box);
    int status = box_ready(box, call, error);
    if (status == 0) {
        AUTO_JSON Json *request = make_request(box, call->params, inside);
        Exec exec = {.call = call, .request = request, .started_ms = now_ms(), .exit_code = -1};
        status = SERVICES_TRY(before_exec, box, &exec, error);
        if (status == 0) {
            status = run_in_mode(box, &exec, error);
            SERVICES_TELL(after_exec, box, &exec);
        }
    }
    box_unhold(box);
    return status;
}

static int exec_run(Call *call, Error **error) {
    AUTO_FREE char *inside = NULL;
    Box *box = box_for_call(call, BOX_OR_DEFAULT, &inside, error);
    return box ? exec_serve(box, call, inside, error) : -1;
}

RPC_METHOD(exec_method) = {"exec", BOX_PARAMS EXEC_PARAMS, exec_run};
