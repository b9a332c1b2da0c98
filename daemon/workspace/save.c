/* A box's work as files outside the project: a patch of its edits, and bundles of its commits. */
#include "daemon/workspace/changes.h"

#include "daemon/workspace/repo.h"
#include "daemon/workspace/session.h"
#include "proto/file.h"

#include <sys/mman.h>
#include <unistd.h>

enum { MAX_LISTED = 100 };

typedef struct Saving {
    Request request;
    const char *stem;
    Json *saved;
} Saving;

static int save_patch(Workspace *workspace, Saving *saving, Error **error) {
    Request *request = &saving->request;
    AUTO_CLOSE int fd = request->patch = memfd_create("patch", MFD_CLOEXEC);
    if (fd < 0)
        return error_errno(error, "cannot make room for the patch");
    if (workspace_diff(workspace, request, error) < 0)
        return -1;
    if (request->refused.count)
        json_set(saving->saved, "refused", report_paths(&request->refused, MAX_LISTED));
    AUTO_FREE char *from = strf("/proc/self/fd/%d", fd);
    AUTO_FREE char *path = strf("%s.patch", saving->stem);
    unlink(path);
    if (lseek(fd, 0, SEEK_END) <= 0)
        return 0;
    if (file_copy(from, path, 0600, error) < 0 || file_sync(path, error) < 0)
        return -1;
    AUTO_STRV Strv changed = {0};
    request_changed(request, &changed);
    json_set_str(saving->saved, "patch", path);
    json_set_int(saving->saved, "changed", (int64_t)changed.count);
    return 0;
}

static int save_commits(Workspace *workspace, const char *folder, Saving *saving, Error **error) {
    size_t count = json_count(json_get(saving->saved, "bundles"));
    AUTO_FREE char *path =
        count ? strf("%s-%zu.bundle", saving->stem, count + 1) : strf("%s.bundle", saving->stem);
    AUTO_REQUEST Request found = {0};
    AUTO_ERROR Error *cause = NULL;
    if (repo_bundle(workspace, folder, path, &found, &cause) < 0) {
        unlink(path);
        if (found.refs.count || workspace->wire.failure)
            return error_move(error, &cause);
        /* Tests leave folders named .git that are no repository. */
        workspace->spent = true;
        workspace_notice(workspace, "no commits of %s/%s are saved: %s", workspace->setup.root, folder,
                         cause->message);
    } else if (found.refs.count) {
        Json *bundle = JSON_OBJECT("path", path, "folder", folder);
        json_set(bundle, "refs", report_paths(&found.refs, MAX_LISTED));
        json_append(json_ensure_array(saving->saved, "bundles"), bundle);
    }
    return 0;
}

static int save_job(Workspace *workspace, Request *request, Error **error) {
    Saving *saving = CONTAINER(request, Saving, request);
    AUTO_FREE char *parent = path_parent(saving->stem);
    json_object_object_del(saving->saved, "bundles");
    if (dir_make(parent, 0700, error) < 0 || save_patch(workspace, saving, error) < 0)
        return -1;
    AUTO_STRV Strv folders = {0};
    for (const PathKey *key = NULL; (key = map_next(&workspace->box_repos, key));)
        strv_add(&folders, key->path);
    strv_sort(&folders);
    for (size_t i = 0; i < folders.count; i++)
        if (save_commits(workspace, folders.items[i], saving, error) < 0)
            return -1;
    return 0;
}

int workspace_save(Box *box, const char *stem, Json *saved, Error **error) {
    Session *session = session_of(box);
    Saving saving = {.stem = stem, .saved = saved};
    if (session_lock(session, error) < 0)
        return -1;
    AUTO_UNLOCK Session *locked = session;
    int status = session_run(session, &box->progress, save_job, &saving.request, error);
    if (status == 0)
        status = report_problems(box, NULL, &saving.request, error);
    request_clear(&saving.request);
    return status;
}
