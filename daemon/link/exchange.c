/* An operation whose input and output are in the daemon's memory. */
#include "daemon/link/link.h"

#include "daemon/base/io.h"

#include <unistd.h>

enum { DEFAULT_TIMEOUT_MS = 60000, DEFAULT_OUTPUT_LIMIT = 16 * MIB, CHUNK = 64 * KIB };

typedef struct Pump {
    const Exchange *exchange;
    Remote *remote;
    int fd;
    unsigned stream;
    Error *error;
} Pump;

static void feed_task(void *argument) {
    Pump *pump = argument;
    io_write_all(pump->fd, pump->exchange->input, pump->exchange->input_length, -1);
    fd_close(&pump->fd);
}

static int deliver(Pump *pump, const char *bytes, size_t length) {
    const Exchange *exchange = pump->exchange;
    if (pump->stream == 0 && exchange->output) {
        size_t limit = exchange->output_limit ? exchange->output_limit : DEFAULT_OUTPUT_LIMIT;
        if (exchange->output->length + length > limit)
            return error_kind(&pump->error, "limit", "the box sent more than the limit of %zu bytes", limit);
        buf_add(exchange->output, bytes, length);
    }
    return exchange->on_output
               ? exchange->on_output(exchange->context, pump->stream, bytes, length, &pump->error)
               : 0;
}

static void collect_task(void *argument) {
    Pump *pump = argument;
    AUTO_FREE char *chunk = xrealloc(NULL, CHUNK);
    for (ssize_t n; (n = io_read(pump->fd, chunk, CHUNK, -1)) > 0;) {
        if (deliver(pump, chunk, (size_t)n) == 0)
            continue;
        if (pump->remote->channel)
            channel_abort(TAKE(pump->remote->channel));
        waitq_wake(&pump->remote->ended);
        break;
    }
}

int remote_exchange(Remote *remote, const Exchange *exchange, Error **error) {
    const bool wanted[] = {exchange->input_length, exchange->output || exchange->on_output,
                           exchange->on_output};
    Pump pumps[3];
    int theirs[3], status = 0;
    TaskGroup feeder = {0}, collectors = {0};
    for (unsigned i = 0; i < 3; i++) {
        int pair[2] = {-1, -1};
        if (wanted[i] && io_socketpair(pair, error) < 0)
            status = -1;
        pumps[i] = (Pump){.exchange = exchange, .remote = remote, .fd = pair[0], .stream = i == 2};
        theirs[i] = pair[1];
        if (pair[0] >= 0)
            task_spawn(i ? &collectors : &feeder, i ? collect_task : feed_task, &pumps[i]);
    }
    if (exchange->input_fd && theirs[0] < 0)
        theirs[0] = fd_take(exchange->input_fd);
    remote_attach(remote, theirs[0], theirs[1], theirs[2]);

    AUTO_ERROR Error *cause = NULL;
    if (status == 0)
        status =
            remote_wait(remote, exchange->timeout_ms ? exchange->timeout_ms : DEFAULT_TIMEOUT_MS, &cause);
    task_group_cancel(&feeder);
    task_group_join(&feeder);
    while (!remote->channel && task_group_busy(&collectors) && waitq_wait(&collectors.emptied, -1) == 0)
        ;
    if (status == 0 && task_group_busy(&collectors))
        status = error_kind(&cause, "cancelled", "cancelled");
    task_group_cancel(&collectors);
    task_group_join(&collectors);
    for (size_t i = 0; i < COUNT(pumps); i++) {
        fd_close(&pumps[i].fd);
        if (pumps[i].error)
            status = error_move(error, &pumps[i].error);
    }
    if (status < 0)
        return error_move(error, &cause);
    if (exchange->result)
        *exchange->result = json_object_get(remote->result);
    return 0;
}

int link_call(Link *link, Json *request, const Exchange *exchange, Error **error) {
    AUTO_REMOTE Remote *remote = link_open(link, request, error);
    return remote ? remote_exchange(remote, exchange ? exchange : &(Exchange){0}, error) : -1;
}
