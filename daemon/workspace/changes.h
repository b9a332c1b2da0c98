/* What a box has changed in its copy of the project. Call this from a task, while the box is running. */
#pragma once

#include "daemon/box/box.h"

/* Writes the box's work to files whose paths begin with stem, and sets in `saved` what there is of:
 *
 *   "patch", "changed"   a patch that `git apply` takes, and its number of files
 *   "bundles"            {"path", "folder", "refs"} for each repository that has commits of its own
 *   "refused"            the changed paths that a box may not write on the host */
int workspace_save(Box *box, const char *stem, Json *saved, Error **error);
