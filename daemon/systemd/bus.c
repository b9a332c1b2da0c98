#include "daemon/systemd/bus.h"

#include "daemon/base/task.h"
#include "proto/socket.h"

#include <errno.h>
#include <unistd.h>

enum { ASK_TIMEOUT_US = 5000000 };

/* The manager's own socket, as systemd-run uses it: small systems have no session bus. */
static int connect_manager(void) {
    const char *runtime = getenv("XDG_RUNTIME_DIR");
    AUTO_STRV Strv folders = {0};
    if (runtime && *runtime == '/')
        strv_add(&folders, runtime);
    strv_take(&folders, geteuid() == 0 ? xstrdup("/run") : strf("/run/user/%u", geteuid()));
    int fd = -1;
    for (size_t i = 0; i < folders.count && fd < 0; i++) {
        AUTO_FREE char *path = strf("%s/systemd/private", folders.items[i]);
        fd = socket_connect(path, NULL);
    }
    return fd;
}

int bus_open_manager(sd_bus **bus, Error **error) {
    AUTO_CLOSE int fd = connect_manager();
    if (fd < 0)
        return error_kind(error, "absent", "this user has no systemd manager");
    int status = sd_bus_new(bus);
    if (status >= 0 && (status = sd_bus_set_fd(*bus, fd, fd)) >= 0) {
        fd_take(&fd);
        status = sd_bus_start(*bus);
    }
    errno = -status;
    return status < 0 ? error_errno(error, "cannot talk to systemd") : 0;
}

static bool is_stopping(sd_bus *bus) {
    AUTO_FREE char *state = NULL;
    sd_bus_set_method_call_timeout(bus, ASK_TIMEOUT_US);
    sd_bus_get_property_string(bus, SYSTEMD, SYSTEMD_OBJECT, SYSTEMD_MANAGER, "SystemState", NULL, &state);
    return streq(state, "stopping");
}

static int stopping_work(UNUSED void *argument, UNUSED Error **error) {
    AUTO_BUS sd_bus *own = NULL;
    AUTO_BUS sd_bus *machine = NULL;
    return (bus_open_manager(&own, NULL) == 0 && is_stopping(own)) ||
           (sd_bus_open_system(&machine) >= 0 && is_stopping(machine));
}

bool bus_managers_stopping(void) {
    return task_offload(stopping_work, NULL, NULL) > 0;
}
