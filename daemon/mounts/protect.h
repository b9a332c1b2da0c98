/* Which paths in writable binds the box must not change, because the host obeys them. Blocks. */
#pragma once

#include "daemon/mounts/binds.h"

typedef struct Protected {
    const char *project;
    const char *source; /* the host folder of the mounted project, or NULL */
    bool writable_git;  /* the source's */
} Protected;

/* Fills binds->guards. */
int protect_binds(Binds *binds, const Protected *what, Error **error);
/* The outermost writable bind that path lies in, or NULL. */
const char *writable_root(const Binds *binds, const char *path);
