/* One operation at a time on each box. It runs as a task of its own, so a client that gives up tears nothing.
 */
#include "daemon/box/private.h"

#include "daemon/box/store.h"

enum { SILENT_WAIT_MS = 2000 };

typedef struct Running {
    Box *box;
    BoxOperation operation;
    void *argument;
    int status;
    Error *error;
    bool done, abandoned;
    WaitQueue finished;
} Running;

static void running_free(Running *running) {
    error_clear(&running->error);
    box_unref(&running->box);
    free(running);
}

static void operation_task(void *argument) {
    Running *running = argument;
    Box *box = running->box;
    store_enter();
    running->status = running->operation(box, running->argument, &running->error);
    task_leave_group();
    task_unlock(&box->lock);
    /* Freeing a file of saved memory takes a while, and a box that runs can be used meanwhile. */
    bool answer_first = box->ready;
    if (!answer_first)
        store_leave();
    running->done = true;
    waitq_wake(&running->finished);
    if (running->abandoned)
        running_free(running);
    if (answer_first)
        store_leave();
}

static int take_turn(Box *box, Call *call, Error **error) {
    if (call && box->lock.held && waitq_wait(&box->lock.released, SILENT_WAIT_MS) < 0 && box->lock.held)
        progress_step(&call->progress, "Waiting for what the box is doing (`agentbox stop` interrupts it)");
    if (task_lock(&box->lock, error) < 0)
        return -1;
    if (!box->gone && !box->closing)
        return 0;
    task_unlock(&box->lock);
    return box->closing ? error_kind(error, "cancelled", "the daemon is ending")
                        : error_kind(error, "no-box", "the box was destroyed");
}

int box_operate(Box *box, Call *call, BoxOperation operation, void *argument, Error **error) {
    if (call)
        list_append(&box->watchers, &call->watching);
    int status = take_turn(box, call, error);
    if (status == 0) {
        Running *running = xalloc(sizeof(Running));
        *running = (Running){.box = box_ref(box), .operation = operation, .argument = argument};
        task_spawn(&box->operation, operation_task, running);
        /* An argument lives on the caller's stack, so then the caller must stay. */
        if (argument)
            task_shield();
        while (!running->done && waitq_wait(&running->finished, -1) == 0)
            ;
        if (argument)
            task_unshield();
        running->abandoned = !running->done;
        status = running->abandoned    ? error_kind(error, "cancelled", "cancelled")
                 : running->status < 0 ? error_move(error, &running->error)
                                       : 0;
        if (!running->abandoned)
            running_free(running);
    }
    if (call)
        list_remove(&call->watching);
    return status;
}

static void later_task(void *argument) {
    Running *later = argument;
    if (box_operate(later->box, NULL, later->operation, NULL, &later->error) < 0 && !later->box->gone &&
        !streq(later->error->kind, "cancelled"))
        daemon_log(LOG_WARNING, later->box->id, "%s", later->error->message);
    running_free(later);
}

void box_operate_later(Box *box, BoxOperation operation) {
    Running *later = xalloc(sizeof(Running));
    *later = (Running){.box = box_ref(box), .operation = operation};
    task_spawn(NULL, later_task, later);
}

int box_ready(Box *box, Call *call, Error **error) {
    box->last_used = now_ms();
    return box->ready && !box->owes_up ? 0 : box_operate(box, call, box_start, NULL, error);
}

static int start_unless_stopped(Box *box, UNUSED void *argument, Error **error) {
    return box_alive(box) || box_has_memory(box) ? box_start(box, NULL, error)
                                                 : error_kind(error, "stopped", "the box is not running");
}

int box_wake(Box *box, Error **error) {
    return box->ready ? 0 : box_operate(box, NULL, start_unless_stopped, NULL, error);
}

Call *box_caller(Box *box) {
    LIST_FOREACH (node, &box->watchers)
        if (CONTAINER(node, Call, watching)->connection)
            return CONTAINER(node, Call, watching);
    return NULL;
}

void box_hold(Box *box) {
    box->holds++;
    waitq_wake(&box->held);
}

void box_unhold(Box *box) {
    box->holds--;
    box->last_used = now_ms();
}
