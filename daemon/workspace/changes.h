/* What a box has changed in its copy of the project. Call these from a task, while the box is running. */
#pragma once

#include "daemon/box/box.h"

/* Writes the changes to fd (a regular file) as a patch that `git apply` takes; nothing if there are none.
 * Sets result's "changes" to [{"path", "change": "added" | "modified" | "deleted"}] and "count" to their
 * number. */
int workspace_patch(Box *box, const Progress *progress, int fd, Json *result, Error **error);
/* Does what `agentbox pull` does, and fills result likewise. Fails with the kind "conflict" if a file was
 * left out. */
int workspace_pull(Box *box, const Progress *progress, Json *result, Error **error);
