#include "daemon/bwrap/launch.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "proto/file.h"
#include "proto/sandbox.h"
#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_FILES = 16, START_MS = 60000, ERRORS_KEPT = 16 * KIB };

typedef struct Descriptors {
    int items[SANDBOX_FD_FILES + MAX_FILES];
    size_t count;
} Descriptors;

static void descriptors_clear(Descriptors *fds) {
    for (size_t i = 0; i < COUNT(fds->items); i++)
        fd_close(&fds->items[i]);
}

static int memory_file(const void *bytes, size_t length, int *fd, Error **error) {
    *fd = memfd_create("agentbox", MFD_CLOEXEC);
    if (*fd < 0 || fd_write_all(*fd, bytes, length) < 0 || lseek(*fd, 0, SEEK_SET) < 0)
        return error_errno(error, "cannot prepare the sandbox");
    return 0;
}

/* Only our end is non-blocking. */
static int open_pipe(int *ours, int *theirs, bool we_write, Error **error) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(error, "cannot prepare the sandbox");
    *ours = ends[we_write];
    *theirs = ends[!we_write];
    fcntl(*ours, F_SETFL, O_NONBLOCK);
    return 0;
}

static int open_descriptors(Launch *launch, Descriptors *fds, Error **error) {
    const Layout *layout = launch->layout;
    const char *staged = layout->staged ? json_text(layout->staged) : NULL;
    fds->items[SANDBOX_FD_LISTENER] = fcntl(launch->listener, F_DUPFD_CLOEXEC, 0);
    fds->items[SANDBOX_FD_LOCK] = fcntl(launch->lock, F_DUPFD_CLOEXEC, 0);
    if (open_pipe(&launch->errors, &fds->items[STDERR_FILENO], false, error) < 0 ||
        open_pipe(&launch->options, &fds->items[SANDBOX_FD_ARGUMENTS], true, error) < 0 ||
        (staged && memory_file(staged, strlen(staged), &fds->items[SANDBOX_FD_STAGE], error) < 0) ||
        (launch->filter && memory_file(launch->filter->data, launch->filter->length,
                                       &fds->items[SANDBOX_FD_FILTER], error) < 0))
        return -1;
    fds->count = SANDBOX_FD_FILES;
    for (size_t i = 0; i < SMALLER(layout->files.count, MAX_FILES); i++)
        if (memory_file(layout->files.items[i], strlen(layout->files.items[i]), &fds->items[fds->count++],
                        error) < 0)
            return -1;
    return 0;
}

int launch_start(Launch *launch, Error **error) {
    AUTO_FREE char *program = program_find("bwrap");
    if (!program)
        return error_set(error, "bwrap is not installed; it comes in the package bubblewrap");
    AUTO_STRV Strv argv = {0};
    for (size_t i = 0; launch->prefix && i < launch->prefix->count; i++)
        strv_add(&argv, launch->prefix->items[i]);
    if (launch->layout->staged)
        strv_add(&argv, paths.guest, "--stage");
    /* Not --unshare-all, which would go on without a user namespace. */
    strv_add(&argv, program, "--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts",
             "--unshare-net", "--unshare-cgroup-try", "--uid", "0", "--gid", "0", "--as-pid-1", "--clearenv",
             "--chdir", "/");
    if (!launch->outlives_daemon)
        strv_add(&argv, "--die-with-parent");
    strv_add(&argv, "--args");
    strv_take(&argv, strf("%d", SANDBOX_FD_ARGUMENTS));
    strv_add_array(&argv, launch->command);

    __attribute__((cleanup(descriptors_clear))) Descriptors fds;
    memset(fds.items, -1, sizeof(fds.items));
    if (open_descriptors(launch, &fds, error) < 0)
        return -1;
    const Command command = {.argv = (const char *const *)argv.items,
                             .env = ARGV("LC_ALL=C"),
                             .cwd = "/",
                             .fds = fds.items,
                             .fd_count = fds.count,
                             .outlives_daemon = launch->outlives_daemon};
    return process_spawn(&command, &launch->process, error);
}

static int explain(const Buf *errors, Error **error) {
    const char *tail = text_tail(buf_text(errors), 8);
    AUTO_FREE char *said = xstrndup(tail, strlen(tail) - str_ends(tail, "\n"));
    const char *advice = namespace_advice(said);
    if (advice)
        return error_kind(error, "namespaces", "%s\n%s\nOr use a VM, which needs none: --backend vm.", said,
                          advice);
    return error_set(error, "%s", *said ? said : "bwrap ended without saying why");
}

int launch_proceed(Launch *launch, const char *ready, Error **error) {
    AUTO_BUF Buf options = {0};
    for (size_t i = 0; i < launch->layout->options.count; i++)
        buf_add(&options, launch->layout->options.items[i], strlen(launch->layout->options.items[i]) + 1);
    /* A broken pipe means that it has ended, and stderr says why. */
    if (io_write_all(launch->options, options.data, options.length, START_MS) < 0 && errno != EPIPE)
        return error_errno(error, "cannot start bwrap");
    fd_close(&launch->options);

    AUTO_BUF Buf errors = {0};
    ssize_t n;
    while ((n = io_read(launch->errors, buf_reserve(&errors, 4 * KIB), 4 * KIB, ready ? START_MS : -1)) > 0) {
        buf_commit(&errors, (size_t)n);
        if (ready && str_ends(errors.data, ready))
            return 0;
        buf_consume(&errors, errors.length - SMALLER(errors.length, ERRORS_KEPT));
    }
    if (n < 0)
        return task_cancelled() ? error_kind(error, "cancelled", "cancelled")
                                : error_errno(error, "the sandbox did not start");
    return !ready && process_wait(&launch->process, -1) == 0 ? 0 : explain(&errors, error);
}

void launch_kill(Process *process) {
    /* The box's PID 1 is in bwrap's process group, and takes the rest with it. */
    if (process->pid > 0)
        kill(-process->pid, SIGKILL);
    process_end(process);
}

void launch_clear(Launch *launch) {
    launch_kill(&launch->process);
    fd_close(&launch->options);
    fd_close(&launch->errors);
}
