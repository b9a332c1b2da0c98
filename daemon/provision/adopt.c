/* The method `adopt`: gives the boxes of a project's old path to its new one. */
#include "daemon/box/private.h"
#include "daemon/build/approval.h"
#include "daemon/build/build.h"
#include "proto/file.h"
#include "proto/tree.h"

typedef struct Origin {
    const char *typed, *project;
    char *path;
    bool occupied;
    Strv approved;
} Origin;

static void origin_clear(Origin *origin) {
    free(origin->path);
    strv_clear(&origin->approved);
}

/* The real path that the old folder had. Its parents may be links, and it may now be one itself. */
static int locate_work(void *argument, UNUSED Error **error) {
    Origin *origin = argument;
    AUTO_FREE char *tidy = path_tidy("/", origin->typed);
    AUTO_FREE char *above = path_parent(tidy);
    AUTO_FREE char *real = path_real(above);
    origin->path = path_tidy(real, path_name(tidy));
    AUTO_FREE char *now = realpath(origin->path, NULL);
    origin->occupied = streq(now, origin->path) && config_present(now);
    approval_list(origin->path, &origin->approved);
    return 0;
}

static int check_free(const Box *box, const char *project, Error **error) {
    if (!box_find(project, box->name))
        return 0;
    return error_set(error, "%s already has a box \"%s\"; remove that first with `agentbox destroy --box %s`",
                     project, box->name, box->name);
}

/* A running box has the old path in its watches and mounts. */
static int move(Box *box, void *project, Error **error) {
    if ((box_alive(box) || box_has_memory(box)) && box_stop(box, NULL, error) < 0)
        return -1;
    if (check_free(box, project, error) < 0)
        return -1;
    box_reset_services(box);
    free(box->project);
    box->project = xstrdup(project);
    json_set_str(box->record, "project", project);
    return box_save(box, error);
}

static int find_boxes(const Origin *origin, const char *only, Strv *names, Error **error) {
    for (Box *box = box_next(NULL); box; box = box_next(box)) {
        if (!streq(box->project, origin->path) || !box->stored || box_throwaway(box) ||
            (only && !streq(only, box->name)))
            continue;
        if (check_free(box, origin->project, error) < 0)
            return -1;
        strv_add(names, box->name);
    }
    strv_sort(names);
    return names->count
               ? 0
               : error_kind(error, "no-box", "%s has no such box; `agentbox list` shows each box's path",
                            origin->path);
}

/* The user read this very config, so only its place is new; anything else needs reading. */
static int carry_approval(const Origin *origin, bool *approved, Error **error) {
    AUTO_FILES ConfigFiles files = {0};
    if (config_read(origin->project, &files, error) < 0)
        return -1;
    AUTO_FREE char *hash = files_hash(&files);
    if (strv_has(&origin->approved, hash) && approval_add(origin->project, &files, error) < 0)
        return -1;
    *approved = approval_check(origin->project, &files, NULL) == 0;
    return 0;
}

static int adopt_run(Call *call, Error **error) {
    AUTO_FREE char *project = project_find(json_str(call->params, "project"), NULL, error);
    __attribute__((cleanup(origin_clear))) Origin origin = {json_str(call->params, "from"), project};
    if (!project)
        return -1;
    if (*origin.typed != '/')
        return error_kind(error, "usage", "the old path must be absolute, not \"%s\"", origin.typed);
    if (task_offload(locate_work, &origin, error) < 0)
        return -1;
    if (streq(origin.path, project))
        return error_kind(error, "usage", "%s is this project's own path; name the one that it had before",
                          project);
    if (origin.occupied)
        return error_set(error,
                         "%s still holds a project, and keeps its boxes; adopt is for one that has moved",
                         origin.path);
    AUTO_STRV Strv names = {0};
    bool approved = false;
    if (find_boxes(&origin, json_str(call->params, "box"), &names, error) < 0 ||
        carry_approval(&origin, &approved, error) < 0)
        return -1;
    Json *moved = json_ensure_array(call->result, "boxes");
    for (size_t i = 0; i < names.count; i++) {
        Box *box = box_find(origin.path, names.items[i]);
        if (!box)
            continue;
        box_lend(box, call);
        if (box_operate(box, call, move, project, error) < 0)
            return -1;
        json_append(moved, json_object_new_string(names.items[i]));
    }
    json_set_str(call->result, "from", origin.path);
    json_set_str(call->result, "project", project);
    json_set_bool(call->result, "approved", approved);
    return 0;
}

RPC_METHOD(adopt_method) = {"adopt", BOX_PARAMS "from:s!", adopt_run};
