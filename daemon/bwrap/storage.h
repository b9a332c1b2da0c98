/* What a bubblewrap box keeps: plain folders, in the one that box_disk() names as "files". For tasks. */
#pragma once

#include "daemon/box/box.h"

/* The host folder of "home", or of "project" for a workspace outside the home. */
char *storage_path(Box *box, const char *name);

/* The Backend's members of these names. */
int storage_prepare(Box *box, Error **error);
int storage_capture(Box *box, Json *disk, const char *folder, Error **error);
int storage_derive(Box *box, Json *disk, const char *folder, Error **error);
