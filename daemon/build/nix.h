/* The one place that runs Nix. For tasks. */
#pragma once

#include "daemon/base/progress.h"
#include "proto/json.h"

#define NIX_WITH_FLAKES "2.4"
#define NIX_FOR_NIXOS "2.18"

typedef struct Nix {
    char *root; /* what precedes /nix/store on this host: "" for the system's store */
    const Progress *progress;
} Nix;

#define AUTO_NIX __attribute__((cleanup(nix_clear)))

/* Takes the system's store where this user can build in it, else a private one in the state folder. */
void nix_init(Nix *nix, const Progress *progress);
void nix_clear(Nix *nix);
/* Runs `nix ARGUMENTS`. The error is Nix's own text. output may be NULL. */
int nix_run(const Nix *nix, const char *const *arguments, Buf *output, Error **error);
/* Where a store path can be opened, with the links at its end followed. */
char *nix_real_path(const Nix *nix, const char *path, Error **error);
/* "x86_64-linux" or the like. */
char *nix_system(void);
/* banner is the first line of `nix --version`. */
bool nix_is_at_least(const char *banner, const char *version);
/* Succeeds if this host can build a NixOS guest; the error says why not. */
int nix_check_nixos(Error **error);
