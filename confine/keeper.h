#pragma once

#include "confine/guard.h"

#include <sys/stat.h>

/* Seals the guards from a process of its own, and returns once it has. That process seals again what the host
 * replaces, and cleans up when nothing else sees our mounts. It can be found by its lock on the byte of
 * `lock` whose offset is its pid. outside is the mount namespace that we left. */
int keeper_start(Json *guards, const char *lock, const struct stat *outside, Error **error);
