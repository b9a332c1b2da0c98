#include "proto/tree.h"

#include "proto/file.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/openat2.h>
#include <stdio.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define BILLION INT64_C(1000000000)
#define DISK_RESERVE (128 * MIB)

static int fail(int number) {
    errno = number;
    return -1;
}

static int64_t nanoseconds(struct timespec time) {
    return (int64_t)((uint64_t)time.tv_sec * BILLION + (uint64_t)time.tv_nsec);
}

static int64_t clock_now(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return nanoseconds(now);
}

static int64_t file_mtime(const struct stat *status) {
    return nanoseconds(status->st_mtim);
}

FileState file_state(const struct stat *status) {
    uint32_t mode = status->st_mode & (S_IFMT | 0777);
    if (S_ISDIR(mode))
        return (FileState){.mode = mode | 0700};
    return (FileState){.mark = (status->st_ino * 0x9e3779b97f4a7c15U) ^ (uint64_t)file_mtime(status),
                       .ctime = nanoseconds(status->st_ctim),
                       .size = (uint64_t)status->st_size,
                       .mode = mode};
}

bool file_state_equal(const FileState *a, const FileState *b) {
    return a->mode == b->mode && a->mark == b->mark && a->ctime == b->ctime && a->size == b->size;
}

bool file_state_racy(const FileState *state) {
    /* Whole seconds give away a file system with coarse timestamps. */
    int64_t margin = state->ctime % BILLION ? 0 : 2 * BILLION, now = clock_now(CLOCK_REALTIME_COARSE);
    return state->ctime >= now - margin && state->ctime < now + BILLION;
}

bool tree_path_valid(const char *path) {
    size_t depth = 0;
    for (const char *at = path;; at++) {
        size_t length = (size_t)(strchrnul(at, '/') - at);
        if (length > NAME_MAX || (length <= 2 && strspn(at, ".") == length) || ++depth > TREE_MAX_DEPTH)
            return false;
        at += length;
        if (!*at)
            return at - path <= TREE_MAX_PATH;
    }
}

/* Code points that file systems which fold names skip: U+00AD, U+2000 to U+207F, and U+FE00 to U+FEFF. */
static size_t ignorable(const unsigned char *at) {
    if (at[0] == 0xc2 && at[1] == 0xad)
        return 2;
    bool skipped = (at[0] == 0xe2 && (at[1] | 1) == 0x81) || (at[0] == 0xef && (at[1] | 3) == 0xbb);
    return skipped && at[2] >= 0x80 ? 3 : 0;
}

static bool is_alias(const char *part, const char *name) {
    const unsigned char *at = (const unsigned char *)part;
    for (;; at++, name++) {
        while (ignorable(at))
            at += ignorable(at);
        if (!*name || tolower(*at) != *name)
            break;
    }
    /* FAT and NTFS drop trailing dots and spaces, and a colon names a stream of the same file. */
    at += strspn((const char *)at, ". ");
    return !*name && strchr("/\\:", *at);
}

bool tree_path_protected(const char *path) {
    for (const char *at = path; *at; at += strcspn(at, "/\\"), at += *at != '\0')
        if (is_alias(at, ".git") || is_alias(at, "git~1") || is_alias(at, ".agentbox") ||
            is_alias(at, "agentb~1"))
            return true;
    return false;
}

char *tree_join(const char *folder, const char *name) {
    char *path = xrealloc(NULL, strlen(folder) + strlen(name) + 2);
    stpcpy(stpcpy(stpcpy(path, folder), *folder && *name ? "/" : ""), name);
    return path;
}

char *path_resolve(const char *folder, const char *home, const char *typed) {
    const char *in_home = streq(typed, "~") ? "" : str_after(typed, "~/");
    return in_home && home ? tree_join(home, in_home) : tree_join(*typed == '/' ? "" : folder, typed);
}

char *path_tidy(const char *folder, const char *path) {
    AUTO_FREE char *whole = path_resolve(folder, NULL, path);
    AUTO_STRV Strv parts = {0};
    for (char *rest = whole, *part; (part = strsep(&rest, "/"));) {
        if (streq(part, "..") && parts.count) {
            parts.count--;
            free(TAKE(parts.items[parts.count]));
        } else if (*part && !streq(part, ".") && !streq(part, "..")) {
            strv_add(&parts, part);
        }
    }
    AUTO_FREE char *joined = strv_join(&parts, "/");
    return strf("/%s", joined);
}

int tree_open(Tree *tree, const char *folder) {
    tree_close(tree);
    tree->root = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return tree->root < 0 ? -1 : 0;
}

bool tree_is_at(const Tree *tree, const char *folder) {
    struct stat held, named;
    return fstat(tree->root, &held) == 0 && stat(folder, &named) == 0 && held.st_ino == named.st_ino &&
           held.st_dev == named.st_dev;
}

void tree_forget(Tree *tree) {
    fd_close(&tree->parent);
    free(TAKE(tree->parent_path));
}

void tree_close(Tree *tree) {
    tree_forget(tree);
    fd_close(&tree->root);
}

/* This is the boundary: the kernel refuses "..", absolute paths and every symlink on the way. Each later step
 * names one entry of the folder that it returns, and follows no link either. */
int tree_folder(const Tree *tree, const char *path, int flags) {
    struct open_how how = {.flags = (unsigned)flags | O_DIRECTORY | O_CLOEXEC,
                           .resolve = tree->follows ? 0 : RESOLVE_BENEATH | RESOLVE_NO_SYMLINKS};
    return (int)syscall(SYS_openat2, tree->root, *path ? path : ".", &how, sizeof(how));
}

int tree_parent(Tree *tree, const char *path, bool make) {
    const char *slash = strrchr(path, '/');
    if (!slash)
        return tree->root;
    size_t length = (size_t)(slash - path);
    if (tree->parent_path && strncmp(tree->parent_path, path, length) == 0 && !tree->parent_path[length])
        return tree->parent;
    AUTO_FREE char *folder = xstrndup(path, length);
    int fd = tree_folder(tree, folder, O_PATH);
    if (fd < 0 && errno == ENOENT && make) {
        int above = tree_parent(tree, folder, true);
        if (above < 0 || (mkdirat(above, path_name(folder), 0755) < 0 && errno != EEXIST))
            return -1;
        fd = tree_folder(tree, folder, O_PATH);
    }
    if (fd < 0)
        return fail(errno == ELOOP ? ENOTDIR : errno);
    tree_forget(tree);
    tree->parent_path = TAKE(folder);
    return tree->parent = fd;
}

static int stat_at(int folder, const char *name, FileState *state) {
    struct stat status;
    *state = (FileState){0};
    if (folder < 0 || fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT || errno == ENOTDIR ? 0 : -1;
    *state = file_state(&status);
    return 0;
}

int tree_stat(Tree *tree, const char *path, FileState *state) {
    return stat_at(tree_parent(tree, path, false), path_name(path), state);
}

static ssize_t file_next(Reader *reader, const char **bytes) {
    FileReader *file = CONTAINER(reader, FileReader, reader);
    size_t wanted = SMALLER(file->left, TREE_CHUNK);
    if (!wanted)
        return 0;
    if (!file->buffer)
        file->buffer = xrealloc(NULL, wanted);
    ssize_t n = file->fd < 0 ? (ssize_t)wanted : pread(file->fd, file->buffer, wanted, (off_t)file->offset);
    if (n <= 0)
        return n < 0 ? -1 : fail(ESTALE);
    file->offset += (size_t)n;
    file->left -= (size_t)n;
    *bytes = file->buffer;
    return n;
}

FileReader file_reader_range(int fd, uint64_t offset, uint64_t size) {
    return (FileReader){.reader = {file_next}, .fd = fd, .offset = offset, .left = size};
}

FileReader file_reader_bytes(char *bytes, size_t length) {
    return (FileReader){.reader = {file_next}, .fd = -1, .left = length, .buffer = bytes};
}

int file_reader_open(FileReader *file, int folder, const char *name, bool follow) {
    struct stat status;
    *file = file_reader_range(-1, 0, 0);
    file->fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY | (follow ? 0 : O_NOFOLLOW));
    file->owns_fd = true;
    if (file->fd < 0 && errno != ELOOP && errno != ENXIO)
        return -1;
    if ((file->fd < 0 ? fstatat(folder, name, &status, follow ? 0 : AT_SYMLINK_NOFOLLOW)
                      : fstat(file->fd, &status)))
        return -1;
    file->state = file_state(&status);
    file->mtime = file_mtime(&status);
    if (S_ISREG(status.st_mode)) {
        file->left = file->state.size;
        return file->fd < 0 ? fail(ESTALE) : 0;
    }
    if (!S_ISLNK(status.st_mode))
        return 0;
    file->buffer = xrealloc(NULL, PATH_MAX);
    ssize_t n = readlinkat(folder, name, file->buffer, PATH_MAX);
    file->left = (size_t)LARGER(n, 0);
    return n < 0 ? fail(ESTALE) : 0;
}

int tree_read(Tree *tree, const char *path, FileReader *file) {
    int folder = tree_parent(tree, path, false);
    return folder < 0 ? -1 : file_reader_open(file, folder, path_name(path), false);
}

void file_reader_close(FileReader *file) {
    if (file->owns_fd)
        fd_close(&file->fd);
    free(TAKE(file->buffer));
}

int reader_to_buf(Reader *reader, size_t limit, Buf *content) {
    const char *bytes;
    ssize_t n;
    while ((n = reader->next(reader, &bytes)) > 0) {
        if (content->length + (size_t)n > limit)
            return fail(EFBIG);
        buf_add(content, bytes, (size_t)n);
    }
    return (int)n;
}

bool disk_running_out(int fd, size_t adding) {
    static _Thread_local size_t unchecked;
    struct statvfs disk;
    if ((unchecked += adding) < DISK_RESERVE / 4)
        return false;
    unchecked = 0;
    return fstatvfs(fd, &disk) == 0 && disk.f_blocks * disk.f_frsize > 16 * DISK_RESERVE &&
           disk.f_bavail * disk.f_frsize < DISK_RESERVE;
}

int reader_to_fd(Reader *reader, int fd) {
    const char *bytes;
    ssize_t n;
    while ((n = reader->next(reader, &bytes)) > 0) {
        if (disk_running_out(fd, (size_t)n))
            return fail(ENOSPC);
        if (fd_write_all(fd, bytes, (size_t)n) < 0)
            return -1;
    }
    return (int)n;
}

/* The mtime is always set, from the fine clock, so that a write within the same tick still changes the state.
 */
static int create(int folder, const char *name, const TreeChange *change, FileState *result) {
    int64_t mtime = change->mtime > 0 ? change->mtime : clock_now(CLOCK_REALTIME);
    const struct timespec times[2] = {{.tv_nsec = UTIME_OMIT}, {mtime / BILLION, mtime % BILLION}};
    if (S_ISLNK(change->mode)) {
        AUTO_BUF Buf target = {0};
        if (reader_to_buf(change->content, PATH_MAX - 1, &target) < 0 ||
            symlinkat(buf_text(&target), folder, name) < 0)
            return -1;
        utimensat(folder, name, times, AT_SYMLINK_NOFOLLOW);
        return stat_at(folder, name, result);
    }
    mode_t mode = change->mode & 0777;
    struct stat status;
    AUTO_CLOSE int fd = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (fd < 0)
        return -1;
    if (reader_to_fd(change->content, fd) < 0 || futimens(fd, times) < 0 || fstat(fd, &status) < 0) {
        int cause = errno;
        unlinkat(folder, name, 0);
        return fail(cause);
    }
    if ((status.st_mode & 0777) != mode && fchmod(fd, mode) == 0)
        fstat(fd, &status);
    *result = file_state(&status);
    return 0;
}

static int check(int folder, const char *name, const TreeChange *change, FileState *found) {
    if (stat_at(folder, name, found) < 0)
        return -1;
    if (!change->expected || (S_ISDIR(found->mode) && S_ISDIR(change->expected->mode)))
        return 0;
    return file_state_equal(found, change->expected) ? 0 : fail(ESTALE);
}

static int remove_folder(int folder, const char *name, const TreeChange *change) {
    if (!change->clears)
        return unlinkat(folder, name, AT_REMOVEDIR);
    AUTO_FREE char *path = strf("/proc/self/fd/%d/%s", folder, name);
    return tree_remove(path, NULL);
}

static int apply_file(int folder, const char *name, const TreeChange *change, FileState *result) {
    /* One write leaves a new file empty or whole, and that saves most of a first copy a rename. */
    if (change->expected && !change->expected->mode && change->size <= TREE_CHUNK)
        return create(folder, name, change, result) < 0 ? fail(errno == EEXIST ? ESTALE : errno) : 0;
    AUTO_FREE char *suffix = random_hex(6);
    AUTO_FREE char *temporary = strf(TREE_TEMPORARY "%s", suffix);
    FileState made, found;
    if (create(folder, temporary, change, &made) < 0)
        return -1;
    if (check(folder, name, change, &found) < 0 ||
        (S_ISDIR(found.mode) && remove_folder(folder, name, change) < 0) ||
        renameat(folder, temporary, folder, name) < 0) {
        int cause = errno;
        unlinkat(folder, temporary, 0);
        return fail(cause);
    }
    if (stat_at(folder, name, &found) == 0 && found.mark == made.mark && found.mode == made.mode)
        *result = found;
    return 0;
}

static int apply_folder(const Tree *tree, int folder, const char *name, const TreeChange *change,
                        FileState *result) {
    mode_t mode = (change->mode & 0777) | 0700;
    FileState found;
    struct stat target;
    if (mkdirat(folder, name, mode) < 0) {
        if (errno != EEXIST || stat_at(folder, name, &found) < 0)
            return -1;
        if (tree->follows && fstatat(folder, name, &target, 0) == 0 && S_ISDIR(target.st_mode))
            found = file_state(&target);
        if (!S_ISDIR(found.mode) && (check(folder, name, change, &found) < 0 ||
                                     unlinkat(folder, name, 0) < 0 || mkdirat(folder, name, mode) < 0))
            return -1;
        if (change->expected && S_ISDIR(change->expected->mode))
            fchmodat(folder, name, mode, AT_SYMLINK_NOFOLLOW);
    }
    *result = (FileState){.mode = S_IFDIR | mode};
    return 0;
}

int tree_apply(Tree *tree, const char *path, const TreeChange *change, FileState *result) {
    *result = (FileState){0};
    const char *name = path_name(path);
    int folder = tree_parent(tree, path, change->mode != 0);
    if (folder < 0)
        return !change->mode && (errno == ENOENT || errno == ENOTDIR) ? 0 : -1;
    if (S_ISDIR(change->mode))
        return apply_folder(tree, folder, name, change, result);
    if (S_ISREG(change->mode) || S_ISLNK(change->mode))
        return apply_file(folder, name, change, result);
    if (change->mode)
        return fail(EINVAL);
    FileState found;
    if (check(folder, name, change, &found) < 0 && (found.mode || errno != ESTALE))
        return -1;
    return !found.mode           ? 0
           : S_ISDIR(found.mode) ? remove_folder(folder, name, change)
                                 : unlinkat(folder, name, 0);
}

char *path_real(const char *path) {
    char *real = realpath(path, NULL);
    AUTO_FREE char *parent = path_parent(path);
    if (real || streq(parent, path))
        return real ? real : xstrdup(path);
    AUTO_FREE char *above = path_real(parent);
    return path_tidy(above, path_name(path));
}
