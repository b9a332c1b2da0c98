/* The text of a new project's flake. */
#pragma once

#include "daemon/init/detect.h"

typedef struct Plan {
    const char *guest; /* "nixos", "debian", or "host" for bubblewrap */
    const char *source;
    char *hostname;
    char *git_url, *git_ref;
    Strv agents;
    Needs needs;
} Plan;

char *template_flake(const Plan *plan);
