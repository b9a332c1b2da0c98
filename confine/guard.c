#include "confine/guard.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/openat2.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The sticky bit tells our folders from the user's, also after a power cut. */
#define PLACEHOLDER_MODE (S_ISVTX | 0755)

enum { RESERVE_TRIES = 100 };

/* The box may be running and can make links, so none is ever followed. */
static int open_plain(int base, const char *path, int flags) {
    struct open_how how = {.flags = (unsigned)(flags | O_NOFOLLOW | O_CLOEXEC),
                           .resolve = RESOLVE_NO_SYMLINKS};
    return (int)syscall(SYS_openat2, base, path, &how, sizeof(how));
}

static int mount_on_itself(int fd, bool read_only) {
    struct mount_attr flags = {.attr_set = MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV |
                                           (read_only ? MOUNT_ATTR_RDONLY : 0)};
    AUTO_CLOSE int tree =
        open_tree(fd, "", OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC | AT_EMPTY_PATH | AT_RECURSIVE);
    if (tree < 0 || mount_setattr(tree, "", AT_EMPTY_PATH | AT_RECURSIVE, &flags, sizeof(flags)) < 0)
        return -1;
    return move_mount(tree, "", fd, "", MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_EMPTY_PATH);
}

int guards_open(Guards *guards, Json *list, Error **error) {
    *guards = (Guards){.items = xalloc((json_count(list) + 1) * sizeof(Guard)),
                       .changes = inotify_init1(IN_CLOEXEC | IN_NONBLOCK)};
    if (guards->changes < 0)
        return error_errno(error, "cannot watch the protected paths (see fs.inotify.max_user_instances)");
    JSON_FOREACH (item, list) {
        const char *root = json_str(item, "root"), *path = json_str(item, "path"),
                   *kind = json_str(item, "kind");
        if (!root || !path)
            return error_set(error, "a guard has no path");
        Guard *guard = &guards->items[guards->count++];
        *guard = (Guard){.root = root,
                         .name = path_name(path),
                         .folder = path_parent(path),
                         .read_only = !streq(kind, "pin"),
                         .reserves = streq(kind, "reserve"),
                         .hold = -1};
        guard->root_fd = guard > guards->items && streq(guard[-1].root, root)
                             ? guard[-1].root_fd
                             : open_plain(AT_FDCWD, root, O_PATH | O_DIRECTORY);
        if (guard->root_fd < 0)
            return error_errno(error, "cannot open %s", root);
    }
    return 0;
}

static int reserve(Guard *guard, int folder) {
    for (int tries = 0; tries < RESERVE_TRIES; tries++) {
        fd_close(&guard->hold);
        if (mkdirat(folder, guard->name, PLACEHOLDER_MODE) < 0 && errno != EEXIST)
            return errno == ENOENT || errno == EROFS ? 0 : -1;
        struct stat status;
        guard->hold = open_plain(folder, guard->name, O_RDONLY | O_DIRECTORY);
        if (guard->hold < 0 && errno != ENOENT)
            return errno == ENOTDIR || errno == ELOOP ? 0 : -1;
        if (guard->hold < 0 || fstat(guard->hold, &status) < 0)
            continue;
        if (!(status.st_mode & S_ISVTX))
            return 0;
        /* Another box's keeper may have removed it before we got the lock. */
        if (flock(guard->hold, LOCK_SH) < 0 || fstat(guard->hold, &status) < 0)
            return -1;
        if (status.st_nlink)
            return 0;
    }
    errno = EBUSY;
    return -1;
}

static int is_sealed(const Guard *guard, int fd) {
    struct statvfs system;
    struct statx status;
    if (fstatvfs(fd, &system) < 0 || statx(fd, "", AT_EMPTY_PATH, 0, &status) < 0)
        return false;
    return system.f_flag & ST_RDONLY || (!guard->read_only && status.stx_attributes & STATX_ATTR_MOUNT_ROOT);
}

/* What the host removes meanwhile is no failure: its return is an event, and is sealed then. */
static int seal(Guard *guard, int changes) {
    AUTO_CLOSE int folder = open_plain(guard->root_fd, guard->folder, O_PATH | O_DIRECTORY);
    if (folder < 0)
        return errno == ENOENT || errno == ENOTDIR ? 0 : -1;
    AUTO_FREE char *watched = strf("/proc/self/fd/%d", folder);
    if (inotify_add_watch(changes, watched, IN_CREATE | IN_DELETE | IN_MOVE) < 0)
        return -1;
    AUTO_CLOSE int fd = open_plain(folder, guard->name, O_PATH);
    if (fd >= 0 && is_sealed(guard, fd))
        return 0;
    fd_close(&fd);
    if (guard->reserves && reserve(guard, folder) < 0)
        return -1;
    fd = open_plain(folder, guard->name, O_PATH);
    return (fd < 0 || mount_on_itself(fd, guard->read_only) < 0) && errno != ENOENT ? -1 : 0;
}

int guards_seal(Guards *guards, Error **error) {
    for (Guard *guard = guards->items; guard < guards->items + guards->count; guard++)
        if (seal(guard, guards->changes) < 0)
            return error_errno(error, "cannot protect %s/%s/%s%s", guard->root, guard->folder, guard->name,
                               errno == ENOSYS ? " (that needs Linux 5.12)" : "");
    return 0;
}

static bool is_guarded_name(const Guards *guards, const char *name) {
    for (size_t i = 0; i < guards->count; i++)
        if (streq(guards->items[i].name, name))
            return true;
    return false;
}

bool guards_disturbed(const Guards *guards) {
    _Alignas(struct inotify_event) char events[64 * KIB];
    ssize_t length = read(guards->changes, events, sizeof(events));
    for (ssize_t at = 0; at < length;) {
        const struct inotify_event *event = (const void *)(events + at);
        if (event->mask & IN_Q_OVERFLOW || (event->len && is_guarded_name(guards, event->name)))
            return true;
        at += (ssize_t)(sizeof(*event) + event->len);
    }
    return false;
}

static void release(const Guard *guard) {
    struct stat status;
    if (fstat(guard->hold, &status) < 0 || !(status.st_mode & S_ISVTX) || flock(guard->hold, LOCK_UN) < 0 ||
        flock(guard->hold, LOCK_EX | LOCK_NB) < 0)
        return;
    AUTO_CLOSE int folder = open_plain(guard->root_fd, guard->folder, O_PATH | O_DIRECTORY);
    AUTO_FREE char *path = strf("/proc/self/fd/%d/%s", folder, guard->name);
    umount2(path, MNT_DETACH | UMOUNT_NOFOLLOW);
    /* One that the user has filled meanwhile, as `git init` does, is theirs now. */
    if (unlinkat(folder, guard->name, AT_REMOVEDIR) < 0 && errno == ENOTEMPTY)
        fchmod(guard->hold, status.st_mode & ALLPERMS & ~(mode_t)S_ISVTX);
}

void guards_release(Guards *guards) {
    for (size_t i = guards->count; i-- > 0;) {
        if (guards->items[i].hold >= 0)
            release(&guards->items[i]);
        fd_close(&guards->items[i].hold);
    }
}
