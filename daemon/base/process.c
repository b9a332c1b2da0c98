#include "daemon/base/process.h"

#include "proto/file.h"
#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_FDS = 256, ERRORS_KEPT = 16 * KIB, MAX_LINE = 4 * MIB, GRACE_MS = 5000 };

static void make_environment(const char *const *changes, Strv *result) {
    for (char **entry = environ; *entry; entry++) {
        size_t length = strcspn(*entry, "=");
        bool changed = false;
        for (const char *const *change = changes; change && *change; change++)
            changed |= strcspn(*change, "=") == length && strncmp(*change, *entry, length) == 0;
        if (!changed)
            strv_add(result, *entry);
    }
    for (const char *const *change = changes; change && *change; change++)
        if (strchr(*change, '='))
            strv_add(result, *change);
}

/* Runs between vfork and exec in a process with threads, so it calls only what is async-signal-safe. */
static void become(const Command *command, char **environment, pid_t parent, int *report) {
    int count = (int)LARGER(command->fd_count, 3), moved[MAX_FDS];
    *report = fcntl(*report, F_DUPFD_CLOEXEC, count);
    int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int i = 0; i < count; i++) {
        int fd = (size_t)i < command->fd_count ? command->fds[i] : -1;
        moved[i] = fcntl(fd < 0 ? null : fd, F_DUPFD_CLOEXEC, count);
    }
    for (int i = 0; i < count; i++)
        if (dup2(moved[i], i) < 0)
            return;
    close_range((unsigned)count, ~0U, CLOSE_RANGE_CLOEXEC);

    sigset_t none;
    sigemptyset(&none);
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
    setsid();
    if (!command->outlives_daemon && (prctl(PR_SET_PDEATHSIG, SIGTERM) < 0 || getppid() != parent))
        return;
    if (!command->cwd || chdir(command->cwd) == 0)
        execvpe(command->argv[0], (char *const *)command->argv, environment);
}

/* Copying the daemon's page tables would take longer than most of its children run. Signals are blocked, so
 * that none of our handlers runs in the child while it shares our memory. */
static pid_t start_child(const Command *command, char **environment, int report) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pid_t parent = getpid();
    pid_t pid = vfork(); // NOLINT(clang-analyzer-security.insecureAPI.vfork)
    if (pid == 0) {
        become(command, environment, parent, &report); // NOLINT(clang-analyzer-unix.Vfork)
        fd_write_all(report, &errno, sizeof(int));
        _exit(127);
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return pid;
}

int process_spawn(const Command *command, Process *process, Error **error) {
    AUTO_STRV Strv environment = {0};
    make_environment(command->env, &environment);
    int report[2];
    if (command->fd_count > MAX_FDS)
        return error_set(error, "cannot hand %s more than %d descriptors", command->argv[0], MAX_FDS);
    if (pipe2(report, O_CLOEXEC) < 0)
        return error_errno(error, "cannot run %s", command->argv[0]);
    AUTO_CLOSE int reader = report[0];
    pid_t pid = start_child(command, environment.items, report[1]);
    int failure = pid < 0 ? errno : 0;
    close(report[1]);
    if (!failure)
        fd_read_full(reader, &failure, sizeof(failure));
    int fd = failure ? -1 : (int)syscall(SYS_pidfd_open, pid, 0);
    if (fd >= 0) {
        *process = (Process){.pid = pid, .fd = fd};
        return 0;
    }
    failure = failure ? failure : errno;
    if (pid > 0 && kill(pid, SIGKILL) == 0)
        waitpid(pid, NULL, 0);
    errno = failure;
    if (failure == ENOENT && !strchr(command->argv[0], '/') && !command->cwd)
        return error_errno(error, "%s is not installed (`agentbox doctor` says how to get it)",
                           command->argv[0]);
    return error_errno(error, "cannot run %s", command->argv[0]);
}

int process_wait(Process *process, int timeout_ms) {
    int status = 0;
    while (waitpid(process->pid, &status, WNOHANG) == 0)
        if (task_wait_fd(process->fd, POLLIN, timeout_ms) < 0)
            return -1;
    fd_close(&process->fd);
    process->pid = 0;
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}

void process_end(Process *process) {
    if (process->pid <= 0)
        return;
    /* The leader stays unreaped until the last signal, so its id cannot have passed to another group. */
    task_shield();
    kill(-process->pid, SIGTERM);
    task_wait_fd(process->fd, POLLIN, GRACE_MS);
    kill(-process->pid, SIGKILL);
    process_wait(process, -1);
    task_unshield();
}

typedef struct Run {
    const Command *command;
    Process process;
    int fds[3]; /* our ends of its stdin, stdout and stderr */
    int poller;
    size_t sent;
    Buf line, errors;
} Run;

static void run_clear(Run *run) {
    process_end(&run->process);
    for (size_t i = 0; i < COUNT(run->fds); i++)
        fd_close(&run->fds[i]);
    fd_close(&run->poller);
    if (run->command->errors)
        buf_add(run->command->errors, run->errors.data, run->errors.length);
    buf_clear(&run->line);
    buf_clear(&run->errors);
}

static int run_start(Run *run, Error **error) {
    int theirs[3] = {-1, -1, -1}, status = 0;
    const bool piped[3] = {run->command->input, run->command->output, true};
    run->poller = epoll_create1(EPOLL_CLOEXEC);
    for (int i = 0; i < 3 && status == 0; i++) {
        int ends[2];
        if (!piped[i])
            continue;
        if (run->poller < 0 || pipe2(ends, O_CLOEXEC) < 0) {
            status = error_errno(error, "cannot run %s", run->command->argv[0]);
            break;
        }
        run->fds[i] = ends[i == 0];
        theirs[i] = ends[i != 0];
        fcntl(run->fds[i], F_SETFL, O_NONBLOCK);
        epoll_ctl(run->poller, EPOLL_CTL_ADD, run->fds[i],
                  &(struct epoll_event){.events = i ? EPOLLIN : EPOLLOUT});
    }
    Command command = *run->command;
    const int fds[] = {theirs[0], theirs[1] < 0 ? theirs[2] : theirs[1], theirs[2]};
    command.fds = fds;
    command.fd_count = COUNT(fds);
    if (status == 0)
        status = process_spawn(&command, &run->process, error);
    if (status == 0)
        epoll_ctl(run->poller, EPOLL_CTL_ADD, run->process.fd, &(struct epoll_event){.events = EPOLLIN});
    for (int i = 0; i < 3; i++)
        fd_close(&theirs[i]);
    return status;
}

static void run_close(Run *run, int i) {
    epoll_ctl(run->poller, EPOLL_CTL_DEL, run->fds[i], NULL);
    fd_close(&run->fds[i]);
}

static void run_feed(Run *run) {
    const Buf *input = run->command->input;
    ssize_t n = write(run->fds[0], buf_text(input) + run->sent, input->length - run->sent);
    run->sent += (size_t)LARGER(n, 0);
    if (run->sent == input->length || (n < 0 && errno != EAGAIN))
        run_close(run, 0);
}

static void run_emit_lines(Run *run, bool all) {
    while (run->line.length) {
        char *end = memchr(run->line.data, '\n', run->line.length);
        if (!end && !all && run->line.length < MAX_LINE)
            return;
        size_t length = end ? (size_t)(end - run->line.data) : run->line.length;
        run->line.data[length] = '\0';
        if (run->command->on_line)
            run->command->on_line(run->command->context, run->line.data);
        buf_consume(&run->line, length + (end != NULL));
    }
}

/* Returns whether anything came. */
static bool run_collect(Run *run, int i) {
    if (run->fds[i] < 0)
        return false;
    Buf *target = i == 1 ? run->command->output : &run->line;
    char *space = buf_reserve(target, 64 * KIB);
    ssize_t n = read(run->fds[i], space, 64 * KIB);
    if (n == 0)
        run_close(run, i);
    if (n <= 0)
        return false;
    buf_commit(target, (size_t)n);
    if (i == 2) {
        buf_add(&run->errors, space, (size_t)n);
        buf_consume(&run->errors, run->errors.length - SMALLER(run->errors.length, ERRORS_KEPT));
        run_emit_lines(run, false);
    }
    return true;
}

int command_run(const Command *command, Error **error) {
    __attribute__((cleanup(run_clear))) Run run = {.command = command, .fds = {-1, -1, -1}, .poller = -1};
    int64_t deadline = deadline_in(command->timeout_ms ? command->timeout_ms : -1);
    size_t limit = command->output_limit ? command->output_limit : 256 * MIB;
    if (run_start(&run, error) < 0)
        return -1;
    /* Its end counts, not its pipes' end: something that it started may hold those open. */
    for (;;) {
        if (task_wait_fd(run.poller, POLLIN, time_left(deadline)) < 0 || time_left(deadline) == 0)
            return task_cancelled() ? error_kind(error, "cancelled", "%s was cancelled", command->argv[0])
                                    : error_set(error, "%s did not finish in time", command->argv[0]);
        bool ended = poll(&(struct pollfd){.fd = run.process.fd, .events = POLLIN}, 1, 0) > 0;
        if (run.fds[0] >= 0)
            run_feed(&run);
        bool output = run_collect(&run, 1), errors = run_collect(&run, 2);
        if (command->output && command->output->length > limit)
            return error_set(error, "%s printed more than the limit of %zu bytes", command->argv[0], limit);
        if (ended && !output && !errors)
            break;
    }
    run_emit_lines(&run, true);
    return process_wait(&run.process, -1);
}

int command_check(const Command *command, Error **error) {
    AUTO_BUF Buf errors = {0};
    Command checked = *command;
    checked.errors = &errors;
    int status = command_run(&checked, error);
    if (command->errors)
        buf_add(command->errors, errors.data, errors.length);
    if (status <= 0)
        return status;
    const char *tail = text_tail(buf_text(&errors), 12);
    return error_set(error, "%s failed with status %d%s%.*s", path_name(command->argv[0]), status,
                     *tail ? ":\n" : "", (int)(strlen(tail) - str_ends(tail, "\n")), tail);
}
