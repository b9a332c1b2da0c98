#include "daemon/rpc/rpc.h"

#include "daemon/base/io.h"
#include "proto/jsonrpc.h"
#include "proto/text.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

TABLE_DECLARE(rpc_methods, Method);

enum {
    MAX_CONNECTIONS = 2048,
    MAX_CALLS = 1024,     /* at once, on one connection */
    OUT_BEHIND = 1 * MIB, /* unread output at which a client's requests and progress are held back */
    FLUSH_AT_EXIT_MS = 1000,
};

struct Connection {
    int fd;
    LineReader reader;
    int fds[SOCKET_MAX_FDS]; /* they belong to the line that is being read */
    size_t fd_count;
    Buf out;
    bool broken;
    List calls;
    size_t call_count;
    TaskGroup writer;
    WaitQueue changed; /* output drained, or a call ended */
};

static size_t connection_count;

static void write_some(Connection *connection) {
    ssize_t n = send(connection->fd, connection->out.data, connection->out.length, MSG_NOSIGNAL);
    connection->broken |= n < 0 && errno != EAGAIN;
    buf_consume(&connection->out, connection->broken ? connection->out.length : (size_t)LARGER(n, 0));
    if (!connection->out.length)
        buf_clear(&connection->out);
    waitq_wake(&connection->changed);
}

static void writer_task(void *argument) {
    Connection *connection = argument;
    while (connection->out.length && task_wait_fd(connection->fd, POLLOUT, -1) == 0)
        write_some(connection);
}

/* Takes over message. */
static void send_message(Connection *connection, Json *message) {
    jsonrpc_write(&connection->out, message);
    json_object_put(message);
    if (task_group_busy(&connection->writer))
        return;
    write_some(connection);
    if (connection->out.length)
        task_spawn(&connection->writer, writer_task, connection);
}

static void send_error(Connection *connection, Json *id, int code, const Error *error) {
    /* Errors quote guests, and file names that are not UTF-8. */
    AUTO_FREE char *safe = text_safe_lines(error ? error->message : "failed for an unknown reason");
    send_message(connection,
                 jsonrpc_error(id, code, &(Error){.message = safe, .kind = error ? error->kind : NULL}));
}

static void notify(Call *call, const char *method, Json *params) {
    json_set(params, "id", json_object_get(call->id));
    send_message(call->connection, jsonrpc_request(NULL, method, params));
}

static int wait_for_reader(Connection *connection) {
    while (connection->out.length > OUT_BEHIND)
        if (waitq_wait(&connection->changed, -1) < 0)
            return -1;
    return connection->broken || task_cancelled() ? -1 : 0;
}

int call_notify(Call *call, const char *method, Json *params, Error **error) {
    notify(call, method, params);
    return wait_for_reader(call->connection) < 0 ? error_kind(error, "cancelled", "cancelled") : 0;
}

pid_t call_peer(const Call *call) {
    struct ucred peer = {0};
    getsockopt(call->connection->fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof(peer)});
    return peer.pid;
}

static void emit_progress(void *context, const char *kind, const char *text) {
    Call *call = context;
    AUTO_FREE char *safe = text_safe_lines(text);
    bool notice = streq(kind, "notice");
    if (json_flag(call->params, "progress") && call->connection->out.length < OUT_BEHIND) {
        AUTO_JSON Json *params = JSON_OBJECT("kind", kind, "text", safe);
        notify(call, "progress", params);
    } else if (notice && json_count(json_get(call->result, "notices")) < 100) {
        json_append(json_ensure_array(call->result, "notices"), json_object_new_string(safe));
    }
}

static void close_fds(int *fds, size_t *count) {
    while (*count)
        fd_close(&fds[--*count]);
}

static void call_task(void *argument) {
    Call *call = argument;
    Connection *connection = call->connection;
    AUTO_ERROR Error *error = NULL;
    int status = call->method->run(call, &error);
    if (call->release)
        call->release(call);
    call->on_control = NULL;
    close_fds(call->fds, &call->fd_count);
    if (call->id && status < 0)
        send_error(connection, call->id, JSONRPC_FAILED, error);
    else if (call->id)
        send_message(connection, jsonrpc_result(call->id, call->result));
    list_remove(&call->node);
    connection->call_count--;
    waitq_wake(&connection->changed);
    task_leave_group();
    json_object_put(call->id);
    json_object_put(call->params);
    json_object_put(call->result);
    free(call);
}

static void start_call(Connection *connection, const Method *method, Json *id, Json *params) {
    Call *call = xalloc(sizeof(Call));
    *call = (Call){.params = json_object_get(params),
                   .result = json_object_new_object(),
                   .progress = {emit_progress, call},
                   .fd_count = connection->fd_count,
                   .id = json_object_get(id),
                   .connection = connection,
                   .method = method};
    memcpy(call->fds, connection->fds, sizeof(call->fds));
    connection->fd_count = 0;
    list_append(&connection->calls, &call->node);
    connection->call_count++;
    task_spawn(&call->task, call_task, call);
}

/* "cancel" and "control" speak of a request that is under way on the same connection. */
static void steer(Connection *connection, const char *name, Json *params) {
    LIST_FOREACH (node, &connection->calls) {
        Call *call = CONTAINER(node, Call, node);
        if (!call->id || !json_object_equal(call->id, json_get(params, "id")))
            continue;
        if (streq(name, "cancel"))
            task_group_cancel(&call->task);
        else if (call->on_control)
            call->on_control(call->control_context, params);
        else if (json_get(params, "signal"))
            task_group_cancel(&call->task);
    }
}

/* Returns 0, or the JSON-RPC code of the error that it set. */
static int dispatch(Connection *connection, Json *request, Error **error) {
    const char *name = json_str(request, "method");
    Json *id = json_get(request, "id");
    if (!name || !streq(json_str(request, "jsonrpc"), "2.0")) {
        error_set(error, "a request is one object with \"jsonrpc\": \"2.0\" and a \"method\"");
        return JSONRPC_INVALID_REQUEST;
    }
    if (!json_get(request, "params"))
        json_set(request, "params", json_object_new_object());
    Json *params = json_get(request, "params");
    if (!id && (streq(name, "cancel") || streq(name, "control"))) {
        steer(connection, name, params);
        return 0;
    }
    TABLE_FOREACH (method, rpc_methods) {
        if (!streq((*method)->name, name))
            continue;
        if (rpc_check_params((*method)->signature, params, error) < 0)
            return JSONRPC_INVALID_PARAMS;
        if (connection->call_count >= MAX_CALLS) {
            error_kind(error, "limit", "the limit is %d requests at once on one connection", MAX_CALLS);
            return JSONRPC_FAILED;
        }
        start_call(connection, *method, id, params);
        return 0;
    }
    error_set(error, "there is no method \"%.100s\"", name);
    return JSONRPC_NO_METHOD;
}

static bool handle_line(Connection *connection) {
    AUTO_JSON Json *request = NULL;
    AUTO_ERROR Error *error = NULL;
    if (!jsonrpc_read(&connection->reader, &request, &error))
        return false;
    int code = request ? dispatch(connection, request, &error) : JSONRPC_PARSE_ERROR;
    Json *id = json_get(request, "id");
    if (code && (id || code == JSONRPC_PARSE_ERROR || code == JSONRPC_INVALID_REQUEST))
        send_error(connection, id, code, error);
    return true;
}

/* A read may join several writes, but ends with one that carried descriptors: they are the last line's. */
static ssize_t receive(Connection *connection) {
    Buf *input = &connection->reader.input;
    size_t room = LARGER(4 * KIB, SMALLER(input->length, 256 * KIB)), count = 0;
    int fds[SOCKET_MAX_FDS];
    char *bytes = buf_reserve(input, room);
    ssize_t n = socket_receive(connection->fd, bytes, room, fds, &count);
    if (n <= 0 || !count) {
        buf_commit(input, (size_t)LARGER(n, 0));
        return n;
    }
    const char *end = memrchr(bytes, '\n', (size_t)n - 1);
    size_t earlier = end ? (size_t)(end + 1 - bytes) : 0;
    AUTO_BUF Buf last = {0};
    buf_add(&last, bytes + earlier, (size_t)n - earlier);
    buf_commit(input, earlier);
    while (handle_line(connection))
        ;
    close_fds(connection->fds, &connection->fd_count);
    memcpy(connection->fds, fds, count * sizeof(int));
    connection->fd_count = count;
    buf_add(input, last.data, last.length);
    return n;
}

/* Returns true if the client has only finished sending, and may still want its answers. */
static bool read_requests(Connection *connection) {
    Buf *input = &connection->reader.input;
    for (bool first = true; wait_for_reader(connection) == 0; first = false) {
        if (!first && task_wait_fd(connection->fd, POLLIN, -1) < 0)
            return false;
        ssize_t n = receive(connection);
        if (n < 0 && errno != EAGAIN)
            return false;
        if (n == 0)
            buf_add(input, "\n", 1);
        while (handle_line(connection))
            ;
        if (n == 0)
            return true;
        if (input->length > JSONRPC_MAX_LINE) {
            AUTO_ERROR Error *error = NULL;
            error_kind(&error, "limit", "a request is longer than the limit of %zu MiB",
                       JSONRPC_MAX_LINE / MIB);
            send_error(connection, NULL, JSONRPC_INVALID_REQUEST, error);
            return false;
        }
        if (!input->length) {
            buf_clear(input);
            close_fds(connection->fds, &connection->fd_count);
        }
    }
    return false;
}

static void hangup_task(void *argument) {
    Connection *connection = argument;
    /* With no events asked for, epoll reports only that the peer has closed both directions. */
    AUTO_CLOSE int poller = epoll_create1(EPOLL_CLOEXEC);
    if (epoll_ctl(poller, EPOLL_CTL_ADD, connection->fd, &(struct epoll_event){0}) == 0 &&
        task_wait_fd(poller, POLLIN, -1) == 0) {
        connection->broken = true;
        waitq_wake(&connection->changed);
    }
}

static void answer_remaining(Connection *connection) {
    TaskGroup watcher = {0};
    task_spawn(&watcher, hangup_task, connection);
    while ((connection->call_count || connection->out.length) && !connection->broken &&
           waitq_wait(&connection->changed, -1) == 0)
        ;
    task_group_cancel(&watcher);
    task_group_join(&watcher);
}

void rpc_serve_connection(int fd) {
    Connection connection = {.fd = fd};
    if (read_requests(&connection) && (connection.call_count || connection.out.length))
        answer_remaining(&connection);
    LIST_FOREACH (node, &connection.calls)
        task_group_cancel(&CONTAINER(node, Call, node)->task);
    task_shield();
    while (connection.call_count)
        waitq_wait(&connection.changed, -1);
    task_group_cancel(&connection.writer);
    task_group_join(&connection.writer);
    io_write_all(fd, connection.out.data, connection.out.length, FLUSH_AT_EXIT_MS);
    task_unshield();
    close_fds(connection.fds, &connection.fd_count);
    buf_clear(&connection.reader.input);
    buf_clear(&connection.out);
    close(fd);
}

static void connection_task(void *argument) {
    AUTO_FREE int *fd = argument;
    rpc_serve_connection(*fd);
    connection_count--;
}

static void turn_away(int fd, const char *reason) {
    Connection connection = {.fd = fd};
    AUTO_JSON Json *message = jsonrpc_error(NULL, JSONRPC_FAILED, &(Error){.message = (char *)reason});
    jsonrpc_write(&connection.out, message);
    write_some(&connection);
    buf_clear(&connection.out);
    close(fd);
}

void rpc_serve(int listener) {
    TaskGroup connections = {0};
    for (int fd; (fd = io_accept(listener)) >= 0;) {
        if (!socket_peer_is_us(fd)) {
            turn_away(fd, "this daemon serves only the user who started it");
        } else if (connection_count >= MAX_CONNECTIONS) {
            turn_away(fd, "the daemon has reached its limit of 2048 clients at once");
        } else {
            connection_count++;
            task_spawn(&connections, connection_task, memcpy(xalloc(sizeof(fd)), &fd, sizeof(fd)));
        }
    }
    task_group_cancel(&connections);
    task_group_join(&connections);
}
