/* Ends the throw-away boxes that an earlier daemon left, as their calls would have. */
#include "daemon/lifetime.h"
#include "daemon/run/work.h"

static void finish_task(void *argument) {
    AUTO_BOX Box *box = argument;
    AUTO_ERROR Error *error = NULL;
    if (work_finish(box, NULL, &error) < 0)
        daemon_log(LOG_WARNING, box->id, "%s", error->message);
}

/* It runs before any request is read, so no such box is in use. */
static void orphans_task(UNUSED void *unused) {
    TaskGroup finishing = {0};
    for (Box *box = box_next(NULL); box; box = box_next(box))
        if (box_throwaway(box))
            task_spawn(&finishing, finish_task, box_ref(box));
    task_group_join(&finishing);
}

DAEMON_TASK(orphans) = {.run = orphans_task};
