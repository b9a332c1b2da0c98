/* The boxes in memory: loading, finding, making and forgetting them. */
#include "daemon/box/private.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/base/trash.h"
#include "daemon/box/store.h"
#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

TABLE_DECLARE(box_backends, Backend);

enum { MAX_NAME = 63, MAX_BOXES = 1000 };

static List boxes;
static size_t box_count;
static Strv too_new;

static char *folder_of(const char *id) {
    return strf("%s/boxes/%s", paths.state, id);
}

bool box_id_taken(const char *id) {
    AUTO_FREE char *folder = folder_of(id);
    return file_exists(folder);
}

static Box *box_from_record(const char *id, Json *record) {
    Box *box = xalloc(sizeof(Box));
    *box = (Box){.id = xstrdup(id),
                 .name = xstrdup(json_str(record, "name")),
                 .project = xstrdup(json_str(record, "project")),
                 .folder = folder_of(id),
                 .record = record,
                 .backend = backend_find(json_str(record, "config.manifest.backend")),
                 .link = link_new(&box_link_handlers, box),
                 .progress = {box_emit_progress, box},
                 .references = 1};
    list_append(&boxes, &box->node);
    box_count++;
    return box;
}

int box_check_name(const char *what, const char *name, Error **error) {
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-";
    /* It becomes part of a file's and a git ref's name. */
    if (!*name || strlen(name) > MAX_NAME || name[strspn(name, allowed)] || strchr("._-", *name) ||
        strstr(name, "..") || str_ends(name, ".") || str_ends(name, ".lock"))
        return error_kind(
            error, "usage",
            "\"%.100s\" cannot name a %s: use up to %d letters, digits, dashes, underscores and "
            "single dots, beginning with a letter or digit",
            name, what, MAX_NAME);
    return 0;
}

Box *box_new(const char *project, const char *name, bool throwaway, Error **error) {
    if (box_check_name("box", name, error) < 0)
        return NULL;
    if (box_count >= MAX_BOXES) {
        error_kind(error, "limit", "the limit is %d boxes; `agentbox list` shows them", MAX_BOXES);
        return NULL;
    }
    AUTO_FREE char *id = random_hex(6);
    Json *record = JSON_OBJECT("project", project, "name", name);
    json_set_int(record, "version", BOX_RECORD_VERSION);
    if (throwaway)
        json_set_bool(record, "throwaway", true);
    return box_from_record(id, record);
}

Box *box_ref(Box *box) {
    box->references++;
    return box;
}

static void box_free(Box *box) {
    list_remove(&box->node);
    box_count--;
    box->gone = true;
    SERVICES_TELL_BACKWARDS(release, box);
    link_free(box->link);
    json_object_put(box->record);
    free(box->id);
    free(box->name);
    free(box->project);
    free(box->folder);
    free(box->failure);
    free(box);
}

void box_unref(Box **box) {
    if (*box && --(*box)->references == 0) {
        if (!(*box)->stored && !(*box)->gone)
            tree_remove((*box)->folder, NULL);
        box_free(*box);
    }
    *box = NULL;
}

Box *box_next(Box *box) {
    for (List *node = box ? list_next(&boxes, &box->node) : list_first(&boxes); node;
         node = list_next(&boxes, node))
        if (!CONTAINER(node, Box, node)->gone)
            return CONTAINER(node, Box, node);
    return NULL;
}

Box *box_find(const char *project, const char *name) {
    for (Box *box = box_next(NULL); box; box = box_next(box))
        if (streq(box->project, project) && streq(box->name, name))
            return box;
    return NULL;
}

int box_forget(Box *box, Error **error) {
    AUTO_FREE char *record = box_path(box, "box.json");
    task_lock(&box->saving, NULL);
    /* The record goes first: a folder without one is litter that the next daemon clears. */
    int status = unlink(record) < 0 && errno != ENOENT ? error_errno(error, "cannot remove %s", record) : 0;
    box->gone = status == 0;
    task_unlock(&box->saving);
    if (status < 0)
        return -1;
    progress_log(&box->progress, "The box is destroyed.");
    if (json_get(box->record, "disk.layers") || json_get(box->record, "config.root"))
        store_want_sweep();
    box->references -= box->stored; /* the caller holds another */
    box->stored = false;
    /* A run promises to leave nothing behind. */
    return box_throwaway(box) ? io_remove(box->folder, error) : trash_put(box->folder, error);
}

static void load_box(const char *id) {
    AUTO_FREE char *folder = folder_of(id);
    AUTO_FREE char *path = strf("%s/box.json", folder);
    AUTO_FREE char *damaged = strf("%s.damaged", path);
    AUTO_ERROR Error *error = NULL;
    AUTO_JSON Json *record = json_load(path, &error);
    if (json_int(record, "version", 0) > BOX_RECORD_VERSION) {
        strv_add(&too_new, path);
    } else if (json_int(record, "version", 0) > 0 && json_str(record, "name") &&
               json_str(record, "project")) {
        box_from_record(id, TAKE(record))->stored = true;
    } else if (error && error->number == ENOENT) {
        if (!file_exists(damaged))
            io_remove(folder, NULL);
    } else {
        daemon_log(LOG_ERR, id, "set aside as %s: %s", damaged,
                   error ? error->message : "not a box's record");
        renameat2(AT_FDCWD, path, AT_FDCWD, damaged, RENAME_NOREPLACE);
    }
}

int boxes_load(Error **error) {
    AUTO_FREE char *folder = folder_of("");
    AUTO_FREE char *store = store_path("");
    AUTO_STRV Strv ids = {0};
    if (dir_make(store, 0700, error) < 0 || dir_list(folder, &ids, error) < 0)
        return -1;
    for (size_t i = 0; i < ids.count; i++)
        load_box(ids.items[i]);
    /* For what a crash left. */
    store_want_sweep();
    trash_resume();
    TABLE_FOREACH (backend, box_backends)
        if ((*backend)->clean)
            (*backend)->clean();
    for (Box *box = box_next(NULL); box; box = box_next(box))
        box_adopt(box);
    return 0;
}

void boxes_report_unloaded(const Progress *progress) {
    AUTO_FREE char *folder = folder_of("");
    AUTO_STRV Strv ids = {0};
    dir_list(folder, &ids, NULL);
    for (size_t i = 0; i < ids.count; i++) {
        AUTO_FREE char *damaged = strf("%s%s/box.json.damaged", folder, ids.items[i]);
        if (file_exists(damaged))
            progress_notice(
                progress,
                "a box's record was damaged and is set aside as %s; its disks are kept. Mend it, rename "
                "it to box.json and run `agentbox daemon stop`, or remove its folder",
                damaged);
    }
    for (size_t i = 0; i < too_new.count; i++)
        progress_notice(progress, "%s was written by a later release of agentbox, and is left alone",
                        too_new.items[i]);
}

/* The boxes themselves keep running. */
void boxes_unload(void) {
    for (Box *box; (box = box_next(NULL));) {
        /* An operation that cannot be cut short must still be able to save the record. */
        box_ref(box)->closing = true;
        task_group_cancel(&box->operation);
        task_group_join(&box->operation);
        box->gone = true;
        box_detach(box);
        box_deactivate(box);
        box->references -= box->stored;
        box_unref(&box);
    }
    strv_clear(&too_new);
}
