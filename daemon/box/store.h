/* Files that boxes, snapshots and templates share: disk layers, kernels, Nix GC roots. A file lives as long
 * as some record mentions its name, so nothing keeps counts that a crash could leave wrong. */
#pragma once

#include "proto/error.h"

char *store_path(const char *name);
/* A name that was never used, ending in suffix. */
char *store_new_name(const char *suffix);
/* Gives the store its own link to, or copy of, a file that never changes, unless it has that name already. */
int store_import(const char *path, const char *name, Error **error);

/* Between these two, files that no record mentions yet are safe. Every box operation runs between them. */
void store_enter(void);
void store_leave(void);
/* Asks for unmentioned files to be removed, which happens once the last task has left the store. */
void store_want_sweep(void);
/* Removes them now, and adds the bytes freed. Fails if that is not safe. */
int store_sweep(uint64_t *freed, Error **error);
/* The space that a file takes on disk. */
uint64_t store_size(const char *name);
