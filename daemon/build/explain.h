#pragma once

#include "daemon/build/files.h"

/* Nix's error as the user should read it: with the project's paths in place of those of `copy` and of its
 * image in the store under store_root, and without the steps of a trace that lie outside the project. */
char *explain_nix_error(const char *message, const char *project, const ConfigFiles *files, const char *copy,
                        const char *store_root);
