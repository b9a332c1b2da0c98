#include "guest/workspace/serve.h"

#include "guest/guest.h"
#include "guest/workspace/writers.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

/* Fewer are not worth starting threads for. */
enum { MANY_FILES = 16 };

/* A request whose answer may be long, and so waits for the end of the batch. */
typedef struct Deferred {
    List node;
    SyncType type;
    char *path;
    Buf body;
} Deferred;

typedef struct Batch {
    Buf results;
    List deferred;
    bool failed_silently;
    size_t small_files;
    Writers *writers;
} Batch;

static void take_put(Server *server, Batch *batch, const SyncHeader *request, const char *path) {
    bool small = S_ISREG(request->number) && request->size <= TREE_CHUNK && !(request->flags & SYNC_SILENT);
    if (small && ++batch->small_files == MANY_FILES)
        batch->writers = writers_start(&server->tree);
    if (batch->writers && small) {
        writers_add(batch->writers, &server->wire, request, path, &batch->results);
        return;
    }
    if (batch->writers)
        writers_dispatch(batch->writers);
    SyncHeader result = {.type = SYNC_RESULT};
    if (sync_apply(&server->wire.body, request, &server->tree, path, &result.state) < 0)
        result.number = (uint32_t)errno;
    if (!(request->flags & SYNC_SILENT)) {
        sync_encode(&batch->results, result, "");
    } else if (result.number && !batch->failed_silently) {
        sync_encode(&batch->results, result, path);
        batch->failed_silently = true;
    }
}

static void answer_get(Server *server, const char *path) {
    AUTO_READER FileReader file = {0};
    SyncHeader data = {.type = SYNC_DATA};
    if (tree_read(&server->tree, path, &file) < 0)
        data.number = (uint32_t)errno;
    /* After this tick of the clock, the state stands for the content that is read. */
    for (int waited = 0; !data.number && waited < 20 && file_state_racy(&file.state); waited++)
        usleep(1000);
    data.state = file.state;
    sync_send(&server->wire, data, "");
    sync_send_body(&server->wire, data.number ? NULL : &file.reader);
}

static void answer_stat(Server *server, const char *path) {
    struct stat status;
    SyncHeader result = {.type = SYNC_RESULT};
    if (fstatat(server->tree.root, *path ? path : ".", &status, 0) == 0)
        result.state = file_state(&status);
    sync_send(&server->wire, result, "");
}

static void answer_tree(Server *server, const char *path) {
    AUTO_ERROR Error *error = NULL;
    SyncHeader result = {.type = SYNC_RESULT};
    if (sync_send_tree(&server->wire, path, ".", &(SyncWalk){0}, &error) < 0)
        result.number = error->number ? (uint32_t)error->number : EINVAL;
    sync_send(&server->wire, result, error ? error->message : "");
}

static void answer(Server *server, const Deferred *request) {
    if (request->type == SYNC_GET)
        answer_get(server, request->path);
    else if (request->type == SYNC_STAT)
        answer_stat(server, request->path);
    else if (request->type == SYNC_TREE)
        answer_tree(server, request->path);
    else if (request->type == SYNC_GIT)
        serve_git(server, request->path, &request->body);
}

static void finish(Server *server, Batch *batch, unsigned flags) {
    writers_finish(TAKE(batch->writers), &batch->results);
    buf_add(&server->wire.output, batch->results.data, batch->results.length);
    buf_clear(&batch->results);
    LIST_FOREACH (node, &batch->deferred) {
        Deferred *request = CONTAINER(node, Deferred, node);
        answer(server, request);
        free(request->path);
        buf_clear(&request->body);
        list_remove(node);
        free(request);
    }
    SyncHeader end = {.type = SYNC_END};
    AUTO_FREE char *trouble = NULL;
    if (server->scanner && (flags & SYNC_SCAN)) {
        if (flags & SYNC_RESCAN)
            scanner_touch(server->scanner, "");
        scanner_update(server->scanner);
        trouble = scanner_take_trouble(server->scanner);
        end.flags = (scanner_blind(server->scanner) ? SYNC_BLIND : 0) |
                    (tree_is_at(&server->tree, server->root) ? 0 : SYNC_GONE);
    }
    sync_send(&server->wire, end, trouble ? trouble : "");
    wire_flush(&server->wire);
    tree_forget(&server->tree);
    batch->failed_silently = false;
    batch->small_files = 0;
}

void serve_batches(Server *server) {
    Batch batch = {0};
    SyncHeader header;
    for (const char *path; (path = sync_receive(&server->wire, &header));) {
        if (header.type == SYNC_END) {
            finish(server, &batch, header.flags);
        } else if (header.type == SYNC_PUT) {
            take_put(server, &batch, &header, path);
        } else if (header.type == SYNC_PIN && server->scanner) {
            scanner_pin(server->scanner, path);
        } else {
            Deferred *request = xalloc(sizeof(Deferred));
            *request = (Deferred){.type = header.type, .path = xstrdup(path)};
            reader_to_buf(&server->wire.body, SIZE_MAX, &request->body);
            list_append(&batch.deferred, &request->node);
        }
    }
    /* No file is left half written. */
    writers_finish(batch.writers, &batch.results);
}

/* For `cp` and its like: paths start at / and mean what they mean to any program in the box. */
static int transfer_run(UNUSED Json *request, UNUSED Json *result, Error **error) {
    Server server = {.wire = wire_new(STDIN_FILENO, STDOUT_FILENO, -1), .tree = TREE_INIT, .root = "/"};
    server.tree.follows = true;
    if (tree_open(&server.tree, server.root) < 0)
        return error_errno(error, "cannot open / in the box");
    serve_batches(&server);
    return 0;
}

GUEST_OP(transfer_op) = {.name = "transfer", .run = transfer_run};
