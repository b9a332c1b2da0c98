/* Suspends a VM that nobody uses. It wakes twice in each idle period, and never polls. */
#include "daemon/box/private.h"

#include "daemon/jobs/jobs.h"
#include "daemon/vm/vm.h"

#include <time.h>

enum { SAMPLE_MS = 60000, BUSY_PERCENT = 10 /* of one core */ };

static int64_t period_ms(const Box *box) {
    return (int64_t)(json_number(box_setting(box, "vm.idleSuspendMinutes"), NULL, 15) * 60000);
}

static bool unused(const Box *box) {
    return !box->holds && now_ms() - box->last_used >= period_ms(box);
}

static int64_t cpu_ms(const Box *box) {
    clockid_t clock;
    struct timespec used = {0};
    pid_t pid = vm_pid(box->id);
    if (pid && clock_getcpuclockid(pid, &clock) == 0)
        clock_gettime(clock, &used);
    return (int64_t)used.tv_sec * 1000 + used.tv_nsec / 1000000;
}

static int suspend_if_unused(Box *box, UNUSED void *argument, Error **error) {
    return box->ready && unused(box) ? box_suspend(box, NULL, error) : 0;
}

static int sleep_until(int64_t moment) {
    do
        if (task_sleep(time_left(moment) + 1) < 0)
            return -1;
    while (now_ms() < moment);
    return 0;
}

static void idle_task(void *argument) {
    Box *box = argument;
    int64_t period = period_ms(box), sample = SMALLER(SAMPLE_MS, period / 2);
    for (int64_t due = now_ms() + period; sleep_until(due - sample) == 0;) {
        int64_t before = cpu_ms(box);
        if (sleep_until(due) < 0)
            return;
        if (!box->holds && box->last_used + period > now_ms()) {
            due = LARGER(box->last_used + period, now_ms() + sample);
            continue;
        }
        if (unused(box) && (cpu_ms(box) - before) * 100 < sample * BUSY_PERCENT && !jobs_running(box) &&
            !task_cancelled())
            box_operate_later(box, suspend_if_unused);
        due = now_ms() + period;
    }
}

static int idle_attach(Box *box, UNUSED Arrival arrival, UNUSED Error **error) {
    /* A box with mounts cannot be saved, and stopping it would end its processes. */
    if (box->backend->suspend && period_ms(box) > 0 && !json_flag(box_disk(box), "shared") &&
        !box_throwaway(box))
        task_spawn(&box->session_tasks, idle_task, box);
    return 0;
}

BOX_SERVICE(idle_service) = {.order = ORDER_LAST, .attach = idle_attach};
