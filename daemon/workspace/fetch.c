/* The box's commits. They come as a bundle's two parts, a list of refs and a pack. The pack is checked object
 * by object in quarantine, and the refs land only below refs/agentbox/BOX/, where git runs and obeys nothing.
 */
#include "daemon/workspace/tips.h"

#include "proto/file.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum { CHECK_TIMEOUT_MS = 15 * 60 * 1000 };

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
    refs_add_ids(&fetch->given, "", &revisions);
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
    refs_add_ids(&fetch->tips, "", &revisions);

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
    refs_add_ids(&fetch->tips, "", &revisions);
    refs_add_ids(host, "^", &revisions);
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
        if (map_find(&fetch->given, ref->id) || refs_hold(sealed, ref->id, &after))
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
    if (fetch_read(fetch, error) < 0)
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
    if (fetch_host_refs(fetch, &host, error) < 0)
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
    AUTO_SCRATCH char *quarantine = fetch_quarantine(fetch, near, error);
    if (!quarantine || receive_objects(fetch, quarantine, &host, below, error) < 0)
        return -1;
    return move_refs(fetch, &(Git){.folder = quarantine, .sealed = true}, &host, below, request, error);
}

int repos_pull(Workspace *workspace, Request *request, Error **error) {
    return fetch_each(workspace, request, pull_repo, error);
}
