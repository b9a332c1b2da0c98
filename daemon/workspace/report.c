/* What the user is told when files cannot simply be carried across. */
#include "daemon/workspace/session.h"

#include "proto/text.h"

enum { MAX_NAMED = 20 };

char *report_command(const Box *box, const char *words) {
    return streq(box->name, "default") ? strf("agentbox %s", words)
                                       : strf("agentbox --box %s %s", box->name, words);
}

Json *report_paths(Strv *paths, size_t limit) {
    Json *array = json_object_new_array();
    strv_sort(paths);
    for (size_t i = 0; i < SMALLER(paths->count, limit); i++) {
        AUTO_BUF Buf text = {0};
        text_add_utf8(&text, paths->items[i], strlen(paths->items[i]));
        json_append(array, json_object_new_string(buf_text(&text)));
    }
    return array;
}

/* The paths as arguments that work from the caller's folder. With none, the commands cover every conflict. */
static char *as_arguments(const Box *box, Json *params, const Strv *paths) {
    AUTO_FREE char *folder = source_folder(box);
    bool at_root = streq(json_str(params, "project"), folder);
    AUTO_BUF Buf text = {0};
    for (size_t i = 0; paths->count <= MAX_NAMED && i < paths->count; i++) {
        AUTO_FREE char *path = tree_join(!at_root                  ? folder
                                         : *paths->items[i] == '-' ? "."
                                                                   : "",
                                         paths->items[i]);
        AUTO_FREE char *word = text_shell_word(path);
        /* Such a name would be shown escaped, and so could not be pasted. */
        AUTO_FREE char *shown = text_safe(word);
        if (!streq(shown, word))
            return xstrdup("");
        buf_printf(&text, " %s", word);
    }
    return xstrdup(buf_text(&text));
}

int report_problems(Box *box, Json *params, Request *request, Error **error) {
    if (request->conflicts.count) {
        AUTO_FREE char *names = paths_summary(&request->conflicts);
        AUTO_FREE char *arguments = as_arguments(box, params, &request->conflicts);
        AUTO_FREE char *pull = report_command(box, "pull --force");
        AUTO_FREE char *push = report_command(box, "push --force");
        return error_kind(
            error, "conflict",
            "conflict: %s changed both on the host and in the box, and neither side was overwritten.\n"
            "To keep the box's version:   %s%s\n"
            "To keep the host's version:  %s%s",
            names, pull, arguments, source_is(box, "git") ? "leave it as it is" : push,
            source_is(box, "git") ? "" : arguments);
    }
    if (request->failures.count > 1)
        return error_kind(error, "files", "%s (and %zu more such problems)", request->failures.items[0],
                          request->failures.count - 1);
    return request->failures.count ? error_kind(error, "files", "%s", request->failures.items[0]) : 0;
}

int report_unsaved(Box *box, Request *request, const char *consequence, const char *forcing, Error **error) {
    AUTO_STRV Strv edits = {0};
    AUTO_BUF Buf found = {0};
    request_changed(request, &edits);
    AUTO_FREE char *files = paths_summary(&edits);
    AUTO_FREE char *refs = paths_summary(&request->refs);
    if (edits.count)
        buf_printf(&found, "\n  edits: %s", files);
    if (request->refs.count)
        buf_printf(&found, "\n  commits or stashes: %s", refs);
    if (request->failures.count)
        buf_printf(&found, "\n  perhaps more: %s", request->failures.items[0]);
    if (!found.length)
        return 0;
    AUTO_FREE char *pull = report_command(box, "pull");
    AUTO_FREE char *force = report_command(box, forcing);
    return error_kind(error, "unsaved",
                      "the box holds work that exists nowhere else, and %s would lose it:%s\n"
                      "`%s` brings it to the host; `%s` gives it up",
                      consequence, found.data, pull, force);
}
