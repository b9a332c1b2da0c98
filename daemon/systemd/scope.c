#include "daemon/systemd/scope.h"

#include "daemon/base/task.h"
#include "proto/file.h"
#include "proto/socket.h"

#include <errno.h>
#include <systemd/sd-bus.h>
#include <unistd.h>

#define SERVICE "org.freedesktop.systemd1"
#define OBJECT "/org/freedesktop/systemd1"
#define MANAGER SERVICE ".Manager"
#define PREFIX "agentbox-"

enum { TIMEOUT_MS = 15000 };

typedef struct Adoption {
    char *socket, *unit, *description;
    pid_t pid;
    ScopeLimits limits;
    char *outcome; /* of the job that starts the unit */
} Adoption;

static void adoption_clear(Adoption *adoption) {
    free(adoption->socket);
    free(adoption->unit);
    free(adoption->description);
    free(adoption->outcome);
}

/* The manager's own socket, as systemd-run uses it: small systems have no session bus. */
static char *manager_socket(void) {
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    AUTO_STRV Strv folders = {0};
    if (runtime && *runtime == '/')
        strv_add(&folders, runtime);
    strv_take(&folders, geteuid() == 0 ? xstrdup("/run") : strf("/run/user/%u", geteuid()));
    for (size_t i = 0; i < folders.count; i++) {
        AUTO_FREE char *path = strf("%s/systemd/private", folders.items[i]);
        if (access(path, W_OK) == 0)
            return TAKE(path);
    }
    return NULL;
}

static int on_job_removed(sd_bus_message *message, void *context, UNUSED sd_bus_error *failure) {
    Adoption *adoption = context;
    const char *unit, *outcome;
    if (sd_bus_message_read(message, "uoss", NULL, NULL, &unit, &outcome) > 0 &&
        streq(unit, adoption->unit) && !adoption->outcome)
        adoption->outcome = xstrdup(outcome);
    return 0;
}

static int connect_manager(Adoption *adoption, sd_bus **bus, Error **error) {
    AUTO_CLOSE int fd = socket_connect(adoption->socket, NULL);
    if (fd < 0)
        return error_kind(error, "absent", "no systemd manager answers at %s", adoption->socket);
    int status = sd_bus_new(bus);
    if (status >= 0 && (status = sd_bus_set_fd(*bus, fd, fd)) >= 0) {
        fd_take(&fd);
        status = sd_bus_start(*bus);
    }
    if (status >= 0)
        status =
            sd_bus_match_signal(*bus, NULL, NULL, OBJECT, MANAGER, "JobRemoved", on_job_removed, adoption);
    errno = -status;
    return status < 0 ? error_errno(error, "cannot talk to systemd at %s", adoption->socket) : 0;
}

static int adopt_work(void *argument, Error **error) {
    Adoption *adoption = argument;
    __attribute__((cleanup(sd_bus_close_unrefp))) sd_bus *bus = NULL;
    __attribute__((cleanup(sd_bus_error_free))) sd_bus_error failure = SD_BUS_ERROR_NULL;
    if (connect_manager(adoption, &bus, error) < 0)
        return -1;
    const ScopeLimits *limits = &adoption->limits;
    /* Delegate also keeps systemd from ending the whole scope when one process in it runs out of memory. */
    int status = sd_bus_call_method(bus, SERVICE, OBJECT, MANAGER, "StartTransientUnit", &failure, NULL,
                                    "ssa(sv)a(sa(sv))", adoption->unit, "fail", 6, "PIDs", "au", 1,
                                    (uint32_t)adoption->pid, "Description", "s", adoption->description,
                                    "CollectMode", "s", "inactive-or-failed", "Delegate", "b", 1, "MemoryMax",
                                    "t", limits->memory_bytes ? limits->memory_bytes : UINT64_MAX, "TasksMax",
                                    "t", limits->tasks ? limits->tasks : UINT64_MAX, 0);
    int64_t deadline = deadline_in(TIMEOUT_MS);
    while (status >= 0 && !adoption->outcome && time_left(deadline))
        if ((status = sd_bus_process(bus, NULL)) == 0)
            status = sd_bus_wait(bus, (uint64_t)time_left(deadline) * 1000);
    if (streq(adoption->outcome, "done"))
        return 0;
    const char *cause = failure.message ? failure.message : adoption->outcome;
    return error_set(error, "systemd did not start %s: %s", adoption->unit,
                     cause ? cause : strerror(status < 0 ? -status : ETIMEDOUT));
}

int scope_adopt(pid_t pid, const char *name, const char *description, const ScopeLimits *limits,
                Error **error) {
    __attribute__((cleanup(adoption_clear))) Adoption adoption = {
        .socket = manager_socket(),
        .unit = strf(PREFIX "%s-%d.scope", name, pid),
        .description = xstrdup(description),
        .pid = pid,
        .limits = limits ? *limits : (ScopeLimits){0},
    };
    if (!adoption.socket)
        return error_kind(error, "absent", "this user has no systemd manager");
    return task_offload(adopt_work, &adoption, error);
}

/* "max", which is no limit, reads as 0. */
static uint64_t read_limit(const char *group, const char *name) {
    AUTO_FREE char *path = strf("/sys/fs/cgroup%s/%s", group, name);
    AUTO_BUF Buf text = {0};
    file_read(path, 4 * KIB, &text, NULL);
    return strtoull(buf_text(&text), NULL, 10);
}

ScopeLimits scope_limits(pid_t pid) {
    AUTO_FREE char *path = strf("/proc/%d/cgroup", pid);
    AUTO_BUF Buf groups = {0};
    file_read(path, 64 * KIB, &groups, NULL);
    for (char *rest = groups.data, *line; (line = strsep(&rest, "\n"));) {
        const char *group = str_after(line, "0::");
        if (group && str_after(path_name(group), PREFIX) && str_ends(group, ".scope"))
            return (ScopeLimits){read_limit(group, "memory.max"), read_limit(group, "pids.max")};
    }
    return (ScopeLimits){0};
}
