/* Sets the guests' clocks when the host's jumps, as it does on waking from sleep: a VM's clock stands still
 * meanwhile. The kernel reports both events on a timer that never expires, so this needs no logind and no
 * polling. */
#include "daemon/box/system.h"
#include "daemon/lifetime.h"

#include <errno.h>
#include <sys/timerfd.h>
#include <unistd.h>

static void clock_task(UNUSED void *unused) {
    static const struct itimerspec never = {.it_value.tv_sec = INT64_MAX};
    AUTO_CLOSE int timer = timerfd_create(CLOCK_REALTIME, TFD_CLOEXEC | TFD_NONBLOCK);
    if (timer < 0 || timerfd_settime(timer, TFD_TIMER_ABSTIME | TFD_TIMER_CANCEL_ON_SET, &never, NULL) < 0) {
        daemon_log(LOG_WARNING, NULL, "cannot watch the host's clock: %s", strerror(errno));
        return;
    }
    while (task_wait_fd(timer, POLLIN, -1) == 0) {
        /* The read acknowledges the jump, and leaves the timer waiting for the next. */
        if (read(timer, &(uint64_t){0}, sizeof(uint64_t)) < 0 && errno != ECANCELED)
            continue;
        for (Box *box = box_next(NULL); box; box = box_next(box))
            if (box_is_vm(box) && box->attached_session && link_session(box->link))
                box_set_clock(box);
    }
}

DAEMON_TASK(clock_watch) = {.run = clock_task};
