#include "daemon/base/task.h"

#include <errno.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>
#include <uv.h>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#elif defined(__SANITIZE_THREAD__)
#include <sanitizer/tsan_interface.h>
#endif

enum { STACK_SIZE = 512 * KIB, GUARD_SIZE = 64 * KIB, SPARE_STACKS = 8, BURST = 64, TURN_MS = 2 };

/* A stack that can be switched to, with what the sanitizers need to follow the switch. */
typedef struct Fiber {
    ucontext_t context;
    const void *stack;
    size_t stack_size;
    void *sanitizer;
} Fiber;

typedef struct Task {
    Fiber fiber;
    void (*body)(void *);
    void *argument;
    TaskGroup *group;
    List in_group, in_all, in_queue; /* in_queue: in `runnable` or in a WaitQueue */
    uv_timer_t timer;
    bool waiting, cancelled, finished;
    unsigned shields;
    int wake_reason;
} Task;

static Fiber loop_fiber;
static uv_idle_t scheduler;
static List runnable, all_tasks;
static void *spare_stacks[SPARE_STACKS];
static int64_t turn_began;
static size_t spare_count, task_count, most_tasks;
static _Thread_local Task *current;

static void switch_to(Fiber *from, Fiber *to, UNUSED bool for_good) {
    volatile bool resumed = false;
#if defined(__SANITIZE_ADDRESS__)
    __sanitizer_start_switch_fiber(for_good ? NULL : &from->sanitizer, to->stack, to->stack_size);
#elif defined(__SANITIZE_THREAD__)
    __tsan_switch_to_fiber(to->sanitizer, 0);
#endif
    /* Not swapcontext(): AddressSanitizer intercepts that, and forgets the stack's red zones. */
    getcontext(&from->context);
    if (!resumed) {
        resumed = true;
        setcontext(&to->context);
    }
#if defined(__SANITIZE_ADDRESS__)
    __sanitizer_finish_switch_fiber(from->sanitizer, NULL, NULL);
#endif
}

static void task_entry(void) {
#if defined(__SANITIZE_ADDRESS__)
    __sanitizer_finish_switch_fiber(NULL, &loop_fiber.stack, &loop_fiber.stack_size);
#endif
    current->body(current->argument);
    task_leave_group();
    current->finished = true;
    switch_to(&current->fiber, &loop_fiber, true);
}

static void free_handle_owner(uv_handle_t *handle) {
    free(handle->data);
}

static void task_release(Task *task) {
    list_remove(&task->in_all);
    void *stack = (void *)task->fiber.stack;
#if defined(__SANITIZE_ADDRESS__)
    ASAN_UNPOISON_MEMORY_REGION(stack, STACK_SIZE);
#elif defined(__SANITIZE_THREAD__)
    __tsan_destroy_fiber(task->fiber.sanitizer);
#endif
    if (spare_count < SPARE_STACKS)
        spare_stacks[spare_count++] = stack;
    else
        munmap(stack, STACK_SIZE);
    uv_close((uv_handle_t *)&task->timer, free_handle_owner);
    /* glibc would keep a burst's memory for good. */
    if (--task_count + BURST <= most_tasks && task_count <= most_tasks / 2) {
        malloc_trim(0);
        most_tasks = task_count;
    }
}

static void run_tasks(UNUSED uv_idle_t *idle) {
    /* Bounded, so that tasks that keep waking each other do not starve I/O. */
    List *node;
    for (int turn = 0; turn < 256 && (node = list_first(&runnable)); turn++) {
        Task *task = CONTAINER(node, Task, in_queue);
        list_remove(node);
        current = task;
        turn_began = now_ms();
        switch_to(&loop_fiber, &task->fiber, false);
        current = NULL;
        if (task->finished)
            task_release(task);
    }
    if (!list_first(&runnable))
        uv_idle_stop(&scheduler);
    if (!list_first(&all_tasks))
        uv_stop(uv_default_loop());
}

static void wake(Task *task, int reason) {
    if (!task->waiting)
        return;
    task->waiting = false;
    task->wake_reason = reason;
    list_remove(&task->in_queue);
    list_append(&runnable, &task->in_queue);
    uv_idle_start(&scheduler, run_tasks);
}

static void *stack_new(void) {
    if (spare_count)
        return spare_stacks[--spare_count];
    void *stack =
        mmap(NULL, STACK_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, GUARD_SIZE, PROT_NONE) < 0)
        abort();
    return stack;
}

void task_spawn(TaskGroup *group, void (*body)(void *argument), void *argument) {
    Task *task = xalloc(sizeof(Task));
    *task = (Task){.body = body, .argument = argument, .group = group, .waiting = true};
    getcontext(&task->fiber.context);
    task->fiber.context.uc_stack = (stack_t){.ss_sp = stack_new(), .ss_size = STACK_SIZE};
    task->fiber.stack = task->fiber.context.uc_stack.ss_sp;
    task->fiber.stack_size = STACK_SIZE;
    makecontext(&task->fiber.context, task_entry, 0);
#if defined(__SANITIZE_THREAD__)
    task->fiber.sanitizer = __tsan_create_fiber(0);
#endif
    uv_timer_init(uv_default_loop(), &task->timer);
    task->timer.data = task;
    list_append(&all_tasks, &task->in_all);
    task_count++;
    most_tasks = LARGER(most_tasks, task_count);
    if (group)
        list_append(&group->tasks, &task->in_group);
    wake(task, 0);
}

void task_main(void (*body)(void *argument), void *argument) {
#if defined(__SANITIZE_THREAD__)
    loop_fiber.sanitizer = __tsan_get_current_fiber();
#endif
    uv_idle_init(uv_default_loop(), &scheduler);
    task_spawn(NULL, body, argument);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
    uv_close((uv_handle_t *)&scheduler, NULL);
    uv_run(uv_default_loop(), UV_RUN_NOWAIT);
}

static void timer_fired(uv_timer_t *timer) {
    wake(timer->data, ETIMEDOUT);
}

int waitq_wait(WaitQueue *queue, int timeout_ms) {
    Task *task = current;
    if (task_cancelled()) {
        errno = ECANCELED;
        return -1;
    }
    if (queue)
        list_append(&queue->waiters, &task->in_queue);
    if (timeout_ms >= 0) {
        uv_update_time(uv_default_loop());
        uv_timer_start(&task->timer, timer_fired, (uint64_t)timeout_ms, 0);
    }
    task->waiting = true;
    switch_to(&task->fiber, &loop_fiber, false);
    uv_timer_stop(&task->timer);
    errno = task->wake_reason;
    return task->wake_reason ? -1 : 0;
}

void waitq_wake(WaitQueue *queue) {
    LIST_FOREACH (node, &queue->waiters)
        wake(CONTAINER(node, Task, in_queue), 0);
}

int task_sleep(int milliseconds) {
    if (!current)
        return poll(NULL, 0, milliseconds);
    return waitq_wait(NULL, milliseconds) < 0 && errno == ECANCELED ? -1 : 0;
}

int task_share(void) {
    return current && now_ms() - turn_began >= TURN_MS ? task_sleep(0) : 0;
}

static void cancel(Task *task) {
    task->cancelled = true;
    if (!task->shields)
        wake(task, ECANCELED);
}

void task_group_cancel(TaskGroup *group) {
    LIST_FOREACH (node, &group->tasks)
        cancel(CONTAINER(node, Task, in_group));
}

void task_cancel_others(void) {
    LIST_FOREACH (node, &all_tasks)
        if (CONTAINER(node, Task, in_all) != current)
            cancel(CONTAINER(node, Task, in_all));
}

void task_leave_group(void) {
    TaskGroup *group = TAKE(current->group);
    list_remove(&current->in_group);
    if (group && !task_group_busy(group))
        waitq_wake(&group->emptied);
}

bool task_group_busy(const TaskGroup *group) {
    return list_first(&group->tasks);
}

void task_group_join(TaskGroup *group) {
    task_shield();
    while (task_group_busy(group))
        waitq_wait(&group->emptied, -1);
    task_unshield();
}

bool task_cancelled(void) {
    return current && current->cancelled && !current->shields;
}

void task_shield(void) {
    if (current)
        current->shields++;
}

void task_unshield(void) {
    if (current)
        current->shields--;
}

int task_lock(TaskLock *lock, Error **error) {
    while (lock->held)
        if (waitq_wait(&lock->released, -1) < 0)
            return error_kind(error, "cancelled", "cancelled");
    lock->held = true;
    return 0;
}

void task_unlock(TaskLock *lock) {
    lock->held = false;
    waitq_wake(&lock->released);
}

typedef struct FdWait {
    uv_poll_t poll;
    WaitQueue ready;
} FdWait;

static void fd_ready(uv_poll_t *poll, UNUSED int status, UNUSED int events) {
    uv_poll_stop(poll);
    waitq_wake(&((FdWait *)poll->data)->ready);
}

int task_wait_fd(int fd, short events, int timeout_ms) {
    if (!current) {
        int count = poll(&(struct pollfd){.fd = fd, .events = events}, 1, timeout_ms);
        if (count == 0)
            errno = ETIMEDOUT;
        return count > 0 || errno == EINTR ? 0 : -1;
    }
    /* libuv allows one watcher for each descriptor; a copy lets one task read while another writes. */
    AUTO_CLOSE int copy = fcntl(fd, F_DUPFD_CLOEXEC, 0);
    if (copy < 0)
        return -1;
    FdWait *wait = xalloc(sizeof(FdWait));
    int status = uv_poll_init(uv_default_loop(), &wait->poll, copy);
    if (status < 0) {
        free(wait);
        errno = -status;
        return status == UV_EPERM ? 0 : -1; /* a plain file is always ready */
    }
    wait->poll.data = wait;
    uv_poll_start(&wait->poll,
                  (events & POLLIN ? UV_READABLE : 0) | (events & POLLOUT ? UV_WRITABLE : 0) |
                      (events & POLLRDHUP ? UV_DISCONNECT : 0),
                  fd_ready);
    status = waitq_wait(&wait->ready, timeout_ms);
    int reason = errno;
    uv_close((uv_handle_t *)&wait->poll, free_handle_owner);
    errno = reason;
    return status;
}

typedef struct Offload {
    int (*work)(void *, Error **);
    void *argument;
    Error **error;
    int status;
    uv_async_t done;
    WaitQueue finished;
} Offload;

static void *offload_thread(void *argument) {
    Offload *offload = argument;
    offload->status = offload->work(offload->argument, offload->error);
    uv_async_send(&offload->done);
    return NULL;
}

static void offload_done(uv_async_t *done) {
    waitq_wake(&((Offload *)done->data)->finished);
}

int task_offload(int (*work)(void *argument, Error **error), void *argument, Error **error) {
    if (!current)
        return work(argument, error);
    Offload *offload = xalloc(sizeof(Offload));
    *offload = (Offload){.work = work, .argument = argument, .error = error};
    uv_async_init(uv_default_loop(), &offload->done, offload_done);
    offload->done.data = offload;
    pthread_t thread;
    int status = pthread_create(&thread, NULL, offload_thread, offload);
    if (status) {
        errno = status;
        status = error_errno(error, "cannot start a worker thread");
    } else {
        task_shield();
        waitq_wait(&offload->finished, -1);
        task_unshield();
        pthread_join(thread, NULL);
        status = offload->status;
    }
    uv_close((uv_handle_t *)&offload->done, free_handle_owner);
    return status;
}

int time_left(int64_t deadline) {
    int64_t left = deadline - now_ms();
    return deadline < 0 ? -1 : (int)LARGER(SMALLER(left, INT32_MAX), 0);
}

int64_t deadline_in(int timeout_ms) {
    return timeout_ms < 0 ? -1 : now_ms() + timeout_ms;
}
