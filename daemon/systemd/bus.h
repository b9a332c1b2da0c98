/* Connections to systemd. */
#pragma once

#include "proto/error.h"

#include <systemd/sd-bus.h>

#define SYSTEMD "org.freedesktop.systemd1"
#define SYSTEMD_OBJECT "/org/freedesktop/systemd1"
#define SYSTEMD_MANAGER SYSTEMD ".Manager"

#define AUTO_BUS __attribute__((cleanup(sd_bus_close_unrefp)))
#define AUTO_BUS_ERROR __attribute__((cleanup(sd_bus_error_free)))

/* For workers. Connects to the manager of this user's units; fails with the kind "absent" if there is none.
 */
int bus_open_manager(sd_bus **bus, Error **error);
/* For tasks. Whether that manager, or the system's, is shutting down. */
bool bus_managers_stopping(void);
