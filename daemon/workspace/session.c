#include "daemon/workspace/session.h"

#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "proto/file.h"

#include <malloc.h>
#include <sys/socket.h>

enum { SILENCE_MS = 120000, SETTLE_AFTER_MS = 5000, GRACE_MS = 2000 };

typedef struct Run {
    Workspace *workspace;
    Job job;
    Request *request;
    bool greets;
    int status;
    Error **error;
} Run;

int session_lock(Session *session, Error **error) {
    return task_lock(&session->lock, error);
}

void session_unlock(Session **session) {
    if (*session)
        task_unlock(&(*session)->lock);
    *session = NULL;
}

char *session_store(Box *box) {
    return box_disk_path(box, "workspace");
}

static void add_patterns(const Box *box, const char *setting, Buf *text) {
    JSON_FOREACH (pattern, box_setting(box, setting))
        if (json_str(pattern, NULL))
            buf_printf(text, "%s\n", json_str(pattern, NULL));
}

static void exclude_below(const char *path, const char *folder, Buf *text) {
    const char *inside = path ? path_below(path, folder) : NULL;
    if (inside && *inside)
        ignore_quote(inside, text);
}

static Setup make_setup(const Session *session) {
    Box *box = session->box;
    Setup setup = {.folder = session->clone ? xstrdup(session->clone) : source_folder(box),
                   .root = xstrdup(box_workspace(box)),
                   .store = session_store(box),
                   .box_name = xstrdup(box->name),
                   .backups = tree_join(paths.state, "replaced"),
                   .throwaway = box_throwaway(box),
                   .cloned = source_is(box, "git")};
    setup.live = source_is_live(box);
    AUTO_BUF Buf excluded = {0};
    AUTO_BUF Buf included = {0};
    if (!setup.cloned) {
        add_patterns(box, "project.source.copy.excludePatterns", &excluded);
        add_patterns(box, "project.source.copy.includeIgnored", &included);
    }
    Ignore rules = {0};
    ignore_add(&rules, excluded.data);
    setup.without_git = ignore_match(&rules, ".git", true) == VERDICT_MATCHED;
    ignore_clear(&rules);
    JSON_FOREACH (mount, box_setting(box, "mounts"))
        exclude_below(json_str(mount, "dest"), setup.root, &excluded);
    /* A project may be the home folder, and must not hold the keys and disks of boxes then. */
    const char *own[] = {paths.state, paths.cache, paths.run};
    for (size_t i = 0; i < COUNT(own); i++) {
        AUTO_FREE char *real = realpath(own[i], NULL);
        exclude_below(real, setup.folder, &excluded);
    }
    setup.excluded = xstrdup(buf_text(&excluded));
    setup.included = xstrdup(buf_text(&included));
    return setup;
}

static Workspace *workspace_new(const Session *session) {
    Workspace *workspace = xalloc(sizeof(Workspace));
    *workspace = (Workspace){.setup = make_setup(session), .tree = TREE_INIT, .events = -1};
    workspace->wire = wire_new(-1, -1, SILENCE_MS);
    return workspace;
}

static int open_work(void *workspace, Error **error) {
    return workspace_open(workspace, error);
}

static int close_work(void *argument, UNUSED Error **error) {
    Workspace *workspace = argument;
    bool large = workspace->store.entries.count > 1000 && !workspace->setup.throwaway;
    workspace_free(workspace);
    if (large)
        malloc_trim(0);
    return 0;
}

static int survey_work(void *workspace, UNUSED Error **error) {
    workspace_survey(workspace);
    return 0;
}

int survey_open(Box *box, Workspace **survey, Error **error) {
    *survey = workspace_new(&(Session){.box = box});
    return task_offload(survey_work, *survey, error);
}

void survey_close(Workspace **survey) {
    if (*survey)
        task_offload(close_work, TAKE(*survey), NULL);
}

void session_close(Session *session) {
    remote_clear(&session->alarm);
    remote_clear(&session->remote);
    if (session->workspace)
        task_offload(close_work, TAKE(session->workspace), NULL);
}

bool session_is_open(const Session *session) {
    return session->workspace && !session->workspace->spent && session->remote && session->remote->channel &&
           streq(session->project, session->box->project);
}

static int open_host_half(Session *session, int (*work)(void *, Error **), Error **error) {
    Box *box = session->box;
    session_close(session);
    free(session->project);
    session->project = xstrdup(box->project);
    session->workspace = workspace_new(session);
    return task_offload(work, session->workspace, error);
}

static int prepare_work(void *workspace, Error **error) {
    return workspace_open(workspace, error) < 0 ? -1 : host_refresh(workspace, false, error);
}

void session_prepare(Session *session) {
    if (session_lock(session, NULL) < 0)
        return;
    if (!session->workspace && open_host_half(session, prepare_work, NULL) < 0)
        session_close(session);
    task_unlock(&session->lock);
}

static int session_open(Session *session, Error **error) {
    Box *box = session->box;
    AUTO_FREE char *store = session_store(box);
    bool prepared = session->workspace && !session->remote && streq(session->workspace->setup.store, store);
    if (!prepared && open_host_half(session, open_work, error) < 0)
        return -1;
    Workspace *workspace = session->workspace;
    AUTO_JSON Json *request = exec_request(box, false);
    json_set_str(request, "op", "workspace");
    json_set_str(request, "root", workspace->setup.root);
    json_set_str(request, "earlier", json_str(workspace->store.notes, "root"));
    json_set_str(request, "excluded", workspace->setup.excluded);
    json_set_str(request, "included", workspace->setup.included);
    json_set_str(request, "ignored", workspace->root_rules);
    json_set_bool(request, "watch", !workspace->setup.throwaway);
    if (!(session->remote = link_open(box->link, request, error)))
        return -1;
    workspace->wire.in = workspace->wire.out = remote_socket(session->remote, error);
    return workspace->wire.in < 0 ? -1 : 0;
}

/* What a failed job did get across is recorded too. */
static int run_work(void *argument, Error **error) {
    Run *run = argument;
    int status = run->greets ? peer_greet(run->workspace, error) : 0;
    if (status == 0 && run->job)
        status = run->job(run->workspace, run->request, error);
    if (store_commit(&run->workspace->store, error) < 0)
        return -1;
    offers_close(run->workspace, status == 0);
    return status;
}

static void run_task(void *argument) {
    Run *run = argument;
    run->status = task_offload(run_work, run, run->error);
}

/* A worker cannot be cancelled, but it ends once it is cut off from the box. Most need only a moment more. */
static int run_on_worker(Run *run, Error **error) {
    TaskGroup worker = {0};
    run->error = error;
    task_spawn(&worker, run_task, run);
    while (task_group_busy(&worker) && waitq_wait(&worker.emptied, -1) == 0)
        ;
    task_shield();
    if (task_group_busy(&worker) && waitq_wait(&worker.emptied, GRACE_MS) < 0)
        shutdown(run->workspace->wire.in, SHUT_RDWR);
    task_unshield();
    task_group_join(&worker);
    return run->status;
}

static bool is_unsettled(const Workspace *workspace) {
    return workspace && !workspace->setup.throwaway &&
           workspace->store.last_change > json_int(workspace->store.notes, "flushed", 0);
}

static int settle_work(void *store, Error **error) {
    return store_settle(store, error);
}

void session_settle(Session *session) {
    if (session_lock(session, NULL) < 0)
        return;
    bool needed = is_unsettled(session->workspace);
    uint32_t serial = needed ? session->workspace->store.serial : 0;
    task_unlock(&session->lock);
    if (!needed)
        return;
    AUTO_JSON Json *request = JSON_OBJECT("op", "workspace-flush", "root", box_workspace(session->box));
    AUTO_ERROR Error *error = NULL;
    if (link_call(session->box->link, request, NULL, NULL) < 0 || session_lock(session, NULL) < 0)
        return;
    if (session->workspace) {
        Store *store = &session->workspace->store;
        json_set_int(store->notes, "flushed", serial);
        store_notes_changed(store);
        if (task_offload(settle_work, store, &error) < 0) {
            daemon_log(LOG_WARNING, session->box->id, "%s", error->message);
            session_close(session);
        }
    }
    task_unlock(&session->lock);
}

/* Waiting for two disks would cost an edit many times what it costs otherwise, so that is done a while later.
 */
static void settle_task(void *argument) {
    Session *session = argument;
    bool due = task_sleep(SETTLE_AFTER_MS) == 0;
    session->settling = false;
    if (due)
        session_settle(session);
}

static void after_job(Session *session) {
    if (session->alarm && !session->alarm->channel)
        remote_clear(&session->alarm);
    if (!session->alarm && !session->workspace->box_blind) {
        AUTO_JSON Json *request = JSON_OBJECT("op", "workspace-alarm");
        session->alarm = link_open(session->box->link, request, NULL);
    }
    if (session->workspace->box_blind)
        remote_clear(&session->alarm);
    if (!session->settling && is_unsettled(session->workspace) && link_session(session->box->link)) {
        session->settling = true;
        task_spawn(&session->box->session_tasks, settle_task, session);
    }
}

static int attempt(Session *session, const Progress *progress, Job job, Request *request, Error **error) {
    Run run = {.job = job, .request = request, .greets = !session_is_open(session)};
    /* A call that waited for the lock may find the box stopped, or in the middle of a restore. */
    if (!session->box->attached_session)
        return error_kind(error, "disconnected", "the box has stopped");
    if (!run.greets && !job)
        return 0;
    int status = run.greets ? session_open(session, error) : 0;
    Workspace *workspace = run.workspace = session->workspace;
    if (status == 0)
        status = run_on_worker(&run, error);
    for (size_t i = 0; i < workspace->notices.count; i++)
        progress_notice(progress, "%s", workspace->notices.items[i]);
    strv_clear(&workspace->notices);
    if (status == 0) {
        after_job(session);
        return 0;
    }
    const char *refusal = session->remote ? json_str(session->remote->result, "error") : NULL;
    if (refusal) {
        error_clear(error);
        error_set(error, "%.1000s", refusal);
    }
    session_close(session);
    return -1;
}

int session_run(Session *session, const Progress *progress, Job job, Request *request, Error **error) {
    AUTO_ERROR Error *cause = NULL;
    if (attempt(session, progress, job, request, &cause) == 0)
        return 0;
    /* A command in the box may have killed our process there, or removed the copy. */
    if (!streq(cause->kind, "disconnected") || !link_session(session->box->link) || task_cancelled())
        return error_move(error, &cause);
    if (request)
        request_forget_problems(request);
    return attempt(session, progress, job, request, error);
}
