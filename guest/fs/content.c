/* Reading, writing and editing one file. */
#include "guest/fs/fs.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#define CHUNK (64 * KIB)
#define MAX_EDITED (64 * MIB)
#define MAX_COUNTED (64 * MIB) /* read beyond the wanted lines, only to count the rest */

int fs_open_file(const char *path, int flags, struct stat *status, Error **error) {
    AUTO_CLOSE int fd = open(path, flags | O_CLOEXEC | O_NONBLOCK | O_NOCTTY, 0666);
    if (fd < 0 || fstat(fd, status) < 0)
        return error_errno(error, "cannot open %s", path);
    if (S_ISDIR(status->st_mode))
        return error_kind(error, "is-folder", "%s is a folder", path);
    if (!S_ISREG(status->st_mode))
        return error_kind(error, "usage", "%s is not a regular file", path);
    return fd_take(&fd);
}

int fs_not_text(const char *path, Error **error) {
    return error_kind(error, "binary", "%s holds NUL bytes, so it is binary or UTF-16 and not UTF-8 text",
                      path);
}

typedef struct Window {
    int64_t first, end; /* the wanted lines, counted from 0 */
    size_t max_bytes;
    int64_t line; /* the one being read */
    size_t whole; /* the length of the complete lines in the output */
    bool open_line, truncated;
} Window;

/* A line that does not fit is left for the next call, unless it is the first: that one is cut. */
static void window_keep(Window *window, Buf *output, const char *bytes, size_t length) {
    size_t room = window->max_bytes - output->length;
    buf_add(output, bytes, SMALLER(length, room));
    if (length <= room)
        return;
    window->truncated = !window->whole;
    window->end = window->line + window->truncated;
    if (window->whole)
        output->length = window->whole;
}

static void window_add(Window *window, Buf *output, const char *bytes, size_t length) {
    for (const char *end = bytes + length, *next; bytes < end; bytes = next) {
        const char *feed = memchr(bytes, '\n', (size_t)(end - bytes));
        next = feed ? feed + 1 : end;
        if (window->line >= window->first && window->line < window->end && !window->truncated)
            window_keep(window, output, bytes, (size_t)(next - bytes));
        window->open_line = !feed;
        if (feed) {
            window->line++;
            window->whole = output->length;
        }
    }
}

static int read_lines(FsCall *call, int fd, size_t max_bytes, Error **error) {
    Window window = {.first = json_int(call->request, "offset", 0), .max_bytes = max_bytes};
    window.end = window.first + json_int(call->request, "limit", INT32_MAX);
    AUTO_FREE char *chunk = xrealloc(NULL, CHUNK);
    ssize_t n = CHUNK;
    for (size_t total = 0, beyond = 0; n == CHUNK && beyond < MAX_COUNTED; total += CHUNK) {
        if ((n = fd_read_full(fd, chunk, CHUNK)) < 0)
            return error_errno(error, "cannot read %s", call->path);
        if (!total && memchr(chunk, '\0', (size_t)n))
            return fs_not_text(call->path, error);
        window_add(&window, &call->output, chunk, (size_t)n);
        beyond += window.line >= window.end || window.truncated ? CHUNK : 0;
    }
    int64_t seen = window.line + window.open_line;
    json_set_int(call->result, "lines", LARGER(SMALLER(seen, window.end) - window.first, 0));
    json_set_bool(call->result, "truncated", window.truncated);
    if (n != CHUNK)
        json_set_int(call->result, "totalLines", seen);
    if (n == CHUNK || window.end < seen)
        json_set_int(call->result, "nextOffset", window.end);
    return 0;
}

static int read_bytes(FsCall *call, int fd, size_t max_bytes, Error **error) {
    int64_t offset = json_int(call->request, "offset", 0);
    if (offset && lseek(fd, offset, SEEK_SET) < 0)
        return error_errno(error, "cannot read %s", call->path);
    /* One byte more tells whether the file goes on; its size does not, in /proc. */
    ssize_t n = fd_read_full(fd, buf_reserve(&call->output, max_bytes + 1), max_bytes + 1);
    if (n < 0)
        return error_errno(error, "cannot read %s", call->path);
    buf_commit(&call->output, SMALLER((size_t)n, max_bytes));
    if ((size_t)n > max_bytes)
        json_set_int(call->result, "nextOffset", offset + (int64_t)max_bytes);
    return 0;
}

int fs_read(FsCall *call, Error **error) {
    struct stat status;
    AUTO_CLOSE int fd = fs_open_file(call->path, O_RDONLY, &status, error);
    if (fd < 0)
        return -1;
    json_set_int(call->result, "size", status.st_size);
    json_set_int(call->result, "modifiedMs", fs_modified_ms(&status));
    size_t max_bytes = (size_t)json_int(call->request, "maxBytes", FS_MAX_CONTENT);
    bool raw = streq(json_str(call->request, "encoding"), "base64");
    return (raw ? read_bytes : read_lines)(call, fd, max_bytes, error);
}

/* In place, so that the file keeps its mode, owner and links. The space is claimed first and a cancellation
 * waits, so that neither a full disk nor an impatient client leaves half a file. */
static int store(FsCall *call, int fd, off_t old_size, off_t at, const Buf *content, Error **error) {
    off_t size = at + (off_t)content->length;
    if (size > old_size && fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, size) < 0 &&
        (errno == ENOSPC || errno == EDQUOT))
        return error_errno(error, "cannot write %s", call->path);
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_BLOCK, &all, &before);
    int status = 0;
    if (lseek(fd, at, SEEK_SET) < 0 || fd_write_all(fd, content->data, content->length) < 0 ||
        (size < old_size && ftruncate(fd, size) < 0))
        status = error_errno(error, "cannot write %s", call->path);
    sigprocmask(SIG_SETMASK, &before, NULL);
    json_set_int(call->result, "size", size);
    return status;
}

int fs_write(FsCall *call, Error **error) {
    struct stat status;
    AUTO_ERROR Error *cause = NULL;
    AUTO_CLOSE int fd = fs_open_file(call->path, O_WRONLY | O_CREAT, &status, &cause);
    if (fd < 0 && cause->number != ENOENT)
        return error_move(error, &cause);
    if (fd < 0) {
        AUTO_FREE char *folder = path_parent(call->path);
        if (dir_make(folder, 0777, error) < 0 ||
            (fd = fs_open_file(call->path, O_WRONLY | O_CREAT, &status, error)) < 0)
            return -1;
    }
    off_t at = json_flag(call->request, "append") ? status.st_size : 0;
    return store(call, fd, status.st_size, at, &call->input, error);
}

static bool ends_lines_with_crlf(const Buf *text) {
    const char *start = buf_text(text), *end = start + text->length;
    bool any = false;
    for (const char *at = start; (at = memchr(at, '\n', (size_t)(end - at))); at++, any = true)
        if (at == start || at[-1] != '\r')
            return false;
    return any;
}

/* Models write bare line feeds whatever the file has. */
static void add_with_line_ends(Buf *text, const char *bytes, size_t length, bool crlf) {
    size_t done = 0;
    for (size_t i = 0; crlf && i < length; i++)
        if (bytes[i] == '\n' && (!i || bytes[i - 1] != '\r')) {
            buf_add(text, bytes + done, i - done);
            buf_add(text, "\r", 1);
            done = i;
        }
    buf_add(text, bytes + done, length - done);
}

/* Returns the number of replacements. */
static int64_t replace_all(const Buf *text, const Buf *old, const Buf *new, Buf *edited) {
    const char *at = buf_text(text), *end = at + text->length;
    int64_t count = 0;
    for (const char *found; (found = memmem(at, (size_t)(end - at), old->data, old->length)); count++) {
        if (edited->length <= MAX_EDITED) {
            buf_add(edited, at, (size_t)(found - at));
            buf_add(edited, new->data, new->length);
        }
        at = found + old->length;
        if (!old->length)
            return 1;
    }
    buf_add(edited, at, (size_t)(end - at));
    return count;
}

int fs_edit(FsCall *call, Error **error) {
    struct stat status;
    AUTO_CLOSE int fd = fs_open_file(call->path, O_RDWR, &status, error);
    AUTO_BUF Buf text = {0};
    if (fd < 0)
        return -1;
    if (status.st_size > (off_t)MAX_EDITED)
        return error_kind(error, "limit", "%s is over the limit of %zu MiB for an edit", call->path,
                          MAX_EDITED / MIB);
    if (fd_read_all(fd, MAX_EDITED, &text, error) < 0)
        return error_prefix(error, "%s", call->path);

    AUTO_BUF Buf old = {0};
    AUTO_BUF Buf new = {0};
    AUTO_BUF Buf edited = {0};
    size_t split = SMALLER((size_t)json_int(call->request, "oldLength", 0), call->input.length);
    bool crlf = ends_lines_with_crlf(&text);
    add_with_line_ends(&old, buf_text(&call->input), split, crlf);
    add_with_line_ends(&new, buf_text(&call->input) + split, call->input.length - split, crlf);
    if (!old.length && text.length)
        return error_kind(error, "usage", "the text to replace is empty, and %s is not", call->path);
    int64_t count = replace_all(&text, &old, &new, &edited);
    if (!count && !crlf && memchr(buf_text(&text), '\r', text.length))
        return error_kind(error, "no-match",
                          "the text to replace is not in %s, some of whose lines end in a carriage return; "
                          "replace within one line at a time",
                          call->path);
    if (!count)
        return error_kind(error, "no-match",
                          "the text to replace is not in %s; it must match exactly, spaces too", call->path);
    if (count > 1 && !json_flag(call->request, "all"))
        return error_kind(
            error, "ambiguous",
            "the text to replace occurs %lld times in %s; give more of its surroundings, or replace all",
            (long long)count, call->path);
    if (edited.length > MAX_EDITED)
        return error_kind(error, "limit", "the edit would take %s over the limit of %zu MiB", call->path,
                          MAX_EDITED / MIB);
    json_set_int(call->result, "replacements", count);
    return store(call, fd, (off_t)text.length, 0, &edited, error);
}
