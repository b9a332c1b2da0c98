/* The daemon's side of agentbox-confine. */
#include "daemon/mounts/binds.h"

#include "daemon/base/paths.h"
#include "daemon/mounts/mounts.h"
#include "daemon/systemd/scope.h"
#include "proto/file.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { KEEPER_WAIT_MS = 3000 };

#define PLAN_FILE "confine.json"

char *confine_program(void) {
    AUTO_FREE char *folder = path_parent(paths.guest);
    return strf("%s/agentbox-confine", folder);
}

char *confine_plan(Box *box, Json *plan, Error **error) {
    AUTO_FREE char *path = box_path(box, PLAN_FILE);
    const char *text = json_text(plan);
    /* It matters only until the launch, so it need not reach the disk. */
    return dir_make(box->folder, 0700, error) < 0 || file_write(path, text, strlen(text), 0600, error) < 0
               ? NULL
               : TAKE(path);
}

/* Visits the keepers whose pids lie from first to before end. The kernel names any one of them. */
static void each_keeper(Box *box, int plan, off_t first, off_t end, void (*visit)(Box *box, pid_t pid)) {
    struct flock lock = {.l_type = F_WRLCK, .l_start = first, .l_len = end - first};
    if (first >= end || fcntl(plan, F_GETLK, &lock) < 0 || lock.l_type == F_UNLCK || lock.l_pid <= 0)
        return;
    visit(box, lock.l_pid);
    each_keeper(box, plan, first, lock.l_start, visit);
    each_keeper(box, plan, lock.l_start + LARGER(lock.l_len, 1), end, visit);
}

static void visit_keepers(Box *box, void (*visit)(Box *box, pid_t pid)) {
    AUTO_FREE char *path = box_path(box, PLAN_FILE);
    AUTO_CLOSE int plan = open(path, O_RDONLY | O_CLOEXEC);
    each_keeper(box, plan, 0, INT32_MAX, visit);
}

void confine_outlive_daemon(Box *box, pid_t pid) {
    AUTO_ERROR Error *error = NULL;
    if (scope_adopt(pid, "mounts", "agentbox: a box's mounts", NULL, &error) < 0 &&
        !streq(error->kind, "absent"))
        progress_notice(&box->progress, "The mounts will not outlast a restart of the daemon's service: %s",
                        error->message);
}

void confine_settle(Box *box) {
    if (!box_throwaway(box))
        visit_keepers(box, confine_outlive_daemon);
}

static void await_keeper(UNUSED Box *box, pid_t pid) {
    AUTO_CLOSE int process = (int)syscall(SYS_pidfd_open, pid, 0);
    if (process >= 0)
        task_wait_fd(process, POLLIN, KEEPER_WAIT_MS);
}

void confine_await_end(Box *box) {
    visit_keepers(box, await_keeper);
}

int binds_confine(Box *box, const Binds *binds, Strv *argv, Error **error) {
    if (!json_count(binds->guards))
        return 0;
    AUTO_JSON Json *plan = json_object_new_object();
    json_set(plan, "guards", json_object_get(binds->guards));
    char *path = confine_plan(box, plan, error);
    if (!path)
        return -1;
    strv_take(argv, confine_program());
    strv_take(argv, path);
    return 0;
}
