/* The operation "exec". Its process stays as the command's parent and is a subreaper: whatever the command
 * starts remains its descendant, also after setsid or a double fork, so the whole tree can be ended without
 * cgroups. */
#include "guest/guest.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GRACE_MS = 1000, KILL_MS = 20000, EXIT_TIMED_OUT = 124, EXIT_NOT_FOUND = 127 };

typedef struct Launch {
    Account account;
    Strv argv, environment;
    const char *program, *cwd;
    bool terminal;
    Error *error; /* set by the child, which shares our memory until it execs */
} Launch;

static void launch_clear(Launch *launch) {
    account_clear(&launch->account);
    strv_clear(&launch->argv);
    strv_clear(&launch->environment);
    error_clear(&launch->error);
}

static void set_variable(Strv *environment, const char *name, const char *value) {
    char *entry = strf("%s=%s", name, value);
    for (size_t i = 0; i < environment->count; i++)
        if (strncmp(environment->items[i], entry, strlen(name) + 1) == 0) {
            free(environment->items[i]);
            environment->items[i] = entry;
            return;
        }
    strv_take(environment, entry);
}

static int launch_prepare(Launch *launch, Json *request, Error **error) {
    if (account_find(json_str(request, "user"), &launch->account, error) < 0)
        return -1;
    const char *shell = launch->account.shell, *command = json_str(request, "command");
    launch->cwd = json_str(request, "cwd") ? json_str(request, "cwd") : "/";
    launch->terminal = json_get(request, "terminal");
    json_strv(request, "argv", &launch->argv);
    launch->program = launch->argv.count ? launch->argv.items[0] : shell;
    if (command)
        strv_add(&launch->argv, path_name(shell), "-c", command);
    else if (!launch->argv.count)
        strv_take(&launch->argv, strf("-%s", path_name(shell)));

    if (json_flag(request, "skipLogin"))
        plain_environment(&launch->account, &launch->environment);
    else
        login_environment(&launch->account, &launch->environment);
    set_variable(&launch->environment, "PWD", launch->cwd);
    Json *variables = json_ensure_object(request, "env");
    json_object_object_foreach (variables, name, value)
        set_variable(&launch->environment, name, json_object_get_string(value));
    return 0;
}

/* Returns the exit status for a command that could not be started. */
static int become_command(Launch *launch) {
    setsid();
    if (launch->terminal)
        ioctl(STDIN_FILENO, TIOCSCTTY, 0);
    if (launch->account.uid != getuid()) {
        /* So that the command can open /dev/stdout and its terminal. */
        for (int fd = 0; fd <= STDERR_FILENO; fd++)
            if (fchown(fd, launch->account.uid, (gid_t)-1) < 0)
                break;
    }
    if (account_enter(&launch->account, &launch->error) < 0)
        return 125;
    if (chdir(launch->cwd) < 0) {
        error_errno(&launch->error, "cannot enter %s in the box", launch->cwd);
        return 125;
    }
    sigset_t none;
    sigemptyset(&none);
    signal(SIGPIPE, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
    execvp(launch->program, launch->argv.items);
    bool missing = errno == ENOENT;
    dprintf(STDERR_FILENO, "agentbox: %s: %s\n", launch->program,
            missing && !strchr(launch->program, '/') ? "command not found" : strerror(errno));
    return missing ? EXIT_NOT_FOUND : 126;
}

/* In a VM the helper is exempt from the out-of-memory killer; commands must not inherit that. */
static void set_oom_score(const char *value) {
    static int score = -1;
    if (score < 0 && getuid() == 0)
        score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
    if (score >= 0)
        fd_write_all(score, value, strlen(value));
}

static pid_t launch_start(Launch *launch) {
    set_oom_score("0");
    char **own = environ;
    environ = launch->environment.items; /* execvp() searches this PATH */
    /* Copying page tables is a large part of a short command's cost. Nothing else runs in this process, so
     * the child may use its memory freely. */
    pid_t pid = vfork(); // NOLINT(clang-analyzer-security.insecureAPI.vfork)
    if (pid == 0)
        _exit(become_command(launch)); // NOLINT(clang-analyzer-unix.Vfork)
    environ = own;
    int failure = errno;
    set_oom_score("-1000");
    errno = failure;
    return pid;
}

static void signal_descendants(pid_t parent, int number, unsigned depth) {
    AUTO_FREE char *folder = strf("/proc/%d/task", parent);
    AUTO_STRV Strv threads = {0};
    dir_list(folder, &threads, NULL);
    for (size_t i = 0; i < threads.count; i++) {
        AUTO_FREE char *path = strf("%s/%s/children", folder, threads.items[i]);
        AUTO_BUF Buf children = {0};
        file_read(path, 16 * MIB, &children, NULL);
        char *rest = children.data;
        for (pid_t pid; rest && (pid = (pid_t)strtol(rest, &rest, 10)) > 0;) {
            /* SIGKILL goes to a parent first, so that it forks no more; its orphans come to us in the next
             * round. */
            if (number == SIGKILL)
                kill(pid, number);
            if (depth < 1000)
                signal_descendants(pid, number, depth + 1);
            if (number != SIGKILL && kill(pid, number) == 0)
                kill(pid, SIGCONT);
        }
    }
}

static int wait_for_signal(const sigset_t *signals, siginfo_t *info, int64_t deadline) {
    int64_t left = LARGER(deadline - now_ms(), 0);
    return sigtimedwait(signals, info,
                        deadline ? &(struct timespec){left / 1000, left % 1000 * 1000000} : NULL);
}

static bool any_left(void) {
    pid_t pid;
    while ((pid = waitpid(-1, NULL, WNOHANG)) > 0)
        ;
    return pid == 0;
}

static void end_tree(const sigset_t *signals) {
    signal_descendants(getpid(), SIGTERM, 0);
    int64_t deadline = now_ms() + GRACE_MS;
    while (any_left() && now_ms() < deadline)
        wait_for_signal(signals, NULL, deadline);
    for (deadline += KILL_MS; any_left() && now_ms() < deadline;) {
        signal_descendants(getpid(), SIGKILL, 0);
        wait_for_signal(signals, NULL, now_ms() + 20);
    }
}

/* Returns the command's exit status, or -1 if its time ran out. */
static int watch_over(pid_t command, const sigset_t *signals, int64_t deadline) {
    for (;;) {
        siginfo_t info;
        int number = wait_for_signal(signals, &info, deadline), status;
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
            if (pid == command)
                return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
        if (number == SIGNAL_RELAY) {
            kill(-command, info.si_value.sival_int);
        } else if (number == SIGTERM) {
            end_tree(signals);
            return 128 + SIGTERM;
        } else if (deadline && now_ms() >= deadline) {
            end_tree(signals);
            return -1;
        }
    }
}

int supervise(Json *request, Json *result, Error **error) {
    __attribute__((cleanup(launch_clear))) Launch launch = {0};
    /* What the login scripts start, such as an ssh-agent, is not this command's to end. */
    prctl(PR_SET_CHILD_SUBREAPER, 0);
    if (launch_prepare(&launch, request, error) < 0)
        return -1;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGCHLD);
    sigaddset(&signals, SIGTERM);
    sigaddset(&signals, SIGNAL_RELAY);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    prctl(PR_SET_CHILD_SUBREAPER, 1);

    int64_t timeout = json_int(request, "timeoutMs", 0);
    pid_t command = launch_start(&launch);
    if (command < 0)
        return error_errno(error, "cannot start a process in the box");
    /* Only the command may hold its input, so that a writer notices when it stops reading. */
    close(STDIN_FILENO);
    int status = watch_over(command, &signals, timeout > 0 ? now_ms() + timeout : 0);
    if (launch.error)
        return error_move(error, &launch.error);
    /* PATH may have changed through a file that the profile reads. */
    if (status == EXIT_NOT_FOUND)
        login_forget(&launch.account);
    json_set_int(result, "exitCode", status < 0 ? EXIT_TIMED_OUT : status);
    if (status < 0)
        json_set_bool(result, "timedOut", true);
    return 0;
}

GUEST_OP(exec_op) = {.name = "exec", .run = supervise, .keeps_root = true, .reusable = true};
