/* The methods "diff", "pull", "push" and "cp". */
#include "daemon/base/base64.h"
#include "daemon/box/exec.h"
#include "daemon/workspace/session.h"
#include "daemon/workspace/transfer.h"
#include "proto/file.h"
#include "proto/text.h"

#include <sys/mman.h>
#include <unistd.h>

#define MAX_PATCH_IN_RESULT (16 * MIB)

enum { MAX_PATHS = 10000, MAX_LISTED = 100000 };

/* A path that the user typed, relative to the source. Its last part is not followed: it may be the symlink
 * meant. */
static char *to_source_path(const char *source, const char *from, const char *given) {
    AUTO_FREE char *path = path_tidy(from, given);
    if (path_below(path, source))
        return xstrdup(path_below(path, source));
    AUTO_FREE char *parent = path_parent(path);
    AUTO_FREE char *real_parent = realpath(parent, NULL);
    AUTO_FREE char *real = realpath(path, NULL);
    if (real_parent && path_below(real_parent, source))
        return tree_join(path_below(real_parent, source), path_name(path));
    return streq(real, source) ? xstrdup("") : NULL;
}

static int take_paths(Box *box, Json *params, Request *request, Error **error) {
    AUTO_FREE char *source = source_folder(box);
    AUTO_FREE char *caller = realpath(json_str(params, "project"), NULL);
    const char *from = caller && path_below(caller, source) ? caller : source;
    if (json_count(json_get(params, "paths")) > MAX_PATHS)
        return error_kind(error, "usage", "give at most %d paths", MAX_PATHS);
    JSON_FOREACH (given, json_get(params, "paths")) {
        const char *text = json_str(given, NULL);
        char *path = text && *text ? to_source_path(source, from, text) : NULL;
        if (!path)
            return error_set(error, "\"%s\" is not in the project, %s; `agentbox cp` copies other files",
                             text, source);
        strv_take(&request->paths, path);
    }
    return 0;
}

/* A mistyped path must not pass for one without changes. */
static int check_paths(Workspace *workspace, Request *request, Error **error) {
    if (!request->paths.count)
        return 0;
    host_refresh(workspace, false, NULL);
    if (peer_scan(workspace, false, error) < 0)
        return -1;
    for (size_t i = 0; i < request->paths.count; i++) {
        const char *path = request->paths.items[i];
        if (*path && !map_find(&workspace->store.entries, path))
            strv_take(&request->failures,
                      strf("%s is not among the project's files on either side: it does not exist, "
                           "or is ignored (`agentbox cp` copies any file)",
                           path));
    }
    return 0;
}

/* The patch is against what the host has now, as far as that could be merged into the box. */
static int diff_job(Workspace *workspace, Request *request, Error **error) {
    AUTO_REQUEST Request push = {0};
    if (workspace->setup.live && !host_quiet(workspace) && host_refresh(workspace, false, NULL) == 0 &&
        workspace_push(workspace, &push, error) < 0)
        return -1;
    return check_paths(workspace, request, error) < 0 ? -1
           : request->failures.count                  ? 0
                                                      : workspace_diff(workspace, request, error);
}

static int pull_job(Workspace *workspace, Request *request, Error **error) {
    return check_paths(workspace, request, error) < 0 ? -1
           : request->failures.count                  ? 0
                                                      : workspace_pull(workspace, request, error);
}

static int push_job(Workspace *workspace, Request *request, Error **error) {
    request->thorough = true;
    return check_paths(workspace, request, error) < 0 ? -1
           : request->failures.count                  ? 0
                                                      : workspace_push(workspace, request, error);
}

/* A box whose refresh was refused is running all the same, and these methods are how the user settles that.
 */
static int wake(Box *box, Call *call, Error **error) {
    AUTO_ERROR Error *cause = NULL;
    if (box_ready(box, call, &cause) == 0)
        return 0;
    return box->state == BOX_RUNNING && !task_cancelled() ? box_ready(box, call, error)
                                                          : error_move(error, &cause);
}

static int run_locked(Box *box, Call *call, Job job, Request *request, Error **error) {
    Session *session = session_of(box);
    if (session_lock(session, error) < 0)
        return -1;
    AUTO_UNLOCK Session *locked = session;
    if (job != push_job || !source_is(box, "git"))
        return session_run(session, &call->progress, job, request, error);
    if (request->paths.count)
        return error_set(
            error,
            "this box's source is a git clone, which `push` renews as a whole; `agentbox cp` copies files");
    return clone_refresh(session, &call->progress, request->force, error);
}

static int serve(Call *call, Job job, Request *request, Error **error) {
    Box *box = box_for_call(call, BOX_EXISTING, NULL, error);
    if (!box)
        return -1;
    if (source_is(box, "mount"))
        return error_set(error,
                         "the project is mounted in this box, so both sides already have the same files");
    request->force = json_flag(call->params, "force");
    box_hold(box);
    int status = take_paths(box, call->params, request, error) < 0 || wake(box, call, error) < 0
                     ? -1
                     : run_locked(box, call, job, request, error);
    box_unhold(box);
    if (status < 0)
        return -1;
    const struct {
        const char *key;
        Strv *paths;
    } lists[] = {{"added", &request->added},         {"modified", &request->modified},
                 {"deleted", &request->deleted},     {"merged", &request->merged},
                 {"refused", &request->refused},     {"ignored", &request->ignored},
                 {"sensitive", &request->sensitive}, {"refs", &request->refs},
                 {"conflicts", &request->conflicts}, {"links", &request->links},
                 {"exposing", &request->exposing}};
    for (size_t i = 0; i < COUNT(lists); i++)
        json_set(call->result, lists[i].key, report_paths(lists[i].paths, MAX_LISTED));
    if (request->backup)
        json_set_str(call->result, "backup", request->backup);
    /* What did get across must be told too, so a problem is part of the result and not an error. */
    AUTO_ERROR Error *problem = NULL;
    if (report_problems(box, call->params, request, &problem) < 0) {
        AUTO_FREE char *safe = text_safe_lines(problem->message);
        json_set_str(call->result, "problem", safe);
    }
    return 0;
}

static int add_patch(Json *result, int fd, Error **error) {
    AUTO_BUF Buf patch = {0};
    AUTO_BUF Buf text = {0};
    if (lseek(fd, 0, SEEK_SET) < 0 || fd_read_all(fd, MAX_PATCH_IN_RESULT, &patch, error) < 0)
        return error_prefix(error, "name fewer paths, or send a descriptor for the patch");
    text_add_utf8(&text, patch.data, patch.length);
    bool plain = text.length == patch.length && memcmp(buf_text(&text), buf_text(&patch), text.length) == 0;
    json_set(result, "patch", json_object_new_string_len(buf_text(&text), (int)text.length));
    if (!plain) {
        buf_clear(&text);
        base64_encode(patch.data, patch.length, &text);
        json_set_str(result, "patchBase64", buf_text(&text));
    }
    return 0;
}

static int diff_run(Call *call, Error **error) {
    struct stat status;
    /* A pipe would let a slow reader hold up every command in the box. */
    if (call->fd_count && (fstat(call->fds[0], &status) < 0 || !S_ISREG(status.st_mode)))
        return error_set(error, "the descriptor for the patch must be a regular file");
    bool wanted = !json_flag(call->params, "namesOnly");
    AUTO_CLOSE int fd = call->fd_count ? fd_take(&call->fds[0]) : memfd_create("patch", MFD_CLOEXEC);
    if (fd < 0)
        return error_errno(error, "cannot make room for the patch");
    AUTO_REQUEST Request request = {.patch = wanted ? fd : -1};
    if (serve(call, diff_job, &request, error) < 0)
        return -1;
    return call->fd_count || !wanted ? 0 : add_patch(call->result, fd, error);
}

RPC_METHOD(diff_method) = {"diff", BOX_PARAMS "paths:S namesOnly:b", diff_run};

static int pull_run(Call *call, Error **error) {
    AUTO_REQUEST Request request = {0};
    return serve(call, pull_job, &request, error);
}

RPC_METHOD(pull_method) = {"pull", BOX_PARAMS "paths:S force:b", pull_run};

static int push_run(Call *call, Error **error) {
    AUTO_REQUEST Request request = {0};
    return serve(call, push_job, &request, error);
}

RPC_METHOD(push_method) = {"push", BOX_PARAMS "paths:S force:b", push_run};

static int cp_run(Call *call, Error **error) {
    const char *source = json_str(call->params, "source"),
               *destination = json_str(call->params, "destination");
    const char *from_box = str_after(source, "box:"), *to_box = str_after(destination, "box:");
    if (!from_box == !to_box || !*source || !*destination)
        return error_kind(error, "usage",
                          "one of the two paths must begin with box:, and the other name a path on the host");
    AUTO_FREE char *inside = NULL;
    Box *box = box_for_call(call, BOX_EXISTING, &inside, error);
    AUTO_SURVEY Workspace *survey = NULL;
    if (!box || (from_box && survey_open(box, &survey, error) < 0) || wake(box, call, error) < 0)
        return -1;
    const char *local = to_box ? source : destination;
    AUTO_FREE char *host = path_resolve(json_str(call->params, "project"), NULL, local);
    AUTO_FREE char *twin = tree_join(box_workspace(box), inside);
    AUTO_FREE char *in_box = path_resolve(twin, box_home(box), to_box ? to_box : from_box);
    Transfer transfer = {.host = host, .box = in_box, .root = json_flag(call->params, "root"), .into = true};
    transfer.follow = json_flag(call->params, "follow");
    transfer.survey = survey;
    if ((to_box ? transfer_upload(box, &transfer, error) : transfer_download(box, &transfer, error)) < 0)
        return -1;
    json_set_int(call->result, "files", (int64_t)transfer.files);
    json_set_int(call->result, "bytes", (int64_t)transfer.bytes);
    json_set_int(call->result, "refused", (int64_t)transfer.refused);
    if (transfer.refused)
        progress_notice(&call->progress,
                        "left out the host's git or agentbox config, which a box may not change");
    return 0;
}

RPC_METHOD(cp_method) = {"cp", BOX_PARAMS "source:s! destination:s! root:b follow:b", cp_run};
