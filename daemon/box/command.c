/* Commands that the daemon itself runs in a box, and what every command is given. */
#include "daemon/box/exec.h"

#include "daemon/box/private.h"
#include "proto/text.h"

static const char *setting_or(const Box *box, const char *path, const char *fallback) {
    const char *value = json_str(box_setting(box, path), NULL);
    return value ? value : fallback;
}

const char *box_user(const Box *box) {
    return setting_or(box, "user.name", "dev");
}

const char *box_home(const Box *box) {
    return setting_or(box, "user.home", "/home/dev");
}

const char *box_workspace(const Box *box) {
    return setting_or(box, "project.destPath", "/home/dev/project");
}

Json *exec_request(Box *box, bool root) {
    Json *request = JSON_OBJECT("op", "exec", "user", root ? "root" : box_user(box), "cwd",
                                root ? "/" : box_workspace(box));
    Json *variables = json_ensure_object(request, "env");
    json_set_str(variables, "AGENTBOX", box->name);
    json_merge(variables, box_setting(box, "environment.variables"));
    SERVICES_TELL(environment, box, variables);
    return request;
}

typedef struct Lines {
    const Progress *progress;
    Buf partial[2], recent;
} Lines;

static void emit_line(Lines *lines, Buf *partial) {
    progress_log(lines->progress, "%s", buf_text(partial));
    buf_printf(&lines->recent, "\n%s", buf_text(partial));
    buf_consume(&lines->recent, (size_t)(text_tail(lines->recent.data, 15) - lines->recent.data));
    buf_clear(partial);
    task_share();
}

static int on_output(void *context, unsigned stream, const char *bytes, size_t length, UNUSED Error **error) {
    Lines *lines = context;
    Buf *partial = &lines->partial[stream];
    for (size_t i = 0; i < length; i++) {
        bool ends = bytes[i] == '\n' || bytes[i] == '\r';
        if (!ends && bytes[i])
            buf_add(partial, bytes + i, 1);
        if ((ends && partial->length) || partial->length >= 4 * KIB)
            emit_line(lines, partial);
    }
    return 0;
}

int exec_checked(Box *box, Json *request, int timeout_ms, const Progress *progress, Error **error) {
    Lines lines = {.progress = progress};
    AUTO_JSON Json *result = NULL;
    Exchange exchange = {
        .on_output = on_output, .context = &lines, .timeout_ms = timeout_ms, .result = &result};
    int status = link_call(box->link, request, &exchange, error);
    for (size_t i = 0; i < COUNT(lines.partial); i++)
        if (lines.partial[i].length)
            emit_line(&lines, &lines.partial[i]);
    const char *recent = buf_text(&lines.recent);
    if (status == 0 && json_int(result, "exitCode", -1) != 0)
        status = error_set(error, "it exited with status %d%s%s", (int)json_int(result, "exitCode", -1),
                           *recent ? ":\n" : "", recent + (*recent == '\n'));
    buf_clear(&lines.recent);
    return status;
}
