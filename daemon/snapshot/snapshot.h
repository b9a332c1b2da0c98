/* A snapshot is a folder in its box's snapshots/: snapshot.json, the services' files in disk/, and the
 * backend's. It is made under a hidden name and renamed, so it is there whole or not at all. All of this runs
 * in an operation. */
#pragma once

#include "daemon/box/private.h"

#define SNAPSHOT_VERSION 1

char *snapshot_folder(const Box *box, const char *name);
/* The box's snapshots, oldest first, each with its record. */
Json *snapshots_load(const Box *box);
Json *snapshot_load(const Box *box, const char *name, Error **error);
/* With a NULL name it stays hidden, for one use. Returns its folder. */
char *snapshot_take(Box *box, const char *name, bool automatic, Json **result, Error **error);
void snapshot_explain_missing_memory(Box *box, Json *record);
int snapshot_remove(Box *box, const char *name, Error **error);
/* Gives a box the state in a snapshot's folder, in one step. `vacate` must end a running box; it is called
 * once all that needs space has been made. */
int snapshot_apply(Box *box, Json *record, const char *folder, BoxOperation vacate, void *argument,
                   Error **error);
