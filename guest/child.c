/* An operation in a child process, as the main loop sees it: three streams, and a pipe that brings the
 * result. */
#include "guest/guest.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <pty.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RESULT_FD = 3 };

typedef struct Child {
    List node;
    pid_t pid;        /* 0 once reaped */
    Channel *channel; /* NULL once it is over */
    int terminal, results;
    Watch *watch;
    Buf result;
} Child;

static List children;

/* The descriptors of one operation: [0..2] are the standard streams, [3] is for the result. */
typedef struct Ends {
    int ours[4], theirs[4];
} Ends;

static void ends_close(Ends *ends) {
    for (size_t i = 0; i < COUNT(ends->ours); i++) {
        fd_close(&ends->ours[i]);
        fd_close(&ends->theirs[i]);
    }
}

static void child_let_go(Child *child) {
    child->channel = NULL;
    mux_unwatch(TAKE(child->watch));
    fd_close(&child->terminal);
    fd_close(&child->results);
    buf_clear(&child->result);
    if (!child->pid) {
        list_remove(&child->node);
        free(child);
    }
}

void child_reap_all(void) {
    for (pid_t pid; (pid = waitpid(-1, NULL, WNOHANG)) > 0;)
        LIST_FOREACH (node, &children) {
            Child *child = CONTAINER(node, Child, node);
            if (child->pid != pid)
                continue;
            child->pid = 0;
            if (!child->channel)
                child_let_go(child);
            break;
        }
}

/* The result is one line, so that it need not wait for the child's exit. */
static void on_result(void *context) {
    Child *child = context;
    ssize_t n = 1;
    while (!str_ends(buf_text(&child->result), "\n") &&
           (n = read(child->results, buf_reserve(&child->result, 4 * KIB), 4 * KIB)) > 0)
        buf_commit(&child->result, (size_t)n);
    if (n < 0 && errno == EAGAIN)
        return;
    AUTO_JSON Json *result = json_parse(buf_text(&child->result), child->result.length, NULL);
    if (!result || child->result.length > MUX_MAX_GUEST_JSON / 2) {
        const char *cause =
            result ? "the result is too large" : "the process that served the request was killed";
        json_clear(&result);
        result = JSON_OBJECT("error", cause);
    }
    channel_finish(child->channel, result);
    child_let_go(child);
}

static struct winsize size_of(Json *size) {
    return (struct winsize){.ws_row = (unsigned short)json_int(size, "rows", 24),
                            .ws_col = (unsigned short)json_int(size, "columns", 80)};
}

static void on_message(void *context, Json *message) {
    Child *child = context;
    int number = (int)json_int(message, "signal", 0);
    if (number > 0 && child->pid)
        sigqueue(child->pid, SIGNAL_RELAY, (union sigval){.sival_int = number});
    struct winsize size = size_of(message);
    if (json_get(message, "rows") && child->terminal >= 0)
        ioctl(child->terminal, TIOCSWINSZ, &size);
}

static void on_end(void *context, UNUSED Json *result) {
    Child *child = context;
    if (child->pid)
        kill(child->pid, SIGTERM);
    child_let_go(child);
}

static int run_op(const GuestOp *op, Json *request, Json *result, Error **error) {
    const char *user = json_str(request, "user");
    AUTO_ACCOUNT Account account = {0};
    if (user && !op->keeps_root &&
        (account_find(user, &account, error) < 0 || account_enter(&account, error) < 0))
        return -1;
    return op->run(request, result, error);
}

__attribute__((noreturn)) static void child_main(const GuestOp *op, Json *request, const Ends *ends) {
    for (int i = 0; i <= RESULT_FD; i++)
        dup2(ends->theirs[i], i);
    fcntl(RESULT_FD, F_SETFD, FD_CLOEXEC);
    closefrom(RESULT_FD + 1);
    Json *result = json_object_new_object();
    Error *error = NULL;
    if (run_op(op, request, result, &error) < 0)
        json_set_str(result, "error", error ? error->message : "failed");
    char *line = strf("%s\n", json_text(result));
    _exit(fd_write_all(RESULT_FD, line, strlen(line)) < 0);
}

static int open_ends(Ends *ends, Json *terminal) {
    for (int i = terminal ? RESULT_FD : 0; i <= RESULT_FD; i++) {
        int pipe_ends[2];
        if (pipe(pipe_ends) < 0)
            return -1;
        ends->ours[i] = pipe_ends[i == 0];
        ends->theirs[i] = pipe_ends[i != 0];
    }
    if (!terminal)
        return 0;
    struct winsize size = size_of(terminal);
    if (openpty(&ends->ours[0], &ends->theirs[0], NULL, NULL, &size) < 0)
        return -1;
    for (int i = 1; i < RESULT_FD; i++)
        if ((ends->ours[i] = dup(ends->ours[0])) < 0 || (ends->theirs[i] = dup(ends->theirs[0])) < 0)
            return -1;
    return 0;
}

int child_start(Mux *mux, Channel *channel, const GuestOp *op, Json *request, Error **error) {
    __attribute__((cleanup(ends_close))) Ends ends = {{-1, -1, -1, -1}, {-1, -1, -1, -1}};
    Json *terminal = json_get_object(request, "terminal");
    pid_t pid = open_ends(&ends, terminal) < 0 ? -1 : fork();
    if (pid < 0)
        return error_errno(error, "cannot start a process in the box");
    if (pid == 0)
        child_main(op, request, &ends);

    static const ChannelHandlers handlers = {on_message, on_end};
    Child *child = xalloc(sizeof(Child));
    *child = (Child){.pid = pid, .channel = channel, .terminal = terminal ? fd_take(&ends.ours[2]) : -1};
    child->results = fd_take(&ends.ours[RESULT_FD]);
    child->watch = mux_watch(mux, child->results, on_result, child);
    list_append(&children, &child->node);
    channel_set_handlers(channel, &handlers, child);
    channel_set_sink(channel, 0, fd_take(&ends.ours[0]));
    channel_set_source(channel, 0, fd_take(&ends.ours[1]));
    channel_set_source(channel, 1, fd_take(&ends.ours[2]));
    return 0;
}
