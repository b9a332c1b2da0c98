/* Moves each QEMU into a scope of its own, and with it the libvirt daemons that our connection spawned: all
 * of them begin in our control group, and must outlast it. */
#include "daemon/systemd/vms.h"

#include "daemon/systemd/scope.h"
#include "daemon/vm/vm.h"
#include "proto/file.h"

#include <sys/syscall.h>
#include <unistd.h>

/* Each holds a lock on its pid file for as long as it runs. */
static pid_t session_daemon(const char *name) {
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    AUTO_FREE char *path = runtime ? strf("%s/libvirt/%s.pid", runtime, name) : NULL;
    return path ? file_lock_holder(path) : 0;
}

static bool in_our_group(pid_t pid) {
    AUTO_FREE char *path = strf("/proc/%d/cgroup", pid);
    AUTO_BUF Buf ours = {0}, theirs = {0};
    return file_read("/proc/self/cgroup", 64 * KIB, &ours, NULL) == 0 &&
           file_read(path, 64 * KIB, &theirs, NULL) == 0 && streq(buf_text(&ours), buf_text(&theirs));
}

static void adopt(Box *box, pid_t pid, const char *name, const char *description) {
    AUTO_ERROR Error *error = NULL;
    if (scope_adopt(pid, name, description, NULL, &error) < 0 && !streq(error->kind, "absent"))
        daemon_log(LOG_WARNING, box->id, "%s", error->message);
}

static void vm_started(Box *box, pid_t qemu) {
    static const char *const daemons[] = {"libvirtd", "virtqemud", "virtlogd"};
    const char *uri = getenv("AGENTBOX_LIBVIRT_URI");
    /* A system daemon places its VMs itself. */
    if (!qemu || (uri && strstr(uri, "/system")))
        return;
    AUTO_FREE char *description = strf("agentbox VM %s", box->name);
    adopt(box, qemu, box->id, description);
    for (size_t i = 0; i < COUNT(daemons); i++) {
        pid_t pid = session_daemon(daemons[i]);
        if (pid && in_our_group(pid))
            adopt(box, pid, daemons[i], "libvirt session daemon, started for agentbox");
    }
}

VM_EXTENSION(scope_extension) = {.started = vm_started};

void session_libvirt_wait(int timeout_ms) {
    pid_t modular = session_daemon("virtqemud"), pid = modular ? modular : session_daemon("libvirtd");
    AUTO_CLOSE int process = pid ? (int)syscall(SYS_pidfd_open, pid, 0) : -1;
    if (process >= 0)
        task_wait_fd(process, POLLIN, timeout_ms);
}
