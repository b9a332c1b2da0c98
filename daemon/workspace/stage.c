/* Builds the box's side of a repository on the host, where it is quick, so that the box only has files to
 * write. */
#include "daemon/workspace/repo.h"

#include "proto/file.h"

#include <pthread.h>

/* A box that lives for one command gets only the last commit of more than this. */
#define MAX_THROWAWAY_HISTORY (64 * MIB)

static int put(const Stage *stage, const char *name, const char *text, Error **error) {
    AUTO_FREE char *path = tree_join(stage->folder, name);
    AUTO_FREE char *parent = path_parent(path);
    return dir_make(parent, 0755, error) < 0 ? -1 : file_write(path, text, strlen(text), 0644, error);
}

static int copy_if_there(const char *folder, const char *name, const Stage *stage, Error **error) {
    AUTO_FREE char *from = tree_join(folder, name);
    AUTO_FREE char *to = tree_join(stage->folder, name);
    AUTO_FREE char *parent = path_parent(to);
    return !file_exists(from) ? 0 : dir_make(parent, 0755, error) < 0 ? -1 : file_copy(from, to, 0644, error);
}

static int read_refs(const Repo *repo, Stage *stage, Error **error) {
    AUTO_BUF Buf text = {0};
    AUTO_BUF Buf symbolic = {0};
    const Git git = {.folder = repo->top, .output = &text};
    const char *format = REFS_FORMAT " %(symref)";
    if (git_run(&git, ARGV("for-each-ref", format, "refs/heads", "refs/tags", "refs/remotes"), error) < 0)
        return -1;
    for (char *rest = text.data, *line; (line = strsep(&rest, "\n"));) {
        const char *id = strsep(&line, " "), *name = strsep(&line, " ");
        if (line && *line)
            buf_printf(&symbolic, "%s %s\n", name, line);
        else if (line)
            refs_set(&stage->refs, name, id);
    }
    stage->symbolic = xstrdup(buf_text(&symbolic));
    AUTO_FREE char *path = tree_join(repo->git_dir, "HEAD");
    buf_clear(&text);
    if (file_read(path, 16 * KIB, &text, error) < 0)
        return -1;
    AUTO_FREE char *head = xstrndup(buf_text(&text), strcspn(buf_text(&text), "\r\n"));
    stage->branch = xstrdup(str_after(head, "ref: "));
    /* With reftables, or a symlink for HEAD, only git knows. */
    if (stage->branch ? !git_is_ref(stage->branch) : !git_is_id(head)) {
        free(stage->branch);
        free(head);
        stage->branch = git_line(&git, ARGV("symbolic-ref", "-q", "HEAD"), NULL);
        head = stage->branch ? NULL : git_line(&git, ARGV("rev-parse", "HEAD"), error);
        if (!stage->branch && !head)
            return -1;
    }
    refs_set(&stage->refs, "HEAD", head);
    return 0;
}

/* The box keeps every boundary that it was given, since deepening the host's history sends it nothing. */
static int read_shallow(const Repo *repo, Json *notes, Stage *stage, Error **error) {
    AUTO_FREE char *path = tree_join(repo->common, "shallow");
    AUTO_BUF Buf text = {0};
    AUTO_BUF Buf all = {0};
    const char *earlier = json_str(notes, "shallow");
    buf_printf(&all, "%s", earlier ? earlier : "");
    file_read(path, 16 * MIB, &text, NULL);
    for (char *rest = text.data, *line; (line = strsep(&rest, "\n"));)
        if (git_is_id(line) && !strstr(buf_text(&all), line))
            buf_printf(&all, "%s\n", line);
    stage->shallow = xstrdup(buf_text(&all));
    return all.length && !*repo->prefix ? put(stage, "shallow", stage->shallow, error) : 0;
}

static int copy_index(const Repo *repo, const Stage *stage, Error **error) {
    AUTO_STRV Strv names = {0};
    if (dir_list(repo->git_dir, &names, error) < 0)
        return -1;
    for (size_t i = 0; i < names.count; i++)
        if ((streq(names.items[i], "index") || str_after(names.items[i], "sharedindex.")) &&
            copy_if_there(repo->git_dir, names.items[i], stage, error) < 0)
            return -1;
    return 0;
}

/* The rest of a larger checkout is not the box's to see, so it gets one commit with the project as its root.
 */
static int cut_to_prefix(const Repo *repo, const char *head, Stage *stage, Error **error) {
    const Git git = {.folder = stage->folder,
                     .sealed = true,
                     .env = ARGV("GIT_AUTHOR_NAME=agentbox", "GIT_AUTHOR_EMAIL=", "GIT_AUTHOR_DATE=@0 +0000",
                                 "GIT_COMMITTER_NAME=agentbox",
                                 "GIT_COMMITTER_EMAIL=", "GIT_COMMITTER_DATE=@0 +0000")};
    AUTO_FREE char *name = strf("%s:%s", head ? head : "HEAD", repo->prefix);
    AUTO_FREE char *message = strf("%s at %s", repo->prefix, head ? head : "");
    AUTO_FREE char *below = strf("--prefix=%s/", repo->prefix);
    if (!(stage->tree = git_line(&git, ARGV("rev-parse", "--verify", name), NULL)))
        return 0;
    AUTO_FREE char *commit = git_line(&git, ARGV("commit-tree", "-m", message, stage->tree), error);
    if (!commit)
        return -1;
    map_clear(&stage->refs);
    refs_set(&stage->refs, stage->branch ? stage->branch : "HEAD", commit);
    *stage->symbolic = *stage->shallow = '\0';
    stage->index = git_line(&git, ARGV("write-tree", "--missing-ok", below), NULL);
    AUTO_FREE char *index = tree_join(stage->folder, "index");
    if (tree_remove(index, error) < 0 ||
        git_run(&git, ARGV("read-tree", stage->index ? stage->index : stage->tree), error) < 0)
        return -1;
    return 1;
}

static bool has_long_history(const Repo *repo) {
    AUTO_FREE char *folder = tree_join(repo->common, "objects/pack");
    AUTO_STRV Strv names = {0};
    uint64_t size = 0;
    dir_list(folder, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *path = tree_join(folder, names.items[i]);
        struct stat status;
        size += stat(path, &status) == 0 ? (uint64_t)status.st_size : 0;
    }
    return size > MAX_THROWAWAY_HISTORY;
}

static int cut_to_head(const char *head, Stage *stage, Error **error) {
    AUTO_FREE char *commit = xstrdup(head);
    map_clear(&stage->refs);
    refs_set(&stage->refs, stage->branch ? stage->branch : "HEAD", commit);
    *stage->symbolic = '\0';
    free(stage->shallow);
    stage->shallow = strf("%s\n", commit);
    return put(stage, "shallow", stage->shallow, error) < 0 ? -1 : 1;
}

int stage_prepare(const Setup *setup, const Repo *repo, Json *notes, Stage *stage, Error **error) {
    AUTO_BUF Buf config = {0};
    AUTO_FREE char *objects = tree_join(repo->common, "objects");
    AUTO_FREE char *near = strf("%s.%s", setup->store, *repo->key.path ? "inner" : "root");
    repo_format(repo, &config);
    if (!(stage->folder = git_scratch(near, config.data, objects, error)) ||
        read_refs(repo, stage, error) < 0 || read_shallow(repo, notes, stage, error) < 0 ||
        copy_index(repo, stage, error) < 0)
        return -1;
    const char *head = refs_get(&stage->refs, stage->branch ? stage->branch : "HEAD");
    if (*repo->prefix)
        return cut_to_prefix(repo, head, stage, error);
    stage->tree = head ? strf("%s^{tree}", head) : NULL;
    if (setup->throwaway && head && has_long_history(repo))
        return cut_to_head(head, stage, error);
    /* Only a box that follows the host needs the index as a tree. */
    if (!setup->throwaway)
        stage->index = git_line(&(Git){.folder = stage->folder, .sealed = true},
                                ARGV("-c", "core.fsync=none", "write-tree", "--missing-ok"), NULL);
    return 1;
}

/* In a partial clone only rev-list copes with what is missing. The files of the checkout are listed whatever
 * the box has, because the host may have fetched them only now. */
static int list_partial(const Git *sealed, const Stage *stage, bool whole, Buf *revisions, Error **error) {
    AUTO_BUF Buf listed = {0};
    AUTO_BUF Buf checkout = {0};
    Git git = *sealed;
    git.input = revisions;
    git.output = &listed;
    if (git_run(&git,
                ARGV("rev-list", "--objects", "--missing=allow-any", "--stdin",
                     whole ? "--indexed-objects" : NULL),
                error) < 0)
        return -1;
    git.output = &checkout;
    git.input = NULL;
    if (!whole && stage->index &&
        git_run(&git, ARGV("rev-list", "--objects", "--missing=allow-any", stage->index), error) < 0)
        return -1;
    buf_clear(revisions);
    buf_printf(revisions, "%s%s", buf_text(&listed), buf_text(&checkout));
    return 0;
}

static int make_pack(const Repo *repo, Json *notes, const Stage *stage, bool whole, Error **error) {
    Git git = {.folder = stage->folder, .sealed = true};
    AUTO_BUF Buf revisions = {0};
    AUTO_REFS PathMap given = {0};
    repo_given(notes, &given);
    REFS_FOREACH (ref, &given)
        buf_printf(&revisions, "%s\n", ref->id);
    if (json_str(notes, "tree"))
        buf_printf(&revisions, "%s\n", json_str(notes, "tree"));
    if (refs_existing(&git, &revisions, "^", error) < 0)
        return -1;
    REFS_FOREACH (ref, &stage->refs)
        buf_printf(&revisions, "%s\n", ref->id);
    if (stage->index)
        buf_printf(&revisions, "%s\n", stage->index);
    if (repo->partial && list_partial(&git, stage, whole, &revisions, error) < 0)
        return -1;
    /* Deltas and compression that exist are reused; making new ones would cost more than sending the bytes.
     */
    AUTO_STRV Strv arguments = {0};
    strv_add(&arguments, "-c", "core.fsync=none", "pack-objects", "-q", "--non-empty", "--delta-base-offset",
             "--window=0", "--compression=0", "objects/pack/pack");
    if (!repo->partial)
        strv_add(&arguments, "--revs", whole ? "--indexed-objects" : NULL);
    AUTO_FREE char *packs = tree_join(stage->folder, "objects/pack");
    git.input = &revisions;
    AUTO_FREE char *id =
        dir_make(packs, 0755, error) < 0 ? NULL : git_line(&git, (const char *const *)arguments.items, error);
    AUTO_FREE char *promise = id && *id && repo->partial ? strf("objects/pack/pack-%s.promisor", id) : NULL;
    return !id ? -1 : promise ? put(stage, promise, "", error) : 0;
}

typedef struct Early {
    pthread_t thread;
    const Setup *setup;
    Repo repo; /* shares its strings, which stay as they are; the flags beside them do not */
    Stage stage;
} Early;

static void *prepare_early(void *argument) {
    Early *early = argument;
    early->stage.packed = stage_prepare(early->setup, &early->repo, NULL, &early->stage, NULL) > 0 &&
                          make_pack(&early->repo, NULL, &early->stage, true, NULL) == 0;
    return NULL;
}

void stage_begin_early(const Workspace *workspace, Repo *repo) {
    if (repo->early || !repo->usable || workspace->setup.cloned || workspace->setup.without_git)
        return;
    repo->early = xalloc(sizeof(Early));
    *repo->early = (Early){.setup = &workspace->setup, .repo = *repo};
    if (pthread_create(&repo->early->thread, NULL, prepare_early, repo->early) != 0)
        free(TAKE(repo->early));
}

/* After a failure the work is simply done again, and the cause is reported then. */
bool stage_take_early(Repo *repo, Stage *stage) {
    AUTO_FREE Early *early = TAKE(repo->early);
    if (!early)
        return false;
    pthread_join(early->thread, NULL);
    if (early->stage.packed)
        *stage = early->stage;
    else
        stage_clear(&early->stage);
    return stage->packed;
}

static bool in_update(UNUSED void *context, const char *path, UNUSED mode_t *mode) {
    return !*path || streq(path, "objects") || path_below(path, "objects/pack") || path_below(path, "info") ||
           streq(path, "shallow");
}

static bool in_first_copy(UNUSED void *context, const char *path, UNUSED mode_t *mode) {
    return str_after(path, "objects/") ? path_below(path, "objects/pack") != NULL : !streq(path, "HEAD");
}

static int send_files(Workspace *workspace, const Repo *repo, const Stage *stage, SyncFilter filter,
                      Error **error) {
    AUTO_FREE char *target = tree_join(repo->key.path, ".git");
    if (put(stage, "info/exclude", repo->rules, error) < 0 ||
        (repo->sparse && copy_if_there(repo->git_dir, "info/sparse-checkout", stage, error) < 0))
        return -1;
    /* Rules that the box has added to its own list stay, until the host's change. */
    AUTO_FREE char *rules = tree_join(stage->folder, "info/exclude");
    if (filter == in_update && streq(json_str(repo_notes(workspace, repo->key.path), "rules"), repo->rules))
        tree_remove(rules, NULL);
    int status =
        sync_send_tree(&workspace->wire, stage->folder, target, &(SyncWalk){.filter = filter}, error);
    peer_ask(workspace, 0);
    return peer_finish(workspace, error) < 0 ? -1 : status;
}

int stage_send_objects(Workspace *workspace, const Repo *repo, Json *notes, const Stage *stage,
                       Error **error) {
    return make_pack(repo, notes, stage, false, error) < 0
               ? -1
               : send_files(workspace, repo, stage, in_update, error);
}

static int write_config(const Repo *repo, const Stage *stage, Error **error) {
    AUTO_BUF Buf text = {0};
    repo_format(repo, &text);
    for (size_t i = 0; i < repo->config.count; i++) {
        AUTO_FREE char *section = xstrdup(repo->config.items[i]);
        char *value = section;
        strsep(&value, "\n");
        char *name = strrchr(section, '.'), *subsection = strchr(section, '.');
        *name++ = *subsection++ = '\0';
        buf_printf(&text, "[%s%s", section, subsection == name ? "" : " ");
        if (subsection != name)
            git_quote(subsection, &text);
        buf_printf(&text, "]\n\t%s = ", name);
        git_quote(value, &text);
        buf_printf(&text, "\n");
    }
    return put(stage, "config", text.data, error);
}

static int write_refs(const Stage *stage, Error **error) {
    AUTO_BUF Buf packed = {0};
    REFS_FOREACH (ref, &stage->refs)
        if (!streq(ref->key.path, "HEAD"))
            buf_printf(&packed, "%s %s\n", ref->id, ref->key.path);
    AUTO_FREE char *symbolic = xstrdup(stage->symbolic);
    for (char *rest = symbolic, *line; (line = strsep(&rest, "\n")) && *line;) {
        const char *name = strsep(&line, " ");
        AUTO_FREE char *text = strf("ref: %s\n", line);
        if (put(stage, name, text, error) < 0)
            return -1;
    }
    return put(stage, "packed-refs", buf_text(&packed), error);
}

int stage_send_all(Workspace *workspace, const Repo *repo, const Stage *stage, Error **error) {
    if ((!stage->packed && make_pack(repo, NULL, stage, true, error) < 0) ||
        write_config(repo, stage, error) < 0 || write_refs(stage, error) < 0 ||
        send_files(workspace, repo, stage, in_first_copy, error) < 0)
        return -1;
    AUTO_FREE char *path = tree_join(repo->key.path, ".git/HEAD");
    AUTO_FREE char *head =
        stage->branch ? strf("ref: %s\n", stage->branch) : strf("%s\n", refs_get(&stage->refs, "HEAD"));
    SyncHeader header = {.type = SYNC_PUT, .flags = SYNC_ANY | SYNC_SILENT, .number = S_IFREG | 0644};
    header.size = strlen(head);
    sync_send(&workspace->wire, header, path);
    sync_send_bytes(&workspace->wire, head, header.size);
    peer_ask(workspace, workspace->setup.throwaway ? 0 : SYNC_SCAN);
    return peer_finish(workspace, error);
}

void stage_clear(Stage *stage) {
    git_scratch_remove(&stage->folder);
    map_clear(&stage->refs);
    free(stage->branch);
    free(stage->index);
    free(stage->tree);
    free(stage->shallow);
    free(stage->symbolic);
}
