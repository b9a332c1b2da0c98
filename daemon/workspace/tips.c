#include "daemon/workspace/tips.h"

#include "proto/file.h"

enum { MAX_REFS = 10000 };

void fetch_clear(Fetch *fetch) {
    map_clear(&fetch->box);
    map_clear(&fetch->given);
    map_clear(&fetch->tips);
    strv_clear(&fetch->worktrees);
}

static int read_stashes(Fetch *fetch, Error **error) {
    AUTO_BUF Buf stashes = {0};
    if (map_find(&fetch->box, "refs/stash") &&
        box_git(fetch->workspace, fetch->folder, ARGV("rev-list", "--walk-reflogs", "refs/stash"), NULL,
                &stashes, error) != 0)
        return -1;
    if (!stashes.length && map_find(&fetch->box, "refs/stash"))
        buf_printf(&stashes, "%s", refs_get(&fetch->box, "refs/stash"));
    size_t count = 0;
    for (char *rest = stashes.data, *line; (line = strsep(&rest, "\n"));) {
        AUTO_FREE char *name = strf("stash@%zu", count++);
        refs_set(&fetch->tips, name, line);
    }
    return 0;
}

/* Their branches are the repository's own, but a detached HEAD is held by nothing else. */
static int read_worktrees(Fetch *fetch, Error **error) {
    AUTO_FREE char *folder = tree_join(fetch->folder, ".git/worktrees");
    AUTO_BUF Buf text = {0};
    FileState state;
    if (peer_stat(fetch->workspace, folder, &state, error) < 0 ||
        (state.mode && box_git(fetch->workspace, fetch->folder, ARGV("worktree", "list", "--porcelain"), NULL,
                               &text, error) != 0))
        return -1;
    /* A paragraph each, the main one first. */
    const char *head = NULL;
    for (char *rest = text.data ? strstr(text.data, "\n\n") : NULL, *line; (line = strsep(&rest, "\n"));) {
        if (str_after(line, "worktree ")) {
            strv_add(&fetch->worktrees, str_after(line, "worktree "));
        } else if (str_after(line, "HEAD ")) {
            head = str_after(line, "HEAD ");
        } else if (streq(line, "detached")) {
            AUTO_FREE char *name = strf("worktree@%zu", fetch->worktrees.count);
            refs_set(&fetch->tips, name, head);
        } else if (str_after(line, "prunable") && fetch->worktrees.count) {
            fetch->worktrees.count--;
            free(TAKE(fetch->worktrees.items[fetch->worktrees.count]));
        }
    }
    return 0;
}

static bool is_worktree_of_another(const Fetch *fetch) {
    Workspace *workspace = fetch->workspace;
    AUTO_BUF Buf text = {0};
    if (!*fetch->folder || fetch->repo ||
        box_git(workspace, fetch->folder, ARGV("rev-parse", "--git-common-dir"), NULL, &text, NULL) != 0)
        return false;
    AUTO_FREE char *main = str_ends(buf_text(&text), "/.git\n") ? path_parent(text.data) : NULL;
    const char *inside = main ? path_below(main, workspace->setup.root) : NULL;
    return inside && !streq(inside, fetch->folder) && map_find(&workspace->box_repos, inside);
}

int fetch_read(Fetch *fetch, Error **error) {
    Workspace *workspace = fetch->workspace;
    const Repo *repo = map_find(&workspace->repos, fetch->folder);
    fetch->repo = repo && repo->usable ? repo : NULL;
    repo_given(repo_notes(workspace, fetch->folder), &fetch->given);
    if (is_worktree_of_another(fetch))
        return 0;
    if (box_refs(workspace, fetch->folder, &fetch->box, error) < 0)
        return -1;
    if (fetch->box.count && (read_stashes(fetch, error) < 0 || read_worktrees(fetch, error) < 0))
        return -1;
    REFS_FOREACH (ref, &fetch->box) {
        const char *branch = str_after(ref->key.path, "refs/heads/"),
                   *tag = str_after(ref->key.path, "refs/tags/");
        AUTO_FREE char *name = branch                                     ? xstrdup(branch)
                               : streq(ref->key.path, "HEAD")             ? xstrdup("HEAD")
                               : tag && !map_find(&fetch->given, ref->id) ? strf("tag@%s", tag)
                                                                          : NULL;
        /* A branch that is named like a stash must not hide it. */
        AUTO_FREE char *free_name =
            name && map_find(&fetch->tips, name) ? strf("%s@%s", name, ref->id) : NULL;
        if (name)
            refs_set(&fetch->tips, free_name ? free_name : name, ref->id);
    }
    if (fetch->box.count && fetch_read_dropped(fetch, error) < 0)
        return -1;
    return fetch->tips.count > MAX_REFS
               ? error_kind(error, "limit", "it has more than the limit of %d branches", MAX_REFS)
               : 0;
}

char *fetch_quarantine(const Fetch *fetch, const char *near, Error **error) {
    AUTO_BUF Buf config = {0};
    AUTO_FREE char *objects = tree_join(fetch->repo->common, "objects");
    AUTO_FREE char *shallow = tree_join(fetch->repo->common, "shallow");
    repo_format(fetch->repo, &config);
    if (fetch->repo->partial)
        buf_printf(&config, "[remote \"none\"]\n\tpromisor = true\n\turl = /dev/null\n");
    AUTO_SCRATCH char *scratch = git_scratch(near, config.data, objects, error);
    AUTO_FREE char *copy = scratch ? tree_join(scratch, "shallow") : NULL;
    return !scratch || (file_exists(shallow) && file_copy(shallow, copy, 0644, error) < 0) ? NULL
                                                                                           : TAKE(scratch);
}

int fetch_host_refs(const Fetch *fetch, PathMap *refs, Error **error) {
    AUTO_BUF Buf text = {0};
    if (git_run(&(Git){.folder = fetch->repo->top, .output = &text}, ARGV("for-each-ref", REFS_FORMAT),
                error) < 0)
        return -1;
    refs_parse(refs, text.data);
    return 0;
}

int fetch_each(Workspace *workspace, Request *request, int (*visit)(Fetch *, Request *, Error **),
               Error **error) {
    AUTO_STRV Strv folders = {0};
    for (const PathKey *key = NULL; (key = map_next(&workspace->box_repos, key));)
        strv_add(&folders, key->path);
    strv_sort(&folders);
    for (size_t i = 0; i < folders.count; i++) {
        AUTO_FETCH
        Fetch fetch = {.workspace = workspace, .folder = folders.items[i]};
        AUTO_ERROR Error *cause = NULL;
        if (visit(&fetch, request, &cause) == 0)
            continue;
        if (workspace->wire.failure)
            return error_move(error, &cause);
        workspace->spent = true;
        strv_take(&request->failures,
                  strf("cannot take the commits of %s%s%s from the box: %s", workspace->setup.root,
                       *fetch.folder ? "/" : "", fetch.folder, cause->message));
    }
    return 0;
}
