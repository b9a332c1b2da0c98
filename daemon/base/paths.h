/* Where the daemon keeps things. Set once at start-up, so workers may read it. */
#pragma once

#include "proto/error.h"

typedef struct Paths {
    char *home;
    char *state; /* all that users would miss */
    char *cache; /* may vanish at any moment */
    char *run;   /* short and private, for sockets; gone after a reboot */
    char *owner; /* a short hash of the state folder, which tells this daemon's domains from others' */
    char *data;  /* our installed files: nix/, image/, ... */
    char *guest; /* the agentbox-guest program */
} Paths;

extern Paths paths;

int paths_init(Error **error);
/* SHA-256, in hex. */
char *sha256_hex(const void *bytes, size_t length);
