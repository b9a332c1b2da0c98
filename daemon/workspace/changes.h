/* What a box has changed in its copy of the project. Call this from a task, while the box is running. */
#pragma once

#include "daemon/box/box.h"

/* Sets *changed to the number of changed files, and unless that is 0 writes a patch that `git apply` takes.
 */
int workspace_save_patch(Box *box, const char *path, size_t *changed, Error **error);
