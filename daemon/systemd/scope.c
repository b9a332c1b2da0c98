#include "daemon/systemd/scope.h"

#include "daemon/base/task.h"
#include "daemon/systemd/bus.h"
#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#define PREFIX "agentbox-"
#define INNER "box"

enum { TIMEOUT_MS = 15000, STOP_MS = 10000 };

typedef struct Adoption {
    char *unit, *description;
    pid_t pid;
    ScopeLimits limits;
    char *outcome; /* of the job that starts the unit */
} Adoption;

static void adoption_clear(Adoption *adoption) {
    free(adoption->unit);
    free(adoption->description);
    free(adoption->outcome);
}

static int on_job_removed(sd_bus_message *message, void *context, UNUSED sd_bus_error *failure) {
    Adoption *adoption = context;
    const char *unit, *outcome;
    if (sd_bus_message_read(message, "uoss", NULL, NULL, &unit, &outcome) > 0 &&
        streq(unit, adoption->unit) && !adoption->outcome)
        adoption->outcome = xstrdup(outcome);
    return 0;
}

/* The folder of the scope of ours that a process is in, or NULL. */
static char *scope_folder(pid_t pid) {
    AUTO_FREE char *path = strf("/proc/%d/cgroup", pid);
    AUTO_BUF Buf groups = {0};
    file_read(path, 64 * KIB, &groups, NULL);
    for (char *rest = groups.data, *line; (line = strsep(&rest, "\n"));) {
        if (str_ends(line, "/" INNER))
            *strrchr(line, '/') = '\0';
        const char *group = str_after(line, "0::");
        if (group && str_after(path_name(group), PREFIX) && str_ends(group, ".scope"))
            return strf("/sys/fs/cgroup%s", group);
    }
    return NULL;
}

/* The scope's files are the user's, so a process that mounts its own control group could raise its limits.
 * From a group further down, the scope is out of its sight. */
static int move_below_limits(pid_t pid, Error **error) {
    AUTO_FREE char *scope = scope_folder(pid);
    if (!scope || !file_exists("/sys/fs/cgroup/cgroup.controllers"))
        return 0;
    AUTO_FREE char *inner = strf("%s/" INNER, scope);
    AUTO_FREE char *members = strf("%s/cgroup.procs", inner);
    AUTO_CLOSE int fd = mkdir(inner, 0755) < 0 ? -1 : open(members, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || dprintf(fd, "%d", pid) < 0)
        return error_errno(error, "cannot move the box into %s", inner);
    return 0;
}

static int adopt_work(void *argument, Error **error) {
    Adoption *adoption = argument;
    AUTO_BUS sd_bus *bus = NULL;
    AUTO_BUS_ERROR sd_bus_error failure = SD_BUS_ERROR_NULL;
    if (bus_open_manager(&bus, error) < 0)
        return -1;
    const ScopeLimits *limits = &adoption->limits;
    int status = sd_bus_match_signal(bus, NULL, NULL, SYSTEMD_OBJECT, SYSTEMD_MANAGER, "JobRemoved",
                                     on_job_removed, adoption);
    /* Delegate also keeps systemd from ending the whole scope when one process in it runs out of memory.
     * Units stop in the reverse of their order, so Before lets the service save the boxes first. A sandbox's
     * PID 1 ignores SIGTERM, so with the usual time-out one that no daemon stops would delay a shutdown. */
    // clang-format off
    if (status >= 0)
        status = sd_bus_call_method(bus, SYSTEMD, SYSTEMD_OBJECT, SYSTEMD_MANAGER, "StartTransientUnit",
                                    &failure, NULL, "ssa(sv)a(sa(sv))", adoption->unit, "fail", 8,
                                    "PIDs", "au", 1, (uint32_t)adoption->pid,
                                    "Description", "s", adoption->description,
                                    "CollectMode", "s", "inactive-or-failed",
                                    "Delegate", "b", 1,
                                    "Before", "as", 1, "agentboxd.service",
                                    "TimeoutStopUSec", "t", (uint64_t)STOP_MS * 1000,
                                    "MemoryMax", "t", limits->memory_bytes ? limits->memory_bytes : UINT64_MAX,
                                    "TasksMax", "t", limits->tasks ? limits->tasks : UINT64_MAX, 0);
    // clang-format on
    int64_t deadline = deadline_in(TIMEOUT_MS);
    while (status >= 0 && !adoption->outcome && time_left(deadline))
        if ((status = sd_bus_process(bus, NULL)) == 0)
            status = sd_bus_wait(bus, (uint64_t)time_left(deadline) * 1000);
    if (streq(adoption->outcome, "done"))
        return limits->memory_bytes || limits->tasks ? move_below_limits(adoption->pid, error) : 0;
    const char *cause = failure.message ? failure.message : adoption->outcome;
    return error_set(error, "systemd did not start %s: %s", adoption->unit,
                     cause ? cause : strerror(status < 0 ? -status : ETIMEDOUT));
}

int scope_adopt(pid_t pid, const char *name, const char *description, const ScopeLimits *limits,
                Error **error) {
    __attribute__((cleanup(adoption_clear))) Adoption adoption = {
        .unit = strf(PREFIX "%s-%d.scope", name, pid),
        .description = xstrdup(description),
        .pid = pid,
        .limits = limits ? *limits : (ScopeLimits){0},
    };
    return task_offload(adopt_work, &adoption, error);
}

/* "max", which is no limit, reads as 0. */
static uint64_t read_limit(const char *scope, const char *name) {
    AUTO_FREE char *path = strf("%s/%s", scope, name);
    AUTO_BUF Buf text = {0};
    file_read(path, 4 * KIB, &text, NULL);
    return strtoull(buf_text(&text), NULL, 10);
}

ScopeLimits scope_limits(pid_t pid) {
    AUTO_FREE char *scope = scope_folder(pid);
    return scope ? (ScopeLimits){read_limit(scope, "memory.max"), read_limit(scope, "pids.max")}
                 : (ScopeLimits){0};
}
