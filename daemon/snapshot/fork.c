/* The method "fork". */
#include "daemon/snapshot/snapshot.h"

#include "daemon/base/trash.h"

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
        snapshot_explain_missing_memory(parent, record);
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
    int status = snapshot_apply(child, record, folder, NULL, NULL, error);
    if (!fork->snapshot)
        trash_put(folder, NULL);
    return status;
}

/* An operation of the child's, so that nothing else starts it before it has its disk. */
static int become_fork(Box *child, void *argument, Error **error) {
    Fork *fork = argument;
    child->state = BOX_STARTING;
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
