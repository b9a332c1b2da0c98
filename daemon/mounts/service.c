/* Mounts inside a VM what devices.c gave it. A bubblewrap box is born with its binds. */
#include "daemon/mounts/mounts.h"

#include "daemon/box/exec.h"
#include "daemon/mounts/virtiofsd.h"

/* Runs an operation on the mounts of that type, or with NULL on all that have a device. */
static int call_with_mounts(Box *box, const char *op, const char *type, Error **error) {
    AUTO_JSON Json *request = JSON_OBJECT("op", op);
    Json *list = json_ensure_array(request, "list");
    JSON_FOREACH (item, json_get(box_section(box, MOUNTS_SECTION), "list"))
        if (json_str(item, "tag") && (!type || streq(json_str(item, "type"), type)))
            json_append(list, json_object_get(item));
    return json_count(list) ? link_call(box->link, request, NULL, error) : 0;
}

/* A daemon that ends also deactivates the boxes that it leaves running. */
static void mounts_deactivate(Box *box) {
    if (box->state != BOX_STOPPED)
        return;
    virtiofsd_end_all(box);
    confine_await_end(box);
}

static int mounts_attach(Box *box, Arrival arrival, Error **error) {
    if (arrival != ARRIVED_BOOTED)
        return 0;
    confine_settle(box);
    return call_with_mounts(box, "mount", NULL, error);
}

/* So that a host edit made just before a command is seen by it. */
static int mounts_before_exec(Box *box, UNUSED Exec *exec, Error **error) {
    return call_with_mounts(box, "mount-refresh", "virtiofs", error);
}

int mount_check(Box *box, Json *item, Error **error) {
    AUTO_JSON Json *request = JSON_OBJECT("op", "folder-probe", "user", box_user(box));
    json_merge(request, item);
    return link_call(box->link, request, NULL, error);
}

static void mounts_status(Box *box, Json *status) {
    Json *list = json_get(box_section(box, MOUNTS_SECTION), "list");
    if (box->state == BOX_RUNNING && json_count(list))
        json_set(status, "mounts", json_copy(list));
}

BOX_SERVICE(mounts_service) = {
    .order = ORDER_MOUNTS,
    .deactivate = mounts_deactivate,
    .attach = mounts_attach,
    .before_exec = mounts_before_exec,
    .status = mounts_status,
};
