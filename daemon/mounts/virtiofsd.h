/* The one place that runs virtiofsd. For tasks. */
#pragma once

#include "daemon/mounts/binds.h"

/* The uid and gid of the user in every VM. */
#define GUEST_USER_ID 1000

/* One that works without privileges and can enforce read-only, or NULL. */
char *virtiofsd_find(void);
/* Serves a bind under the plan of agentbox-confine, until QEMU hangs up. Returns the socket's path. */
char *virtiofsd_start(Box *box, const char *program, const char *plan, const Bind *bind, Error **error);
/* For a box whose QEMU has ended or never came. */
void virtiofsd_end_all(Box *box);
