/* The RPC methods of the life cycle. */
#include "daemon/box/private.h"

#include "daemon/build/build.h"

void box_describe(Box *box, Json *status) {
    bool setting_up = box->state == BOX_RUNNING && box->in_up;
    AUTO_JSON Json *common =
        JSON_OBJECT("name", box->name, "project", box->project, "id", box->stored ? box->id : NULL, "state",
                    box_state_name(setting_up ? BOX_STARTING : box->state), "backend",
                    box->backend ? box->backend->name : NULL, "guest", json_str(box_manifest(box), "guest"),
                    "failure", box->failure, "accel", NULL, "sshPort", NULL, "disk", NULL);
    json_merge(status, common);
    if (box->backend && box->backend->status)
        box->backend->status(box, status);
    if (box->backend)
        SERVICES_TELL(status, box, status);
}

static int status_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    if (!box)
        return -1;
    if (!box->stored)
        boxes_report_unloaded(&call->progress);
    bool stale = box_config_stale(box);
    box_describe(box, call->result);
    json_set_bool(call->result, "configStale", stale);
    return 0;
}

RPC_METHOD(status_method) = {"status", BOX_PARAMS, status_run};

static int list_run(Call *call, UNUSED Error **error) {
    size_t count = 0;
    for (Box *box = box_next(NULL); box; box = box_next(box))
        count++;
    AUTO_FREE Box **held = xalloc((count + 1) * sizeof(void *));
    count = 0;
    for (Box *box = box_next(NULL); box; box = box_next(box))
        if (box->stored || box->state != BOX_STOPPED)
            held[count++] = box_ref(box);
    Json *list = json_ensure_array(call->result, "boxes");
    for (size_t i = 0; i < count; i++) {
        Json *status = json_object_new_object();
        box_describe(held[i], status);
        box_measure_disk(held[i], status);
        json_append(list, status);
        box_unref(&held[i]);
    }
    boxes_report_unloaded(&call->progress);
    return 0;
}

RPC_METHOD(list_method) = {"list", "", list_run};

static int operate_and_describe(Box *box, Call *call, BoxOperation operation, Error **error) {
    if (!box || box_operate(box, call, operation, NULL, error) < 0)
        return -1;
    box_describe(box, call->result);
    return 0;
}

static int up_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_OR_NEW, NULL, error);
    if (box && !box->stored)
        boxes_report_unloaded(&call->progress);
    if (box && json_flag(call->params, "approve") && config_approve(box->project, &call->progress, error) < 0)
        return -1;
    return operate_and_describe(box, call, box_up, error);
}

RPC_METHOD(up_method) = {"up", BOX_PARAMS "approve:b", up_run};

static int stop_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    if (box)
        box_interrupt(box, json_flag(call->params, "force"));
    return operate_and_describe(box, call, json_flag(call->params, "force") ? box_kill : box_stop, error);
}

RPC_METHOD(stop_method) = {"stop", BOX_PARAMS "force:b", stop_run};

static int restart(Box *box, UNUSED void *argument, Error **error) {
    return box_stop(box, NULL, error) < 0 ? -1 : box_start(box, NULL, error);
}

static int restart_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_EXISTING, NULL, error);
    if (box)
        box_interrupt(box, false);
    return operate_and_describe(box, call, restart, error);
}

RPC_METHOD(restart_method) = {"restart", BOX_PARAMS, restart_run};

static int suspend_run(Call *call, Error **error) {
    return operate_and_describe(box_for_call(call, BOX_EXISTING, NULL, error), call, box_suspend, error);
}

RPC_METHOD(suspend_method) = {"suspend", BOX_PARAMS, suspend_run};

static int destroy_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_EXISTING, NULL, error);
    return box ? box_destroy(box, call, json_flag(call->params, "force"), error) : -1;
}

RPC_METHOD(destroy_method) = {"destroy", BOX_PARAMS "force:b", destroy_run};
