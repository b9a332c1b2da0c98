/* The `git` source. The host clones, with the user's credentials, and the clone is then copied like any
 * checkout: so neither a key nor the token in a URL enters the box. */
#include "daemon/workspace/session.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "daemon/workspace/repo.h"
#include "proto/file.h"

enum { CLONE_TIMEOUT_MS = 60 * 60 * 1000, ASK_TIMEOUT_MS = 60000 };

typedef struct Origin {
    char *url, *ref, *depth; /* depth is an option for git, or NULL */
    char *key;               /* changes with any of these */
} Origin;

#define AUTO_ORIGIN __attribute__((cleanup(origin_clear)))

static void origin_clear(Origin *origin) {
    free(origin->url);
    free(origin->ref);
    free(origin->depth);
    free(origin->key);
}

static Origin origin_of(const Box *box) {
    Json *git = box_setting(box, "project.source.git");
    Origin origin = {.url = xstrdup(json_str(git, "url")), .ref = xstrdup(json_str(git, "ref"))};

    if (json_flag(git, "shallow"))
        origin.depth = strf("--depth=%lld", (long long)json_int(git, "depth", 1));
    AUTO_FREE char *plain = git_without_secrets(origin.url ? origin.url : "");
    origin.key = strf("%s %s %s", plain, origin.ref ? origin.ref : "", origin.depth ? origin.depth : "");
    /* Git runs outside the project, where a box could have left something that passes for a repository. */
    if (origin.url && *origin.url != '/' && origin.url[strcspn(origin.url, ":/")] != ':') {
        AUTO_FREE char *relative = origin.url;
        origin.url = path_resolve(box->project, paths.home, relative);
    }
    return origin;
}

bool clone_is_configured(const Session *session) {
    AUTO_ORIGIN Origin origin = origin_of(session->box);
    return streq(json_str(session->workspace->store.notes, "origin"), origin.key);
}

static bool may_be_commit(const char *ref) {
    return ref && strlen(ref) >= 7 && !ref[strspn(ref, "0123456789abcdefABCDEF")];
}

/* What the remote says of the ref: it changes when the ref moves, and is empty for a commit. */
static char *ask_remote(const Origin *origin, Error **error) {
    AUTO_BUF Buf text = {0};
    const Git git = {.folder = "/", .output = &text, .timeout_ms = ASK_TIMEOUT_MS};
    if (git_run(&git, ARGV("ls-remote", "--", origin->url, origin->ref ? origin->ref : "HEAD"), error) < 0)
        return NULL;
    return xstrdup(buf_text(&text));
}

static int check_out(const Origin *origin, const char *folder, Error **error) {
    const Git git = {.folder = folder, .timeout_ms = CLONE_TIMEOUT_MS};
    AUTO_FREE char *commit = strf("%s^{commit}", origin->ref);
    if (!may_be_commit(origin->ref) || git_run(&git, ARGV("cat-file", "-e", commit), NULL) < 0) {
        AUTO_STRV Strv fetch = {0};
        strv_add(&fetch, "fetch", "-q", origin->depth);
        strv_add(&fetch, "--", "origin", origin->ref);
        free(commit);
        commit = xstrdup("FETCH_HEAD");
        if (git_run(&git, (const char *const *)fetch.items, error) < 0)
            return -1;
    }
    return git_run(&git, ARGV("checkout", "-q", "--detach", commit), error);
}

static int make_clone(const Origin *origin, const char *listing, const char *folder, Error **error) {
    const char *name = origin->ref;
    for (const char *const *prefix = ARGV("refs/heads/", "refs/tags/"); *prefix; prefix++)
        name = str_after(origin->ref, *prefix) ? str_after(origin->ref, *prefix) : name;
    AUTO_FREE char *branch = strf("\trefs/heads/%s\n", name ? name : "");
    AUTO_FREE char *tag = strf("\trefs/tags/%s\n", name ? name : "");
    bool named = name && (strstr(listing, branch) || strstr(listing, tag));
    if (name && !*listing && !may_be_commit(name))
        return error_set(error, "it has no branch or tag \"%s\" (project.source.git.ref)", name);
    /* A server gives out a commit only by its full id, so a short one needs the whole history. */
    bool shallow = origin->depth && (!name || *listing || strlen(name) >= 40);
    AUTO_STRV Strv clone = {0};
    strv_add(&clone, "clone", "-q", "--no-local", "--template=", "--origin=origin",
             shallow ? origin->depth : NULL);
    if (name)
        strv_take(&clone, named ? strf("--branch=%s", name) : xstrdup("--no-checkout"));
    strv_add(&clone, "--", origin->url, folder);
    const Git git = {.folder = "/", .timeout_ms = CLONE_TIMEOUT_MS};
    if (io_remove(folder, error) < 0 || git_run(&git, (const char *const *)clone.items, error) < 0)
        return -1;
    return name && !named ? check_out(origin, folder, error) : 0;
}

/* Their URLs come from the repository and not from the approved config. Were they cloned here, whoever can
 * push to it, the box included, could have the host fetch any repository that the user may read. */
static void notice_submodules(const char *folder, const Progress *progress) {
    AUTO_BUF Buf index = {0};
    AUTO_STRV Strv modules = {0};
    git_run(&(Git){.folder = folder, .output = &index}, ARGV("ls-files", "-z", "--stage"), NULL);
    for (size_t at = 0; at < index.length; at += strlen(index.data + at) + 1)
        if (str_after(index.data + at, "160000 ") && strchr(index.data + at, '\t'))
            strv_add(&modules, strchr(index.data + at, '\t') + 1);
    AUTO_FREE char *names = paths_summary(&modules);
    if (modules.count)
        progress_notice(
            progress,
            "a git source clones no submodules, so these are empty: %s. Allow their hosts and run "
            "`git submodule update --init --recursive` in the box, or check them out on the "
            "host and use project.source.type = \"copy\"",
            names);
}

static int clone_failed(const Origin *origin, Error **cause, Error **error) {
    AUTO_FREE char *text = strf("cannot clone %s : %s", origin->url, (*cause)->message);
    AUTO_FREE char *plain = git_without_secrets(text);
    char *gap = strstr(plain, " : ");
    if (gap)
        memmove(gap, gap + 1, strlen(gap));
    return error_kind(error, (*cause)->kind, "%s", plain);
}

static int replace_job(Workspace *workspace, Request *request, Error **error) {
    return request->force && repo_discard(workspace, error) < 0 ? -1
                                                                : workspace_push(workspace, request, error);
}

static int commit_job(UNUSED Workspace *workspace, UNUSED Request *request, UNUSED Error **error) {
    return 0;
}

static int check_unsaved(Session *session, const Progress *progress, Error **error) {
    AUTO_REQUEST Request request = {0};
    if (session_run(session, progress, workspace_unsaved, &request, error) < 0)
        return -1;
    return report_unsaved(session->box, &request, "a new clone", "push --force", error);
}

static int copy_in(Session *session, const Progress *progress, const char *folder, bool replaces,
                   Error **error) {
    AUTO_REQUEST Request request = {.force = replaces};
    AUTO_FREE char *real = realpath(folder, NULL);
    if (replaces)
        strv_add(&request.paths, "");
    session_close(session);
    session->clone = real ? real : folder;
    int status = session_run(session, progress, replace_job, &request, error);
    session_close(session);
    session->clone = NULL;
    return status < 0 ? -1 : report_problems(session->box, NULL, &request, error);
}

int clone_refresh(Session *session, const Progress *progress, bool force, Error **error) {
    Box *box = session->box;
    AUTO_ORIGIN Origin origin = origin_of(box);
    AUTO_ERROR Error *cause = NULL;
    if (!origin.url)
        return error_set(error, "a git source needs project.source.git.url");
    AUTO_FREE char *listing = ask_remote(&origin, &cause);
    if (!listing)
        return clone_failed(&origin, &cause, error);
    if (session_run(session, progress, NULL, NULL, error) < 0)
        return -1;
    Json *notes = session->workspace->store.notes;
    bool copied = json_get(notes, "copied");
    if (!force && copied && clone_is_configured(session) && streq(json_str(notes, "listing"), listing))
        return 0;

    AUTO_FREE char *folder = box_path(box, "clone");
    progress_step(progress, "Cloning the repository");
    /* The check comes last, so that what the box does during a long clone counts too. */
    int status = make_clone(&origin, listing, folder, &cause) < 0 ? clone_failed(&origin, &cause, error) : 0;
    if (status == 0 && (source_check_marker(box, folder, error) < 0 ||
                        (copied && !force && check_unsaved(session, progress, error) < 0) ||
                        copy_in(session, progress, folder, copied || force, error) < 0))
        status = -1;
    if (status == 0)
        notice_submodules(folder, progress);
    io_remove(folder, NULL);
    /* With the clone gone, what a power cut took from the box could not be sent again. */
    AUTO_JSON Json *flush = JSON_OBJECT("op", "workspace-flush", "root", box_workspace(box));
    if (status < 0 || link_call(box->link, flush, NULL, error) < 0 ||
        session_run(session, progress, NULL, NULL, error) < 0)
        return -1;
    Store *store = &session->workspace->store;
    json_set_str(store->notes, "origin", origin.key);
    json_set_str(store->notes, "listing", listing);
    json_set_int(store->notes, "flushed", store->serial);
    store_notes_changed(store);
    return session_run(session, progress, commit_job, NULL, error);
}
