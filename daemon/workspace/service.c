/* When the project is copied, refreshed and checked in a box's life. */
#include "daemon/workspace/session.h"

#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "proto/file.h"

static const BoxService workspace_service;

Session *session_of(Box *box) {
    Session **slot = (Session **)box_slot(box, &workspace_service);
    if (!*slot) {
        *slot = xalloc(sizeof(Session));
        (*slot)->box = box;
    }
    return *slot;
}

static const char *setting(const Box *box, const char *path) {
    return json_str(box_setting(box, path), NULL);
}

static bool is_on(const Box *box, const char *path) {
    return !box_setting(box, path) || json_flag(box_setting(box, path), NULL);
}

bool source_is(const Box *box, const char *type) {
    return streq(setting(box, "project.source.type"), type);
}

bool source_is_live(const Box *box) {
    return source_is(box, "copy") && streq(setting(box, "project.source.refresh"), "live") &&
           !box_throwaway(box);
}

static bool is_copied(const Box *box) {
    return source_is(box, "copy") || source_is(box, "git");
}

char *source_folder(const Box *box) {
    const char *path = source_is(box, "git") ? NULL : setting(box, "project.source.path");
    AUTO_FREE char *named = path_resolve(box->project, paths.home, path ? path : "");
    char *real = realpath(named, NULL);
    return real ? real : TAKE(named);
}

int source_check_marker(const Box *box, const char *folder, Error **error) {
    const char *marker = setting(box, "project.marker");
    AUTO_FREE char *path = tree_join(folder, marker ? marker : "");
    if (!marker || !is_on(box, "project.validateMarker") || !file_exists(folder) || file_exists(path))
        return 0;
    return error_set(error, "%s holds no %s, which project.marker asks for; mend the source or the marker",
                     source_is(box, "git") ? "the repository" : folder, marker);
}

static bool has_copy(const Session *session) {
    return session_is_open(session) && json_get(session->workspace->store.notes, "copied");
}

static int push(Session *session, const Progress *progress, Json *params, Error **error) {
    AUTO_REQUEST Request request = {0};
    uint64_t number = ++session->pushes;
    if (session_run(session, progress, workspace_push, &request, error) < 0 ||
        report_problems(session->box, params, &request, error) < 0)
        return -1;
    session->good_push = number;
    return 0;
}

/* Copies the project in if that has never been done. Call it with the lock held. */
static int source_provide(Session *session, const Progress *progress, Error **error) {
    Box *box = session->box;
    if (session_run(session, progress, NULL, NULL, error) < 0)
        return -1;
    if (has_copy(session) || session->given_up)
        return 0;
    if (source_is(box, "git"))
        return clone_refresh(session, progress, false, error);
    if (source_check_marker(box, session->workspace->setup.folder, error) < 0)
        return -1;
    if (!box_throwaway(box))
        progress_step(progress, "Copying the project");
    return push(session, progress, NULL, error);
}

static int refresh(Session *session, bool resumed, Error **error) {
    Box *box = session->box;
    AUTO_FREE char *folder = source_folder(box);
    if (!source_is(box, "git") && source_check_marker(box, folder, error) < 0)
        return -1;
    if (!is_copied(box))
        return 0;
    if (session_run(session, &box->progress, NULL, NULL, error) < 0)
        return -1;
    if (!has_copy(session))
        return source_provide(session, &box->progress, error);
    bool due =
        source_is_live(box) || (!resumed && !streq(setting(box, "project.source.refresh"), "if-missing"));
    if (source_is(box, "git"))
        return due || !clone_is_configured(session) ? clone_refresh(session, &box->progress, false, error)
                                                    : 0;
    return (due || session->workspace->owes_push) ? push(session, &box->progress, NULL, error) : 0;
}

static int on_up(Box *box, Error **error) {
    Session *session = session_of(box);
    AUTO_ERROR Error *cause = NULL;
    if (session_lock(session, error) < 0)
        return -1;
    AUTO_UNLOCK Session *locked = session;
    bool resumed = session->resumed;
    session->resumed = session->given_up = false;
    if (refresh(session, resumed, &cause) == 0)
        return 0;
    /* A live copy's next command says the same, and the commands that settle it need the box up. */
    bool tolerated = source_is_live(box) &&
                     (streq(cause->kind, "conflict") || (streq(cause->kind, "files") && has_copy(session)));
    if (!tolerated && (is_on(box, "project.source.required") || task_cancelled()))
        return error_move(error, &cause);
    session->given_up = !tolerated;
    progress_notice(&box->progress, "%s%s",
                    tolerated ? "" : "going on without the project, which is not required: ", cause->message);
    return tolerated || !is_copied(box) ? 0 : session_run(session, &box->progress, NULL, NULL, error);
}

static bool is_current(const Session *session) {
    return has_copy(session) && (!session->workspace->setup.live || host_quiet(session->workspace));
}

/* Whether something has written to the copy since the last look. It may have removed it. */
static bool was_disturbed(const Session *session) {
    return session->alarm && !session->alarm->channel;
}

static int scan_job(Workspace *workspace, UNUSED Request *request, Error **error) {
    return peer_scan(workspace, false, error);
}

static int before_exec(Box *box, Exec *exec, Error **error) {
    Session *session = session_of(box);
    if ((!session->lock.held && is_current(session) && !was_disturbed(session)) || !is_copied(box))
        return 0;
    uint64_t begun = session->pushes;
    const Progress *progress = &exec->call->progress;
    AUTO_ERROR Error *cause = NULL;
    if (session_lock(session, error) < 0)
        return -1;
    AUTO_UNLOCK Session *locked = session;
    int status = was_disturbed(session) ? session_run(session, progress, scan_job, NULL, &cause) : 0;
    if (status == 0)
        status = source_provide(session, progress, &cause);
    /* A push that began while this command waited has done its work too. */
    if (status == 0 && !session->given_up && session->good_push <= begun && !is_current(session))
        status = push(session, progress, exec->call->params, &cause);
    if (status == 0)
        return 0;
    /* Root must be able to get in and mend a full disk or a folder's owner. */
    bool mends = json_flag(exec->call->params, "root") && !streq(cause->kind, "conflict");
    if (!mends && (is_on(box, "project.source.required") || cause->kind))
        return error_move(error, &cause);
    session->given_up |= !mends;
    progress_notice(progress, "%s", cause->message);
    return 0;
}

static bool box_is_quiet(const Session *session) {
    return session_is_open(session) && session->alarm && session->alarm->channel &&
           !session->workspace->has_news;
}

static void after_exec(Box *box, Exec *exec) {
    Session *session = session_of(box);
    if ((!session->lock.held && box_is_quiet(session)) || exec->exit_code < 0 || task_cancelled() ||
        !is_copied(box) || box_throwaway(box) || session_lock(session, NULL) < 0)
        return;
    AUTO_UNLOCK Session *locked = session;
    AUTO_REQUEST Request request = {0};
    if (session->workspace && !box_is_quiet(session) &&
        session_run(session, &exec->call->progress, peer_news, &request, NULL) < 0)
        return;
    AUTO_STRV Strv changed = {0};
    request_changed(&request, &changed);
    if (!changed.count)
        return;
    AUTO_FREE char *names = paths_summary(&changed);
    AUTO_FREE char *pull = report_command(box, "pull");
    progress_notice(&exec->call->progress, "changed in the box: %s; `%s` brings %s to the host", names, pull,
                    changed.count > 1 ? "them" : "it");
    json_set(exec->call->result, "changed", report_paths(&changed, 100));
}

static void prepare_task(void *session) {
    session_prepare(session);
}

/* A throw-away box lives for milliseconds, so the project is read while it starts. */
static int activate(Box *box, UNUSED Error **error) {
    if (box_throwaway(box) && source_is(box, "copy"))
        task_spawn(&box->active_tasks, prepare_task, session_of(box));
    return 0;
}

static int on_attach(Box *box, Arrival arrival, UNUSED Error **error) {
    session_of(box)->resumed = arrival != ARRIVED_BOOTED;
    return 0;
}

/* Nothing is kept in memory: a snapshot may be restored before the next session, and brings its own store. */
static void on_detach(Box *box) {
    Session *session = session_of(box);
    bool frozen = session->frozen;
    task_shield();
    if (!frozen)
        session_lock(session, NULL);
    session_close(session);
    if (!frozen)
        task_unlock(&session->lock);
    task_unshield();
}

/* A job that is stuck must not keep the box from stopping. */
static void before_stop(Box *box) {
    if (!session_of(box)->lock.held)
        session_settle(session_of(box));
}

static int freeze(Box *box, Error **error) {
    Session *session = session_of(box);
    if (session_lock(session, error) < 0)
        return -1;
    session->frozen = true;
    return 0;
}

static void thaw(Box *box) {
    Session *session = session_of(box);
    if (session->frozen)
        task_unlock(&session->lock);
    session->frozen = false;
}

static bool may_hold_work(Box *box) {
    AUTO_FREE char *store = session_store(box);
    return !box_throwaway(box) && store_exists(store);
}

static int refuse_unseen(const Box *box, const char *where, const char *option, Error **error) {
    AUTO_FREE char *force = report_command(box, "destroy --force");
    return error_kind(error, "unsaved",
                      "the box holds an earlier copy of the project %s, whose work may exist nowhere else.\n"
                      "Set %s back to pull it; `%s` gives it up",
                      where, option, force);
}

static int check_destroy(Box *box, Error **error) {
    Session *session = session_of(box);
    AUTO_REQUEST Request request = {0};
    if (!may_hold_work(box))
        return 0;
    if (!is_copied(box))
        return refuse_unseen(box, "under its mount", "project.source.type", error);
    if (session_lock(session, error) < 0)
        return -1;
    AUTO_UNLOCK Session *locked = session;
    if (session_run(session, NULL, workspace_unsaved, &request, error) < 0)
        return error_prefix(error,
                            "cannot check the box for unsaved work (`agentbox destroy --force` skips that)");
    if (report_unsaved(box, &request, "destroying it", "destroy --force", error) < 0)
        return -1;
    const char *left = json_str(session->workspace->store.notes, "left");
    AUTO_FREE char *where = left ? strf("at %s", left) : NULL;
    return left ? refuse_unseen(box, where, "project.destPath", error) : 0;
}

/* Calls may be waiting for the lock, so the session stays where it is. */
static void reset(Box *box) {
    on_detach(box);
    session_of(box)->resumed = session_of(box)->given_up = false;
}

static void release(Box *box) {
    Session **slot = (Session **)box_slot(box, &workspace_service);
    if (!*slot)
        return;
    remote_clear(&(*slot)->alarm);
    remote_clear(&(*slot)->remote);
    if ((*slot)->workspace)
        workspace_free((*slot)->workspace);
    free((*slot)->project);
    free(TAKE(*slot));
}

BOX_SERVICE(workspace_service) = {
    .order = ORDER_WORKSPACE,
    .activate = activate,
    .deactivate = on_detach,
    .attach = on_attach,
    .detach = on_detach,
    .up = on_up,
    .before_stop = before_stop,
    .freeze = freeze,
    .thaw = thaw,
    .check_destroy = check_destroy,
    .may_hold_work = may_hold_work,
    .reset = reset,
    .release = release,
    .before_exec = before_exec,
    .after_exec = after_exec,
};
