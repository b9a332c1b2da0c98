#pragma once

#include "daemon/box/box.h"

bool box_is_vm(const Box *box);
/* vm.hostname, with the box's name after it for all but the default box. */
char *box_hostname(const Box *box);
/* Sets a running VM's clock to the host's. */
/* A hash of what only a boot can change. */
char *box_system_key(const Box *box);
void box_set_clock(Box *box);
