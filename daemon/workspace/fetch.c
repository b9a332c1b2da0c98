/* The box's commits. They come as a bundle's two parts, a list of refs and a pack. The pack is checked object
 * by object in quarantine, and the refs land only below refs/agentbox/BOX/, where git runs and obeys nothing.
 */
#include "daemon/workspace/repo.h"

#include "proto/file.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum { CHECK_TIMEOUT_MS = 15 * 60 * 1000, MAX_REFS = 10000 };

typedef struct Fetch {
    Workspace *workspace;
    const char *folder;
    const Repo *repo; /* NULL if the host has none */
    PathMap box, given;
    PathMap tips; /* by their names below refs/agentbox/BOX/ */
} Fetch;

static void fetch_clear(Fetch *fetch) {
    map_clear(&fetch->box);
    map_clear(&fetch->given);
    map_clear(&fetch->tips);
}

static int read_tips(Fetch *fetch, Error **error) {
    Workspace *workspace = fetch->workspace;
    const Repo *repo = map_find(&workspace->repos, fetch->folder);
    fetch->repo = repo && repo->usable ? repo : NULL;
    repo_given(repo_notes(workspace, fetch->folder), &fetch->given);
    if (box_refs(workspace, fetch->folder, &fetch->box, error) < 0)
        return -1;
    AUTO_BUF Buf stashes = {0};
    if (map_find(&fetch->box, "refs/stash") &&
        box_git(workspace, fetch->folder, ARGV("rev-list", "--walk-reflogs", "refs/stash"), NULL, &stashes,
                error) != 0)
        return -1;
    if (!stashes.length && map_find(&fetch->box, "refs/stash"))
        buf_printf(&stashes, "%s", refs_get(&fetch->box, "refs/stash"));
    size_t count = 0;
    for (char *rest = stashes.data, *line; (line = strsep(&rest, "\n"));) {
        AUTO_FREE char *name = strf("stash@%zu", count++);
        refs_set(&fetch->tips, name, line);
    }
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
    return fetch->tips.count > MAX_REFS
               ? error_kind(error, "limit", "it has more than the limit of %d branches", MAX_REFS)
               : 0;
}

/* Sees the host's objects, and neither its config nor its remotes, so a missing object is never fetched. */
static char *make_quarantine(const Fetch *fetch, const char *near, Error **error) {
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

static int host_refs(const Fetch *fetch, PathMap *refs, Error **error) {
    AUTO_BUF Buf text = {0};
    if (git_run(&(Git){.folder = fetch->repo->top, .output = &text}, ARGV("for-each-ref", REFS_FORMAT),
                error) < 0)
        return -1;
    refs_parse(refs, text.data);
    return 0;
}

static void add_ids(const PathMap *refs, const char *mark, Buf *lines) {
    REFS_FOREACH (ref, refs)
        buf_printf(lines, "%s%s\n", mark, ref->id);
}

/* Whether the refs hold that commit. */
static bool is_held(const Git *sealed, const char *id, const PathMap *refs) {
    REFS_FOREACH (ref, refs)
        if (streq(ref->id, id))
            return true;
    AUTO_BUF Buf revisions = {0};
    Git git = *sealed;
    git.input = &revisions;
    buf_printf(&revisions, "%s\n", id);
    add_ids(refs, "^", &revisions);
    AUTO_FREE char *first = git_line(&git, ARGV("rev-list", "-1", "--stdin"), NULL);
    return streq(first, "");
}

static int check_pack(const Git *git, const char *path, Error **error) {
    AUTO_FREE char *packs = path_parent(path);
    AUTO_FREE char *id = git_line(git, ARGV("index-pack", "--strict", path), error);
    if (!id)
        return error_prefix(error, "its objects did not pass git's checks");
    for (const char *const *kind = ARGV("pack", "idx", "rev"); *kind; kind++) {
        AUTO_FREE char *from = strf("%s/incoming.%s", packs, *kind);
        AUTO_FREE char *to = strf("%s/pack-%s.%s", packs, id, *kind);
        rename(from, to);
    }
    return 0;
}

static int admit_pack(const Fetch *fetch, const char *quarantine, Error **error) {
    AUTO_FREE char *from = tree_join(quarantine, "objects/pack");
    AUTO_FREE char *to = tree_join(fetch->repo->common, "objects/pack");
    AUTO_STRV Strv names = {0};
    if (dir_list(from, &names, error) < 0 || dir_make(to, 0777, error) < 0)
        return -1;
    /* In reverse order the index comes last, and only then does git see the pack. */
    for (size_t i = names.count; i-- > 0;) {
        AUTO_FREE char *source = tree_join(from, names.items[i]);
        AUTO_FREE char *target = tree_join(to, names.items[i]);
        if (rename(source, target) < 0)
            return error_errno(error, "cannot write %s", target);
    }
    return file_sync(to, error);
}

static int receive_objects(const Fetch *fetch, const char *quarantine, const PathMap *host, const char *below,
                           Error **error) {
    Git git = {.folder = quarantine, .sealed = true, .timeout_ms = CHECK_TIMEOUT_MS};
    /* The box hears only of commits that it was given, or that came from it. */
    AUTO_BUF Buf revisions = {0};
    add_ids(&fetch->given, "", &revisions);
    REFS_FOREACH (ref, host)
        if (str_after(ref->key.path, below))
            buf_printf(&revisions, "%s\n", ref->id);
    if (refs_existing(&git, &revisions, "", error) < 0)
        return -1;
    AUTO_BUF Buf shared = {0};
    if (revisions.length &&
        box_git(fetch->workspace, fetch->folder, ARGV("cat-file", "--batch-check=^%(objectname)"), &revisions,
                &shared, error) != 0)
        return -1;
    buf_clear(&revisions);
    for (char *rest = shared.data, *line; (line = strsep(&rest, "\n"));)
        if (*line == '^' && git_is_id(line + 1))
            buf_printf(&revisions, "%s\n", line);
    add_ids(&fetch->tips, "", &revisions);

    AUTO_FREE char *path = tree_join(quarantine, "objects/pack/incoming.pack");
    AUTO_FREE char *packs = path_parent(path);
    if (dir_make(packs, 0755, error) < 0)
        return -1;
    AUTO_CLOSE int pack = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0444);
    if (pack < 0)
        return error_errno(error, "cannot create %s", path);
    if (box_git_to_fd(fetch->workspace, fetch->folder,
                      ARGV("pack-objects", "-q", "--revs", "--non-empty", "--stdout"), &revisions, pack,
                      error) != 0)
        return -1;
    if (lseek(pack, 0, SEEK_END) == 0)
        unlink(path);
    else if (file_sync(path, error) < 0 || check_pack(&git, path, error) < 0)
        return -1;
    buf_clear(&revisions);
    add_ids(&fetch->tips, "", &revisions);
    add_ids(host, "^", &revisions);
    git.input = &revisions;
    if (git_run(&git,
                ARGV("rev-list", "--objects", "--quiet", "--stdin",
                     fetch->repo->partial ? "--missing=allow-promisor" : NULL),
                error) < 0)
        return error_prefix(error, "its history is not complete");
    return admit_pack(fetch, quarantine, error);
}

/* A commit that loses its ref may exist nowhere else: the box that made it may be destroyed, or rolled back.
 */
static int move_refs(const Fetch *fetch, const Git *sealed, const PathMap *host, const char *below,
                     Request *request, Error **error) {
    AUTO_BUF Buf deletions = {0};
    AUTO_BUF Buf moves = {0};
    AUTO_BUF Buf rescues = {0};
    AUTO_REFS PathMap after = {0};
    AUTO_STRV Strv moved = {0};
    REFS_FOREACH (ref, host)
        if (!str_after(ref->key.path, below))
            refs_set(&after, ref->key.path, ref->id);
    AUTO_REFS PathMap others = {0};
    REFS_FOREACH (ref, &after)
        refs_set(&others, ref->id, ref->id);
    REFS_FOREACH (tip, &fetch->tips) {
        AUTO_FREE char *name = strf("%s%s", below, tip->key.path);
        refs_set(&after, name, tip->id);
        if (streq(refs_get(host, name), tip->id))
            continue;
        buf_printf(&moves, "update %s %s\n", name, tip->id);
        if (!map_find(&others, tip->id) && !map_find(&fetch->given, tip->id))
            strv_take(&moved, *fetch->folder ? strf("%s (in %s)", name, fetch->folder) : TAKE(name));
    }
    REFS_FOREACH (ref, host) {
        if (streq(refs_get(&after, ref->key.path), ref->id))
            continue;
        if (!map_find(&after, ref->key.path))
            buf_printf(&deletions, "delete %s\n", ref->key.path);
        if (map_find(&fetch->given, ref->id) || is_held(sealed, ref->id, &after))
            continue;
        AUTO_FREE char *kept =
            strf("refs/agentbox-replaced/%s/%.12s", fetch->workspace->setup.box_name, ref->id);
        buf_printf(&rescues, "update %s %s\n", kept, ref->id);
        refs_set(&after, kept, ref->id);
        workspace_notice(fetch->workspace, "what %s held before is kept as %s", ref->key.path, kept);
    }
    const Buf *steps[] = {&rescues, &deletions, &moves};
    for (size_t i = 0; i < COUNT(steps); i++)
        if (steps[i]->length && git_run(&(Git){.folder = fetch->repo->top, .input = steps[i]},
                                        ARGV("update-ref", "--no-deref", "--stdin"), error) < 0)
            return -1;
    strv_sort(&moved);
    strv_add_array(&request->refs, (const char *const *)moved.items);
    return 0;
}

static int pull_repo(Fetch *fetch, Request *request, Error **error) {
    if (read_tips(fetch, error) < 0)
        return -1;
    bool own = false, current = true;
    REFS_FOREACH (tip, &fetch->tips)
        own |= !map_find(&fetch->given, tip->id);
    if (!fetch->repo && own)
        workspace_notice(fetch->workspace,
                         "the commits of %s/%s stay in the box, since that folder is no repository on "
                         "the host; run `git init` there and pull again",
                         fetch->workspace->setup.folder, fetch->folder);
    AUTO_REFS PathMap host = {0};
    if (!fetch->repo || !fetch->tips.count)
        return 0;
    if (host_refs(fetch, &host, error) < 0)
        return -1;
    AUTO_FREE char *below = strf("refs/agentbox/%s/", fetch->workspace->setup.box_name);
    size_t held = 0;
    REFS_FOREACH (ref, &host) {
        const char *name = str_after(ref->key.path, below);
        held += name != NULL;
        current &= !name || streq(refs_get(&fetch->tips, name), ref->id);
    }
    if (current && held == fetch->tips.count)
        return 0;
    AUTO_FREE char *near =
        strf("%s/objects/tmp_agentbox-%s", fetch->repo->common, fetch->workspace->setup.box_name);
    AUTO_SCRATCH char *quarantine = make_quarantine(fetch, near, error);
    if (!quarantine || receive_objects(fetch, quarantine, &host, below, error) < 0)
        return -1;
    return move_refs(fetch, &(Git){.folder = quarantine, .sealed = true}, &host, below, request, error);
}

static int list_unsaved(Fetch *fetch, Request *request, Error **error) {
    if (read_tips(fetch, error) < 0)
        return -1;
    AUTO_REFS PathMap host = {0};
    AUTO_SCRATCH char *scratch = NULL;
    REFS_FOREACH (tip, &fetch->tips) {
        if (map_find(&fetch->given, tip->id))
            continue;
        if (fetch->repo && !scratch &&
            (!(scratch = make_quarantine(fetch, fetch->workspace->setup.store, error)) ||
             host_refs(fetch, &host, error) < 0))
            return -1;
        if (scratch && is_held(&(Git){.folder = scratch, .sealed = true}, tip->id, &host))
            continue;
        /* What the box has pushed to a remote is safe there. */
        AUTO_BUF Buf revisions = {0};
        AUTO_BUF Buf own = {0};
        add_ids(&fetch->given, "^", &revisions);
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

static int each_repo(Workspace *workspace, Request *request, int (*visit)(Fetch *, Request *, Error **),
                     Error **error) {
    AUTO_STRV Strv folders = {0};
    for (const PathKey *key = NULL; (key = map_next(&workspace->box_repos, key));)
        strv_add(&folders, key->path);
    strv_sort(&folders);
    for (size_t i = 0; i < folders.count; i++) {
        __attribute__((cleanup(fetch_clear)))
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

int repos_pull(Workspace *workspace, Request *request, Error **error) {
    return each_repo(workspace, request, pull_repo, error);
}

int repos_unsaved(Workspace *workspace, Request *request, Error **error) {
    host_refresh(workspace, false, NULL);
    return each_repo(workspace, request, list_unsaved, error);
}

int repo_bundle(Workspace *workspace, const char *folder, const char *path, Request *request, Error **error) {
    __attribute__((cleanup(fetch_clear))) Fetch fetch = {.workspace = workspace, .folder = folder};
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
        add_ids(&fetch.given, "", &shared);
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

int repo_uncommitted(Workspace *workspace, PathMap *paths) {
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

bool repo_lists(const PathMap *paths, const char *path) {
    AUTO_FREE char *parent = path_parent(path);
    return map_find(paths, path) || (strchr(path, '/') && repo_lists(paths, parent));
}
