/* What ran in each box. The record is on the host, out of the guest's reach, and a restored snapshot leaves
 * it alone.
 *
 * It is a log of JSON lines, each with a "version" and an "id". A command gets one line before it starts, so
 * that it is on record whatever it then does, and later lines with the same id add how it ended. Variables,
 * input and output are never recorded. */
#include "daemon/history/history.h"

#include "daemon/base/io.h"
#include "daemon/box/exec.h"
#include "proto/text.h"

enum { VERSION = 1, LOG_LIMIT = 2 * MIB, MAX_COMMAND = 4 * KIB, DEFAULT_COUNT = 50, ASK_MS = 5000 };

typedef struct Running {
    List node;
    const Exec *exec;
    char *id;
} Running;

static List running;

static void append(Box *box, const char *id, Json *fields) {
    json_set_int(fields, "version", VERSION);
    json_set_str(fields, "id", id);
    /* The first line feed ends whatever a crash left unfinished. */
    AUTO_FREE char *line = strf("\n%s\n", json_text(fields));
    AUTO_FREE char *path = box_path(box, "history");
    io_log_append(path, LOG_LIMIT, line, strlen(line));
}

static void set_bounded(Json *entry, const char *key, const char *text) {
    Excerpt excerpt = {.limit = MAX_COMMAND};
    AUTO_BUF Buf bounded = {0};
    excerpt_add(&excerpt, text, strlen(text));
    excerpt_render(&excerpt, &bounded);
    excerpt_clear(&excerpt);
    json_set_str(entry, key, buf_text(&bounded));
}

/* Completes and appends the first line of an entry. Returns its id. */
static char *begin(Box *box, Json *entry, const char *command) {
    char *id = random_hex(8);
    json_set_int(entry, "startedMs", unix_ms());
    set_bounded(entry, "command", command);
    append(box, id, entry);
    return id;
}

void history_add_change(Box *box, const char *method, const char *path) {
    AUTO_JSON Json *entry = JSON_OBJECT("method", method, "state", "done", "user", box_user(box));
    free(begin(box, entry, path));
}

static char *command_text(Json *request) {
    if (json_str(request, "command"))
        return xstrdup(json_str(request, "command"));
    AUTO_STRV Strv words = {0};
    JSON_FOREACH (word, json_get(request, "argv"))
        strv_take(&words, text_shell_word(json_str(word, NULL)));
    return words.count ? strv_join(&words, " ") : xstrdup("(login shell)");
}

static int history_before_exec(Box *box, Exec *exec, UNUSED Error **error) {
    if (!streq(json_str(exec->request, "op"), "exec"))
        return 0;
    AUTO_JSON Json *entry =
        JSON_OBJECT("method", "exec", "state", "lost", "user", json_str(exec->request, "user"));
    AUTO_FREE char *command = command_text(exec->request);
    set_bounded(entry, "cwd", json_str(exec->request, "cwd"));
    Running *one = xalloc(sizeof(Running));
    *one = (Running){.exec = exec, .id = begin(box, entry, command)};
    list_append(&running, &one->node);
    return 0;
}

static const char *outcome(const Exec *exec) {
    if (json_get(exec->call->result, "job"))
        return "detached";
    if (exec->exit_code < 0)
        return task_cancelled() ? "cancelled" : "failed";
    return json_flag(exec->call->result, "timedOut") ? "timed out" : "exited";
}

static void history_after_exec(Box *box, Exec *exec) {
    LIST_FOREACH (node, &running) {
        Running *one = CONTAINER(node, Running, node);
        if (one->exec != exec)
            continue;
        AUTO_JSON Json *ending = JSON_OBJECT("state", outcome(exec));
        json_share(ending, exec->call->result, "job");
        if (!json_get(ending, "job"))
            json_set_int(ending, "durationMs", now_ms() - exec->started_ms);
        if (exec->exit_code >= 0)
            json_set_int(ending, "exitCode", exec->exit_code);
        append(box, one->id, ending);
        list_remove(node);
        free(one->id);
        free(one);
    }
}

typedef struct Loading {
    char *path;
    Json *entries; /* by id, oldest first */
} Loading;

static int load_work(void *argument, UNUSED Error **error) {
    Loading *loading = argument;
    AUTO_BUF Buf text = {0};
    io_log_read(loading->path, SIZE_MAX, &text);
    for (char *at = text.data, *end = at ? at + text.length : NULL, *feed; at < end; at = feed + 1) {
        feed = memchr(at, '\n', (size_t)(end - at));
        if (!feed)
            break;
        AUTO_JSON Json *line = feed > at ? json_parse(at, (size_t)(feed - at), NULL) : NULL;
        const char *id = json_str(line, "id");
        /* An ending whose beginning was rotated away tells nothing. */
        if (id && json_int(line, "version", 0) == VERSION &&
            (json_str(line, "command") || json_get(loading->entries, id)))
            json_merge(json_ensure_object(loading->entries, id), line);
    }
    return 0;
}

static Json *load(Box *box) {
    AUTO_FREE char *path = box_path(box, "history");
    Loading loading = {path, json_object_new_object()};
    task_offload(load_work, &loading, NULL);
    return loading.entries;
}

/* Nobody waits for a job, so its end is asked for. Numbers recur after a restore, hence the look at the
 * start. */
static Json *job_ending(Json *jobs, Json *entry) {
    JSON_FOREACH (job, jobs) {
        double started = json_number(job, "startedMs", 0), ended = json_number(job, "endedMs", 0);
        double apart = started - json_number(entry, "startedMs", 0), took = ended - started;
        int64_t code = json_int(job, "exitCode", -1);
        if (!streq(json_str(job, "job"), json_str(entry, "job")) || !(apart > -ASK_MS && apart < ASK_MS) ||
            code < 0 || code > 255)
            continue;
        Json *ending = JSON_OBJECT("state", json_flag(job, "timedOut") ? "timed out" : "exited");
        json_set_int(ending, "exitCode", code);
        json_set_int(ending, "durationMs", took > 0 && took < 1e12 ? (int64_t)took : 0);
        return ending;
    }
    return NULL;
}

static Json *ask_for_jobs(Box *box) {
    AUTO_JSON Json *request = JSON_OBJECT("op", "job-list");
    Json *answer = NULL;
    link_call(box->link, request, &(Exchange){.result = &answer, .timeout_ms = ASK_MS}, NULL);
    return answer;
}

static void settle_jobs(Box *box, Json *entries, Json *jobs) {
    json_object_object_foreach (entries, id, entry) {
        AUTO_JSON Json *ending = streq(json_str(entry, "state"), "detached") ? job_ending(jobs, entry) : NULL;
        if (!ending)
            continue;
        append(box, id, ending);
        json_merge(entry, ending);
    }
}

static bool has_detached(Json *entries) {
    for (struct lh_entry *entry = json_object_get_object(entries)->head; entry; entry = entry->next)
        if (streq(json_str(lh_entry_v(entry), "state"), "detached"))
            return true;
    return false;
}

static Json *load_settled(Box *box, bool answers) {
    Json *entries = load(box);
    AUTO_JSON Json *answer = answers && has_detached(entries) ? ask_for_jobs(box) : NULL;
    settle_jobs(box, entries, json_get(answer, "jobs"));
    return entries;
}

static void history_before_stop(Box *box) {
    if (!box_throwaway(box))
        json_object_put(load_settled(box, true));
}

/* After every other service, because after_exec() is called only if all their before_exec() succeed. */
BOX_SERVICE(history_service) = {.order = ORDER_LAST + 9,
                                .before_stop = history_before_stop,
                                .before_exec = history_before_exec,
                                .after_exec = history_after_exec};

static int history_run(Call *call, Error **error) {
    int64_t limit = json_int(call->params, "limit", DEFAULT_COUNT);
    if (limit < 1)
        return error_kind(error, "usage", "the limit must be at least 1");
    Box *box = box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    if (!box)
        return -1;
    AUTO_JSON Json *entries = load_settled(box, box->state == BOX_RUNNING);
    LIST_FOREACH (node, &running) {
        Json *entry = json_get(entries, CONTAINER(node, Running, node)->id);
        if (entry)
            json_set_str(entry, "state", "running");
    }
    Json *list = json_ensure_array(call->result, "entries");
    int64_t left = json_object_object_length(entries);
    json_set_int(call->result, "total", left);
    for (struct lh_entry *item = json_object_get_object(entries)->head; item; item = item->next)
        if (left-- <= limit) {
            json_object_object_del(lh_entry_v(item), "version");
            json_append(list, json_object_get(lh_entry_v(item)));
        }
    return 0;
}

RPC_METHOD(history_method) = {"history", BOX_PARAMS "limit:i", history_run};
