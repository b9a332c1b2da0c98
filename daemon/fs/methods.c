/* The methods fs.read, fs.write, fs.edit, fs.ls, fs.glob and fs.grep. Paths are the box's, and only the
 * helper ever opens them. Results are built afresh from its reply, so nothing of the guest's reaches a client
 * unchecked. */
#include "daemon/base/base64.h"
#include "daemon/box/exec.h"
#include "daemon/box/private.h"
#include "daemon/fs/server.h"
#include "daemon/history/history.h"
#include "proto/file.h"
#include "proto/text.h"

#include <limits.h>

enum { DEFAULT_ITEMS = 1000 };

typedef struct Operation {
    Call *call;
    Json *request, *reply;
    Buf input, output;
} Operation;

typedef struct Action {
    const char *name;
    bool changes;
    int (*prepare)(Operation *operation, Error **error);
    void (*report)(Operation *operation);
} Action;

static void operation_clear(Operation *operation) {
    json_clear(&operation->request);
    json_clear(&operation->reply);
    buf_clear(&operation->input);
    buf_clear(&operation->output);
}

static Json *valid_text(const char *bytes, size_t length) {
    AUTO_BUF Buf text = {0};
    text_add_utf8(&text, bytes, length);
    return json_object_new_string_len(buf_text(&text), (int)text.length);
}

static bool is_base64(const Operation *operation) {
    return streq(json_str(operation->call->params, "encoding"), "base64");
}

static int check_range(Json *params, const char *name, int64_t least, int64_t most, Error **error) {
    int64_t value = json_int(params, name, least);
    if (value >= least && value <= most)
        return 0;
    return error_kind(error, "usage", "%s must be from %lld to %lld", name, (long long)least,
                      (long long)most);
}

static int check_params(Json *params, Error **error) {
    static const char *const texts[] = {"path", "pattern", "glob"};
    const char *encoding = json_str(params, "encoding");
    if (encoding && !streq(encoding, "text") && !streq(encoding, "base64"))
        return error_kind(error, "usage", "the encoding must be \"text\" or \"base64\"");
    for (size_t i = 0; i < COUNT(texts); i++)
        if (json_str(params, texts[i]) && strlen(json_str(params, texts[i])) > FS_MAX_PATTERN)
            return error_kind(error, "limit", "the %s is over the limit of %zu bytes", texts[i],
                              FS_MAX_PATTERN);
    return 0;
}

static int prepare_read(Operation *operation, Error **error) {
    Json *params = operation->call->params;
    if (is_base64(operation) && json_get(params, "limit"))
        return error_kind(error, "usage", "limit counts lines; with base64, use maxBytes");
    if (check_range(params, "offset", 0, INT64_MAX / 2, error) < 0 ||
        check_range(params, "limit", 0, INT64_MAX / 2, error) < 0)
        return -1;
    return check_range(params, "maxBytes", 1, FS_MAX_CONTENT, error);
}

/* Moves a parameter from the request's header to its raw bytes. */
static int add_content(Operation *operation, const char *name, Error **error) {
    Json *given = json_get(operation->call->params, name);
    json_object_object_del(operation->request, name);
    if (!is_base64(operation))
        buf_add(&operation->input, json_object_get_string(given), (size_t)json_object_get_string_len(given));
    else if (!json_str(given, NULL) || base64_decode(json_str(given, NULL), &operation->input) < 0)
        return error_kind(error, "usage", "the %s is not base64", name);
    if (operation->input.length > FS_MAX_CONTENT)
        return error_kind(error, "limit", "the limit is %zu MiB in one call; append the rest",
                          FS_MAX_CONTENT / MIB);
    return 0;
}

static int prepare_write(Operation *operation, Error **error) {
    return add_content(operation, "content", error);
}

static int prepare_edit(Operation *operation, Error **error) {
    if (add_content(operation, "old", error) < 0)
        return -1;
    json_set_int(operation->request, "oldLength", (int64_t)operation->input.length);
    return add_content(operation, "new", error);
}

static int prepare_list(Operation *operation, Error **error) {
    json_set_int(operation->request, "limit", json_int(operation->request, "limit", DEFAULT_ITEMS));
    return check_range(operation->request, "limit", 1, FS_MAX_ITEMS, error);
}

/* An absolute pattern starts at the root, unless a path is given too. */
static int prepare_glob(Operation *operation, Error **error) {
    const char *pattern = json_str(operation->call->params, "pattern"),
               *path = json_str(operation->request, "path");
    if (*pattern == '/') {
        const char *below = path && *path == '/' ? path_below(pattern, path) : NULL;
        json_set_str(operation->request, "pattern", below ? below : pattern + 1);
        if (!path)
            json_set_str(operation->request, "path", "/");
    }
    return prepare_list(operation, error);
}

static void report_numbers(Operation *operation) {
    static const char *const names[] = {"size",       "modifiedMs",   "lines",     "totalLines",
                                        "nextOffset", "replacements", "unreadable"};
    for (size_t i = 0; i < COUNT(names); i++)
        if (json_object_is_type(json_get(operation->reply, names[i]), json_type_int))
            json_set_int(operation->call->result, names[i], json_int(operation->reply, names[i], 0));
}

static void report_content(Operation *operation) {
    Json *result = operation->call->result;
    size_t length =
        SMALLER(operation->output.length, (size_t)json_int(operation->request, "maxBytes", INT_MAX));
    if (is_base64(operation)) {
        AUTO_BUF Buf text = {0};
        base64_encode(operation->output.data, length, &text);
        json_set_str(result, "content", buf_text(&text));
        return;
    }
    json_set(result, "content", valid_text(buf_text(&operation->output), length));
    json_set_bool(result, "truncated", json_flag(operation->reply, "truncated"));
}

/* fields names those of one record; a leading # marks a number. */
static void report_list(Operation *operation, const char *name, const char *const *fields) {
    Json *list = json_ensure_array(operation->call->result, name);
    const char *at = buf_text(&operation->output), *end = at + operation->output.length;
    for (int64_t left = json_int(operation->request, "limit", 0); left && at < end; left--) {
        Json *item = json_object_new_object();
        for (const char *const *field = fields; *field; field++) {
            size_t length = strlen(at);
            if (**field == '#')
                json_set_int(item, *field + 1, strtoll(at, NULL, 10));
            else
                json_set(item, *field, valid_text(at, length));
            at += length + (at + length < end);
        }
        json_append(list, item);
    }
    json_set_bool(operation->call->result, "truncated", json_flag(operation->reply, "truncated"));
}

static void report_entries(Operation *operation) {
    report_list(operation, "entries", (const char *const[]){"path", "type", "#size", "#modifiedMs", NULL});
}

static void report_matches(Operation *operation) {
    report_list(operation, "matches", (const char *const[]){"path", "#line", "text", NULL});
}

/* Absolute, without "." or doubled slashes. ".." stays, since only the guest knows where a symlink's parent
 * is. */
static char *place_of(const Box *box, const char *inside, const char *given) {
    const char *path = given ? given : "", *at_home = streq(path, "~") ? "" : str_after(path, "~/");
    AUTO_FREE char *whole = *path == '/' ? xstrdup(path)
                            : at_home    ? strf("%s/%s", box_home(box), at_home)
                                         : strf("%s/%s/%s", box_workspace(box), inside, path);
    AUTO_BUF Buf clean = {0};
    for (char *rest = whole, *part; (part = strsep(&rest, "/"));)
        if (*part && !streq(part, "."))
            buf_printf(&clean, "/%s", part);
    return xstrdup(clean.length ? clean.data : "/");
}

static int guest_failure(Json *reply, Error **error) {
    static const char *const kinds[] = {"not-found", "denied",    "is-folder", "not-folder", "binary",
                                        "no-match",  "ambiguous", "usage",     "limit"};
    const char *kind = NULL;
    for (size_t i = 0; i < COUNT(kinds); i++)
        kind = streq(kinds[i], json_str(reply, "kind")) ? kinds[i] : kind;
    return error_kind(error, kind, "%.8000s", json_str(reply, "error"));
}

/* The services prepare the box as for a command: above all, the host's edits arrive. */
static int catch_up(Box *box, Call *call, Error **error) {
    if (box_ready(box, call, error) < 0)
        return -1;
    AUTO_JSON Json *request = JSON_OBJECT("op", "fs", "user", box_user(box), "cwd", box_workspace(box));
    json_ensure_object(request, "env");
    Exec exec = {.call = call, .request = request, .started_ms = now_ms(), .exit_code = -1};
    return SERVICES_TRY(before_exec, box, &exec, error);
}

static int perform(Box *box, const char *inside, const Action *action, Operation *operation, Error **error) {
    if (catch_up(box, operation->call, error) < 0)
        return -1;
    AUTO_FREE char *path = place_of(box, inside, json_str(operation->request, "path"));
    json_set_str(operation->request, "path", path);
    if (fs_ask(box, operation->request, &operation->input, action->changes, &operation->reply,
               &operation->output, error) < 0)
        return -1;
    if (json_str(operation->reply, "error"))
        return guest_failure(operation->reply, error);
    json_set(operation->call->result, "path", valid_text(path, strlen(path)));
    report_numbers(operation);
    if (action->report)
        action->report(operation);
    if (action->changes)
        history_add_change(box, operation->call->method->name, path);
    return 0;
}

static int serve(Call *call, const Action *action, Error **error) {
    __attribute__((cleanup(operation_clear)))
    Operation operation = {call, JSON_OBJECT("action", action->name)};
    json_merge(operation.request, call->params);
    json_object_object_del(operation.request, "project");
    if (check_params(call->params, error) < 0 || action->prepare(&operation, error) < 0)
        return -1;
    if (action->changes && str_ends(json_str(call->params, "path"), "/"))
        return error_kind(error, "is-folder", "%s names a folder", json_str(call->params, "path"));
    AUTO_FREE char *inside = NULL;
    Box *box = box_for_call(call, BOX_OR_DEFAULT, &inside, error);
    if (!box)
        return -1;
    box_hold(box);
    int status = perform(box, inside, action, &operation, error);
    box_unhold(box);
    return status;
}

#define FS_METHOD(name, signature, changes, prepare, report)                                                 \
    static int name##_run(Call *call, Error **error) {                                                       \
        return serve(call, &(Action){#name, changes, prepare, report}, error);                               \
    }                                                                                                        \
    RPC_METHOD(name##_method) = {"fs." #name, BOX_PARAMS signature, name##_run}

FS_METHOD(read, "path:s! offset:i limit:i maxBytes:i encoding:s", false, prepare_read, report_content);
FS_METHOD(write, "path:s! content:d! encoding:s append:b", true, prepare_write, NULL);
FS_METHOD(edit, "path:s! old:d! new:d! all:b", true, prepare_edit, NULL);
FS_METHOD(ls, "path:s limit:i", false, prepare_list, report_entries);
FS_METHOD(glob, "pattern:s! path:s skipIgnored:b limit:i", false, prepare_glob, report_entries);
FS_METHOD(grep, "pattern:s! path:s glob:s regex:b ignoreCase:b filesOnly:b skipIgnored:b limit:i", false,
          prepare_list, report_matches);
