/* agentboxd: takes its socket and its state folder, adopts the boxes, and serves until it is told to stop. */
#include "config.h"
#include "daemon/base/paths.h"
#include "daemon/box/private.h"
#include "daemon/lifetime.h"
#include "proto/file.h"

#include <fcntl.h>
#include <malloc.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

enum { LOCK_WAIT_MS = 10000, LOG_LIMIT = 4 * MIB };

static const char usage[] = "Usage: agentboxd [--version]\n\n"
                            "The daemon behind `agentbox`, which starts it when systemd has not.\n";

typedef struct Server {
    bool background;
    char *socket_path; /* NULL if systemd owns the socket */
    int listener, signals, status;
} Server;

/* The lock is never released: it ends with the process. One that is on its way out is waited for. */
static int lock_for_life(const char *path, const char *what, Error **error) {
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_errno(error, "cannot open %s", path);
    /* An fcntl lock, because unlike flock() it does not pass to children. */
    struct flock lock = {.l_type = F_WRLCK};
    for (int64_t deadline = deadline_in(LOCK_WAIT_MS); fcntl(fd, F_SETLK, &lock) < 0; usleep(20000))
        if (!time_left(deadline)) {
            fcntl(fd, F_GETLK, &lock);
            close(fd);
            return error_set(error, "another agentboxd is using %s (`kill %d` ends it, and harms no box)",
                             what, lock.l_pid);
        }
    return 0;
}

static int take_socket(Server *server, Error **error) {
    if (sd_listen_fds(true) == 1) {
        server->listener = SD_LISTEN_FDS_START;
        return fcntl(server->listener, F_SETFL, O_NONBLOCK);
    }
    server->socket_path = socket_daemon_path();
    AUTO_FREE char *folder = path_parent(server->socket_path);
    AUTO_FREE char *lock = strf("%s.lock", server->socket_path);
    AUTO_CLOSE int other = socket_connect(server->socket_path, NULL);
    if (other >= 0)
        return error_set(error, "another agentboxd is serving %s", server->socket_path);
    return dir_make_private(folder, error) < 0 ? -1 : lock_for_life(lock, server->socket_path, error);
}

static int prepare(Server *server, Error **error) {
    if (take_socket(server, error) < 0 || paths_init(error) < 0)
        return -1;
    AUTO_FREE char *lock = strf("%s/daemon.lock", paths.state);
    AUTO_FREE char *what =
        strf("%s on another socket: XDG_RUNTIME_DIR or AGENTBOX_SOCKET may differ", paths.state);
    if (lock_for_life(lock, what, error) < 0 ||
        (server->socket_path && (server->listener = socket_listen(server->socket_path, error)) < 0))
        return -1;
    if (server->socket_path && *server->socket_path != '/') {
        AUTO_FREE char *relative = server->socket_path;
        server->socket_path = realpath(relative, NULL);
    }
    if (chdir("/") < 0)
        return error_errno(error, "cannot enter /");
    if (!server->background)
        return 0;
    /* This also closes the pipe on which the client waits for us. */
    AUTO_FREE char *path = strf("%s/daemon.log", paths.state);
    struct stat log_status;
    bool full = stat(path, &log_status) == 0 && log_status.st_size > LOG_LIMIT;
    AUTO_CLOSE int log = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | (full ? O_TRUNC : 0), 0600);
    unsetenv("JOURNAL_STREAM");
    return dup2(log >= 0 ? log : STDOUT_FILENO, STDERR_FILENO) < 0
               ? error_errno(error, "cannot open %s", path)
               : 0;
}

static void signal_task(void *argument) {
    if (task_wait_fd(((Server *)argument)->signals, POLLIN, -1) == 0)
        daemon_quit();
}

static void serve_task(void *argument) {
    rpc_serve(((Server *)argument)->listener);
}

static void main_task(void *argument) {
    Server *server = argument;
    AUTO_ERROR Error *error = NULL;
    TaskGroup tasks = {0};
    if (boxes_load(&error) < 0) {
        daemon_log(LOG_ERR, NULL, "%s", error->message);
        server->status = 1;
        return;
    }
    task_spawn(&tasks, signal_task, server);
    task_spawn(&tasks, serve_task, server);
    daemon_live(&tasks);
    if (server->socket_path)
        unlink(server->socket_path);
    task_cancel_others();
    task_group_join(&tasks);
    boxes_unload();
    task_cancel_others();
}

int main(int argc, char **argv) {
    Server server = {.background = streq(argv[1], "--background")};
    if (streq(argv[1], "--version"))
        return puts("agentboxd " VERSION) < 0;
    if (argc > 1 + server.background)
        return fputs(usage, streq(argv[1], "--help") ? stdout : stderr) < 0 || !streq(argv[1], "--help") ? 2
                                                                                                         : 0;

    /* Blocked before any thread exists, so that only the signalfd sees them. */
    sigset_t ending;
    sigemptyset(&ending);
    sigaddset(&ending, SIGTERM);
    sigaddset(&ending, SIGINT);
    sigprocmask(SIG_SETMASK, &ending, NULL);
    server.signals = signalfd(-1, &ending, SFD_CLOEXEC | SFD_NONBLOCK);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_DFL);
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    /* Each short-lived worker would otherwise leave an arena behind. */
    mallopt(M_ARENA_MAX, 2);

    AUTO_ERROR Error *error = NULL;
    if (prepare(&server, &error) < 0) {
        fprintf(stderr, "%s%s\n",
                server.background ? "cannot start the daemon: " : "agentboxd: ", error->message);
        server.status = 1;
    } else {
        task_main(main_task, &server);
    }
    free(server.socket_path);
    return server.status;
}
