#include "proto/sync.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#define BODY_FAILED UINT32_MAX
#define MAX_BODY (UINT64_C(64) << 30)
#define BUFFER (128 * KIB)

/* Daemon and helper share a machine, so the header travels as it lies in memory. */
_Static_assert(sizeof(SyncHeader) == 56, "the header has no padding");

static int broken(Wire *wire, int number) {
    wire->failure = wire->failure ? wire->failure : number;
    errno = wire->failure;
    return -1;
}

static void wait_or_break(Wire *wire, int fd, short events) {
    if (errno != EAGAIN && errno != EINTR)
        broken(wire, errno);
    else if (poll(&(struct pollfd){.fd = fd, .events = events}, 1, wire->timeout_ms) == 0)
        broken(wire, ETIMEDOUT);
}

int wire_flush(Wire *wire) {
    while (wire->output.length && !wire->failure) {
        ssize_t n = write(wire->out, wire->output.data, wire->output.length);
        if (n < 0)
            wait_or_break(wire, wire->out, POLLOUT);
        else
            buf_consume(&wire->output, (size_t)n);
    }
    buf_consume(&wire->output, wire->output.length);
    return wire->failure ? broken(wire, 0) : 0;
}

/* The next `length` bytes, which last until the next call. */
static const char *take(Wire *wire, size_t length) {
    buf_consume(&wire->input, wire->lent);
    wire->lent = 0;
    while (wire->input.length < length && !wire->failure) {
        ssize_t n = read(wire->in, buf_reserve(&wire->input, BUFFER), BUFFER);
        if (n > 0)
            buf_commit(&wire->input, (size_t)n);
        else if (n == 0)
            broken(wire, ECONNRESET);
        else
            wait_or_break(wire, wire->in, POLLIN);
    }
    if (wire->failure) {
        errno = wire->failure;
        return NULL;
    }
    wire->lent = length;
    return buf_text(&wire->input);
}

static ssize_t body_next(Reader *reader, const char **bytes) {
    Wire *wire = CONTAINER(reader, Wire, body);
    if (!wire->in_body)
        return 0;
    uint32_t length;
    const char *prefix = take(wire, sizeof(length));
    if (!prefix)
        return -1;
    memcpy(&length, prefix, sizeof(length));
    if (length == 0 || length == BODY_FAILED) {
        wire->in_body = false;
        errno = ESTALE;
        return length ? -1 : 0;
    }
    if (length > TREE_CHUNK || length > wire->body_left)
        return broken(wire, EPROTO);
    wire->body_left -= length;
    *bytes = take(wire, length);
    return *bytes ? (ssize_t)length : -1;
}

Wire wire_new(int in, int out, int timeout_ms) {
    return (Wire){.body = {body_next}, .in = in, .out = out, .timeout_ms = timeout_ms};
}

void wire_clear(Wire *wire) {
    buf_clear(&wire->input);
    buf_clear(&wire->output);
    buf_clear(&wire->path);
}

const char *sync_receive(Wire *wire, SyncHeader *header) {
    const char *bytes;
    while (body_next(&wire->body, &bytes) > 0)
        ;
    if (!(bytes = take(wire, sizeof(*header))))
        return NULL;
    memcpy(header, bytes, sizeof(*header));
    if (header->type < SYNC_END || header->type > SYNC_CHANGE || header->path_length > TREE_MAX_PATH)
        broken(wire, EPROTO);
    if (!(bytes = take(wire, header->path_length)))
        return NULL;
    if (memchr(bytes, '\0', header->path_length)) {
        broken(wire, EPROTO);
        return NULL;
    }
    buf_consume(&wire->path, wire->path.length);
    buf_add(&wire->path, bytes, header->path_length);
    wire->body_left = header->type == SYNC_PUT ? header->size : MAX_BODY;
    wire->in_body = header->type == SYNC_PUT || header->type == SYNC_GIT || header->type == SYNC_DATA;
    return buf_text(&wire->path);
}

void sync_encode(Buf *out, SyncHeader header, const char *path) {
    header.path_length = (uint16_t)strnlen(path, TREE_MAX_PATH);
    buf_add(out, &header, sizeof(header));
    buf_add(out, path, header.path_length);
}

void sync_send(Wire *wire, SyncHeader header, const char *path) {
    if (wire->output.length >= BUFFER)
        wire_flush(wire);
    sync_encode(&wire->output, header, path);
}

static void send_chunk(Wire *wire, const char *bytes, uint32_t length) {
    if (wire->output.length >= BUFFER)
        wire_flush(wire);
    buf_add(&wire->output, &length, sizeof(length));
    buf_add(&wire->output, bytes, bytes ? length : 0);
}

int sync_send_body(Wire *wire, Reader *content) {
    const char *bytes;
    ssize_t n = 0;
    while (content && !wire->failure && (n = content->next(content, &bytes)) > 0)
        send_chunk(wire, bytes, (uint32_t)n);
    int cause = errno;
    send_chunk(wire, NULL, n < 0 ? BODY_FAILED : 0);
    errno = cause;
    return n < 0 ? -1 : 0;
}

void sync_send_bytes(Wire *wire, const void *bytes, size_t length) {
    for (size_t done = 0; done < length; done += TREE_CHUNK)
        send_chunk(wire, (const char *)bytes + done, (uint32_t)SMALLER(length - done, TREE_CHUNK));
    send_chunk(wire, NULL, 0);
}

int sync_apply(Reader *content, const SyncHeader *header, Tree *tree, const char *path, FileState *result) {
    if (!tree_path_valid(path)) {
        errno = EINVAL;
        return -1;
    }
    TreeChange change = {.mode = header->number,
                         .mtime = header->mtime,
                         .size = header->size,
                         .expected = header->flags & SYNC_ANY ? NULL : &header->state,
                         .clears = header->flags & SYNC_CLEARS,
                         .content = content};
    return tree_apply(tree, path, &change, result);
}

/* One step of a walk, with the way back to its start. */
typedef struct Step {
    const struct Step *above;
    const char *path; /* relative to the start */
    struct stat status;
} Step;

typedef struct Walker {
    Wire *wire;
    SyncWalk *walk;
    const char *source, *name;
} Walker;

static int walk_failed(const Walker *walker, const Step *step, Error **error) {
    AUTO_FREE char *path = tree_join(walker->source, step->path);
    return error_errno(error, "cannot read %s", path);
}

static int send_step(const Walker *walker, Step *step, int folder, const char *name, Error **error);

static int send_children(const Walker *walker, const Step *step, int fd, Error **error) {
    DIR *listing = fdopendir(fd);
    if (!listing) {
        fd_close(&fd);
        return walk_failed(walker, step, error);
    }
    int status = 0;
    for (const struct dirent *entry; status == 0 && !walker->wire->failure && (entry = readdir(listing));) {
        AUTO_FREE char *path = tree_join(step->path, entry->d_name);
        if (!streq(entry->d_name, ".") && !streq(entry->d_name, ".."))
            status = send_step(walker, &(Step){.above = step, .path = path}, fd, entry->d_name, error);
    }
    closedir(listing);
    return status;
}

static int send_step(const Walker *walker, Step *step, int folder, const char *name, Error **error) {
    SyncWalk *walk = walker->walk;
    bool follow = walk->follow || !step->above;
    if (fstatat(folder, name, &step->status, follow ? 0 : AT_SYMLINK_NOFOLLOW) < 0)
        return step->above && (errno == ENOENT || errno == ELOOP) ? 0 : walk_failed(walker, step, error);
    mode_t mode = step->status.st_mode;
    for (const Step *at = step->above; at; at = at->above)
        if (at->status.st_ino == step->status.st_ino && at->status.st_dev == step->status.st_dev)
            return 0;
    if (!S_ISREG(mode) && !S_ISDIR(mode) && !S_ISLNK(mode))
        return step->above ? 0 : error_set(error, "%s is not a file, a folder or a symlink", walker->source);
    if (walk->filter && !walk->filter(walk->context, step->path, &mode))
        return 0;
    AUTO_FREE char *path = tree_join(walker->name, step->path);
    AUTO_READER FileReader file = {0};
    errno = ENAMETOOLONG;
    if ((step->above && !tree_path_valid(step->path)) || strlen(path) > TREE_MAX_PATH ||
        file_reader_open(&file, folder, name, follow) < 0)
        return walk_failed(walker, step, error);
    walk->files += !S_ISDIR(file.state.mode);
    walk->bytes += file.left;
    SyncHeader header = {
        .type = SYNC_PUT, .flags = SYNC_ANY | SYNC_SILENT, .mtime = file.mtime, .size = file.left};
    header.number = (file.state.mode & S_IFMT) | (mode & 0777);
    sync_send(walker->wire, header, path);
    if (sync_send_body(walker->wire, &file.reader) < 0)
        return walk_failed(walker, step, error);
    return S_ISDIR(file.state.mode) ? send_children(walker, step, fd_take(&file.fd), error) : 0;
}

int sync_send_tree(Wire *wire, const char *source, const char *name, SyncWalk *walk, Error **error) {
    const Walker walker = {.wire = wire, .walk = walk, .source = source, .name = name};
    return send_step(&walker, &(Step){.path = ""}, AT_FDCWD, source, error);
}
