/* Which configs the user has approved, for each project. */
#pragma once

#include "daemon/build/files.h"

/* The hashes of a project's approved configs, the latest first. Blocks. */
void approval_list(const char *project, Strv *hashes);

/* The others are for tasks. */
int approval_add(const char *project, const ConfigFiles *files, Error **error);
/* Fails with the kind "unapproved". */
int approval_check(const char *project, const ConfigFiles *files, Error **error);
/* files_read_config() of the whole config, on a worker. */
int config_read(const char *project, ConfigFiles *files, Error **error);
