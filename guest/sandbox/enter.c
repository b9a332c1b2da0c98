/* bwrap starts the helper as root of the box's namespaces. It then moves into a user namespace below those,
 * so that neither it nor any command can ever again hold a capability over the box's mounts or network. All
 * of this happens before the first request is read. */
#include "guest/sandbox/sandbox.h"

#include "guest/net/net.h"
#include "proto/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

static int write_setting(const char *folder, const char *name, const char *text, Error **error) {
    AUTO_FREE char *path = strf("/proc/%s/%s", folder, name);
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || fd_write_all(fd, text, strlen(text)) < 0)
        return error_errno(error, "cannot write %s", path);
    return 0;
}

int sandbox_map_ids(const char *pid, const unsigned inside[2], unsigned outside, Error **error) {
    AUTO_FREE char *users = strf("%u %u 1", inside[0], outside);
    AUTO_FREE char *groups = strf("%u %u 1", inside[1], outside);
    if (write_setting(pid, "setgroups", "deny", error) < 0 || write_setting(pid, "uid_map", users, error) < 0)
        return -1;
    return write_setting(pid, "gid_map", groups, error);
}

/* Links, and not our files mounted over the host's: the kernel drops such a mount when the host replaces the
 * file. A name that is taken keeps the box's own file. */
static int link_host_files(Error **error) {
    DIR *host = opendir(SANDBOX_HOST "/etc");
    if (!host)
        return error_errno(error, "cannot list the host's /etc");
    AUTO_CLOSE int own = open("/etc", O_PATH | O_CLOEXEC);
    AUTO_FREE char *text = xalloc(PATH_MAX + 1);
    for (const struct dirent *entry; (entry = readdir(host));) {
        const char *name = entry->d_name;
        /* These would bring in the host's environment and its identity. */
        if (streq(name, "profile.d") || streq(name, "environment") || streq(name, "machine-id"))
            continue;
        ssize_t length = entry->d_type == DT_LNK ? readlinkat(dirfd(host), name, text, PATH_MAX) : -1;
        AUTO_FREE char *target =
            length < 0 ? strf(SANDBOX_HOST "/etc/%s", name) : xstrndup(text, (size_t)length);
        if (symlinkat(target, own, name) < 0 && errno != EEXIST)
            error_errno(error, "cannot make /etc/%s in the box", name);
    }
    closedir(host);
    /* For relative links that climb out of the host's /etc. */
    if (symlink("/usr", SANDBOX_HOST "/usr") < 0 || symlink("/lib", SANDBOX_HOST "/lib") < 0 ||
        symlink("/opt", SANDBOX_HOST "/opt") < 0 || symlink("/nix", SANDBOX_HOST "/nix") < 0)
        return error_errno(error, "cannot make the links in " SANDBOX_HOST);
    return *error ? -1 : 0;
}

static int become_user(Error **error) {
    if (unshare(CLONE_NEWUSER) < 0)
        return error_errno(error, "cannot create a user namespace");
    if (sandbox_map_ids("self", (const unsigned[]){SANDBOX_USER_ID, SANDBOX_USER_ID}, 0, error) < 0)
        return -1;
    for (int capability = 0; prctl(PR_CAPBSET_READ, capability) >= 0; capability++)
        if (prctl(PR_CAPBSET_DROP, capability) < 0)
            return error_errno(error, "cannot give up capabilities");
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    /* Commands share our uid. Not being dumpable keeps them from our memory and descriptors. */
    if (syscall(SYS_capset, &header, none) < 0 || prctl(PR_SET_DUMPABLE, 0) < 0)
        return error_errno(error, "cannot give up capabilities");
    return 0;
}

static int load_filter(Error **error) {
    AUTO_CLOSE int fd = SANDBOX_FD_FILTER;
    AUTO_BUF Buf code = {0};
    if (fd_read_all(fd, BPF_MAXINSNS * sizeof(struct sock_filter), &code, error) < 0)
        return -1;
    const struct sock_fprog program = {(unsigned short)(code.length / sizeof(struct sock_filter)),
                                       (struct sock_filter *)(void *)code.data};
    /* Without the flag, older kernels would turn off a part of speculation, which slows every program. */
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &program) < 0)
        return error_errno(error, "cannot load the seccomp filter");
    return 0;
}

int sandbox_enter(Error **error) {
    if (getpid() != 1)
        return error_set(error, "--sandbox is for the first process of a box");
    if (fcntl(SANDBOX_FD_LOCK, F_SETLK, &(struct flock){.l_type = F_WRLCK}) < 0)
        return error_errno(error, "the box is already running");
    fcntl(SANDBOX_FD_LOCK, F_SETFD, FD_CLOEXEC);
    if (link_host_files(error) < 0 || net_prepare(error) < 0)
        return -1;
    /* The network is the box's own, and there is no sudo to start a server on port 80 with. */
    write_setting("sys", "net/ipv4/ip_unprivileged_port_start", "0", NULL);
    if (mount(NULL, "/", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV, NULL) < 0)
        return error_errno(error, "cannot make the box's root read-only");
    if (become_user(error) < 0 || load_filter(error) < 0)
        return -1;

    fd_write_all(STDERR_FILENO, SANDBOX_READY, strlen(SANDBOX_READY));
    /* What bwrap gave us are files of the host. */
    AUTO_CLOSE int null = open("/dev/null", O_RDWR | O_CLOEXEC);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        if (dup2(null, fd) < 0)
            return error_errno(error, "cannot open /dev/null");
    return 0;
}
