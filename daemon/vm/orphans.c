/* VMs that belong to no box, or that nothing can reach any more. */
#include "daemon/vm/private.h"

#include "daemon/base/paths.h"
#include "proto/file.h"

#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { END_TIMEOUT_MS = 30000 };

static bool is_our_qemu(const char *pid) {
    AUTO_FREE char *path = strf("/proc/%s/cmdline", pid);
    AUTO_FREE char *mark = strf("%c-pidfile%c%s/", 0, 0, paths.run);
    AUTO_BUF Buf words = {0};
    size_t length = strlen("..-pidfile/") + strlen(paths.run);
    return file_read(path, MIB, &words, NULL) == 0 && memmem(buf_text(&words), words.length, mark, length);
}

/* Their sockets went with the run folder, as it does at a logout, but they still hold their disks. */
static int end_unreachable(UNUSED void *argument, UNUSED Error **error) {
    AUTO_STRV Strv pids = {0};
    dir_list("/proc", &pids, NULL);
    for (size_t i = 0; i < pids.count; i++) {
        if (!is_our_qemu(pids.items[i]))
            continue;
        AUTO_CLOSE int process = (int)syscall(SYS_pidfd_open, strtol(pids.items[i], NULL, 10), 0);
        if (is_our_qemu(pids.items[i]) && syscall(SYS_pidfd_send_signal, process, SIGTERM, NULL, 0) == 0) {
            daemon_log(LOG_WARNING, NULL, "ending QEMU (pid %s), whose sockets were deleted", pids.items[i]);
            task_wait_fd(process, POLLIN, END_TIMEOUT_MS);
        }
    }
    return 0;
}

static bool any_vm(void) {
    for (Box *box = box_next(NULL); box; box = box_next(box))
        if (disk_top(json_get(box->record, "disk")))
            return true;
    return false;
}

void vm_clean(void) {
    AUTO_STRV Strv names = {0};
    bool any_known = false;
    dir_list(paths.run, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *id = xstrndup(names.items[i], strcspn(names.items[i], "."));
        AUTO_ERROR Error *error = NULL;
        if (!streq(names.items[i] + strlen(id), ".pid"))
            continue;
        any_known = true;
        /* Its state was deleted while it ran. */
        if (!box_id_taken(id) && vm_end(id, &error) < 0)
            daemon_log(LOG_WARNING, id, "%s", error->message);
    }
    if (!any_known && any_vm())
        task_offload(end_unreachable, NULL, NULL);
}
