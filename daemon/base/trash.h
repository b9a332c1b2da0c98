/* Removing a tree of many files takes seconds, and nobody need wait for that. */
#pragma once

#include "proto/error.h"

/* Takes a tree in the state folder away in one step, and removes it in the background. It may be absent. */
int trash_put(const char *path, Error **error);
/* Removes what an earlier daemon left, in the background. */
void trash_resume(void);
void trash_wait(void);
