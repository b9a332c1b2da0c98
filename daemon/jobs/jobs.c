/* `exec --detach` and the methods job.list, job.logs and job.kill. */
#include "daemon/jobs/jobs.h"

#include "daemon/box/exec.h"
#include "proto/text.h"

#include <signal.h>
#include <sys/stat.h>

enum { MAX_LISTED = 1024, ASK_MS = 15000, DEFAULT_TEXT = MIB, MAX_TEXT = 4 * MIB };

static bool is_job_name(const char *name) {
    return name && *name && strlen(name) < 16 && !name[strspn(name, "0123456789")];
}

/* Only known fields of known types pass from the guest to clients. */
static Json *checked_job(Json *job) {
    static const char *const numbers[] = {"startedMs", "endedMs", "exitCode"};
    const char *name = json_str(job, "job"), *state = json_str(job, "state"),
               *command = json_str(job, "command");
    AUTO_BUF Buf text = {0};
    if (command)
        text_add_utf8(&text, command, SMALLER(strlen(command), KIB));
    Json *checked = JSON_OBJECT("job", is_job_name(name) ? name : "0", "state",
                                streq(state, "running") || streq(state, "exited") ? state : "lost", "command",
                                buf_text(&text));
    for (size_t i = 0; i < COUNT(numbers); i++)
        if (json_int(job, numbers[i], -1) >= 0)
            json_set_int(checked, numbers[i], json_int(job, numbers[i], 0));
    if (json_flag(job, "timedOut"))
        json_set_bool(checked, "timedOut", true);
    return checked;
}

static void set_job(Call *call, Json *answer) {
    AUTO_JSON Json *job = checked_job(json_get(answer, "job"));
    json_merge(call->result, job);
}

static int detach_run(Box *box, Exec *exec, Error **error) {
    Json *params = exec->call->params;
    if (json_get(params, "terminal") || json_get(params, "stdin") || json_flag(params, "ssh"))
        return error_set(error, "a detached job has no terminal, input or SSH login");
    if (!json_count(json_get(params, "argv")) && !json_str(params, "command"))
        return error_set(error, "a detached job needs a command");
    AUTO_JSON Json *request = json_copy(exec->request);
    AUTO_JSON Json *answer = NULL;
    json_set_str(request, "op", "job-start");
    if (link_call(box->link, request, &(Exchange){.result = &answer}, error) < 0)
        return -1;
    if (!is_job_name(json_str(answer, "job")))
        return error_set(error, "the box gave the job no number");
    json_share(exec->call->result, answer, "job");
    exec->exit_code = -1;
    return 0;
}

EXEC_MODE(detach_mode) = {"detach", detach_run};

static int list_jobs(Box *box, Json *jobs, Error **error) {
    AUTO_JSON Json *request = JSON_OBJECT("op", "job-list");
    AUTO_JSON Json *answer = NULL;
    if (link_call(box->link, request, &(Exchange){.result = &answer, .timeout_ms = ASK_MS}, error) < 0)
        return -1;
    JSON_FOREACH (job, json_get(answer, "jobs"))
        if (json_count(jobs) < MAX_LISTED)
            json_append(jobs, checked_job(job));
    return 0;
}

bool jobs_running(Box *box) {
    AUTO_JSON Json *jobs = json_object_new_array();
    if (list_jobs(box, jobs, NULL) < 0)
        return true;
    JSON_FOREACH (job, jobs)
        if (streq(json_str(job, "state"), "running"))
            return true;
    return false;
}

static bool is_off(const Box *box) {
    return box->state == BOX_STOPPED || box->state == BOX_FAILED;
}

static int list_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_EXISTING, NULL, error);
    if (!box)
        return -1;
    Json *jobs = json_ensure_array(call->result, "jobs");
    if (!is_off(box))
        return box_ready(box, call, error) < 0 ? -1 : list_jobs(box, jobs, error);
    progress_notice(&call->progress, "The box is not running, so no job is.");
    return 0;
}

RPC_METHOD(list_method) = {"job.list", BOX_PARAMS, list_run};

static Json *job_request(Call *call, const char *op, Error **error) {
    const char *name = json_str(call->params, "job");
    if (is_job_name(name))
        return JSON_OBJECT("op", op, "job", name);
    error_format(error, NULL, 0, "\"%s\" is not a job's number; `agentbox ps` lists them", name);
    return NULL;
}

static int kill_run(Call *call, Error **error) {
    AUTO_JSON Json *request = job_request(call, "job-kill", error);
    Box *box = request ? box_for_call(call, BOX_EXISTING, NULL, error) : NULL;
    if (!box)
        return -1;
    int64_t number = json_int(call->params, "signal", SIGTERM);
    if (number < 1 || number > SIGRTMAX)
        return error_set(error, "there is no signal %lld", (long long)number);
    if (is_off(box))
        return error_set(error, "the box is not running, so no job is");
    json_share(request, call->params, "signal");
    AUTO_JSON Json *answer = NULL;
    if (box_ready(box, call, error) < 0 ||
        link_call(box->link, request, &(Exchange){.result = &answer}, error) < 0)
        return -1;
    set_job(call, answer);
    return 0;
}

RPC_METHOD(kill_method) = {"job.kill", BOX_PARAMS "job:s! signal:i", kill_run};

typedef struct LogReader {
    Call *call;
    Excerpt excerpt;
    Buf pending;
} LogReader;

static int collect_output(void *context, UNUSED unsigned stream, const char *bytes, size_t length,
                          UNUSED Error **error) {
    LogReader *reader = context;
    excerpt_add(&reader->excerpt, bytes, length);
    return 0;
}

/* The length without a last character of which only a part has come. */
static size_t whole_characters(const Buf *text) {
    for (size_t back = 1; back <= SMALLER(text->length, 3); back++) {
        unsigned char byte = (unsigned char)text->data[text->length - back];
        if (byte >= 0xc0)
            return back < (byte >= 0xf0 ? 4U : byte >= 0xe0 ? 3U : 2U) ? text->length - back : text->length;
    }
    return text->length;
}

static int notify_output(void *context, UNUSED unsigned stream, const char *bytes, size_t length,
                         Error **error) {
    LogReader *reader = context;
    buf_add(&reader->pending, bytes, length);
    size_t whole = whole_characters(&reader->pending);
    AUTO_BUF Buf text = {0};
    text_add_utf8(&text, reader->pending.data, whole);
    buf_consume(&reader->pending, whole);
    AUTO_JSON Json *params = json_object_new_object();
    json_set(params, "text", json_object_new_string_len(buf_text(&text), (int)text.length));
    return call_notify(reader->call, "output", params, error);
}

static int logs_as_text(Box *box, Call *call, Json *request, Json **answer, Error **error) {
    int64_t limit = json_int(call->params, "maxOutput", DEFAULT_TEXT);
    if (limit < 1 || limit > MAX_TEXT)
        return error_set(error, "maxOutput must be from 1 to %d", MAX_TEXT);
    bool follow = json_flag(request, "follow");
    LogReader reader = {.call = call, .excerpt.limit = (size_t)limit};
    const Exchange exchange = {.on_output = follow ? notify_output : collect_output,
                               .context = &reader,
                               .timeout_ms = follow ? -1 : 0,
                               .result = answer};
    int status = link_call(box->link, request, &exchange, error);
    AUTO_BUF Buf text = {0};
    excerpt_render(&reader.excerpt, &text);
    text_add_utf8(&text, buf_text(&reader.pending), reader.pending.length);
    json_set(call->result, "text", json_object_new_string_len(buf_text(&text), (int)text.length));
    excerpt_clear(&reader.excerpt);
    buf_clear(&reader.pending);
    return status;
}

static int logs_to_pipe(Box *box, Call *call, Json *request, Json **answer, Error **error) {
    struct stat status;
    if (fstat(call->fds[0], &status) < 0 || !(S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode)))
        return error_set(error, "the descriptor for a job's log must be a pipe or a socket");
    AUTO_REMOTE Remote *remote = link_open(box->link, request, error);
    if (!remote)
        return -1;
    remote_attach(remote, -1, fd_take(&call->fds[0]), -1);
    if (remote_wait(remote, -1, error) < 0)
        return -1;
    *answer = json_object_get(remote->result);
    return 0;
}

static int logs_run(Call *call, Error **error) {
    AUTO_JSON Json *request = job_request(call, "job-logs", error);
    Box *box = request ? box_for_call(call, BOX_EXISTING, NULL, error) : NULL;
    if (!box || box_ready(box, call, error) < 0)
        return -1;
    json_share(request, call->params, "follow");
    AUTO_JSON Json *answer = NULL;
    box_hold(box);
    int status = (call->fd_count ? logs_to_pipe : logs_as_text)(box, call, request, &answer, error);
    box_unhold(box);
    set_job(call, answer);
    json_set_int(call->result, "droppedBytes", LARGER(json_int(answer, "droppedBytes", 0), 0));
    return status;
}

RPC_METHOD(logs_method) = {"job.logs", BOX_PARAMS "job:s! follow:b maxOutput:i", logs_run};
