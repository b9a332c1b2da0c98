/* Paths inside a writable share that its server must not change, whatever the box asks of it.
 *
 * A guard is {"root", "path", "kind"}: a real folder, a path below it with no link on the way, and one of
 *   "pin"       cannot be renamed, removed or replaced; a folder's content stays writable
 *   "readOnly"  nor can anything in it change
 *   "reserve"   the same, and while it is absent an empty folder holds its place
 * Each is a mount on the path itself, so the kernel enforces it. A list has parents before their children. */
#pragma once

#include "proto/json.h"

typedef struct Guard {
    const char *root, *name;
    char *folder; /* holds name; relative to root */
    int root_fd;  /* so that a share that the host moves stays guarded */
    bool read_only, reserves;
    int hold; /* a shared lock on the reserved folder, which other boxes may rely on too */
} Guard;

typedef struct Guards {
    Guard *items;
    size_t count;
    int changes; /* inotify, on each guard's folder */
} Guards;

/* Borrows from list. */
int guards_open(Guards *guards, Json *list, Error **error);
/* Mounts whichever is not mounted. */
int guards_seal(Guards *guards, Error **error);
/* Reads guards->changes, and tells whether a guarded name came or went. */
bool guards_disturbed(const Guards *guards);
/* Removes the place-holders that no other box uses. Nothing else may be left in the namespace. */
void guards_release(Guards *guards);
