/* Three-way merges of one path. Mode and content merge apart; git merges lines. */
#include "daemon/workspace/workspace.h"

#include "daemon/workspace/git.h"
#include "proto/file.h"

#include <sys/mman.h>
#include <unistd.h>

static int to_memory_file(Store *store, const Version *version) {
    AUTO_BUF Buf content = {0};
    if (version->size > STORE_MAX_CONTENT || store_load(store, version, &content) < 0 ||
        memchr(buf_text(&content), '\0', content.length))
        return -1;
    AUTO_CLOSE int fd = memfd_create("merge", MFD_CLOEXEC);
    return fd < 0 || fd_write_all(fd, content.data, content.length) < 0 ? -1 : fd_take(&fd);
}

/* Git sees three descriptors and no name, repository or configuration, so the guest chooses nothing but the
 * text. */
static bool merge_lines(Store *store, const Version *base, const Version *source, const Version *target,
                        Version *merged) {
    AUTO_CLOSE int base_fd = to_memory_file(store, base);
    AUTO_CLOSE int source_fd = base_fd < 0 ? -1 : to_memory_file(store, source);
    AUTO_CLOSE int target_fd = source_fd < 0 ? -1 : to_memory_file(store, target);
    AUTO_CLOSE int result = target_fd < 0 ? -1 : memfd_create("merged", MFD_CLOEXEC);
    const int fds[] = {-1, result, -1, target_fd, base_fd, source_fd};
    Git git = {.folder = "/", .sealed = true, .fds = fds, .fd_count = COUNT(fds), .timeout_ms = 60000};
    if (result < 0 ||
        git_run(&git, ARGV("merge-file", "-p", "/proc/self/fd/3", "/proc/self/fd/4", "/proc/self/fd/5"),
                NULL) < 0)
        return false;
    AUTO_READER FileReader text = file_reader_range(result, 0, (uint64_t)lseek(result, 0, SEEK_END));
    return store_keep(store, KEEP_SCRATCH, &text.reader, &(FileState){.mode = S_IFREG}, merged) == 0;
}

static Outcome merge_files(Store *store, const Version *base, const Version *source, const Version *target,
                           Version *merged) {
    /* Where both added the file, an empty one has nothing to lose. It is also what an interrupted write
     * leaves. */
    bool added = !S_ISREG(base->mode);
    if (version_same_content(source, target) || (added ? !source->size : version_same_content(source, base)))
        *merged = *target;
    else if (added ? !target->size : version_same_content(target, base))
        *merged = *source;
    else if (added || !merge_lines(store, base, source, target, merged))
        return OUTCOME_CONFLICT;
    merged->mode = source->mode == base->mode ? target->mode : source->mode;
    return version_equal(merged, source)   ? OUTCOME_TAKE
           : version_equal(merged, target) ? OUTCOME_ARRIVED
                                           : OUTCOME_MERGED;
}

Outcome merge_versions(Store *store, const Version *base, const Version *source, const Version *target,
                       Version *merged) {
    if (version_equal(source, base))
        return OUTCOME_UNCHANGED;
    if (version_equal(source, target))
        return OUTCOME_ARRIVED;
    if (version_equal(target, base))
        return OUTCOME_TAKE;
    if (S_ISREG(source->mode) && S_ISREG(target->mode))
        return merge_files(store, base, source, target, merged);
    if (version_hollow(target) && (version_hollow(base) || version_hollow(source)))
        return source->mode || S_ISDIR(base->mode) ? OUTCOME_TAKE : OUTCOME_ARRIVED;
    /* The target put a file in the place of a folder, which the source has removed or given another mode. */
    return S_ISDIR(base->mode) && version_hollow(source) ? OUTCOME_ARRIVED : OUTCOME_CONFLICT;
}
