/* The time between the daemon's start and its end. */
#pragma once

#include "daemon/base/task.h"

/* A task that runs for as long as the daemon does, until it is cancelled. */
typedef struct DaemonTask {
    void (*run)(void *unused);
    /* Optional: the daemon is about to end, but nothing has been cancelled yet. */
    void (*finish)(void);
} DaemonTask;

#define DAEMON_TASK(id) TABLE_ROW(daemon_tasks, DaemonTask, id)

/* Starts those tasks in group, tells systemd that we are ready, and returns after daemon_quit(). */
void daemon_live(TaskGroup *group);
void daemon_quit(void);
