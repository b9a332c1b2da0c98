/* An operation in a child process, as the main loop sees it: three streams, and a socket that brings the
 * result. A fork costs as much as a short command, so one child that has finished is kept for the next
 * request. */
#include "guest/guest.h"

#include "proto/socket.h"

#include <errno.h>
#include <pty.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct Child {
    List node;
    pid_t pid; /* 0 once reaped */
    const GuestOp *op;
    Channel *channel; /* NULL once it is over */
    bool signalled;   /* the signal may still be on its way, and must not reach another command */
    int terminal, results;
    Watch *watch;
    Buf result;
} Child;

static List children;
static Child *spare;

/* The descriptors of one operation: [0..2] are the standard streams, [3] is for a new child's results. */
typedef struct Ends {
    int ours[4], theirs[4];
} Ends;

static void ends_close(Ends *ends) {
    for (size_t i = 0; i < COUNT(ends->ours); i++) {
        fd_close(&ends->ours[i]);
        fd_close(&ends->theirs[i]);
    }
}

static void child_end_request(Child *child) {
    child->channel = NULL;
    fd_close(&child->terminal);
    buf_clear(&child->result);
}

static void child_let_go(Child *child) {
    if (child == spare)
        spare = NULL;
    child_end_request(child);
    mux_unwatch(TAKE(child->watch));
    fd_close(&child->results);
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
    if (!child->channel) {
        child_let_go(child);
        return;
    }
    bool waits = *buf_text(&child->result) == CHILD_WAITS;
    buf_consume(&child->result, waits);
    AUTO_JSON Json *result = json_parse(buf_text(&child->result), child->result.length, NULL);
    if (!result || child->result.length > MUX_MAX_GUEST_JSON / 2) {
        const char *cause =
            result ? "the result is too large" : "the process that served the request was killed";
        json_clear(&result);
        result = JSON_OBJECT("error", cause);
    }
    channel_finish(child->channel, result);
    child_end_request(child);
    if (waits && !spare && child->pid && !child->signalled)
        spare = child;
    else
        child_let_go(child);
}

static struct winsize size_of(Json *size) {
    return (struct winsize){.ws_row = (unsigned short)json_int(size, "rows", 24),
                            .ws_col = (unsigned short)json_int(size, "columns", 80)};
}

static void on_message(void *context, Json *message) {
    Child *child = context;
    int number = (int)json_int(message, "signal", 0);
    child->signalled |= number > 0;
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

static int open_ends(Ends *ends, Json *terminal) {
    for (int i = 0; !terminal && i < CHILD_STREAMS; i++) {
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
    for (int i = 1; i < CHILD_STREAMS; i++)
        if ((ends->ours[i] = dup(ends->ours[0])) < 0 || (ends->theirs[i] = dup(ends->theirs[0])) < 0)
            return -1;
    return 0;
}

static Child *child_fork(Mux *mux, const GuestOp *op, Json *request, Ends *ends) {
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair) < 0)
        return NULL;
    ends->ours[CHILD_STREAMS] = pair[0];
    ends->theirs[CHILD_STREAMS] = pair[1];
    pid_t pid = fork();
    if (pid < 0)
        return NULL;
    if (pid == 0)
        child_main(op, request, ends->theirs);
    Child *child = xalloc(sizeof(Child));
    *child = (Child){.pid = pid, .op = op, .results = fd_take(&ends->ours[CHILD_STREAMS])};
    child->watch = mux_watch(mux, child->results, on_result, child);
    list_append(&children, &child->node);
    return child;
}

static Child *child_reuse(const GuestOp *op, Json *request, const Ends *ends) {
    const char *text = spare && spare->op == op ? json_text(request) : NULL;
    if (!text || strlen(text) >= CHILD_MAX_REQUEST)
        return NULL;
    Child *child = TAKE(spare);
    /* A program in the box may have stopped it. */
    if (kill(child->pid, SIGCONT) == 0 &&
        socket_send(child->results, text, strlen(text) + 1, ends->theirs, CHILD_STREAMS) == 0)
        return child;
    child_let_go(child);
    return NULL;
}

int child_start(Mux *mux, Channel *channel, const GuestOp *op, Json *request, Error **error) {
    __attribute__((cleanup(ends_close))) Ends ends = {{-1, -1, -1, -1}, {-1, -1, -1, -1}};
    Json *terminal = json_get_object(request, "terminal");
    Child *child = NULL;
    if (open_ends(&ends, terminal) < 0 ||
        (!(child = child_reuse(op, request, &ends)) && !(child = child_fork(mux, op, request, &ends))))
        return error_errno(error, "cannot start a process in the box");

    static const ChannelHandlers handlers = {on_message, on_end};
    child->channel = channel;
    child->terminal = terminal ? fd_take(&ends.ours[2]) : -1;
    channel_set_handlers(channel, &handlers, child);
    channel_set_sink(channel, 0, fd_take(&ends.ours[0]));
    channel_set_source(channel, 0, fd_take(&ends.ours[1]));
    channel_set_source(channel, 1, fd_take(&ends.ours[2]));
    return 0;
}
