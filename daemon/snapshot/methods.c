/* Saving, listing, restoring and removing snapshots, and forking. */
#include "daemon/snapshot/snapshot.h"

#include "daemon/base/io.h"
#include "proto/file.h"

#include <time.h>

#define AUTOMATIC_PREFIX "before-restore-"

enum { AUTOMATIC_KEPT = 10 };

static void describe(Json *record, Json *description) {
    char created[sizeof("2000-01-01T00:00:00Z")];
    struct tm time;
    strftime(created, sizeof(created), "%FT%TZ",
             gmtime_r(&(time_t){json_int(record, "createdMs", 0) / 1000}, &time));
    json_share(description, record, "name");
    json_set_str(description, "created", json_get(record, "disk") ? created : NULL);
    json_set_bool(description, "memory", json_get(record, "disk.memory"));
    json_set_bool(description, "automatic", json_flag(record, "automatic"));
}

static void explain_missing_memory(Box *box, Json *record) {
    if (box_alive(box) && !json_get(record, "disk.memory"))
        progress_notice(&box->progress, "this holds the box's files but not its processes: %s",
                        json_flag(record, "disk.shared") ? "QEMU cannot save the memory of a box with mounts"
                                                         : "only a VM's memory can be saved");
}

static int save(Box *box, void *argument, Error **error) {
    Call *call = argument;
    AUTO_JSON Json *record = NULL;
    box_reconcile(box, NULL, NULL);
    AUTO_FREE char *folder = snapshot_take(box, json_str(call->params, "name"), false, &record, error);
    if (!folder)
        return -1;
    explain_missing_memory(box, record);
    describe(record, call->result);
    return 0;
}

/* The new snapshot's name. Older automatic ones make way, but never the one that is being restored. */
static char *keep_present_state(Box *box, const char *restored, Error **error) {
    AUTO_JSON Json *records = snapshots_load(box);
    AUTO_STRV Strv automatic = {0};
    long last = 0;
    JSON_FOREACH (record, records) {
        const char *name = json_str(record, "name"), *number = str_after(name, AUTOMATIC_PREFIX);
        last = LARGER(last, number ? strtol(number, NULL, 10) % 1000000000 : 0);
        if (json_flag(record, "automatic") && !streq(name, restored))
            strv_add(&automatic, name);
    }
    AUTO_FREE char *name = strf(AUTOMATIC_PREFIX "%ld", last + 1);
    AUTO_FREE char *folder = snapshot_take(box, name, true, NULL, error);
    for (size_t i = 0; folder && i + AUTOMATIC_KEPT <= automatic.count; i++)
        snapshot_remove(box, automatic.items[i], NULL);
    return folder ? TAKE(name) : NULL;
}

static int restore(Box *box, void *argument, Error **error) {
    Call *call = argument;
    const char *name = json_str(call->params, "name");
    AUTO_JSON Json *record = snapshot_load(box, name, error);
    AUTO_FREE char *folder = snapshot_folder(box, name);
    if (!record)
        return -1;
    bool was_on = box_alive(box) || box_has_memory(box);
    /* No service is asked anything, so that a wrecked guest cannot keep itself from being restored. And what
     * the guest is told after the snapshot below would be lost. */
    box_detach(box);
    progress_step(&box->progress, "Saving the present state");
    AUTO_FREE char *replaced = keep_present_state(box, name, error);
    if (!replaced) {
        box_reconcile(box, NULL, NULL);
        return error_prefix(error, "nothing was restored, because the present state could not be saved");
    }
    task_shield();
    int status = box_kill(box, NULL, error) < 0 ? -1 : snapshot_apply(box, record, folder, error);
    task_unshield();
    if (status < 0)
        return error_prefix(error, "the state before this is in the snapshot %s", replaced);
    json_set_str(call->result, "replaced", replaced);
    describe(record, call->result);
    return was_on || box_has_memory(box) ? box_start(box, NULL, error) : 0;
}

static int remove_one(Box *box, void *argument, Error **error) {
    const char *name = json_str(((Call *)argument)->params, "name");
    AUTO_FREE char *folder = snapshot_folder(box, name);
    if (box_check_name("snapshot", name, error) < 0)
        return -1;
    return file_exists(folder) ? snapshot_remove(box, name, error)
                               : error_kind(error, "no-snapshot", "the box has no snapshot \"%s\"", name);
}

static int operate(Call *call, BoxOperation operation, Error **error) {
    Box *box = box_for_call(call, BOX_EXISTING, NULL, error);
    return box ? box_operate(box, call, operation, call, error) : -1;
}

static int save_run(Call *call, Error **error) {
    return operate(call, save, error);
}

static int restore_run(Call *call, Error **error) {
    return operate(call, restore, error);
}

static int remove_run(Call *call, Error **error) {
    return operate(call, remove_one, error);
}

static int list_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_EXISTING, NULL, error);
    if (!box)
        return -1;
    AUTO_JSON Json *records = snapshots_load(box);
    Json *list = json_ensure_array(call->result, "snapshots");
    JSON_FOREACH (record, records) {
        Json *description = json_object_new_object();
        describe(record, description);
        json_append(list, description);
    }
    return 0;
}

RPC_METHOD(save_method) = {"snapshot.save", BOX_PARAMS "name:s!", save_run};
RPC_METHOD(restore_method) = {"snapshot.restore", BOX_PARAMS "name:s!", restore_run};
RPC_METHOD(remove_method) = {"snapshot.rm", BOX_PARAMS "name:s!", remove_run};
RPC_METHOD(list_method) = {"snapshot.list", BOX_PARAMS, list_run};

typedef struct Fork {
    Box *parent;
    const char *snapshot; /* NULL: the parent as it is now */
    Box *child;
    Call *call;
} Fork;

static int copy_parent(Box *parent, void *argument, Error **error) {
    Fork *fork = argument;
    Box *child = fork->child;
    box_reconcile(parent, NULL, NULL);
    AUTO_JSON Json *record = fork->snapshot ? snapshot_load(parent, fork->snapshot, error) : NULL;
    AUTO_FREE char *folder = fork->snapshot ? snapshot_folder(parent, fork->snapshot)
                                            : snapshot_take(parent, NULL, false, &record, error);
    if (!record)
        return -1;
    if (!fork->snapshot) {
        explain_missing_memory(parent, record);
        json_set_bool(json_get(record, "disk"), "once", true);
    }
    /* The network's policy and the secrets pass on; ports do not. */
    static const char *const inherited[] = {"net", "secrets"};
    for (size_t i = 0; i < COUNT(inherited); i++) {
        AUTO_JSON Json *section = json_copy(box_section(parent, inherited[i]));
        json_merge(box_section(child, inherited[i]), section);
    }
    json_set(child->record, "config", json_copy(json_get(parent->record, "config")));
    child->backend = parent->backend;
    int status = snapshot_apply(child, record, folder, error);
    if (!fork->snapshot)
        io_remove(folder, NULL);
    return status;
}

/* An operation of the child's, so that nothing else starts it before it has its disk. */
static int become_fork(Box *child, void *argument, Error **error) {
    Fork *fork = argument;
    list_remove(&fork->call->watching);
    int status = box_operate(fork->parent, fork->call, copy_parent, fork, error);
    list_append(&child->watchers, &fork->call->watching);
    if (status < 0 && !child->stored)
        box_forget(child, NULL);
    return status < 0 ? -1 : box_start(child, NULL, error);
}

static int fork_run(Call *call, Error **error) {
    const char *name = json_str(call->params, "name");
    Box *parent = box_for_call(call, BOX_EXISTING, NULL, error);
    if (!parent)
        return -1;
    if (box_find(parent->project, name))
        return error_kind(error, "exists", "the project has a box \"%s\" already", name);
    AUTO_BOX Box *child = box_new(parent->project, name, false, error);
    Fork fork = {parent, json_str(call->params, "snapshot"), child, call};
    if (!child || box_operate(child, call, become_fork, &fork, error) < 0)
        return -1;
    box_describe(child, call->result);
    return 0;
}

RPC_METHOD(fork_method) = {"fork", BOX_PARAMS "name:s! snapshot:s", fork_run};
