/* Tasks: coroutines on the libuv loop, so that a long operation reads from top to bottom.
 *
 * All tasks run on the loop thread and switch only where they wait, so state needs no locks; but anything may
 * have changed after a wait. Work that would block goes to task_offload(). A wait returns 0, or -1 with errno
 * set to ETIMEDOUT or ECANCELED. A time-out of -1 means none. */
#pragma once

#include "proto/error.h"

#include <poll.h>

/* A zeroed WaitQueue, TaskGroup or TaskLock is ready for use. */
typedef struct WaitQueue {
    List waiters;
} WaitQueue;

typedef struct TaskGroup {
    List tasks;
    WaitQueue emptied;
} TaskGroup;

typedef struct TaskLock {
    bool held;
    WaitQueue released;
} TaskLock;

/* Runs body as the first task, and returns when all tasks have ended. */
void task_main(void (*body)(void *argument), void *argument);
/* body starts once the caller waits, even if it is cancelled before. group may be NULL; it must outlive its
 * tasks. */
void task_spawn(TaskGroup *group, void (*body)(void *argument), void *argument);

/* Makes every present and later wait of these tasks fail with ECANCELED. */
void task_group_cancel(TaskGroup *group);
void task_cancel_others(void);
/* Waits until the group is empty. Cancelling the caller does not cut this short. */
void task_group_join(TaskGroup *group);
/* For a task that is about to free the object that holds its group. */
void task_leave_group(void);
bool task_group_busy(const TaskGroup *group);
bool task_cancelled(void);
/* Between these two, the task's waits ignore cancellation: for clean-up and for steps that must not be torn.
 */
void task_shield(void);
void task_unshield(void);

int task_sleep(int milliseconds);
/* For a loop that may never have to wait: lets the others run once this task has had a long turn. */
int task_share(void);
/* events is POLLIN, POLLOUT or POLLRDHUP. On a worker thread this is a plain poll(). */
int task_wait_fd(int fd, short events, int timeout_ms);
/* Check your condition again after waking. */
int waitq_wait(WaitQueue *queue, int timeout_ms);
void waitq_wake(WaitQueue *queue); /* all waiters; callable from libuv and mux callbacks too */
int task_lock(TaskLock *lock, Error **error);
void task_unlock(TaskLock *lock);

/* Runs work on a thread of its own and returns its result. It is never cancelled, and must touch only
 * argument. */
int task_offload(int (*work)(void *argument, Error **error), void *argument, Error **error);
/* The milliseconds left until a now_ms() deadline, never negative; -1 for a deadline of -1. */
int time_left(int64_t deadline);
int64_t deadline_in(int timeout_ms);
