/* The method `check`: one line for each thing that the box should offer. */
#include "daemon/box/exec.h"
#include "daemon/box/system.h"
#include "daemon/mounts/mounts.h"
#include "daemon/provision/hooks.h"
#include "daemon/ssh/ssh.h"
#include "proto/text.h"

enum { CHECK_MS = 60000, GRACE_MS = 30000, OUTPUT_KEPT = 4 * KIB, DETAIL_SHOWN = 200 };

/* A line passes unless there is a failure, which it takes over. */
static void report(Call *call, const char *name, const char *detail, Error **failure) {
    AUTO_FREE char *safe = text_safe(*failure ? (*failure)->message : detail);
    Json *line = JSON_OBJECT("name", name, "detail", safe);
    json_set_bool(line, "ok", !*failure);
    json_append(json_ensure_array(call->result, "checks"), line);
    if (*failure)
        json_set_bool(call->result, "ok", false);
    error_clear(failure);
}

static int keep_end(void *context, UNUSED unsigned stream, const char *bytes, size_t length,
                    UNUSED Error **error) {
    Buf *end = context;
    buf_add(end, bytes, length);
    buf_consume(end, end->length - SMALLER(end->length, OUTPUT_KEPT));
    return 0;
}

static char *last_line(Buf *text) {
    while (text->length && strchr(" \r\n", text->data[text->length - 1]))
        text->data[--text->length] = '\0';
    const char *newline = text->length ? memrchr(text->data, '\n', text->length) : NULL;
    return xstrndup(newline ? newline + 1 : buf_text(text), DETAIL_SHOWN);
}

static void check_script(Box *box, Call *call, const char *name, const char *script) {
    AUTO_JSON Json *request = script_request(box, name, script);
    AUTO_JSON Json *result = NULL;
    AUTO_BUF Buf output = {0};
    Error *failure = NULL;
    json_set_int(request, "timeoutMs", CHECK_MS);
    progress_step(&call->progress, "Checking %s", name);
    const Exchange exchange = {
        .on_output = keep_end, .context = &output, .timeout_ms = CHECK_MS + GRACE_MS, .result = &result};
    link_call(box->link, request, &exchange, &failure);
    AUTO_FREE char *line = last_line(&output);
    if (json_flag(result, "timedOut"))
        error_format(&failure, NULL, 0, "it did not end within %d s", CHECK_MS / 1000);
    else if (json_int(result, "exitCode", -1) != 0)
        error_format(&failure, NULL, 0, "exit status %d%s%s", (int)json_int(result, "exitCode", -1),
                     *line ? ": " : "", line);
    report(call, name, line, &failure);
}

static void check_ssh(Box *box, Call *call) {
    AUTO_SSH_TARGET SshTarget target = {0};
    Error *failure = NULL;
    if (ssh_target(box, &target, &failure) == 0)
        ssh_check(box, true, &failure);
    AUTO_FREE char *detail = strf("logged in on port %d", target.port);
    report(call, "ssh", detail, &failure);
}

static void check_workspace(Box *box, Call *call, Json *settings) {
    const char *marker = json_str(settings, "project.marker");
    AUTO_JSON Json *folder = JSON_OBJECT("dest", box_workspace(box));
    Error *failure = NULL;
    json_set_bool(folder, "writable", true);
    if (json_flag(settings, "project.validateMarker"))
        json_set_str(folder, "holds", marker);
    mount_check(box, folder, &failure);
    report(call, "workspace", json_str(folder, "dest"), &failure);
}

static void check_mounts(Box *box, Call *call) {
    AUTO_JSON Json *list = json_object_get(json_get(box_section(box, MOUNTS_SECTION), "list"));
    JSON_FOREACH (item, list) {
        AUTO_FREE char *name = strf("mount %s", json_str(item, "dest"));
        AUTO_FREE char *detail =
            strf("%s, %s, %s", json_str(item, "hostPath"),
                 json_flag(item, "writable") ? "writable" : "read-only", json_str(item, "type"));
        Error *failure = NULL;
        mount_check(box, item, &failure);
        report(call, name, detail, &failure);
    }
}

static int check_run(Call *call, Error **error) {
    Box *box = box_for_call(call, json_get(call->params, "box") ? BOX_EXISTING : BOX_OR_NEW, NULL, error);
    if (!box || box_ready(box, call, error) < 0)
        return -1;
    AUTO_JSON Json *settings = json_copy(json_get(box_manifest(box), "settings"));
    json_set_bool(call->result, "ok", true);
    box_hold(box);
    if (box_is_vm(box) && json_flag(settings, "networking.ssh.enable"))
        check_ssh(box, call);
    check_workspace(box, call, settings);
    check_mounts(box, call);
    if (json_flag(settings, "docker.enable"))
        check_script(box, call, "docker", "docker version --format 'engine {{.Server.Version}}'");
    Json *checks = json_ensure_object(settings, "checks");
    json_object_object_foreach (checks, name, script)
        check_script(box, call, name, json_object_get_string(script));
    box_unhold(box);
    return 0;
}

RPC_METHOD(check_method) = {"check", BOX_PARAMS, check_run};
