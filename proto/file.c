#include "proto/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

int fd_write_all(int fd, const void *bytes, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t n = write(fd, (const char *)bytes + done, length - done);
        if (n < 0 && errno != EINTR)
            return -1;
        done += (size_t)LARGER(n, 0);
    }
    return 0;
}

ssize_t fd_read_full(int fd, void *bytes, size_t length) {
    size_t done = 0;
    while (done < length) {
        ssize_t n = read(fd, (char *)bytes + done, length - done);
        if (n == 0)
            break;
        if (n < 0 && errno != EINTR)
            return -1;
        done += (size_t)LARGER(n, 0);
    }
    return (ssize_t)done;
}

int fd_read_all(int fd, size_t limit, Buf *content, Error **error) {
    for (size_t total = 0, step = 4 * KIB;; step = SMALLER(2 * step, MIB)) {
        ssize_t n = fd_read_full(fd, buf_reserve(content, step), step);
        if (n < 0)
            return error_errno(error, "cannot read");
        buf_commit(content, (size_t)n);
        total += (size_t)n;
        if (total > limit)
            return error_set(error, "larger than the limit of %zu bytes", limit);
        if ((size_t)n < step)
            return 0;
    }
}

bool file_exists(const char *path) {
    return access(path, F_OK) == 0;
}

int file_read(const char *path, size_t limit, Buf *content, Error **error) {
    /* O_NONBLOCK, so that a FIFO in a file's place cannot hang the reader. */
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return error_errno(error, "cannot read %s", path);
    return fd_read_all(fd, limit, content, error) < 0 ? error_prefix(error, "%s", path) : 0;
}

static int replace(const char *path, const void *bytes, size_t length, mode_t mode, bool sync,
                   Error **error) {
    AUTO_FREE char *folder = path_parent(path);
    AUTO_FREE char *temporary = strf("%s/.new-XXXXXX", folder);
    AUTO_CLOSE int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return error_errno(error, "cannot write %s", path);
    if (fd_write_all(fd, bytes, length) < 0 || fchmod(fd, mode) < 0 || (sync && fsync(fd) < 0) ||
        rename(temporary, path) < 0) {
        error_errno(error, "cannot write %s", path);
        unlink(temporary);
        return -1;
    }
    return sync ? file_sync(folder, error) : 0;
}

int file_write(const char *path, const void *bytes, size_t length, mode_t mode, Error **error) {
    return replace(path, bytes, length, mode, false, error);
}

int file_store(const char *path, const void *bytes, size_t length, mode_t mode, Error **error) {
    return replace(path, bytes, length, mode, true, error);
}

int file_copy(const char *from, const char *to, mode_t mode, Error **error) {
    AUTO_CLOSE int source = open(from, O_RDONLY | O_CLOEXEC);
    if (source < 0)
        return error_errno(error, "cannot read %s", from);
    AUTO_CLOSE int target = open(to, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    if (target < 0)
        return error_errno(error, "cannot create %s", to);
    if (ioctl(target, FICLONE, source) == 0)
        return 0;
    ssize_t n;
    while ((n = sendfile(target, source, NULL, 1024 * MIB)) > 0)
        ;
    if (n == 0)
        return 0;
    error_errno(error, "cannot copy %s to %s", from, to);
    unlink(to);
    return -1;
}

pid_t file_lock_holder(const char *path) {
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    struct flock lock = {.l_type = F_WRLCK};
    return fd >= 0 && fcntl(fd, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK ? LARGER(lock.l_pid, 0) : 0;
}

int file_sync(const char *path, Error **error) {
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 || fsync(fd) < 0 ? error_errno(error, "cannot flush %s to disk", path) : 0;
}

int dir_make(const char *path, mode_t mode, Error **error) {
    if (mkdir(path, mode) == 0 || errno == EEXIST)
        return 0;
    if (errno == ENOENT) {
        AUTO_FREE char *parent = path_parent(path);
        if (!streq(parent, path) && dir_make(parent, mode, error) < 0)
            return -1;
        if (mkdir(path, mode) == 0 || errno == EEXIST)
            return 0;
    }
    return error_errno(error, "cannot create the folder %s", path);
}

int dir_make_private(const char *path, Error **error) {
    struct stat status;
    if (dir_make(path, 0700, error) < 0)
        return -1;
    if (lstat(path, &status) < 0)
        return error_errno(error, "cannot inspect %s", path);
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & 077))
        return error_set(
            error, "%s must be a folder of your own with mode 0700 (chmod 700 it, or use another)", path);
    return 0;
}

static void read_names(DIR *folder, Strv *names) {
    for (struct dirent *entry; (entry = readdir(folder));)
        if (!streq(entry->d_name, ".") && !streq(entry->d_name, ".."))
            strv_add(names, entry->d_name);
}

int dir_list(const char *path, Strv *names, Error **error) {
    DIR *folder = opendir(path);
    if (!folder)
        return errno == ENOENT ? 0 : error_errno(error, "cannot list %s", path);
    read_names(folder, names);
    closedir(folder);
    strv_sort(names);
    return 0;
}

/* A box can nest folders deeper than we have descriptors, so what lies too deep is moved up to `top`, the
 * outermost folder, which is gone through until it is empty. */
static int remove_at(int top, int parent, const char *name, unsigned depth) {
    if (unlinkat(parent, name, 0) == 0 || errno == ENOENT)
        return 0;
    if (errno != EISDIR)
        return -1;
    /* Go's module cache and the Nix store leave folders read-only. */
    fchmodat(parent, name, 0700, AT_SYMLINK_NOFOLLOW);
    if (depth > 100) {
        AUTO_FREE char *other = random_hex(8);
        return renameat(parent, name, top, other);
    }
    AUTO_CLOSE int fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    DIR *folder = fd < 0 ? NULL : fdopendir(fd);
    if (!folder)
        return -1;
    int inside = fd_take(&fd), status = 0;
    for (bool again = true; again; rewinddir(folder)) {
        AUTO_STRV Strv names = {0};
        read_names(folder, &names);
        for (size_t i = 0; i < names.count && status == 0; i++)
            status = remove_at(depth ? top : inside, inside, names.items[i], depth + 1);
        again = depth == 0 && names.count && status == 0;
    }
    int saved = errno;
    closedir(folder);
    errno = saved;
    return status < 0 ? -1 : unlinkat(parent, name, AT_REMOVEDIR);
}

int tree_remove(const char *path, Error **error) {
    return remove_at(-1, AT_FDCWD, path, 0) < 0 ? error_errno(error, "cannot remove %s", path) : 0;
}

char *path_parent(const char *path) {
    const char *slash = strrchr(path, '/');
    return !slash ? xstrdup(".") : xstrndup(path, LARGER((size_t)(slash - path), 1));
}

const char *path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

const char *path_below(const char *path, const char *folder) {
    const char *rest = str_after(path, folder);
    if (!rest || !*rest || str_ends(folder, "/"))
        return rest;
    return *rest == '/' ? rest + 1 : NULL;
}

char *program_find(const char *name) {
    AUTO_FREE char *folders = xstrdup(getenv("PATH"));
    for (char *rest = folders, *folder; (folder = strsep(&rest, ":"));) {
        AUTO_FREE char *path = strf("%s/%s", folder, name);
        if (*folder == '/' && access(path, X_OK) == 0)
            return TAKE(path);
    }
    return NULL;
}

char *link_read(const char *path) {
    AUTO_FREE char *target = xalloc(PATH_MAX + 1);
    return readlink(path, target, PATH_MAX) < 0 ? NULL : xstrdup(target);
}
