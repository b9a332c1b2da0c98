#include "daemon/run/work.h"

#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "daemon/workspace/changes.h"
#include "proto/file.h"
#include "proto/text.h"

#include <time.h>

/* In the box's record, so that the next daemon knows it too. */
#define SECTION "run"

static Json *notes_of(Box *box) {
    return json_get(box->record, "sections." SECTION);
}

static bool in_memory(Box *box) {
    return json_flag(box_manifest(box), "sandbox.projectInMemory");
}

/* False once the copy that the command worked on is no more: a later start makes a fresh one. */
static bool holds_work(Box *box) {
    return notes_of(box) && !box->gone &&
           (!in_memory(box) || (link_connected(box->link) && !json_flag(notes_of(box), "ended")));
}

int work_begin(Box *box, const char *target, Error **error) {
    char stamp[32];
    struct tm local;
    strftime(stamp, sizeof(stamp), "%Y%m%d-%H%M%S", localtime_r(&(time_t){time(NULL)}, &local));
    AUTO_FREE char *stem =
        strf("%s/patches/%.100s-%s-%s", paths.state, path_name(box->project), stamp, box->name);
    json_set_str(box_section(box, SECTION), "stem", stem);
    json_set_str(box_section(box, SECTION), "target", target);
    return box_save(box, error);
}

static int save(Box *box, Error **error) {
    if (!holds_work(box))
        return 0;
    AUTO_FREE char *stem = xstrdup(json_str(notes_of(box), "stem"));
    AUTO_JSON Json *saved = json_object_new_object();
    if (workspace_save(box, stem, saved, NULL) < 0) {
        /* The usual cause is a file that the command made unreadable, and a patch does not hold such modes.
         */
        AUTO_JSON Json *request = exec_request(box, streq(box->backend->name, "vm"));
        json_set(request, "argv", JSON_ARRAY("chmod", "-R", "a+rX", box_workspace(box)));
        exec_checked(box, request, 0, NULL, NULL);
        if (workspace_save(box, stem, saved, error) < 0)
            return -1;
    }
    json_set(notes_of(box), "saved", TAKE(saved));
    return 0;
}

static char *names_of(Json *list, const char *key) {
    AUTO_STRV Strv names = {0};
    json_strv(list, key, &names);
    AUTO_FREE char *joined = strv_join(&names, ", ");
    return text_safe(joined);
}

static void describe_bundle(Box *box, Json *bundle, Buf *text) {
    const char *below = json_str(bundle, "folder");
    AUTO_FREE char *folder = strf("%s%s%s", json_str(notes_of(box), "target"), *below ? "/" : "", below);
    AUTO_FREE char *folder_word = text_shell_word(folder);
    AUTO_FREE char *path_word = text_shell_word(json_str(bundle, "path"));
    AUTO_FREE char *names = names_of(bundle, "refs");
    buf_printf(text, "\nThe command made commits (%s). To fetch them:\n", names);
    buf_printf(text, "  git -C %s fetch --no-tags %s 'refs/agentbox/%s/*:refs/agentbox/%s/*'", folder_word,
               path_word, box->name, box->name);
}

static void report(Box *box, Call *call) {
    Json *saved = json_get(notes_of(box), "saved");
    AUTO_BUF Buf text = {0};
    if (json_get(saved, "refused")) {
        AUTO_FREE char *names = names_of(saved, "refused");
        buf_printf(&text, "\nNot saved, because a box may not write them on the host: %s", names);
    }
    if (json_get(saved, "patch")) {
        AUTO_FREE char *folder_word = text_shell_word(json_str(notes_of(box), "target"));
        AUTO_FREE char *path_word = text_shell_word(json_str(saved, "patch"));
        long long changed = json_int(saved, "changed", 0);
        buf_printf(&text,
                   "\nThe command changed %lld file%s in the box's copy of the project. To apply that:\n"
                   "  git -C %s apply %s",
                   changed, changed == 1 ? "" : "s", folder_word, path_word);
    }
    JSON_FOREACH (bundle, json_get(saved, "bundles"))
        describe_bundle(box, bundle, &text);
    if (!text.length)
        return;
    /* A client that was killed hears nothing. */
    daemon_log(LOG_INFO, box->id, "%s", text.data + 1);
    if (call) {
        progress_notice(&call->progress, "%s", text.data + 1);
        json_merge(call->result, saved);
    }
}

static int keep_unsaved(const Box *box, const Error *cause, Error **error) {
    AUTO_FREE char *project = text_shell_word(box->project);
    return error_kind(error, "unsaved",
                      "cannot save the command's changes: %s\nThe box is kept. Rescue them with `cp` or "
                      "`pull`, then `destroy --force` it:\n  agentbox -C %s --box %s pull",
                      cause->message, project, box->name);
}

static int finish(Box *box, Call *call, Error **error) {
    AUTO_ERROR Error *cause = NULL;
    if (holds_work(box) && (box_ready(box, NULL, &cause) < 0 || save(box, &cause) < 0) && holds_work(box))
        return keep_unsaved(box, cause, error);
    report(box, call);
    bool lost = notes_of(box) && !json_get(notes_of(box), "saved");
    if (!box->gone && box_destroy(box, NULL, true, error) < 0 && !box->gone)
        return -1;
    error_clear(error);
    return lost ? error_set(error, "the box was killed, and the command's changes went with it") : 0;
}

int work_finish(Box *box, Call *call, Error **error) {
    task_shield();
    int status = finish(box, call, error);
    task_unshield();
    return status;
}

/* A copy on a disk is still there after a stop. */
static void before_stop(Box *box) {
    if (in_memory(box))
        save(box, NULL);
}

static void deactivate(Box *box) {
    if (notes_of(box))
        json_set_bool(notes_of(box), "ended", true);
}

/* For `stop` and `destroy` from another terminal. */
BOX_SERVICE(work_service) = {
    .order = ORDER_LAST, .deactivate = deactivate, .before_stop = before_stop, .check_destroy = save};
