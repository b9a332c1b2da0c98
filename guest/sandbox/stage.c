/* A box of root's must not be root on the host: even without capabilities, uid 0 owns /etc/shadow. So bwrap
 * runs under a spare uid. That uid cannot reach the folders which the box is meant to have, so while we are
 * still root they are mounted where it can. The kinds:
 *
 *   plain            as it is
 *   shared, written  id-mapped: the owner's files are the box's, and what the box makes is the owner's
 *   device           a node of the box's own for the same device */
#include "guest/sandbox/sandbox.h"

#include "proto/file.h"
#include "proto/json.h"

#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <linux/mount.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct Source {
    int tree; /* -1 for a device */
    struct stat status;
} Source;

/* A user namespace in which the owner is the spare uid. It takes a process to make one. */
static int owner_namespace(const struct stat *status, Error **error) {
    pid_t pid = (pid_t)syscall(SYS_clone, CLONE_NEWUSER | SIGCHLD, 0, 0, 0, 0);
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        pause();
        _exit(0);
    }
    if (pid < 0)
        return error_errno(error, "cannot create a user namespace");
    AUTO_FREE char *number = strf("%d", pid);
    AUTO_FREE char *path = strf("/proc/%d/ns/user", pid);
    const unsigned owner[] = {status->st_uid, status->st_gid};
    int fd = -1;
    if (sandbox_map_ids(number, owner, SANDBOX_SPARE_ID, error) == 0 &&
        (fd = open(path, O_RDONLY | O_CLOEXEC)) < 0)
        error_errno(error, "cannot open %s", path);
    kill(pid, SIGKILL);
    waitpid(pid, NULL, 0);
    return fd;
}

static int source_open(Source *source, const char *path, const char *kind, Error **error) {
    source->tree = -1;
    if (stat(path, &source->status) < 0)
        return error_errno(error, "cannot give the box %s", path);
    if (streq(kind, "device"))
        return 0;
    source->tree = (int)syscall(SYS_open_tree, AT_FDCWD, path, OPEN_TREE_CLONE | O_CLOEXEC | AT_RECURSIVE);
    if (source->tree < 0)
        return error_errno(error, "cannot give the box %s", path);
    if (streq(kind, "plain"))
        return 0;
    AUTO_CLOSE int users = owner_namespace(&source->status, error);
    if (users < 0)
        return -1;
    struct mount_attr mapped = {.attr_set = MOUNT_ATTR_IDMAP, .userns_fd = (unsigned)users};
    /* Unmapped, the box reads only what everyone may: less, not more. */
    if (syscall(SYS_mount_setattr, source->tree, "", AT_EMPTY_PATH | AT_RECURSIVE, &mapped, sizeof(mapped)) <
            0 &&
        streq(kind, "written"))
        return error_errno(
            error,
            "a box of root's can write to %s only through an id-mapped mount, which this kernel "
            "or file system refuses (run agentbox as an ordinary user, or work on a copy)",
            path);
    return 0;
}

static int source_place(const Source *source, const char *place) {
    if (source->tree < 0)
        return mknod(place, (source->status.st_mode & S_IFMT) | 0600, source->status.st_rdev) < 0
                   ? -1
                   : chown(place, SANDBOX_SPARE_ID, SANDBOX_SPARE_ID);
    if (S_ISDIR(source->status.st_mode) ? mkdir(place, 0755) < 0 : mknod(place, S_IFREG | 0644, 0) < 0)
        return -1;
    return (int)syscall(SYS_move_mount, source->tree, "", AT_FDCWD, place, MOVE_MOUNT_F_EMPTY_PATH);
}

static Json *read_list(Error **error) {
    AUTO_CLOSE int fd = SANDBOX_FD_STAGE;
    AUTO_BUF Buf text = {0};
    return fd_read_all(fd, 16 * MIB, &text, error) < 0 ? NULL
                                                       : json_parse(buf_text(&text), text.length, error);
}

int sandbox_stage(char **argv, Error **error) {
    AUTO_JSON Json *list = read_list(error);
    if (!list)
        return -1;
    if (unshare(CLONE_NEWNS) < 0 || syscall(SYS_mount, NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0)
        return error_errno(error, "cannot create a mount namespace");
    /* All are opened first, since the stage covers some of them. */
    AUTO_CLOSE int program = open(argv[0], O_PATH | O_CLOEXEC);
    AUTO_FREE Source *sources = xalloc((json_count(list) + 1) * sizeof(Source));
    JSON_FOREACH (item, list)
        if (source_open(&sources[item_index], json_str(item, "path"), json_str(item, "kind"), error) < 0)
            return -1;
    if (syscall(SYS_mount, "stage", SANDBOX_STAGE, "tmpfs", MS_NOSUID, "mode=0755") < 0)
        return error_errno(error, "cannot mount a tmpfs for the box");
    JSON_FOREACH (item, list) {
        AUTO_FREE char *place = strf(SANDBOX_STAGE "/%zu", item_index);
        if (source_place(&sources[item_index], place) < 0)
            return error_errno(error, "cannot give the box %s", json_str(item, "path"));
    }
    if (setgroups(0, NULL) < 0 || setgid(SANDBOX_SPARE_ID) < 0 || setuid(SANDBOX_SPARE_ID) < 0)
        return error_errno(error, "cannot change from root to uid %d for the box", SANDBOX_SPARE_ID);
    fexecve(program, argv, environ);
    return error_errno(error, "cannot run %s as uid %d", argv[0], SANDBOX_SPARE_ID);
}
