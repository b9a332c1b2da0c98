/* The box's refs, HEAD and index follow the host's, until the box has commits of its own. From then on the
 * host's branches appear as host/NAME; once the host has those commits too, the box follows again.
 *
 * The notes on each repository hold what the box was last given: "refs", "branch", "index", "tree",
 * "shallow", "config" and "rules". "earlier" has given commits that the host has moved on from and the box
 * has not, and "followed" and "applied" the host's refs and index as of the last time that the box followed.
 */
#include "daemon/workspace/repo.h"

#include "proto/file.h"

enum { MAX_ATTEMPTS = 3 };

#define MIRROR "refs/remotes/host/"

typedef struct Follow {
    Workspace *workspace;
    const Repo *repo;
    const char *folder;
    Json *notes;
    const Stage *stage;
    PathMap box, earlier;
    bool follows;
} Follow;

static int in_box(const Follow *follow, const char *const *arguments, const Buf *input, Error **error) {
    return box_git(follow->workspace, follow->folder, arguments, input, NULL, error) == 0 ? 0 : -1;
}

static bool is_branch(const char *name) {
    return str_after(name, "refs/heads/") || streq(name, "HEAD");
}

static int find_own_commits(Follow *follow, Error **error) {
    AUTO_REFS PathMap given = {0};
    AUTO_BUF Buf revisions = {0};
    AUTO_BUF Buf own = {0};
    repo_given(follow->notes, &given);
    REFS_FOREACH (ref, &follow->stage->refs)
        refs_set(&given, ref->id, ref->id);
    REFS_FOREACH (ref, &follow->box)
        if (is_branch(ref->key.path) && !map_find(&given, ref->id))
            buf_printf(&revisions, "%s\n", ref->id);
    if (revisions.length) {
        REFS_FOREACH (ref, &given)
            buf_printf(&revisions, "^%s\n", ref->id);
        if (box_git(follow->workspace, follow->folder,
                    ARGV("rev-list", "--ignore-missing", "--boundary", "--stdin"), &revisions, &own,
                    error) != 0)
            return -1;
    }
    follow->follows = !own.length;
    /* Commits that the box's branches rest on stay known as given, even if the host rewrites them. */
    for (char *rest = own.data, *line; (line = strsep(&rest, "\n"));)
        if (*line == '-')
            refs_set(&follow->earlier, line + 1, line + 1);
    REFS_FOREACH (ref, &follow->box)
        if (is_branch(ref->key.path) && (follow->follows || map_find(&given, ref->id)))
            refs_set(&follow->earlier, ref->id, ref->id);
    return 0;
}

typedef struct Updates {
    Buf deletions, moves;
} Updates;

/* The old value makes git refuse if the box has moved the ref meanwhile. */
static void plan(const Follow *follow, Updates *updates, const char *name, const char *id) {
    const char *old = refs_get(&follow->box, name);
    if (id && !old)
        buf_printf(&updates->moves, "create %s %s\n", name, id);
    else if (id && !streq(id, old))
        buf_printf(&updates->moves, "update %s %s %s\n", name, id, old);
    else if (!id && old)
        buf_printf(&updates->deletions, "delete %s %s\n", name, old);
}

/* Since the box last followed. Until then, a reset or checkout that the box has made stands. */
static bool host_head_moved(const Follow *follow) {
    AUTO_REFS PathMap followed = {0};
    refs_parse(&followed, json_str(follow->notes, "followed"));
    const char *name = follow->stage->branch ? follow->stage->branch : "HEAD";
    const char *head = refs_get(&follow->stage->refs, name), *before = refs_get(&followed, name);
    return !streq(json_str(follow->notes, "checkedOut"), name) ||
           (head ? !streq(head, before) : before != NULL);
}

static void plan_refs(const Follow *follow, Updates *updates) {
    const PathMap *host = &follow->stage->refs;
    AUTO_REFS PathMap sent = {0};
    AUTO_REFS PathMap followed = {0};
    refs_parse(&sent, json_str(follow->notes, "refs"));
    refs_parse(&followed, json_str(follow->notes, "followed"));
    bool mirrors = true, rejoins = host_head_moved(follow) || json_get(follow->notes, "diverged");
    REFS_FOREACH (ref, host)
        mirrors &= !str_after(ref->key.path, MIRROR);
    REFS_FOREACH (ref, host) {
        const char *name = ref->key.path, *branch = str_after(name, "refs/heads/");
        AUTO_FREE char *mirror = branch && mirrors && !follow->follows ? strf(MIRROR "%s", branch) : NULL;
        const char *before = refs_get(branch ? &followed : &sent, name),
                   *in_box = refs_get(&follow->box, name);
        /* A tag that the box has made itself may be all that holds its commit. */
        bool theirs = str_after(name, "refs/tags/") && in_box && !streq(in_box, before);
        if (mirror)
            plan(follow, updates, mirror, ref->id);
        else if (branch ? follow->follows &&
                              (!streq(before, ref->id) || (rejoins && streq(name, follow->stage->branch)))
                        : !streq(name, "HEAD") && !streq(before, ref->id) && !theirs)
            plan(follow, updates, name, ref->id);
    }
    REFS_FOREACH (ref, &follow->box) {
        const char *name = ref->key.path, *mirrored = mirrors ? str_after(name, MIRROR) : NULL;
        AUTO_FREE char *original = mirrored ? strf("refs/heads/%s", mirrored) : NULL;
        bool dropped = str_after(name, "refs/heads/")
                           ? follow->follows && map_find(&followed, name)
                           : !streq(name, "HEAD") && streq(refs_get(&sent, name), ref->id);
        if (mirrored ? follow->follows || !map_find(host, original) : dropped && !map_find(host, name))
            plan(follow, updates, name, NULL);
    }
}

static int move_refs(const Follow *follow, Error **error) {
    Updates updates = {0};
    plan_refs(follow, &updates);
    AUTO_BUF Buf deletions = updates.deletions;
    AUTO_BUF Buf moves = updates.moves;
    /* Apart, because a branch may take the place of a folder of branches. */
    const char *const *update =
        ARGV("update-ref", "--no-deref", "-m", "agentbox: follow the host", "--stdin");
    if (deletions.length && in_box(follow, update, &deletions, error) < 0)
        return -1;
    return moves.length ? in_box(follow, update, &moves, error) : 0;
}

static int move_checkout(const Follow *follow, Error **error) {
    const Stage *stage = follow->stage;
    AUTO_REFS PathMap followed = {0};
    refs_parse(&followed, json_str(follow->notes, "followed"));
    const char *name = stage->branch ? stage->branch : "HEAD", *head = refs_get(&stage->refs, name);
    const char *before = refs_get(&followed, name);
    bool moved = host_head_moved(follow), diverged = json_get(follow->notes, "diverged");
    if (moved && in_box(follow,
                        stage->branch ? ARGV("symbolic-ref", "HEAD", name)
                                      : ARGV("update-ref", "--no-deref", "HEAD", head),
                        NULL, error) < 0)
        return -1;
    const char *tree = stage->index ? stage->index : stage->tree,
               *applied = json_str(follow->notes, "applied");
    /* What the box has staged is carried over, unless the host has staged something else for the same file.
     */
    bool in_step = applied && !diverged && (!moved || streq(refs_get(&follow->box, name), before));
    if (!tree || (in_step && streq(tree, applied)))
        return 0;
    if ((!in_step || in_box(follow, ARGV("read-tree", "-i", "-m", applied, tree), NULL, NULL) < 0) &&
        in_box(follow, ARGV("read-tree", "--reset", tree), NULL, error) < 0)
        return -1;
    if (follow->repo->sparse)
        in_box(follow, ARGV("sparse-checkout", "reapply"), NULL, NULL);
    return 0;
}

static int move_config(const Follow *follow, Error **error) {
    AUTO_STRV Strv before = {0};
    json_strv(follow->notes, "config", &before);
    for (size_t i = 0; i < follow->repo->config.count; i++) {
        AUTO_FREE char *key = xstrdup(follow->repo->config.items[i]);
        if (strv_has(&before, key))
            continue;
        char *value = key;
        strsep(&value, "\n");
        const char *const *replace = ARGV("config", "--replace-all", "--", key, value);
        const char *const *add = ARGV("config", "--replace-all", "--fixed-value", "--", key, value, value);
        if (in_box(follow, str_ends(key, ".fetch") ? add : replace, NULL, error) < 0)
            return -1;
    }
    return 0;
}

static Json *describe(const Repo *repo, const Stage *stage) {
    AUTO_FREE char *refs = refs_text(&stage->refs);
    Json *given = JSON_OBJECT("refs", refs, "shallow", stage->shallow, "rules", repo->rules);
    json_set_str(given, "branch", stage->branch);
    json_set_str(given, "index", stage->index);
    json_set_str(given, "tree", stage->tree);
    json_set(given, "config",
             json_from_strings(repo->config.count ? (const char *const *)repo->config.items : ARGV(NULL)));
    return given;
}

static bool already_given(Json *notes, Json *given) {
    json_object_object_foreach (given, key, value) {
        if (!json_object_equal(value, json_get(notes, key)))
            return false;
    }
    return true;
}

static void remember(const Follow *follow, Json *given) {
    const Stage *stage = follow->stage;
    Store *store = &follow->workspace->store;
    Json *notes = json_ensure_object(json_ensure_object(store->notes, "repos"), follow->folder);
    AUTO_FREE char *earlier = refs_text(&follow->earlier);
    json_merge(notes, given);
    json_set_str(notes, "earlier", earlier);
    json_set_int(notes, "serial", store->last_change = store->serial + 1);
    json_set(notes, "diverged", follow->follows ? NULL : json_object_new_boolean(true));
    if (follow->follows) {
        json_set_str(notes, "followed", json_str(given, "refs"));
        json_set_str(notes, "checkedOut", stage->branch ? stage->branch : "HEAD");
        json_set_str(notes, "applied", stage->index ? stage->index : stage->tree);
    }
    store_notes_changed(store);
}

static int update(Follow *follow, Error **error) {
    int found = box_refs(follow->workspace, follow->folder, &follow->box, error);
    if (found <= 0)
        return found;
    /* After a failure nothing is taken for granted: the box may have pruned what it was given. */
    if (stage_send_objects(follow->workspace, follow->repo, follow->repo->failures ? NULL : follow->notes,
                           follow->stage, error) < 0 ||
        find_own_commits(follow, error) < 0 || move_config(follow, error) < 0 || move_refs(follow, error) < 0)
        return -1;
    return follow->follows ? move_checkout(follow, error) : 0;
}

static int push_repo(Workspace *workspace, Repo *repo, Error **error) {
    AUTO_STAGE Stage stage = {0};
    Follow follow = {
        .workspace = workspace, .repo = repo, .folder = repo->key.path, .stage = &stage, .follows = true};
    follow.notes = repo_notes(workspace, follow.folder);
    int status = stage_take_early(repo, &stage)
                     ? 1
                     : stage_prepare(&workspace->setup, repo, follow.notes, &stage, error);
    if (status <= 0)
        return status;
    AUTO_JSON Json *given = describe(repo, &stage);
    int found = box_refs(workspace, follow.folder, NULL, error);
    if (found < 0 || (found && already_given(follow.notes, given)))
        return SMALLER(found, 0);
    status = found ? update(&follow, error) : stage_send_all(workspace, repo, &stage, error);
    if (status == 0)
        remember(&follow, given);
    map_clear(&follow.box);
    map_clear(&follow.earlier);
    return status;
}

/* The files are in the box whatever becomes of this, so only a lost box fails the command. */
int repos_push(Workspace *workspace, Error **error) {
    workspace->repos_stirred = false;
    for (Repo *repo = NULL; (repo = map_next(&workspace->repos, repo));) {
        const Entry *folder = map_find(&workspace->store.entries, repo->key.path);
        AUTO_ERROR Error *cause = NULL;
        if (!repo->unsent || (*repo->key.path && !(folder && S_ISDIR(folder->host.mode)))) {
            repo->unsent = false;
        } else if (push_repo(workspace, repo, &cause) == 0) {
            repo->unsent = false;
            repo->failures = 0;
        } else if (workspace->wire.failure || streq(cause->kind, "disconnected")) {
            return error_move(error, &cause);
        } else {
            workspace_notice(workspace, "git in the box is behind %s: %s", repo->folder, cause->message);
            repo->unsent = ++repo->failures < MAX_ATTEMPTS;
        }
        workspace->repos_stirred |= repo->unsent || repo->unwatched;
    }
    return 0;
}

int repo_discard(Workspace *workspace, Error **error) {
    json_set(workspace->store.notes, "repos", json_object_new_object());
    store_notes_changed(&workspace->store);
    sync_send(&workspace->wire, (SyncHeader){.type = SYNC_PUT, .flags = SYNC_ANY | SYNC_CLEARS | SYNC_SILENT},
              ".git");
    sync_send_body(&workspace->wire, NULL);
    peer_ask(workspace, 0);
    return peer_finish(workspace, error);
}
