/* An operation's child process, from the inside. */
#include "guest/guest.h"

#include "proto/file.h"
#include "proto/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PARENT_FD = CHILD_STREAMS };

static int run_op(const GuestOp *op, Json *request, Json *result, Error **error) {
    const char *user = json_str(request, "user");
    AUTO_ACCOUNT Account account = {0};
    if (user && !op->keeps_root &&
        (account_find(user, &account, error) < 0 || account_enter(&account, error) < 0))
        return -1;
    return op->run(request, result, error);
}

/* What one command left running must not count as the next one's, nor a signal for it reach the next. */
static bool left_nothing(void) {
    sigset_t pending;
    sigpending(&pending);
    sigdelset(&pending, SIGCHLD);
    return sigisemptyset(&pending) && waitpid(-1, NULL, WNOHANG) < 0 && errno == ECHILD;
}

/* Returns whether another request may follow. */
static bool serve(const GuestOp *op, Json *request) {
    AUTO_JSON Json *result = json_object_new_object();
    AUTO_ERROR Error *error = NULL;
    if (run_op(op, request, result, &error) < 0)
        json_set_str(result, "error", error ? error->message : "failed");
    bool again = op->reusable && left_nothing();
    AUTO_FREE char *line = strf("%.*s%s\n", again, &(char){CHILD_WAITS}, json_text(result));
    return fd_write_all(PARENT_FD, line, strlen(line)) == 0 && again;
}

/* The request's descriptors arrive in the lowest free places, which are those of the standard streams. */
static Json *next_request(void) {
    static char text[CHILD_MAX_REQUEST];
    int fds[SOCKET_MAX_FDS];
    size_t length = 0, count = 0;
    for (int fd = 0; fd < CHILD_STREAMS; fd++)
        close(fd);
    while (!length || text[length - 1]) {
        ssize_t n = socket_receive(PARENT_FD, text + length, sizeof(text) - length, fds, &count);
        if (n <= 0)
            return NULL;
        length += (size_t)n;
    }
    for (size_t i = 0; i < count; i++)
        fcntl(fds[i], F_SETFD, 0);
    return count == CHILD_STREAMS ? json_parse(text, length - 1, NULL) : NULL;
}

void child_main(const GuestOp *op, Json *request, const int *fds) {
    for (int i = 0; i <= PARENT_FD; i++)
        dup2(fds[i], i);
    fcntl(PARENT_FD, F_SETFD, FD_CLOEXEC);
    closefrom(PARENT_FD + 1);
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (Json *next = json_object_get(request); next && serve(op, next); next = next_request()) {
        json_object_put(next);
        sigprocmask(SIG_SETMASK, &blocked, NULL);
    }
    _exit(0);
}
