/* The work that exists only in a box. */
#include "daemon/workspace/tips.h"

#include "proto/file.h"

#include <fcntl.h>

static int list_unsaved(Fetch *fetch, Request *request, Error **error) {
    if (fetch_read(fetch, error) < 0)
        return -1;
    AUTO_REFS PathMap host = {0};
    AUTO_SCRATCH char *scratch = NULL;
    REFS_FOREACH (tip, &fetch->tips) {
        if (map_find(&fetch->given, tip->id))
            continue;
        if (fetch->repo && !scratch &&
            (!(scratch = fetch_quarantine(fetch, fetch->workspace->setup.store, error)) ||
             fetch_host_refs(fetch, &host, error) < 0))
            return -1;
        if (scratch && refs_hold(&(Git){.folder = scratch, .sealed = true}, tip->id, &host))
            continue;
        /* What the box has pushed to a remote is safe there. */
        AUTO_BUF Buf revisions = {0};
        AUTO_BUF Buf own = {0};
        refs_add_ids(&fetch->given, "^", &revisions);
        if (box_git(fetch->workspace, fetch->folder,
                    ARGV("rev-list", "-1", "--ignore-missing", "--stdin", tip->id, "--not", "--remotes"),
                    &revisions, &own, error) != 0)
            return -1;
        if (own.length)
            strv_take(&request->refs, *fetch->folder ? strf("%s (in %s)", tip->key.path, fetch->folder)
                                                     : xstrdup(tip->key.path));
    }
    return 0;
}

int repo_bundle(Workspace *workspace, const char *folder, const char *path, Request *request, Error **error) {
    AUTO_FETCH Fetch fetch = {.workspace = workspace, .folder = folder};
    size_t before = request->refs.count;
    if (list_unsaved(&fetch, request, error) < 0)
        return -1;
    if (request->refs.count == before)
        return 0;
    AUTO_FREE char *glob = strf("--glob=refs/agentbox/%s/*", workspace->setup.box_name);
    AUTO_BUF Buf updates = {0};
    REFS_FOREACH (tip, &fetch.tips)
        buf_printf(&updates, "update refs/agentbox/%s/%s %s\n", workspace->setup.box_name, tip->key.path,
                   tip->id);
    /* It may build only on commits that the host has, and the box was given others too. */
    AUTO_BUF Buf shared = {0};
    if (fetch.repo)
        refs_add_ids(&fetch.given, "", &shared);
    if ((fetch.repo && refs_existing(&(Git){.folder = fetch.repo->top}, &shared, "^", error) < 0) ||
        box_git(workspace, folder, ARGV("update-ref", "--stdin"), &updates, NULL, error) != 0)
        return -1;
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_errno(error, "cannot create %s", path);
    if (box_git_to_fd(workspace, folder, ARGV("bundle", "create", "-", glob, "--ignore-missing", "--stdin"),
                      &shared, fd, error) != 0)
        return -1;
    return file_sync(path, error);
}

/* Adds the files that differ between HEAD and the index, each with its staged blob. */
static int read_staged(const Fetch *fetch, PathMap *staged, Error **error) {
    AUTO_BUF Buf text = {0};
    AUTO_ERROR Error *cause = NULL;
    int status = box_refs(fetch->workspace, fetch->folder, NULL, error);
    if (status <= 0)
        return status;
    status = box_git(fetch->workspace, fetch->folder,
                     ARGV("diff", "--cached", "--raw", "-z", "--no-abbrev", "--no-renames",
                          "--diff-filter=AMT", "--ignore-submodules"),
                     NULL, &text, &cause);
    if (status != 0)
        return status == 126 || status == 127 ? 0 : error_move(error, &cause);
    /* ":MODE MODE ID ID STATUS", then the path. */
    for (size_t at = 0; at < text.length;) {
        char *fields = text.data + at, *id = NULL;
        at += strlen(fields) + 1;
        const char *path = at < text.length ? text.data + at : "";
        at += strlen(path) + 1;
        for (int i = 0; i < 4; i++)
            id = strsep(&fields, " ");
        refs_set(staged, path, id);
    }
    return 0;
}

/* Which of these blobs the host's repository has: those that it staged itself, or has pulled. */
static int read_held(const Fetch *fetch, const PathMap *staged, PathMap *held, Error **error) {
    if (!fetch->repo)
        return 0;
    AUTO_SCRATCH char *scratch = fetch_quarantine(fetch, fetch->workspace->setup.store, error);
    AUTO_BUF Buf ids = {0};
    refs_add_ids(staged, "", &ids);
    if (!scratch || refs_existing(&(Git){.folder = scratch, .sealed = true}, &ids, "", error) < 0)
        return -1;
    for (char *rest = ids.data, *id; (id = strsep(&rest, "\n"));)
        refs_set(held, id, id);
    return 0;
}

/* A staged change whose file was then deleted or put back as in HEAD, or that no pull sees. Where the file
 * was edited further, that edit is its successor. */
static int list_staged(const Fetch *fetch, Request *request, Error **error) {
    AUTO_REFS PathMap staged = {0};
    AUTO_REFS PathMap held = {0};
    AUTO_MAP PathMap edited = {0};
    AUTO_BUF Buf names = {0};
    if (read_staged(fetch, &staged, error) < 0)
        return -1;
    if (!staged.count)
        return 0;
    AUTO_ERROR Error *cause = NULL;
    /* It fails before the first commit, when there is nothing to put a file back to. */
    int status = box_git(fetch->workspace, fetch->folder,
                         ARGV("-c", "diff.autoRefreshIndex=true", "diff", "--name-only", "-z", "--no-renames",
                              "--ignore-submodules", "HEAD", "--"),
                         NULL, &names, &cause);
    if (status < 0)
        return error_move(error, &cause);
    if (read_held(fetch, &staged, &held, error) < 0)
        return -1;
    for (size_t at = 0; at < names.length; at += strlen(names.data + at) + 1)
        map_ensure(&edited, names.data + at, sizeof(PathKey));
    REFS_FOREACH (file, &staged) {
        AUTO_FREE char *path = tree_join(fetch->folder, file->key.path);
        const Entry *entry = map_find(&fetch->workspace->store.entries, path);
        bool lives_on = entry && entry->box.mode && (status != 0 || map_find(&edited, file->key.path));
        if (!lives_on && !map_find(&held, file->id))
            strv_take(&request->modified, strf("%s (only in the index; commit or unstage it first)", path));
    }
    return 0;
}

/* No pull sees the files of a worktree that lies outside the copy, or in an ignored folder of it. */
static int list_work(Fetch *fetch, Request *request, Error **error) {
    Workspace *workspace = fetch->workspace;
    if (list_unsaved(fetch, request, error) < 0 || list_staged(fetch, request, error) < 0)
        return -1;
    for (size_t i = 0; i < fetch->worktrees.count; i++) {
        const char *path = fetch->worktrees.items[i], *inside = path_below(path, workspace->setup.root);
        const Entry *entry = inside ? map_find(&workspace->store.entries, inside) : NULL;
        AUTO_BUF Buf status = {0};
        if (entry && entry->box.mode)
            continue;
        if (box_git(workspace, fetch->folder, ARGV("-C", path, "status", "--porcelain"), NULL, &status,
                    error) != 0)
            return -1;
        if (status.length)
            strv_take(&request->modified, strf("the worktree %s (commit there first)", path));
    }
    return 0;
}

/* What `git status` lists in the box. */
static int read_uncommitted(Workspace *workspace, PathMap *paths) {
    AUTO_BUF Buf status = {0};
    if (box_git(workspace, "",
                ARGV("status", "--porcelain", "-z", "--no-renames", "--untracked-files=normal", "--ignored"),
                NULL, &status, NULL) != 0)
        return -1;
    for (size_t at = 0, length; at < status.length; at += length + 1) {
        char *line = status.data + at;
        length = strlen(line);
        AUTO_FREE char *path = length > 3 ? xstrndup(line + 3, length - 3 - str_ends(line, "/")) : NULL;
        if (path)
            map_ensure(paths, path, sizeof(PathKey));
    }
    return 0;
}

static bool is_listed(const PathMap *paths, const char *path) {
    AUTO_FREE char *parent = path_parent(path);
    return map_find(paths, path) || (strchr(path, '/') && is_listed(paths, parent));
}

int workspace_unsaved(Workspace *workspace, Request *request, Error **error) {
    AUTO_ITEMS Items items = {0};
    AUTO_MAP PathMap uncommitted = {0};
    request->thorough = true;
    host_refresh(workspace, false, NULL);
    if (peer_changes(workspace, request, KEEP_HASH, &items, error) < 0 ||
        fetch_each(workspace, request, list_work, error) < 0)
        return -1;
    /* In a clone, what is committed is as safe as its commit. */
    bool by_git = workspace->setup.cloned && items.count && read_uncommitted(workspace, &uncommitted) == 0;
    tree_forget(&workspace->tree);
    ITEMS_FOREACH (item, &items) {
        /* No pull would carry this deletion out, and nothing goes with it. */
        if (version_hollow(&item->box) && path_is_barred(workspace, item->entry->key.path))
            continue;
        bool on_host = host_read(workspace, item, KEEP_HASH) == 0 && version_equal(&item->host, &item->box);
        if (!on_host && !(by_git && !is_listed(&uncommitted, item->entry->key.path)))
            request_note(request, item->entry->key.path, &item->entry->record.base, &item->box);
    }
    return 0;
}
