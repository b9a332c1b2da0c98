/* The two steps of a bubblewrap box's start that bwrap cannot take. */
#pragma once

#include "proto/error.h"
#include "proto/sandbox.h"

/* Before bwrap, on the host, and only as root: stages the box's folders, gives up root and runs argv. */
int sandbox_stage(char **argv, Error **error);
/* After bwrap, as PID 1 of the box: sets up what needs privileges, then gives them all up for good. */
int sandbox_enter(Error **error);

/* Maps one user and one group in the user namespace of process `pid` ("self" or a number). */
int sandbox_map_ids(const char *pid, const unsigned inside[2], unsigned outside, Error **error);
