/* When the host removes or replaces a path, as an editor or `git checkout` does, the kernel drops the mounts
 * on it in all other namespaces. The keeper puts them back. It needs no daemon, since boxes outlive theirs.
 */
#include "confine/keeper.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <syslog.h>
#include <unistd.h>

enum { REPORT_FD = 3 };

#define SEALED "sealed"

static int open_process(pid_t pid) {
    return (int)syscall(SYS_pidfd_open, pid, 0);
}

/* Appends the numbers that follow label in a process's table of mounts. */
static void read_peer_groups(const char *pid, const char *label, Strv *groups) {
    AUTO_FREE char *path = strf("/proc/%s/mountinfo", pid);
    AUTO_BUF Buf table = {0};
    file_read(path, 64 * MIB, &table, NULL);
    /* A space in a path is escaped there, so no name can pass for a label. */
    for (const char *at = buf_text(&table); (at = strstr(at, label));) {
        at += strlen(label);
        strv_take(groups, xstrndup(at, strcspn(at, " ")));
    }
}

/* Whether it runs in that mount namespace, or is none of our business. */
static bool is_outside(const char *pid, const struct stat *space) {
    AUTO_FREE char *path = strf("/proc/%s/ns/mnt", pid);
    struct stat status;
    return stat(path, &status) < 0 || status.st_ino == space->st_ino;
}

/* Our peer groups are new with our namespace, so only what the command started can receive from them. */
static bool is_tenant(const char *pid, const struct stat *outside, const Strv *ours) {
    if (is_outside(pid, outside))
        return false;
    AUTO_STRV Strv theirs = {0};
    read_peer_groups(pid, " shared:", &theirs);
    read_peer_groups(pid, " master:", &theirs);
    for (size_t i = 0; i < theirs.count; i++)
        if (strv_has(ours, theirs.items[i]))
            return true;
    return false;
}

/* A pidfd of another live process that sees our mounts, or -1. The command alone would not do: bubblewrap and
 * virtiofsd do their work in children, which may outlive it. */
static int find_tenant(const struct stat *outside) {
    AUTO_STRV Strv ours = {0};
    AUTO_STRV Strv names = {0};
    read_peer_groups("self", " shared:", &ours);
    dir_list("/proc", &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        pid_t pid = (pid_t)strtol(names.items[i], NULL, 10);
        AUTO_CLOSE int process = pid > 0 && pid != getpid() ? open_process(pid) : -1;
        if (process >= 0 && poll(&(struct pollfd){.fd = process, .events = POLLIN}, 1, 0) == 0 &&
            is_tenant(names.items[i], outside, &ours))
            return fd_take(&process);
    }
    return -1;
}

static void keep(Guards *guards, int tenant, const struct stat *outside) {
    for (bool failed = false; tenant >= 0;) {
        if (failed)
            syscall(SYS_pidfd_send_signal, tenant, SIGKILL, NULL, 0);
        struct pollfd waits[] = {{tenant, POLLIN, 0}, {failed ? -1 : guards->changes, POLLIN, 0}};
        poll(waits, COUNT(waits), -1);
        AUTO_ERROR Error *error = NULL;
        if (waits[1].revents && guards_disturbed(guards) && guards_seal(guards, &error) < 0) {
            syslog(LOG_ERR, "ending a box: %s", error->message);
            failed = true;
        }
        if (waits[0].revents) {
            close(tenant);
            tenant = find_tenant(outside);
        }
    }
}

/* Whoever started the command waits for its pipes to close, and may signal its whole group. */
static int detach(int report) {
    if (setsid() < 0 || dup2(report, REPORT_FD) < 0 || chdir("/") < 0)
        return -1;
    closefrom(REPORT_FD + 1);
    AUTO_CLOSE int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = 0; fd < REPORT_FD; fd++)
        dup2(nothing, fd);
    signal(SIGTERM, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    return 0;
}

__attribute__((noreturn)) static void keeper_main(Json *list, const char *lock, const struct stat *outside,
                                                  pid_t command, int report) {
    if (detach(report) < 0)
        _exit(1);
    Guards guards = {0};
    Error *error = NULL;
    struct flock mine = {.l_type = F_RDLCK, .l_start = getpid(), .l_len = 1};
    int tenant = open_process(command), held = open(lock, O_RDONLY | O_CLOEXEC);
    if (tenant < 0 || held < 0 || fcntl(held, F_SETLK, &mine) < 0)
        error_format(&error, NULL, -1, "cannot watch over the protected paths");
    else if (guards_open(&guards, list, &error) == 0 && guards_seal(&guards, &error) < 0)
        guards_release(&guards);
    const char *outcome = error ? error->message : SEALED;
    fd_write_all(REPORT_FD, outcome, strlen(outcome));
    close(REPORT_FD);
    if (!error)
        keep(&guards, tenant, outside);
    guards_release(&guards);
    _exit(0);
}

int keeper_start(Json *guards, const char *lock, const struct stat *outside, Error **error) {
    int ends[2];
    pid_t command = getpid();
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(error, "cannot make a pipe");
    AUTO_CLOSE int reports = ends[0];
    /* Twice, so that the command has no child that it does not know of. */
    pid_t middle = fork();
    if (middle == 0 && fork() == 0)
        keeper_main(guards, lock, outside, command, ends[1]);
    if (middle == 0)
        _exit(0);
    close(ends[1]);
    if (middle > 0)
        waitpid(middle, NULL, 0);
    AUTO_BUF Buf outcome = {0};
    if (fd_read_all(reports, 64 * KIB, &outcome, error) < 0)
        return -1;
    if (streq(buf_text(&outcome), SEALED))
        return 0;
    return error_set(error, "%s",
                     outcome.length ? outcome.data : "cannot start a process to guard the mounts");
}
