/* The flake library as this daemon first found it, so that replacing the installed files cannot part the two.
 */
#pragma once

#include "proto/error.h"

/* For tasks. The others need it to have succeeded once. */
int library_load(Error **error);
const char *library_hash(void);
/* Blocks. */
int library_write(const char *folder, Error **error);
