/* When the host's disk is full, QEMU pauses the VM rather than fail the guest's writes, so nothing is lost.
 * This tells the user, and lets the VM try again for as long as somebody is waiting for it. */
#include "daemon/vm/private.h"

#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "daemon/box/private.h"
#include "daemon/box/system.h"

#include <sys/statvfs.h>

enum { RETRY_MS = 5000, LOW_SPACE = 32 * MIB };

static int try_again(Box *box, UNUSED void *argument, Error **error) {
    return box->ready ? vm_recover(box, error) : 0;
}

static void stall_task(void *argument) {
    Box *box = argument;
    while ((box->holds || waitq_wait(&box->held, -1) == 0) && task_sleep(RETRY_MS) == 0)
        if (box->holds && !box->lock.held)
            box_operate_later(box, try_again);
}

static int stall_attach(Box *box, UNUSED Arrival arrival, UNUSED Error **error) {
    if (box_is_vm(box))
        task_spawn(&box->session_tasks, stall_task, box);
    return 0;
}

/* This also starts libvirt again if it has died, and only libvirt ends QEMU after a power-off. */
static void stall_before_stop(Box *box) {
    if (box_is_vm(box))
        vm_recover(box, NULL);
}

bool host_disk_is_full(void) {
    struct statvfs space;
    return statvfs(paths.state, &space) == 0 && space.f_bavail * space.f_frsize < LOW_SPACE;
}

static int warn_of_full_disk(Box *box, Exec *exec, UNUSED Error **error) {
    if (box_is_vm(box) && host_disk_is_full())
        progress_notice(&exec->call->progress,
                        "the disk that holds %s is full; the box waits whenever it needs space", paths.state);
    return 0;
}

BOX_SERVICE(stall_service) = {.order = ORDER_LAST,
                              .attach = stall_attach,
                              .before_stop = stall_before_stop,
                              .before_exec = warn_of_full_disk};
