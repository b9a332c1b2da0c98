/* realpath(), keeping the way that it went. Blocks. */
#pragma once

#include "proto/error.h"

#include <sys/types.h>

typedef struct Trail {
    Strv folders, links; /* the real path of each that was passed */
    Strv targets, rests; /* for each link: its text, and the way that was left after it ("" or "/...") */
    char *end;           /* the real path of the goal, or of the first step that is missing or no folder */
    mode_t type;         /* of end; 0 if it is missing */
    bool arrived;
} Trail;

#define AUTO_TRAIL __attribute__((cleanup(trail_clear)))

/* path is absolute. A missing step is no error. */
int trail_follow(const char *path, Trail *trail, Error **error);
void trail_clear(Trail *trail);
