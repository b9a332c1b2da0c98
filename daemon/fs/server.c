/* A box keeps one idle file server. A request that finds it taken starts another, so a long search delays no
 * read. */
#include "daemon/fs/server.h"

#include "daemon/base/io.h"
#include "daemon/box/exec.h"

#include <errno.h>

enum { PATIENCE_MS = FS_SEARCH_MS + 15000, CHUNK = 256 * KIB };

typedef struct Server {
    Remote *remote;
    int socket;
} Server;

typedef struct Servers {
    Server *idle;
    TaskLock changing;
} Servers;

static const BoxService fs_service;

static Servers *servers_of(Box *box) {
    void **slot = box_slot(box, &fs_service);
    if (!*slot)
        *slot = xalloc(sizeof(Servers));
    return *slot;
}

static void server_clear(Server **server) {
    if (!*server)
        return;
    remote_clear(&(*server)->remote);
    fd_close(&(*server)->socket);
    free(TAKE(*server));
}

#define AUTO_SERVER __attribute__((cleanup(server_clear)))

static Server *server_take(Box *box, Error **error) {
    AUTO_SERVER Server *server = TAKE(servers_of(box)->idle);
    if (server && server->remote->channel)
        return TAKE(server);
    server_clear(&server);
    AUTO_JSON Json *request = JSON_OBJECT("op", "fs", "user", box_user(box));
    server = xalloc(sizeof(Server));
    server->remote = link_open(box->link, request, error);
    server->socket = server->remote ? remote_socket(server->remote, error) : -1;
    return server->socket < 0 ? NULL : TAKE(server);
}

static int explain_silence(Server *server, Error **error) {
    if (errno == ETIMEDOUT)
        return error_kind(error, "timeout", "the box did not finish the file operation in %d seconds",
                          PATIENCE_MS / 1000);
    return remote_wait(server->remote, 1000, error) < 0 ? -1
                                                        : error_set(error, "the box's file server ended");
}

static int exchange(Server *server, Json *request, const Buf *input, Json **reply, Buf *output,
                    Error **error) {
    int64_t deadline = deadline_in(PATIENCE_MS);
    AUTO_BUF Buf sent = {0};
    AUTO_BUF Buf received = {0};
    fs_message_add(&sent, request, input);
    if (io_write_all(server->socket, sent.data, sent.length, PATIENCE_MS) < 0)
        return explain_silence(server, error);
    for (;;) {
        errno = 0;
        size_t room = received.length ? CHUNK : 16 * KIB;
        ssize_t n = io_read(server->socket, buf_reserve(&received, room), room, time_left(deadline));
        if (n <= 0)
            return explain_silence(server, error);
        buf_commit(&received, (size_t)n);
        int taken = fs_message_take(&received, reply, output, error);
        if (taken)
            return taken < 0 ? error_prefix(error, "the box's file server broke the protocol") : 0;
    }
}

static int ask_a_server(Box *box, Json *request, const Buf *input, Json **reply, Buf *output, Error **error) {
    /* After a failure the server is dropped, which ends its process and with it a cancelled search. */
    AUTO_SERVER Server *server = server_take(box, error);
    if (!server || exchange(server, request, input, reply, output, error) < 0)
        return -1;
    if (server->remote->channel && !servers_of(box)->idle)
        servers_of(box)->idle = TAKE(server);
    return 0;
}

int fs_ask(Box *box, Json *request, const Buf *input, bool changes, Json **reply, Buf *output,
           Error **error) {
    TaskLock *lock = &servers_of(box)->changing;
    if (changes && task_lock(lock, error) < 0)
        return -1;
    int status = ask_a_server(box, request, input, reply, output, error);
    if (changes)
        task_unlock(lock);
    return status;
}

static void fs_detach(Box *box) {
    server_clear(&servers_of(box)->idle);
}

/* A new config may give the user other groups. */
static int fs_up(Box *box, UNUSED Error **error) {
    fs_detach(box);
    return 0;
}

static void fs_release(Box *box) {
    fs_detach(box);
    free(TAKE(*box_slot(box, &fs_service)));
}

BOX_SERVICE(fs_service) = {
    .order = ORDER_LAST, .detach = fs_detach, .up = fs_up, .reset = fs_detach, .release = fs_release};
