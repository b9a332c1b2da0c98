/* agentbox-confine PLAN COMMAND... becomes COMMAND, in new user and mount namespaces with the guards of PLAN.
 *
 * It runs on the host, before the program that serves a box's mounts: QEMU, virtiofsd or bubblewrap. It has
 * no privilege beyond the user's. PLAN is a JSON file: {"guards", "uid", "gid"}. The ids are those under
 * which the command sees the user, and so the user's files; they default to the real ones. Without arguments
 * it only tries whether this host allows the namespaces. */
#include "confine/keeper.h"

#include "confine/modes.h"
#include "proto/file.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <unistd.h>

enum { EXIT_OWN_FAILURE = 125 };

static int write_setting(const char *path, const char *text) {
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_CLOEXEC);
    return fd < 0 ? -1 : fd_write_all(fd, text, strlen(text));
}

static int enter_user_namespace(Json *plan) {
    AUTO_FREE char *users = strf("%u %u 1\n", (unsigned)json_int(plan, "uid", geteuid()), geteuid());
    AUTO_FREE char *groups = strf("%u %u 1\n", (unsigned)json_int(plan, "gid", getegid()), getegid());
    if (unshare(CLONE_NEWUSER) < 0 || write_setting("/proc/self/setgroups", "deny") < 0 ||
        write_setting("/proc/self/uid_map", users) < 0)
        return -1;
    return write_setting("/proc/self/gid_map", groups);
}

static int enter_namespaces(Json *plan, Error **error) {
    /* Root's bubblewrap launcher needs its privileges, to give them up properly. */
    bool stays_root = geteuid() == 0 && plan && !json_get(plan, "uid");
    /* As slaves, our mounts send nothing to the host. Sharing them again lets later guards reach the
     * namespaces that the command makes. */
    if ((!stays_root && enter_user_namespace(plan) < 0) || unshare(CLONE_NEWNS) < 0 ||
        mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0 ||
        mount(NULL, "/", NULL, MS_REC | MS_SHARED, NULL) < 0)
        return error_errno(error,
                           "a writable mount is refused: keeping .git and .agentbox read-only needs an "
                           "unprivileged user namespace (see user.max_user_namespaces and, on Ubuntu, "
                           "kernel.apparmor_restrict_unprivileged_userns), and this host gave none");
    return 0;
}

static int confine(const char *path, char **command, Error **error) {
    AUTO_JSON Json *plan = json_load(path, error);
    Json *guards = json_get(plan, "guards");
    struct stat outside;
    if (stat("/proc/self/ns/mnt", &outside) < 0)
        return error_errno(error, "cannot read /proc/self/ns/mnt");
    if (!plan || enter_namespaces(plan, error) < 0 ||
        (json_count(guards) && keeper_start(guards, path, &outside, error) < 0))
        return -1;
    /* A sandbox has its own filter. */
    if (json_get(plan, "uid") && forbid_setuid_files(error) < 0)
        return -1;
    execvp(command[0], command);
    return error_errno(error, "cannot run %s", command[0]);
}

int main(int argc, char **argv) {
    if (argc == 2) {
        fputs("agentbox-confine guards a box's mounts; agentboxd starts it.\n", stderr);
        return 2;
    }
    AUTO_ERROR Error *error = NULL;
    if ((argc < 2 ? enter_namespaces(NULL, &error) : confine(argv[1], argv + 2, &error)) == 0)
        return 0;
    fprintf(stderr, "%s\n", error->message);
    return EXIT_OWN_FAILURE;
}
