/* The state machine. Every function here but box_adopt() and box_destroy() runs inside an operation. */
#include "daemon/box/private.h"

#include "daemon/base/paths.h"
#include "daemon/box/store.h"
#include "daemon/box/system.h"
#include "proto/file.h"
#include "proto/text.h"

#include <errno.h>
#include <unistd.h>

enum {
    BOOT_TIMEOUT_MS = 300000,
    HELPER_TIMEOUT_MS = 30000,
    STOP_TIMEOUT_MS = 60000,
    ASK_TIMEOUT_MS = 10000,
};

bool box_alive(const Box *box) {
    return link_connected(box->link) || link_fault(box->link);
}

void box_set_failed(Box *box, const char *cause) {
    char *safe = text_safe_lines(cause);
    free(box->failure);
    box->failure = safe;
    box->state = BOX_FAILED;
}

/* A file that tells the next daemon that the guest was asked to power off, although its helper may still
 * answer. */
static char *leaving_mark(const Box *box) {
    return strf("%s/%s.leaving", paths.run, box->id);
}

/* Ends whatever is left of the running box. */
static int power_down(Box *box, Error **error) {
    task_shield();
    box->ready = false;
    int status = box->backend ? box->backend->kill(box, error) : 0;
    if (status == 0) {
        AUTO_FREE char *mark = leaving_mark(box);
        unlink(mark);
        link_disconnect(box->link);
        box_detach(box);
        box->state = box_has_memory(box) ? BOX_SUSPENDED : BOX_STOPPED;
        if (box->state == BOX_STOPPED)
            box_deactivate(box);
        free(TAKE(box->failure));
    }
    task_unshield();
    return status;
}

static bool ask_to_power_off(Box *box) {
    AUTO_JSON Json *request = JSON_OBJECT("op", "poweroff");
    AUTO_ERROR Error *error = NULL;
    /* The helper may be gone before it can answer. */
    return link_wait(box->link, true, ASK_TIMEOUT_MS) == 0 &&
           (link_call(box->link, request, &(Exchange){.timeout_ms = ASK_TIMEOUT_MS}, &error) == 0 ||
            streq(error->kind, "disconnected"));
}

/* Asks the guest to power off, and waits up to the deadline. */
static bool shut_down(Box *box) {
    AUTO_FREE char *mark = leaving_mark(box);
    bool asked_before = file_exists(mark);
    file_write(mark, "", 0, 0600, NULL);
    if (!ask_to_power_off(box) && !asked_before)
        return !box_alive(box);
    return link_wait(box->link, false, STOP_TIMEOUT_MS) == 0 && !box_alive(box);
}

static int await_helper(Box *box, int timeout_ms, Error **error) {
    if (link_wait(box->link, true, timeout_ms) == 0)
        return 0;
    if (errno == ECANCELED)
        return error_kind(error, "cancelled", "the box was stopped");
    if (link_fault(box->link))
        return error_set(error, "%s; `agentbox restart` starts a new one", link_fault(box->link));
    return link_connected(box->link)
               ? error_set(error, "the helper in the box did not answer within %d s", timeout_ms / 1000)
               : error_set(error, "the box ended before its helper answered");
}

static int connect_link(Box *box, int stream, Error **error) {
    return link_connect(box->link, stream, box->backend->open_bulk ? box->backend->open_bulk(box) : -1,
                        error);
}

static int launch(Box *box, Error **error) {
    if (dir_make(box->folder, 0700, error) < 0 || box_activate(box, error) < 0)
        return -1;
    AUTO_FREE char *mark = leaving_mark(box);
    unlink(mark);
    if (!box_has_memory(box)) {
        AUTO_FREE char *system = box_system_key(box);
        json_set_str(box_disk(box), "system", system);
        json_set_str(box->record, "arrival", "booted");
    }
    if (box->backend->prepare(box, error) < 0)
        return -1;
    json_set_str(box_disk(box), "guest", json_str(box_manifest(box), "guest"));
    box->warm = box_has_memory(box);
    int stream = box_save(box, error) < 0 ? -1 : box->backend->start(box, error);
    if (stream < 0 || connect_link(box, stream, error) < 0)
        return -1;
    if (await_helper(box, box->warm ? HELPER_TIMEOUT_MS : BOOT_TIMEOUT_MS, error) == 0)
        return 0;
    AUTO_ERROR Error *cause = TAKE(*error);
    if (box->warm && !streq(cause->kind, "cancelled") && box->backend->drop_template(box))
        return error_kind(error, "memory", "%s", cause->message);
    AUTO_BUF Buf explanation = {0};
    if (box->backend->explain && !task_cancelled())
        box->backend->explain(box, &explanation);
    return error_kind(error, cause->kind, "%s%s%s", cause->message, explanation.length ? ":\n" : "",
                      buf_text(&explanation));
}

static int boot(Box *box, Error **error) {
    AUTO_ERROR Error *cause = NULL;
    box->state = BOX_STARTING;
    box->owes_up = true;
    int status = launch(box, &cause);
    if (status < 0 && streq(cause->kind, "memory")) {
        progress_notice(&box->progress, "booting from the disk, because the saved memory no longer loads: %s",
                        cause->message);
        error_clear(&cause);
        status = launch(box, &cause);
    }
    if (status == 0 && !box->warm && box->backend->booted)
        box->backend->booted(box);
    if (status == 0 && box_attach(box, &cause) == 0)
        return 0;

    bool cancelled = task_cancelled();
    task_shield();
    if (link_session(box->link))
        shut_down(box);
    power_down(box, NULL);
    task_unshield();
    if (!cancelled) {
        progress_log(&box->progress, "%s", cause->message);
        if (!box_has_memory(box))
            box_set_failed(box, cause->message);
    }
    return error_move(error, &cause);
}

/* Programs in saved memory run from the first moment, so only force may cut this short. */
static int wake(Box *box, Error **error) {
    task_shield();
    box->needs_force++;
    int status = boot(box, error);
    box->needs_force--;
    task_unshield();
    return status;
}

int box_reconcile(Box *box, UNUSED void *argument, Error **error) {
    box->checking = false;
    if (box->ready || (box->state != BOX_RUNNING && !box_alive(box)))
        return 0;
    box_detach(box);
    AUTO_ERROR Error *cause = NULL;
    if (box_alive(box) && box_activate(box, &cause) == 0 &&
        await_helper(box, HELPER_TIMEOUT_MS, &cause) == 0 && box_attach(box, &cause) == 0)
        return 0;
    if (!box_alive(box))
        return power_down(box, error);
    if (!task_cancelled())
        box_set_failed(box, cause->message);
    return error_move(error, &cause);
}

/* With its record gone, the box's disks are too: the state folder was deleted under us. */
static int start_afresh_if_deleted(Box *box, Error **error) {
    AUTO_FREE char *record = box_path(box, "box.json");
    if (!box->stored || access(record, F_OK) == 0 || errno != ENOENT)
        return 0;
    progress_notice(&box->progress, "the box's files were deleted, so it is made anew");
    json_object_object_del(box->record, "disk");
    if (power_down(box, error) < 0)
        return -1;
    box_reset_services(box);
    json_object_object_del(box->record, "config");
    return 0;
}

/* Starts the box with the config that it has. */
static int make_ready(Box *box, Error **error) {
    if (box_reconcile(box, NULL, error) < 0)
        return -1;
    if (box->ready)
        return 0;
    Json *built = NULL;
    if (start_afresh_if_deleted(box, error) < 0 ||
        (!box_manifest(box) && (box_build(box, &built, error) < 0 || box_configure(box, built, error) < 0)))
        return -1;
    if (!box->backend)
        return error_set(error, "this release does not know the box's backend");
    return box_has_memory(box) ? wake(box, error) : boot(box, error);
}

/* Commands wait for this. After a failure they run all the same, so that the cause can be looked into. */
static int bring_up(Box *box, Error **error) {
    box->owes_up = box->in_up = true;
    box->up_failed = SERVICES_TRY(up, box, error) < 0;
    box->in_up = false;
    box->owes_up = task_cancelled();
    return box->up_failed ? -1 : 0;
}

int box_start(Box *box, UNUSED void *argument, Error **error) {
    return make_ready(box, error) < 0 ? -1 : box->owes_up ? bring_up(box, error) : 0;
}

static int apply_config(Box *box, Error **error) {
    AUTO_JSON Json *built = NULL;
    if (box_build(box, &built, error) < 0)
        return -1;
    if (!built)
        return 0;
    Json *manifest = json_get(built, "manifest");
    if (box_check_manifest(box, manifest, error) < 0)
        return -1;
    if ((box_alive(box) || box_has_memory(box)) && !json_object_equal(manifest, box_manifest(box))) {
        progress_notice(&box->progress, "the config has changed, so the box restarts");
        if (box_stop(box, NULL, error) < 0)
            return -1;
    }
    return box_configure(box, TAKE(built), error);
}

int box_up(Box *box, UNUSED void *argument, Error **error) {
    if (start_afresh_if_deleted(box, error) < 0 || apply_config(box, error) < 0 || make_ready(box, error) < 0)
        return -1;
    return bring_up(box, error);
}

int box_kill(Box *box, UNUSED void *argument, Error **error) {
    bool had_memory = box_has_memory(box);
    json_object_object_del(box_disk(box), "memory");
    if (had_memory)
        store_want_sweep();
    return had_memory && box_save(box, error) < 0 ? -1 : power_down(box, error);
}

int box_stop(Box *box, UNUSED void *argument, Error **error) {
    task_shield();
    box->needs_force++;
    /* Programs that sleep in saved memory get their chance to finish, too. */
    if (box_has_memory(box))
        boot(box, NULL);
    if (box_alive(box)) {
        progress_step(&box->progress, "Shutting down");
        if (box->ready)
            SERVICES_TELL_BACKWARDS(before_stop, box);
        box->ready = false;
        if (!shut_down(box))
            progress_notice(&box->progress, "the box did not shut down in time, and was switched off");
    }
    box->needs_force--;
    int status = power_down(box, error);
    task_unshield();
    return status;
}

void box_interrupt(Box *box, bool force) {
    task_group_cancel(&box->operation);
    /* To a wake-up or a shutdown that is under way, this looks like the end of the box. */
    if (force && box->needs_force)
        link_disconnect(box->link);
}

int box_suspend(Box *box, UNUSED void *argument, Error **error) {
    if (box_reconcile(box, NULL, error) < 0)
        return -1;
    if (!box->ready)
        return box->state == BOX_SUSPENDED ? 0 : error_kind(error, "stopped", "the box is not running");
    if (!box->backend->suspend)
        return error_set(error, "a %s box has no memory of its own to save; `agentbox stop` ends it",
                         box->backend->name);
    task_shield();
    progress_step(&box->progress, "Suspending");
    box->ready = false;
    SERVICES_TELL_BACKWARDS(before_stop, box);
    int status = box->backend->suspend(box, error);
    if (status == 0)
        status = power_down(box, error);
    else
        box->ready = box->attached_session && box->attached_session == link_session(box->link);
    task_unshield();
    return status;
}

static int destroy(Box *box, void *force, Error **error) {
    bool worth_asking = false;
    for (const BoxService **service = services(); *service && !*(bool *)force && box->backend; service++)
        worth_asking |= (*service)->may_hold_work && (*service)->may_hold_work(box);
    if (worth_asking && make_ready(box, error) < 0)
        return error_prefix(error,
                            "cannot check the box for unsaved work (`agentbox destroy --force` skips that)");
    if (!*(bool *)force && box->ready && SERVICES_TRY(check_destroy, box, error) < 0)
        return -1;
    task_shield();
    json_object_object_del(box_disk(box), "memory");
    int status = power_down(box, error) < 0 ? -1 : box_forget(box, error);
    task_unshield();
    return status;
}

int box_destroy(Box *box, Call *call, bool force, Error **error) {
    if (force || box->state == BOX_BUILDING)
        box_interrupt(box, force);
    return box_operate(box, call, destroy, &force, error);
}

static int take_over(Box *box, UNUSED void *argument, Error **error) {
    AUTO_FREE char *mark = leaving_mark(box);
    if (file_exists(mark) && box_alive(box))
        return box_stop(box, NULL, error);
    return box->state == BOX_SUSPENDED ? box_activate(box, error) : box_reconcile(box, NULL, error);
}

void box_adopt(Box *box) {
    box->owes_up = true; /* the last daemon may have ended in the middle of a hook */
    int stream = box->backend ? box->backend->reconnect(box) : -1;
    if (stream >= 0 && connect_link(box, stream, NULL) == 0)
        box->state = BOX_RUNNING;
    else if (box_has_memory(box))
        box->state = BOX_SUSPENDED;
    if (box->state != BOX_STOPPED)
        box_operate_later(box, take_over);
}
