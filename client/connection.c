#include "client/connection.h"

#include "client/display.h"
#include "proto/file.h"
#include "proto/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

char *daemon_program(void) {
    AUTO_FREE char *self = realpath("/proc/self/exe", NULL);
    AUTO_FREE char *folder = self ? path_parent(self) : NULL;
    AUTO_FREE char *beside = folder ? strf("%s/agentboxd", folder) : NULL;
    return beside && file_exists(beside) ? TAKE(beside) : program_find("agentboxd");
}

/* The daemon keeps the pipe as its stderr until it listens, so the pipe's end means ready or failed. */
static int spawn_daemon(Buf *complaint, Error **error) {
    AUTO_FREE char *program = daemon_program();
    int ends[2];
    if (!program)
        return error_set(error, "cannot find agentboxd beside agentbox or on PATH");
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(error, "cannot start agentboxd");
    pid_t pid = fork();
    if (pid == 0) {
        if (setsid() < 0 || fork() != 0)
            _exit(0);
        int null = open("/dev/null", O_RDWR);
        dup2(null, STDIN_FILENO);
        dup2(null, STDOUT_FILENO);
        dup2(ends[1], STDERR_FILENO);
        closefrom(STDERR_FILENO + 1);
        execl(program, "agentboxd", "--background", NULL);
        fprintf(stderr, "%s: %m", program);
        _exit(1);
    }
    close(ends[1]);
    AUTO_CLOSE int reader = ends[0];
    if (pid < 0)
        return error_errno(error, "cannot start agentboxd");
    waitpid(pid, NULL, 0);
    return fd_read_all(reader, MIB, complaint, error);
}

static int start_and_connect(const char *path, Error **error) {
    AUTO_FREE char *folder = path_parent(path);
    if (dir_make_private(folder, error) < 0)
        return -1;
    /* Of many clients at once, one starts the daemon and the others find it running. */
    AUTO_CLOSE int turn = open(folder, O_RDONLY | O_CLOEXEC);
    if (turn < 0 || flock(turn, LOCK_EX) < 0)
        return error_errno(error, "cannot lock %s", folder);
    int fd = socket_connect(path, NULL);
    AUTO_BUF Buf complaint = {0};
    if (fd >= 0 || spawn_daemon(&complaint, error) < 0)
        return fd;
    fd = socket_connect(path, complaint.length ? NULL : error);
    if (fd < 0 && complaint.length)
        return error_set(error, "%.*s", (int)complaint.length - str_ends(complaint.data, "\n"),
                         complaint.data);
    return fd;
}

int daemon_connect(Daemon *daemon, bool start, Error **error) {
    AUTO_FREE char *path = socket_daemon_path();
    AUTO_ERROR Error *cause = NULL;
    daemon->fd = socket_connect(path, &cause);
    if (cause && cause->number != ENOENT && cause->number != ECONNREFUSED)
        return error_move(error, &cause);
    if (cause && !start)
        return error_kind(error, "absent", "the daemon is not running");
    if (cause && (daemon->fd = start_and_connect(path, error)) < 0)
        return -1;
    return socket_peer_is_us(daemon->fd) ? 0 : error_set(error, "%s is served by another user", path);
}

void daemon_close(Daemon *daemon) {
    fd_close(&daemon->fd);
    buf_clear(&daemon->reader.input);
}

static int send_message(Daemon *daemon, Json *message, const int *fds, size_t fd_count, Error **error) {
    AUTO_BUF Buf line = {0};
    jsonrpc_write(&line, message);
    if (line.length > JSONRPC_MAX_LINE)
        return error_set(error, "the request is larger than the limit of %zu MiB", JSONRPC_MAX_LINE / MIB);
    /* A daemon that turned us away said why before it closed, and the next read finds that. */
    if (socket_send(daemon->fd, line.data, line.length, fds, fd_count) < 0 && errno != EPIPE)
        return error_errno(error, "cannot write to the daemon");
    return 0;
}

int daemon_request(Daemon *daemon, const char *method, Json *params, const int *fds, size_t fd_count,
                   Error **error) {
    AUTO_JSON Json *id = json_object_new_int64(++daemon->last_id);
    AUTO_JSON Json *message = jsonrpc_request(id, method, params);
    return send_message(daemon, message, fds, fd_count, error);
}

int daemon_notify(Daemon *daemon, const char *method, Json *params, Error **error) {
    AUTO_JSON Json *message = jsonrpc_request(NULL, method, params);
    return send_message(daemon, message, NULL, 0, error);
}

int daemon_fill(Daemon *daemon, Error **error) {
    ssize_t n = read(daemon->fd, buf_reserve(&daemon->reader.input, 64 * KIB), 64 * KIB);
    if (n == 0 || (n < 0 && errno != EINTR))
        return error_set(error, "the daemon went away; the next command starts a new one");
    buf_commit(&daemon->reader.input, (size_t)LARGER(n, 0));
    return 0;
}

int daemon_response(Daemon *daemon, Json **result, Error **error) {
    for (;;) {
        AUTO_JSON Json *message = NULL;
        if (!jsonrpc_read(&daemon->reader, &message, error))
            return 0;
        if (!message)
            return error_prefix(error, "cannot understand the daemon");
        const char *method = json_str(message, "method");
        Json *params = json_get(message, "params");
        if (streq(method, "progress")) {
            display_progress(json_str(params, "kind"), json_str(params, "text"));
        } else if (method) {
            if (daemon->on_notification)
                daemon->on_notification(method, params);
        } else if (json_get(message, "error")) {
            bool usage = streq(json_str(message, "error.data.kind"), "usage");
            return error_kind(error, usage ? "usage" : NULL, "%s", json_str(message, "error.message"));
        } else {
            if (result)
                *result = json_object_get(json_get(message, "result"));
            return 1;
        }
    }
}

int daemon_call(Daemon *daemon, const char *method, Json *params, Json **result, Error **error) {
    int status = daemon_request(daemon, method, params, NULL, 0, error);
    while (status == 0) {
        while (poll(&(struct pollfd){.fd = daemon->fd, .events = POLLIN}, 1, display_tick()) == 0)
            ;
        status = daemon_fill(daemon, error) < 0 ? -1 : daemon_response(daemon, result, error);
    }
    display_settle();
    return SMALLER(status, 0);
}
