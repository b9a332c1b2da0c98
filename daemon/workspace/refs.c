/* Tables of refs. */
#include "daemon/workspace/repo.h"

void refs_set(PathMap *refs, const char *name, const char *id) {
    if (git_is_id(id))
        memcpy(((Ref *)map_ensure(refs, name, sizeof(Ref)))->id, id, strlen(id) + 1);
}

const char *refs_get(const PathMap *refs, const char *name) {
    const Ref *ref = name ? map_find(refs, name) : NULL;
    return ref ? ref->id : NULL;
}

void refs_parse(PathMap *refs, const char *text) {
    AUTO_FREE char *copy = xstrdup(text);
    for (char *rest = copy, *line; (line = strsep(&rest, "\n"));) {
        const char *id = strsep(&line, " ");
        if (line && (git_is_ref(line) || streq(line, "HEAD") || git_is_id(line)))
            refs_set(refs, line, id);
    }
}

char *refs_text(const PathMap *refs) {
    AUTO_STRV Strv lines = {0};
    REFS_FOREACH (ref, refs)
        strv_take(&lines, strf("%s %s\n", ref->id, ref->key.path));
    strv_sort(&lines);
    return strv_join(&lines, "");
}

int refs_existing(const Git *git, Buf *names, const char *mark, Error **error) {
    AUTO_BUF Buf found = {0};
    Git asking = *git;
    asking.input = names;
    asking.output = &found;
    if (names->length &&
        git_run(&asking, ARGV("cat-file", "--batch-check=%(objectname)", "--buffer"), error) < 0)
        return -1;
    buf_clear(names);
    for (char *rest = found.data, *line; (line = strsep(&rest, "\n"));)
        if (git_is_id(line))
            buf_printf(names, "%s%s\n", mark, line);
    return 0;
}

Json *repo_notes(Workspace *workspace, const char *folder) {
    return json_object_object_get(json_ensure_object(workspace->store.notes, "repos"), folder);
}

void repo_given(Json *notes, PathMap *given) {
    AUTO_REFS PathMap refs = {0};
    refs_parse(&refs, json_str(notes, "refs"));
    refs_parse(&refs, json_str(notes, "earlier"));
    REFS_FOREACH (ref, &refs)
        refs_set(given, ref->id, ref->id);
}

void refs_add_ids(const PathMap *refs, const char *mark, Buf *lines) {
    REFS_FOREACH (ref, refs)
        buf_printf(lines, "%s%s\n", mark, ref->id);
}

bool refs_hold(const Git *sealed, const char *id, const PathMap *refs) {
    REFS_FOREACH (ref, refs)
        if (streq(ref->id, id))
            return true;
    AUTO_BUF Buf revisions = {0};
    Git git = *sealed;
    git.input = &revisions;
    buf_printf(&revisions, "%s\n", id);
    refs_add_ids(refs, "^", &revisions);
    AUTO_FREE char *first = git_line(&git, ARGV("rev-list", "-1", "--stdin"), NULL);
    return streq(first, "");
}
