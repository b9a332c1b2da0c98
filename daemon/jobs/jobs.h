/* Detached jobs. The box itself keeps them, so they depend on neither the daemon nor the helper. */
#pragma once

#include "daemon/box/box.h"

/* Asks a running box, from a task; this does not count as using it. A box that cannot say counts as busy. */
bool jobs_running(Box *box);
