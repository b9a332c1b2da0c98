#include "daemon/workspace/transfer.h"

#include "daemon/box/exec.h"
#include "daemon/workspace/workspace.h"
#include "proto/file.h"

#include <errno.h>
#include <unistd.h>

enum { SILENCE_MS = 120000, MAX_DOWNLOAD_ENTRIES = 2000000 };

typedef struct Job {
    Transfer *transfer;
    int fd;
    int (*run)(Wire *wire, Transfer *transfer, Error **error);
} Job;

/* Ends the batch and reads its one answer, if it has any. */
static int conclude(Wire *wire, SyncHeader *answer, char **path, Error **error) {
    sync_send(wire, (SyncHeader){.type = SYNC_END}, "");
    wire_flush(wire);
    SyncHeader header = {0};
    for (int i = 0; i < 2 && header.type != SYNC_END; i++) {
        const char *text = sync_receive(wire, &header);
        if (!text)
            return error_errno(error, "lost contact with the box");
        if (i == 0) {
            *answer = header;
            *path = xstrdup(text);
        }
    }
    return 0;
}

/* The name that a source keeps inside a folder; "" for FOLDER/., whose content goes there. */
static char *kept_name(const char *source) {
    AUTO_FREE char *plain = path_tidy("/", source);
    return xstrdup(str_ends(source, "/.") ? "" : path_name(plain));
}

static int transfer_send(Wire *wire, Transfer *transfer, Error **error) {
    AUTO_FREE char *absolute = path_tidy("/", transfer->box);
    const char *named = absolute + 1;
    AUTO_FREE char *name = kept_name(transfer->host);
    SyncHeader answer = {0};
    if (transfer->into) {
        AUTO_FREE char *ignored = NULL;
        sync_send(wire, (SyncHeader){.type = SYNC_STAT}, named);
        if (conclude(wire, &answer, &ignored, error) < 0)
            return -1;
    }
    bool inside = transfer->into && (S_ISDIR(answer.state.mode) || str_ends(transfer->box, "/"));
    AUTO_FREE char *target = tree_join(named, inside ? name : "");
    AUTO_FREE char *failed = NULL;
    SyncWalk walk = {.follow = transfer->follow, .filter = transfer->filter, .context = transfer->context};
    if (sync_send_tree(wire, transfer->host, target, &walk, error) < 0 ||
        conclude(wire, &answer, &failed, error) < 0)
        return -1;
    transfer->files = walk.files;
    transfer->bytes = walk.bytes;
    if (answer.type != SYNC_RESULT)
        return 0;
    errno = (int)answer.number;
    return error_kind(error, "files", "cannot write /%s in the box: %m", failed);
}

static int refuse_target(const char *target, Error **error) {
    return error_set(error, "nothing from a box may become %s; copy it under another name", target);
}

/* The user chose the target, so links on the way to it count. The box chooses only what lies below it. */
static int take_entry(Wire *wire, Transfer *transfer, SyncHeader *header, Tree *tree, const char *target,
                      const char *below, Error **error) {
    AUTO_FREE char *path = tree_join(path_name(target), below);
    if (*below ? !tree_path_valid(below) : S_ISLNK(header->number))
        return error_set(error, "the box sent the path \"%.200s\", which is not allowed", below);
    AUTO_FREE char *whole = tree_join(target, below);
    if (tree_path_protected(below) || (transfer->survey && path_is_barred(transfer->survey, whole))) {
        /* A folder may be barred only as the way to one file, and is then made by the others in it. */
        if (S_ISDIR(header->number) && !tree_path_protected(below))
            return 0;
        transfer->refused++;
        return *below ? 0 : refuse_target(target, error);
    }
    FileState result;
    header->flags = SYNC_ANY;
    header->number &= S_IFMT | 0755;
    errno = EINVAL;
    if (!(header->number & S_IFMT) || sync_apply(&wire->body, header, tree, path, &result) < 0)
        return error_errno(error, "cannot write %s", whole);
    transfer->files += !S_ISDIR(header->number);
    transfer->bytes += result.size;
    return 0;
}

static char *download_target(const Transfer *transfer, Error **error) {
    struct stat status;
    bool folder = stat(transfer->host, &status) == 0 && S_ISDIR(status.st_mode);
    if (!folder && str_ends(transfer->host, "/")) {
        error_set(error, "there is no folder %s", transfer->host);
        return NULL;
    }
    if (!folder && stat(transfer->host, &status) == 0 && !S_ISREG(status.st_mode)) {
        error_set(error, "%s is not a file; `agentbox exec -- cat PATH` writes to a stream", transfer->host);
        return NULL;
    }
    AUTO_FREE char *real = folder ? realpath(transfer->host, NULL) : NULL;
    AUTO_FREE char *name = kept_name(transfer->box);
    AUTO_FREE char *target = tree_join(real ? real : transfer->host, folder && transfer->into ? name : "");
    if (tree_path_protected(path_name(target))) {
        refuse_target(target, error);
        return NULL;
    }
    /* Barred paths are known by their real names. */
    AUTO_FREE char *parent = path_parent(target);
    AUTO_FREE char *real_parent = realpath(parent, NULL);
    if (!real_parent)
        error_errno(error, "cannot open %s", parent);
    return real_parent ? path_tidy(real_parent, path_name(target)) : NULL;
}

int transfer_receive(Wire *wire, Transfer *transfer, Error **error) {
    AUTO_FREE char *target = download_target(transfer, error);
    if (!target)
        return -1;
    AUTO_FREE char *parent = path_parent(target);
    AUTO_TREE Tree tree = TREE_INIT;
    if (tree_open(&tree, parent) < 0)
        return error_errno(error, "cannot open %s", parent);
    sync_send(wire, (SyncHeader){.type = SYNC_TREE}, transfer->box);
    sync_send(wire, (SyncHeader){.type = SYNC_END}, "");
    wire_flush(wire);
    for (int count = 0; count < MAX_DOWNLOAD_ENTRIES; count++) {
        SyncHeader header;
        const char *path = sync_receive(wire, &header);
        if (!path)
            return error_errno(error, "lost contact with the box");
        if (header.type == SYNC_RESULT && !header.number)
            return 0;
        if (header.type != SYNC_PUT) {
            error_set(error, "in the box: %s", path);
            if (error && header.number == ENOENT)
                (*error)->number = ENOENT;
            return -1;
        }
        const char *below = streq(path, ".") ? "" : str_after(path, "./");
        if (take_entry(wire, transfer, &header, &tree, target, below ? below : path, error) < 0)
            return -1;
    }
    return error_kind(error, "limit", "the box sent more than the limit of %d files", MAX_DOWNLOAD_ENTRIES);
}

static int work(void *argument, Error **error) {
    Job *job = argument;
    AUTO_WIRE Wire wire = wire_new(job->fd, job->fd, SILENCE_MS);
    return job->run(&wire, job->transfer, error);
}

static int run(Box *box, Job job, Error **error) {
    Transfer *transfer = job.transfer;
    if (strlen(transfer->box) > TREE_MAX_PATH)
        return error_kind(error, "limit", "a path in the box may have at most %d bytes", TREE_MAX_PATH);
    AUTO_JSON Json *request = exec_request(box, transfer->root);
    json_set_str(request, "op", "transfer");
    AUTO_REMOTE Remote *remote = link_open(box->link, request, error);
    AUTO_CLOSE int fd = remote ? remote_socket(remote, error) : -1;
    if (fd < 0)
        return -1;
    job.fd = fd;
    box_hold(box);
    int status = task_offload(work, &job, error);
    box_unhold(box);
    return status;
}

int transfer_upload(Box *box, Transfer *transfer, Error **error) {
    return run(box, (Job){.transfer = transfer, .run = transfer_send}, error);
}

int transfer_download(Box *box, Transfer *transfer, Error **error) {
    return run(box, (Job){.transfer = transfer, .run = transfer_receive}, error);
}
