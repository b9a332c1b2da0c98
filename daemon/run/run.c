/* Throw-away boxes, which need no config and no Nix. Each lives as long as one call: "run" for one command,
 * "lease" for whatever its caller does meanwhile. */
#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "daemon/build/build.h"
#include "daemon/run/manifest.h"
#include "daemon/workspace/changes.h"
#include "proto/file.h"
#include "proto/text.h"

#include <errno.h>
#include <sys/stat.h>
#include <time.h>

typedef struct Place {
    const char *given;
    char *folder; /* real */
    char *root;   /* NULL if the folder is in no project */
} Place;

static void place_clear(Place *place) {
    free(place->folder);
    free(place->root);
}

/* The home, what lies above it, and folders like /tmp: to copy one would hand the box everything. */
static bool holds_everything(const char *folder, const char *home) {
    struct stat status;
    return path_below(home, folder) || path_below(paths.state, folder) || path_below(folder, paths.state) ||
           (stat(folder, &status) == 0 && (status.st_mode & S_ISVTX));
}

static int find_place_work(void *argument, Error **error) {
    Place *place = argument;
    struct stat status;
    if (!place->given)
        return 0;
    if (*place->given != '/')
        return error_set(error, "the project must be an absolute path, not \"%s\"", place->given);
    place->folder = realpath(place->given, NULL);
    if (!place->folder || stat(place->folder, &status) < 0)
        return error_errno(error, "cannot use %s", place->given);
    if (!S_ISDIR(status.st_mode))
        return error_set(error, "%s is not a folder", place->given);
    AUTO_FREE char *real_home = realpath(paths.home, NULL);
    const char *home = real_home ? real_home : paths.home;
    if (holds_everything(place->folder, home))
        return 0;
    for (place->root = xstrdup(place->folder); !holds_everything(place->root, home);) {
        AUTO_FREE char *git = strf("%s/.git", place->root);
        if (file_exists(git) || config_present(place->root))
            return 0;
        AUTO_FREE char *inner = place->root;
        place->root = path_parent(inner);
    }
    free(place->root);
    place->root = xstrdup(place->folder);
    return 0;
}

static int check_params(Json *params, Error **error) {
    const char *backend = json_str(params, "backend");
    if (backend && !streq(backend, "bwrap") && !streq(backend, "vm"))
        return error_kind(error, "usage", "the backend must be bwrap or vm, not \"%s\"", backend);
    if (json_flag(params, "write") && json_flag(params, "discard"))
        return error_kind(error, "usage", "--write keeps the changes and --discard drops them: choose one");
    if (json_flag(params, "detach") || json_flag(params, "ssh"))
        return error_kind(error, "usage", "`run` has no detached jobs and no SSH; those need `agentbox up`");
    return 0;
}

/* A folder that stays empty, as the project of a command that has none. */
static int use_empty_project(Place *place, Call *call, Error **error) {
    if (json_flag(call->params, "write"))
        return error_set(error, "--write would open all of %s to the box; run it in a project",
                         place->folder);
    if (place->given)
        progress_notice(&call->progress, "%s is no project, so the box starts in an empty folder.",
                        place->folder);
    AUTO_FREE char *empty = strf("%s/empty", paths.run);
    if (dir_make(empty, 0700, error) < 0)
        return -1;
    place->root = realpath(empty, NULL);
    return place->root ? 0 : error_errno(error, "cannot use %s", empty);
}

static char *patch_path(const Box *box) {
    char stamp[32];
    struct tm local;
    strftime(stamp, sizeof(stamp), "%Y%m%d-%H%M%S", localtime_r(&(time_t){time(NULL)}, &local));
    return strf("%s/patches/%.100s-%s-%s.patch", paths.state, path_name(box->project), stamp, box->name);
}

static int write_patch(Box *box, const char *path, size_t *changed, Error **error) {
    AUTO_FREE char *folder = path_parent(path);
    if (box_ready(box, NULL, error) < 0 || dir_make(folder, 0700, error) < 0)
        return -1;
    if (workspace_save_patch(box, path, changed, NULL) == 0)
        return 0;
    /* The usual cause is a file that the command made unreadable, and a patch does not hold such modes. */
    AUTO_JSON Json *request = exec_request(box, streq(box->backend->name, "vm"));
    json_set(request, "argv", JSON_ARRAY("chmod", "-R", "a+rX", box_workspace(box)));
    exec_checked(box, request, 0, NULL, NULL);
    return workspace_save_patch(box, path, changed, error);
}

static int save_changes(Box *box, Call *call, const char *target, Error **error) {
    AUTO_FREE char *path = patch_path(box);
    size_t changed = 0;
    if (write_patch(box, path, &changed, error) < 0)
        return -1;
    if (!changed)
        return 0;
    AUTO_FREE char *project_word = text_shell_word(target);
    AUTO_FREE char *path_word = text_shell_word(path);
    json_set_str(call->result, "patch", path);
    json_set_int(call->result, "changed", (int64_t)changed);
    progress_notice(&call->progress,
                    "The command changed %zu file%s in the box's copy of the project. To apply that:\n"
                    "  git -C %s apply %s",
                    changed, changed == 1 ? "" : "s", project_word, path_word);
    /* A client that was killed hears nothing. */
    daemon_log(LOG_INFO, box->id, "saved the changes of a run as %s", path);
    return 0;
}

typedef struct Purpose {
    int (*use)(Box *box, Call *call, const char *inside, Error **error);
    /* Whether a sandbox holds its copy of the project in memory, which is several times faster to fill and to
     * empty than a disk. */
    bool in_memory;
} Purpose;

/* A box whose work cannot be saved is the only place that has it. */
static int keep_unsaved(const Box *box, const Error *cause, Error **error) {
    AUTO_FREE char *project = text_shell_word(box->project);
    error_clear(error);
    return error_kind(
        error, "unsaved",
        "cannot save the command's changes: %s\nThe box is kept until the daemon stops. Rescue them "
        "with `cp` or `pull`, then `destroy` it:\n  agentbox -C %s --box %s pull",
        cause->message, project, box->name);
}

static int use_and_save(Box *box, Call *call, const Place *place, Purpose purpose, Error **error) {
    const char *inside = place->given ? path_below(place->folder, place->root) : NULL;
    unsigned session = link_session(box->link);
    int status = purpose.use(box, call, inside ? inside : "", error);
    if (json_flag(call->params, "write") || json_flag(call->params, "discard") || !place->given || box->gone)
        return status;
    if (purpose.in_memory && link_session(box->link) != session)
        return error_set(error, "the box was stopped, and the command's changes went with it");
    /* Work is saved whatever became of the command or its client. */
    task_shield();
    AUTO_ERROR Error *cause = NULL;
    if (save_changes(box, call, inside ? place->root : place->folder, &cause) < 0)
        status = keep_unsaved(box, cause, error);
    task_unshield();
    return status;
}

static int serve_in_new_box(Call *call, const Place *place, Purpose purpose, bool *started, Error **error) {
    AUTO_FREE char *tag = random_hex(4);
    AUTO_FREE char *name = strf("run-%s", tag);
    AUTO_BOX Box *box = box_new(place->root, name, true, error);
    if (!box)
        return -1;
    Json *built = json_object_new_object();
    json_set(built, "manifest", run_manifest(call->params, purpose.in_memory));
    *started = box_configure(box, built, error) == 0 && box_ready(box, call, error) == 0;
    int status = *started ? use_and_save(box, call, place, purpose, error) : -1;
    if (status < 0 && streq((*error)->kind, "unsaved"))
        return -1;
    task_shield();
    if (!box->gone && box_destroy(box, NULL, true, error) < 0)
        status = -1;
    task_unshield();
    return status;
}

static int serve(Call *call, Purpose purpose, Error **error) {
    __attribute__((cleanup(place_clear))) Place place = {.given = json_str(call->params, "project")};
    if (check_params(call->params, error) < 0 || task_offload(find_place_work, &place, error) < 0 ||
        (!place.root && use_empty_project(&place, call, error) < 0))
        return -1;
    AUTO_ERROR Error *failure = NULL;
    bool started = false;
    if (serve_in_new_box(call, &place, purpose, &started, &failure) == 0)
        return 0;
    if (started || !purpose.in_memory || !strstr(failure->message, strerror(ENOSPC)))
        return error_move(error, &failure);
    progress_notice(&call->progress, "The project is too large for memory, so it is copied to the disk.");
    purpose.in_memory = false;
    return serve_in_new_box(call, &place, purpose, &started, error);
}

static int run_run(Call *call, Error **error) {
    bool in_memory = !streq(json_str(call->params, "backend"), "vm") && !json_flag(call->params, "write");
    return serve(call, (Purpose){exec_serve, in_memory}, error);
}

RPC_METHOD(run_method) = {"run", "project:s! backend:s allow:S write:b discard:b " EXEC_PARAMS, run_run};

/* Being cancelled is how a lease ends well. */
static int lend(Box *box, Call *call, UNUSED const char *inside, Error **error) {
    AUTO_JSON Json *ready =
        JSON_OBJECT("project", box->project, "box", box->name, "workspace", box_workspace(box));
    WaitQueue never = {0};
    box_hold(box);
    int status = call_notify(call, "ready", ready, error);
    if (status == 0)
        waitq_wait(&never, -1);
    box_unhold(box);
    return status;
}

static int lease_run(Call *call, Error **error) {
    return serve(call, (Purpose){lend, false}, error);
}

RPC_METHOD(lease_method) = {"lease", "project:s backend:s allow:S discard:b", lease_run};
