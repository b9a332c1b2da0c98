/* The box's changes as a patch. Both versions go into a scratch repository as two commits, so no name or file
 * of the guest's ever lies on the host's disk, and git writes the patch that git will read. */
#include "daemon/workspace/workspace.h"

#include "daemon/workspace/repo.h"
#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#define MAX_PATCHED_FILE (512 * MIB)

static int flush(Buf *stream, int fd) {
    int status = fd_write_all(fd, stream->data, stream->length);
    buf_consume(stream, stream->length);
    return status;
}

static int add_file(Workspace *workspace, const Item *item, const Version *version, Buf *stream, int fd) {
    AUTO_READER FileReader file = {0};
    AUTO_FREE char *path = tree_join(repo_visit(workspace, "")->prefix, item->entry->key.path);
    if (version_hollow(version))
        return 0;
    if (store_read(&workspace->store, version, &file) < 0)
        return -1;
    buf_printf(stream, "M %s inline ",
               S_ISLNK(version->mode) ? "120000"
               : version->mode & 0100 ? "100755"
                                      : "100644");
    git_quote(path, stream);
    buf_printf(stream, "\ndata %llu\n", (unsigned long long)version->size);
    if (version->size > TREE_CHUNK)
        return flush(stream, fd) < 0 ? -1 : reader_to_fd(&file.reader, fd);
    return reader_to_buf(&file.reader, SIZE_MAX, stream) < 0 ? -1
           : stream->length > MIB                            ? flush(stream, fd)
                                                             : 0;
}

/* Here item->host stands for the base. */
static int write_stream(Workspace *workspace, const Items *items, int fd) {
    AUTO_BUF Buf stream = {0};
    for (int side = 0; side < 2; side++) {
        buf_printf(&stream, "commit refs/heads/%s\ncommitter a <a> 0 +0000\ndata 0\n", side ? "box" : "base");
        ITEMS_FOREACH (item, items)
            if (add_file(workspace, item, side ? &item->box : &item->host, &stream, fd) < 0)
                return -1;
    }
    return flush(&stream, fd) < 0 || lseek(fd, 0, SEEK_SET) < 0 ? -1 : 0;
}

/* The base of a large file is not stored, but the host has it unless it has changed there too. */
static bool find_base(Workspace *workspace, Item *item) {
    const Version *base = &item->entry->record.base;
    item->host = *base;
    if (item->box.size > MAX_PATCHED_FILE || base->size > MAX_PATCHED_FILE)
        return false;
    if (base->pack || !base->size)
        return true;
    bool found = host_read(workspace, item, KEEP_SCRATCH) == 0 && version_same_content(&item->host, base);
    item->host.mode = base->mode;
    return found;
}

int workspace_diff(Workspace *workspace, Request *request, Error **error) {
    AUTO_ITEMS Items changes = {0};
    AUTO_ITEMS Items items = {0};
    if (peer_changes(workspace, request, KEEP_SCRATCH, &changes, error) < 0)
        return -1;
    ITEMS_FOREACH (item, &changes) {
        const char *path = item->entry->key.path;
        if (version_hollow(&item->box) && version_hollow(&item->entry->record.base))
            continue;
        if (path_is_barred(workspace, path)) {
            strv_add(&request->refused, path);
        } else if (!find_base(workspace, item)) {
            strv_take(&request->failures,
                      strf("%s is too large for a patch; `agentbox pull` takes it", path));
        } else {
            request_note(request, path, &item->host, &item->box);
            *items_add(&items, NULL) = *item;
        }
    }
    if (!items.count || request->patch < 0)
        return 0;
    AUTO_BUF Buf config = {0};
    repo_format(repo_visit(workspace, ""), &config);
    AUTO_SCRATCH char *scratch = git_scratch(workspace->setup.store, config.data, NULL, error);
    if (!scratch)
        return -1;
    AUTO_FREE char *path = strf("%s/stream", scratch);
    AUTO_CLOSE int stream = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (stream < 0 || write_stream(workspace, &items, stream) < 0)
        return error_errno(error, "cannot gather the box's changes");
    const int fds[] = {stream, request->patch};
    const Git git = {
        .folder = scratch, .sealed = true, .fds = fds, .fd_count = COUNT(fds), .timeout_ms = 600000};
    if (git_run(&git,
                ARGV("-c", "core.fsync=none", "-c", "core.compression=0", "-c", "fastimport.unpackLimit=0",
                     "fast-import", "--quiet", "--depth=0"),
                error) < 0 ||
        git_run(&git, ARGV("diff-tree", "-r", "--patch", "--binary", "--find-renames", "base", "box"),
                error) < 0)
        return error_prefix(error, "cannot make the patch");
    return 0;
}
