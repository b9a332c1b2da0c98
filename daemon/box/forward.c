/* Connections from the host's loopback to the guest's. */
#include "daemon/box/box.h"

#include "daemon/base/io.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

/* Any local user can connect, so this keeps half of the box's channels free for commands. */
enum { MAX_FORWARDED = MUX_MAX_CHANNELS / 2 };

typedef struct Forward {
    Box *box;
    int fd, port;
} Forward;

static Forward *forward_new(Box *box, int fd, int port) {
    Forward *forward = xalloc(sizeof(Forward));
    *forward = (Forward){box_ref(box), fd, port};
    return forward;
}

static void forward_free(Forward *forward) {
    fd_close(&forward->fd);
    box_unref(&forward->box);
    free(forward);
}

static void connection_task(void *argument) {
    Forward *connection = argument;
    Box *box = connection->box;
    AUTO_JSON Json *request = JSON_OBJECT("op", "connect");
    json_set_int(request, "port", connection->port);
    AUTO_REMOTE Remote *remote = box_wake(box, NULL) < 0 ? NULL : link_open(box->link, request, NULL);
    if (remote) {
        setsockopt(connection->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        remote_splice(remote, fd_take(&connection->fd));
        remote_wait(remote, -1, NULL);
    }
    remote_clear(&remote);
    box->forwarded--;
    box_unhold(box);
    forward_free(connection);
}

static void listener_task(void *argument) {
    Forward *listener = argument;
    Box *box = listener->box;
    TaskGroup connections = {0};
    for (int fd; (fd = io_accept(listener->fd)) >= 0;) {
        if (box->forwarded >= MAX_FORWARDED) {
            fd_close(&fd);
            continue;
        }
        box->forwarded++;
        box_hold(box);
        task_spawn(&connections, connection_task, forward_new(box, fd, listener->port));
    }
    fd_close(&listener->fd);
    task_group_cancel(&connections);
    task_group_join(&connections);
    task_leave_group();
    forward_free(listener);
}

void box_forward(Box *box, TaskGroup *group, int listener, int guest_port) {
    task_spawn(group, listener_task, forward_new(box, listener, guest_port));
}
