/* Transient systemd scopes. For tasks. */
#pragma once

#include "proto/error.h"

#include <sys/types.h>

typedef struct ScopeLimits {
    uint64_t memory_bytes, tasks; /* 0: none */
} ScopeLimits;

/* Moves a process into a new scope, agentbox-NAME-PID.scope, which ends with its last process and outlives
 * the daemon's own unit. NAME holds letters, digits and dashes; limits may be NULL. Children that the process
 * already has stay behind. Fails with the kind "absent" where this user has no systemd manager. */
int scope_adopt(pid_t pid, const char *name, const char *description, const ScopeLimits *limits,
                Error **error);

/* The limits that the kernel really enforces on such a scope of this process: systemd accepts limits for
 * which it was delegated no controller. Does not wait. */
ScopeLimits scope_limits(pid_t pid);
