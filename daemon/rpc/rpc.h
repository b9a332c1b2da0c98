/* The JSON-RPC server. Each request runs as a task, which is cancelled if its client goes away. */
#pragma once

#include "daemon/base/progress.h"
#include "daemon/base/task.h"
#include "proto/json.h"
#include "proto/socket.h"

typedef struct Connection Connection;

typedef struct Call {
    Json *params;            /* an object that fits the method's signature */
    Json *result;            /* an empty object for the method to fill */
    Progress progress;       /* becomes "progress" notifications, if the request asked for them */
    int fds[SOCKET_MAX_FDS]; /* sent with the request; take those that you use with fd_take() */
    size_t fd_count;
    /* Gets the params of each "control" notification that names this request. */
    void (*on_control)(void *context, Json *params);
    void *control_context;
    /* Set by whatever the method borrows for the length of the call, such as its box. */
    void (*release)(struct Call *call);
    void *borrowed;
    List watching;

    Json *id;
    Connection *connection;
    const struct Method *method;
    TaskGroup task;
    List node;
} Call;

typedef struct Method {
    const char *name;
    /* Space-separated `name:type`, with `!` after a required one. Types: s string, b boolean, i integer, n
     * number, S array of strings, M object of strings, o any object, a any array, d data (a string that may
     * hold NULs). Every method also takes `progress:b`. Anything else is refused before run() is called. */
    const char *signature;
    int (*run)(Call *call, Error **error);
} Method;

/* RPC_METHOD(status_method) = {"status", BOX_PARAMS, status_run}; */
#define RPC_METHOD(id) TABLE_ROW(rpc_methods, Method, id)

/* Sends a notification, with params["id"] set to the request's. Waits while the client is behind with
 * reading. */
int call_notify(Call *call, const char *method, Json *params, Error **error);
/* The pid of the client's process. */
pid_t call_peer(const Call *call);

/* Serves a listening socket until the task is cancelled and every call has ended. */
void rpc_serve(int listener);
/* Serves one connected socket, which it takes over. */
void rpc_serve_connection(int fd);
int rpc_check_params(const char *signature, Json *params, Error **error);
