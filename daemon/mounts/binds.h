/* The host folders that a box sees live, checked, for any backend. For tasks. */
#pragma once

#include "daemon/box/box.h"

#define MAX_MOUNTS 12
#define MAX_BINDS (MAX_MOUNTS + 2) /* with the project and its repository */

typedef struct Bind {
    char *host; /* the real path of a folder */
    char *dest; /* in the box */
    bool writable;
} Bind;

typedef struct Binds {
    Bind *items; /* by dest, so a folder comes before those mounted in it */
    size_t count;
    Json *guards; /* the protected host paths inside writable binds, as confine/guard.h describes them */
} Binds;

#define AUTO_BINDS __attribute__((cleanup(binds_clear)))

/* The project, if its source is "mount", and `mounts`. Call it once for each start, before the launch. */
int binds_plan(Box *box, Binds *binds, Error **error);
bool binds_writable(const Binds *binds); /* whether any is */
void binds_clear(Binds *binds);

/* Appends the words that must precede the command line of whatever serves the binds; none if nothing is
 * protected. They exec that command, with the same pid, descriptors and ids, in a mount namespace where the
 * protected paths cannot be changed, so a recursive bind of each `host` is then safe. Where that cannot be
 * enforced, the command never runs: the process says why on stderr and exits with 125. */
int binds_confine(Box *box, const Binds *binds, Strv *argv, Error **error);
