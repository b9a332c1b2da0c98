/* Commits that were made in the box and that only a reflog still holds: after a reset, a deleted branch, or a
 * detached HEAD that was left. One that was amended or rebased lives on in its successor, and is no loss. */
#include "daemon/workspace/tips.h"

/* One ref's log, read from its newest entry back. The texts are borrowed. */
typedef struct Log {
    PathKey key;
    const char *id, *action; /* of the entry that came next */
    bool aborted;            /* the rebase whose steps are being read */
} Log;

static bool begins_with_any(const char *text, const char *const *words) {
    while (*words && !str_after(text, *words))
        words++;
    return *words != NULL;
}

static bool makes_commit(const char *action, const char *detail) {
    return begins_with_any(action,
                           ARGV("commit", "cherry-pick", "revert", "am", "merge", "pull", "rebase")) &&
           !str_ends(action, "(start)") && !str_ends(action, "(abort)") && !streq(detail, " Fast-forward");
}

/* Whether the next entry put a successor in the place of this commit. The box follows only from commits that
 * the host has. */
static bool is_superseded(const Log *log, const char *id) {
    if (!log->action || streq(log->id, id))
        return false;
    if (str_ends(log->action, "(start)"))
        return !log->aborted;
    return begins_with_any(log->action, ARGV("commit (amend)", "rebase", "agentbox")) ||
           (str_after(log->action, "pull") && str_ends(log->action, ")"));
}

/* Turns the logs into arguments for rev-list. Returns whether they show any commit being made. */
static bool read_logs(char *text, Buf *revisions) {
    AUTO_MAP PathMap logs = {0};
    bool made = false;
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));) {
        char *id = strsep(&line, " "), *ref = strsep(&line, " "), *action = strsep(&line, ":");
        char *position = action ? strstr(ref, "@{") : NULL;
        if (!position || !git_is_id(id))
            continue;
        *position = '\0';
        Log *log = map_ensure(&logs, ref, sizeof(Log));
        if (is_superseded(log, id)) {
            buf_printf(revisions, "^%s\n", id);
        } else if (makes_commit(action, line)) {
            buf_printf(revisions, "%s\n", id);
            made = true;
        }
        log->aborted = str_ends(action, "(abort)") ||
                       (log->aborted && !(log->action && str_ends(log->action, "(start)")));
        log->id = id;
        log->action = action;
    }
    return made;
}

/* A new copy has none, which spares a small pull one start of git. Where packed-refs is not to be seen, .git
 * is a file or has reftables, and only git can tell. */
static int may_have_logs(const Fetch *fetch, Error **error) {
    AUTO_FREE char *logs = tree_join(fetch->folder, ".git/logs");
    AUTO_FREE char *packed = tree_join(fetch->folder, ".git/packed-refs");
    FileState in_files, plain;
    if (peer_stat(fetch->workspace, logs, &in_files, error) < 0 ||
        peer_stat(fetch->workspace, packed, &plain, error) < 0)
        return -1;
    return in_files.mode || !plain.mode;
}

/* Of lines "ID PARENT...", those commits that are no other's parent. */
static void add_heads(Fetch *fetch, char *text) {
    AUTO_REFS PathMap commits = {0};
    AUTO_REFS PathMap parents = {0};
    for (char *rest = text, *line; (line = strsep(&rest, "\n"));)
        for (char *start = line, *id; (id = strsep(&line, " "));)
            refs_set(id == start ? &commits : &parents, id, id);
    REFS_FOREACH (commit, &commits) {
        AUTO_FREE char *name = strf("dropped@%.12s", commit->id);
        if (!map_find(&parents, commit->id))
            refs_set(&fetch->tips, name, commit->id);
    }
}

int fetch_read_dropped(Fetch *fetch, Error **error) {
    AUTO_BUF Buf text = {0};
    AUTO_BUF Buf revisions = {0};
    int found = may_have_logs(fetch, error);
    if (found <= 0)
        return found;
    if (box_git(fetch->workspace, fetch->folder,
                ARGV("log", "--walk-reflogs", "--all", "--no-show-signature", "--format=%H %gD %gs", "--"),
                NULL, &text, error) != 0)
        return -1;
    if (!read_logs(text.data, &revisions))
        return 0;
    refs_add_ids(&fetch->tips, "^", &revisions);
    refs_add_ids(&fetch->given, "^", &revisions);
    if (box_git(fetch->workspace, fetch->folder,
                ARGV("rev-list", "--parents", "--ignore-missing", "--stdin", "--not", "--remotes"),
                &revisions, &text, error) != 0)
        return -1;
    add_heads(fetch, text.data);
    return 0;
}
