/* The backend "bwrap": the helper as PID 1 of new namespaces, on a socket that any later daemon can reach.
 * A box is found by the lock that its helper holds, so no pid is ever stored or outlives its process. */
#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "daemon/bwrap/filter.h"
#include "daemon/bwrap/launch.h"
#include "daemon/bwrap/storage.h"
#include "daemon/mounts/binds.h"
#include "daemon/rpc/environment.h"
#include "daemon/systemd/scope.h"
#include "proto/file.h"
#include "proto/sandbox.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#define HELPER_FOLDER "/run/agentbox"
#define HELPER HELPER_FOLDER "/agentbox-guest"
#define SOCKET ".sandbox"
#define LOCK ".sandbox-lock"

enum { MAX_TASKS = 8192, MAX_COUNTED = 400, KILL_MS = 60000, REAP_MS = 2000 };

static void release(Box *box);
static int before_exec(Box *box, Exec *exec, Error **error);

BOX_SERVICE(sandbox_service) = {.order = ORDER_SYSTEM, .release = release, .before_exec = before_exec};

typedef struct Sandbox {
    Process process; /* the bwrap that this daemon started, which it must reap */
    Json *login;     /* all that a login would set, while the box's home is known to be empty */
} Sandbox;

static Sandbox *sandbox_of(Box *box) {
    void **slot = box_slot(box, &sandbox_service);
    if (!*slot)
        *slot = xalloc(sizeof(Sandbox));
    return *slot;
}

static void release(Box *box) {
    AUTO_FREE Sandbox *sandbox = sandbox_of(box);
    *box_slot(box, &sandbox_service) = NULL;
    if (sandbox->process.pid)
        close(sandbox->process.fd);
    json_clear(&sandbox->login);
}

static char *run_path(const char *id, const char *ending) {
    return strf("%s/%s%s", paths.run, id, ending);
}

/* 0 if the box is not running. */
static pid_t helper_pid(const char *id) {
    AUTO_FREE char *path = run_path(id, LOCK);
    return file_lock_holder(path);
}

static int end_helper(const char *id, Error **error) {
    pid_t pid = helper_pid(id);
    AUTO_CLOSE int helper = pid ? (int)syscall(SYS_pidfd_open, pid, 0) : -1;
    if (helper >= 0 && helper_pid(id) == pid) {
        syscall(SYS_pidfd_send_signal, helper, SIGKILL, NULL, 0);
        /* The kernel reports the end of a PID 1 only after that of every other process. */
        if (task_wait_fd(helper, POLLIN, KILL_MS) < 0)
            return error_set(error,
                             "the processes of the box do not end; one may be stuck on a disk or device");
    }
    AUTO_FREE char *socket_path = run_path(id, SOCKET);
    AUTO_FREE char *lock_path = run_path(id, LOCK);
    unlink(socket_path);
    unlink(lock_path);
    return 0;
}

static int sandbox_kill(Box *box, Error **error) {
    Process *process = &sandbox_of(box)->process;
    task_shield();
    int status = end_helper(box->id, error);
    if (status == 0 && process->pid && process_wait(process, REAP_MS) < 0)
        launch_kill(process);
    task_unshield();
    return status;
}

/* Ends the sandboxes whose state was deleted. */
static void sandbox_clean(void) {
    AUTO_STRV Strv names = {0};
    dir_list(paths.run, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        char *id = names.items[i];
        if (!str_ends(id, LOCK))
            continue;
        id[strlen(id) - strlen(LOCK)] = '\0';
        if (!box_id_taken(id))
            end_helper(id, NULL);
    }
}

typedef struct Plan {
    Json *manifest;
    char *home, *workspace, *path; /* on the host: the box's two folders, and a PATH */
    Binds binds;
    Layout layout;
} Plan;

static void plan_clear(Plan *plan) {
    layout_clear(&plan->layout);
    binds_clear(&plan->binds);
    json_clear(&plan->manifest);
    free(plan->home);
    free(plan->workspace);
    free(plan->path);
}

static int plan_work(void *argument, Error **error) {
    Plan *plan = argument;
    Layout *layout = &plan->layout;
    const char *workspace = json_str(plan->manifest, "settings.project.destPath");
    bool uses_store =
        json_str(plan->manifest, "sandbox.profile") || json_str(plan->manifest, "sandbox.devEnv");
    /* The helper gives these up before it serves anyone. */
    strv_add(&layout->options, "--cap-add", "ALL");
    strv_add(&layout->options, "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--tmpfs", "/var/tmp",
             "--tmpfs", HELPER_FOLDER);
    layout_add_system(layout, uses_store ? json_str(plan->manifest, "sandbox.store") : NULL);
    layout_bind(layout, plan->home, layout->home, ACCESS_OWN);
    if (json_flag(plan->manifest, "sandbox.projectInMemory"))
        strv_add(&layout->options, "--tmpfs", workspace);
    else if (!path_below(workspace, layout->home))
        layout_bind(layout, plan->workspace, workspace, ACCESS_OWN);
    layout_add_programs(layout, plan->path);
    layout_add_etc(layout, plan->manifest);
    if (layout_add_devices(layout, json_get(plan->manifest, "settings.sandbox.devices"), error) < 0)
        return -1;
    for (size_t i = 0; i < plan->binds.count; i++) {
        const Bind *bind = &plan->binds.items[i];
        layout_bind(layout, bind->host, bind->dest, bind->writable ? ACCESS_WRITTEN : ACCESS_SHARED);
    }
    /* Last, so that nothing starts if the daemon dies while bwrap is reading these options. */
    layout_bind(layout, paths.guest, HELPER, ACCESS_READ);
    return 0;
}

/* The client's PATH, since a daemon that systemd started has none of the user's programs on its own. */
static char *user_path(Box *box) {
    const Call *call = box_caller(box);
    AUTO_JSON Json *variables = call ? call_environment(call) : NULL;
    return xstrdup(json_str(variables, "PATH") ? json_str(variables, "PATH") : getenv("PATH"));
}

static int plan_make(Box *box, Plan *plan, Error **error) {
    plan->manifest = json_copy(box_manifest(box));
    plan->home = storage_path(box, "home");
    plan->workspace = storage_path(box, "project");
    plan->path = user_path(box);
    layout_init(&plan->layout, json_str(plan->manifest, "settings.user.home"));
    return binds_plan(box, &plan->binds, error) < 0 ? -1 : task_offload(plan_work, plan, error);
}

static void limit(Box *box, pid_t pid) {
    uint64_t host = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t chosen = (uint64_t)json_int(box_setting(box, "vm.memorySize"), NULL, 0) * MIB;
    const ScopeLimits limits = {.memory_bytes = chosen ? chosen : host / 4 * 3, .tasks = MAX_TASKS};
    AUTO_FREE char *description = strf("agentbox sandbox %s", box->id);
    AUTO_ERROR Error *error = NULL;
    if (scope_adopt(pid, "sandbox", description, &limits, &error) < 0 && !streq(error->kind, "absent"))
        progress_notice(&box->progress, "The box has no limits on memory and tasks: %s", error->message);
}

static int sandbox_reconnect(Box *box) {
    AUTO_FREE char *path = run_path(box->id, SOCKET);
    return socket_connect(path, NULL);
}

static int launch_helper(Box *box, const Plan *plan, Error **error) {
    AUTO_FREE char *socket_path = run_path(box->id, SOCKET);
    AUTO_FREE char *lock_path = run_path(box->id, LOCK);
    AUTO_CLOSE int lock = open(lock_path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (lock < 0)
        return error_errno(error, "cannot create %s", lock_path);
    AUTO_CLOSE int listener = socket_listen(socket_path, error);
    AUTO_STRV Strv prefix = {0};
    AUTO_LAUNCH Launch launch = {.layout = &plan->layout,
                                 .prefix = &prefix,
                                 .command = ARGV(HELPER, "--sandbox"),
                                 .listener = listener,
                                 .lock = lock,
                                 .filter = filter_program(binds_writable(&plan->binds), error),
                                 .outlives_daemon = !json_flag(plan->manifest, "sandbox.endsWithDaemon"),
                                 .options = -1,
                                 .errors = -1};
    if (listener < 0 || !launch.filter || binds_confine(box, &plan->binds, &prefix, error) < 0 ||
        launch_start(&launch, error) < 0)
        return -1;
    limit(box, launch.process.pid);
    if (launch_proceed(&launch, SANDBOX_READY, error) < 0)
        return -1;
    sandbox_of(box)->process = launch.process;
    launch.process = (Process){0};
    return socket_connect(socket_path, error);
}

static int sandbox_start(Box *box, Error **error) {
    __attribute__((cleanup(plan_clear))) Plan plan = {0};
    /* The plan looks at the box's files, which is safe only while nothing runs in it. */
    if (sandbox_kill(box, error) < 0 || plan_make(box, &plan, error) < 0)
        return -1;
    if (json_flag(plan.manifest, "sandbox.projectInMemory") && !sandbox_of(box)->login)
        sandbox_of(box)->login = json_object_get(plan.layout.variables);
    return launch_helper(box, &plan, error);
}

/* The resident memory of the box's processes; 0 if there are too many to count in passing. */
static int64_t resident_bytes(pid_t helper) {
    AUTO_FREE char *folder = strf("/proc/%d/root/proc", helper);
    AUTO_STRV Strv names = {0};
    dir_list(folder, &names, NULL);
    int64_t pages = 0;
    for (size_t i = 0; i < names.count && names.count < MAX_COUNTED; i++) {
        AUTO_FREE char *path = strf("%s/%s/statm", folder, names.items[i]);
        AUTO_BUF Buf sizes = {0};
        if (isdigit((unsigned char)*names.items[i]) && file_read(path, KIB, &sizes, NULL) == 0)
            pages += strtoll(buf_text(&sizes) + strcspn(buf_text(&sizes), " "), NULL, 10);
    }
    return pages * sysconf(_SC_PAGESIZE);
}

static void sandbox_status(Box *box, Json *status) {
    AUTO_FREE char *home = storage_path(box, "home");
    json_set_str(status, "disk", home);
    pid_t pid = helper_pid(box->id);
    if (!pid)
        return;
    int64_t resident = resident_bytes(pid);
    json_set_int(status, "pid", pid);
    if (resident)
        json_set_int(status, "memoryBytes", resident);
    ScopeLimits limits = scope_limits(pid);
    if (limits.memory_bytes)
        json_set_int(json_ensure_object(status, "limits"), "memoryBytes", (int64_t)limits.memory_bytes);
    if (limits.tasks)
        json_set_int(json_ensure_object(status, "limits"), "tasks", (int64_t)limits.tasks);
    if (!json_get(status, "limits"))
        json_set_str(status, "limits", "none");
}

BOX_BACKEND(sandbox_backend) = {
    .name = "bwrap",
    .prepare = storage_prepare,
    .start = sandbox_start,
    .reconnect = sandbox_reconnect,
    .kill = sandbox_kill,
    .clean = sandbox_clean,
    .status = sandbox_status,
    .capture = storage_capture,
    .derive = storage_derive,
};

static int before_exec(Box *box, Exec *exec, Error **error) {
    if (box->backend == &sandbox_backend && json_flag(exec->call->params, "root"))
        return error_set(error,
                         "a bubblewrap box has no root: add what you need to packages.extra, or use a VM");
    AUTO_JSON Json *login = TAKE(sandbox_of(box)->login);
    if (login) {
        json_merge(login, json_get(exec->request, "env"));
        json_set(exec->request, "env", TAKE(login));
        json_set_bool(exec->request, "skipLogin", true);
    }
    return 0;
}
