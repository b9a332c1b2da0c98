/* Saving, listing, restoring and removing snapshots. */
#include "daemon/snapshot/snapshot.h"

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

static int save(Box *box, void *argument, Error **error) {
    Call *call = argument;
    AUTO_JSON Json *record = NULL;
    box_reconcile(box, NULL, NULL);
    AUTO_FREE char *folder = snapshot_take(box, json_str(call->params, "name"), false, &record, error);
    if (!folder)
        return -1;
    snapshot_explain_missing_memory(box, record);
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

/* No service is asked anything, so that a wrecked guest cannot keep itself from being restored. */
static int leave_present_state(Box *box, void *argument, Error **error) {
    Call *call = argument;
    box_detach(box);
    json_set(call->result, "replaced", NULL);
    if (!json_flag(call->params, "force")) {
        progress_step(&box->progress, "Saving the present state");
        AUTO_FREE char *replaced = keep_present_state(box, json_str(call->params, "name"), error);
        if (!replaced) {
            box_reconcile(box, NULL, NULL);
            return error_prefix(error, "nothing was restored, because the present state could not be saved "
                                       "(`--force` gives it up)");
        }
        json_set_str(call->result, "replaced", replaced);
    }
    json_set_bool(box_section(box, "snapshots"), "restored", true);
    return box_kill(box, NULL, error);
}

static int restore(Box *box, void *argument, Error **error) {
    Call *call = argument;
    const char *name = json_str(call->params, "name");
    AUTO_JSON Json *record = snapshot_load(box, name, error);
    AUTO_FREE char *folder = snapshot_folder(box, name);
    if (!record)
        return -1;
    bool was_on = box_alive(box) || box_has_memory(box);
    if (snapshot_apply(box, record, folder, leave_present_state, call, error) < 0) {
        const char *replaced = json_str(call->result, "replaced");
        return replaced ? error_prefix(error, "the state before this is in the snapshot %s", replaced) : -1;
    }
    describe(record, call->result);
    return was_on || box_has_memory(box) ? box_start(box, NULL, error) : 0;
}

/* Until a restore, every snapshot is an ancestor of the present state. After one, a snapshot may be all that
 * is left of some work. */
static bool may_hold_work(Box *box) {
    AUTO_JSON Json *records =
        json_flag(box->record, "sections.snapshots.restored") ? snapshots_load(box) : NULL;
    return json_count(records);
}

static int check_destroy(Box *box, Error **error) {
    if (!may_hold_work(box))
        return 0;
    return error_kind(
        error, "unsaved",
        "the box was restored, so its snapshots may hold work that exists nowhere else. `agentbox "
        "snapshot list` names them; remove them, or use `agentbox destroy --force`");
}

BOX_SERVICE(snapshot_service) = {
    .order = ORDER_LAST, .may_hold_work = may_hold_work, .check_destroy = check_destroy};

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
RPC_METHOD(restore_method) = {"snapshot.restore", BOX_PARAMS "name:s! force:b", restore_run};
RPC_METHOD(remove_method) = {"snapshot.rm", BOX_PARAMS "name:s!", remove_run};
RPC_METHOD(list_method) = {"snapshot.list", BOX_PARAMS, list_run};
