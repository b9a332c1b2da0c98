/* What the files of this folder, and `check`, know of each other. */
#pragma once

#include "daemon/box/box.h"

/* The box_section() whose "list" is what the running box was started with:
 * [{"hostPath", "dest", "writable", "type": "bind" | "9p" | "virtiofs", "tag"}]. */
#define MOUNTS_SECTION "mounts"

/* Fails unless that item of the list is mounted in the box and answers. */
int mount_check(Box *box, Json *item, Error **error);

char *confine_program(void);
/* Stores the plan that this program takes, and returns its path. */
char *confine_plan(Box *box, Json *plan, Error **error);
/* Moves a process that has no children yet, or the keepers of a box that has started, out of the daemon's
 * unit. */
void confine_outlive_daemon(Box *box, pid_t pid);
void confine_settle(Box *box);
/* Waits until the place-holders of a box that has ended are gone. */
void confine_await_end(Box *box);
