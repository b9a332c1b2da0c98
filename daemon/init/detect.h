/* What a project needs in its box, read from the files at its root. */
#pragma once

#include "proto/error.h"

typedef struct Needs {
    Strv evidence;           /* the files that told */
    Strv nixos, debian, npm; /* package names; npm's are for Debian */
    Strv presets;            /* for networking.allow */
    bool docker, recent_debian;
    Error *unread; /* why package.json gave no hint */
} Needs;

#define AUTO_NEEDS __attribute__((cleanup(needs_clear)))

/* Blocks. */
int needs_detect(const char *project, Needs *needs, Error **error);
void needs_clear(Needs *needs);
