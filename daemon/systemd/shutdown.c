/* Saves the boxes before the machine, or the user's systemd manager, ends them. There are two chances:
 *
 * logind announces a shutdown and waits for our delay lock, but by default for five seconds only. Then
 * systemd stops units, and stops our service before the boxes' scopes, which are ordered before it. So the
 * work begins at the announcement, and the daemon completes it on its way out. A logout, or a shutdown
 * without logind, has only the second chance; a daemon that is no service may have only the first. */
#include "daemon/box/private.h"
#include "daemon/box/system.h"
#include "daemon/lifetime.h"
#include "daemon/systemd/bus.h"
#include "daemon/systemd/vms.h"
#include "daemon/vm/private.h"

#include <fcntl.h>

#define LOGIND "org.freedesktop.login1"
#define LOGIND_OBJECT "/org/freedesktop/login1"
#define LOGIND_MANAGER LOGIND ".Manager"

enum { LIBVIRT_EXIT_MS = 2000 };

typedef struct Watch {
    sd_bus *bus;
    int lock;
    bool changed, announced;
} Watch;

static Watch watch = {.lock = -1};

static int save(Box *box, UNUSED void *argument, Error **error) {
    if (!box_alive(box))
        return 0;
    /* libvirt may have paused it, and a paused guest can neither flush its disk nor shut down. */
    if (box_is_vm(box))
        vm_recover(box, NULL);
    AUTO_ERROR Error *cause = NULL;
    bool suspended = box->backend->suspend && box_suspend(box, NULL, &cause) == 0;
    if (!suspended && box_stop(box, NULL, error) < 0)
        return -1;
    daemon_log(LOG_INFO, box->id, "%s for the shutdown%s%s", suspended ? "suspended" : "stopped",
               cause ? ": " : "", cause ? cause->message : "");
    return 0;
}

static void save_task(void *argument) {
    AUTO_BOX Box *box = argument;
    AUTO_ERROR Error *error = NULL;
    if (box->state == BOX_BUILDING)
        task_group_cancel(&box->operation);
    if (box_operate(box, NULL, save, NULL, &error) < 0 && !box->gone)
        daemon_log(LOG_ERR, box->id, "cannot save the box for the shutdown: %s", error->message);
}

/* All at once, because the time limits are for all of them together. */
static void save_boxes(void) {
    TaskGroup saving = {0};
    /* A session's libvirt daemon hears the announcement too: it pauses every VM, fails to save those that are
     * transient, as ours are, and exits. Our next call starts another. */
    if (watch.announced)
        session_libvirt_wait(LIBVIRT_EXIT_MS);
    for (Box *box = box_next(NULL); box; box = box_next(box))
        if (!box_throwaway(box))
            task_spawn(&saving, save_task, box_ref(box));
    task_group_join(&saving);
}

static int on_announcement(sd_bus_message *message, UNUSED void *context, UNUSED sd_bus_error *failure) {
    int begins = 0;
    watch.changed = sd_bus_message_read(message, "b", &begins) > 0;
    watch.announced = begins;
    return 0;
}

/* The worker has the bus to itself: the one task that uses it waits meanwhile. */
static int lock_work(void *argument, Error **error) {
    Watch *own = argument;
    AUTO_BUS_ERROR sd_bus_error failure = SD_BUS_ERROR_NULL;
    __attribute__((cleanup(sd_bus_message_unrefp))) sd_bus_message *reply = NULL;
    int lock = -1;
    if (!own->bus && (sd_bus_open_system(&own->bus) < 0 ||
                      sd_bus_match_signal(own->bus, NULL, LOGIND, LOGIND_OBJECT, LOGIND_MANAGER,
                                          "PrepareForShutdown", on_announcement, NULL) < 0))
        return -1;
    if (sd_bus_call_method(own->bus, LOGIND, LOGIND_OBJECT, LOGIND_MANAGER, "Inhibit", &failure, &reply,
                           "ssss", "shutdown", "agentbox", "Saving the boxes", "delay") < 0 ||
        sd_bus_message_read(reply, "h", &lock) < 0)
        return error_set(error, "%s", failure.message ? failure.message : "no lock in its answer");
    fd_close(&own->lock);
    own->lock = fcntl(lock, F_DUPFD_CLOEXEC, 0);
    return 0;
}

static int take_lock(void) {
    AUTO_ERROR Error *error = NULL;
    int status = task_offload(lock_work, &watch, &error);
    if (!error)
        return status;
    /* Without polkit it refuses all but root. The announcement is still a head start. */
    daemon_log(LOG_INFO, NULL, "logind will not delay a shutdown for the boxes: %s", error->message);
    return 0;
}

static void watch_task(UNUSED void *unused) {
    int status = take_lock();
    while (status >= 0 && (status = sd_bus_process(watch.bus, NULL)) >= 0) {
        if (status == 0) {
            status = task_wait_fd(sd_bus_get_fd(watch.bus), POLLIN, -1);
        } else if (watch.changed) {
            watch.changed = false;
            if (watch.announced) {
                save_boxes();
                fd_close(&watch.lock);
            } else {
                status = take_lock(); /* the shutdown was called off */
            }
        }
    }
    watch.bus = sd_bus_close_unref(watch.bus);
    fd_close(&watch.lock);
}

static void finish(void) {
    bool any = false;
    for (Box *box = box_next(NULL); box; box = box_next(box))
        any |= box_alive(box);
    if (any && (watch.announced || bus_managers_stopping()))
        save_boxes();
}

DAEMON_TASK(shutdown_watch) = {.run = watch_task, .finish = finish};
