#pragma once

#include "proto/error.h"

/* From now on, this process and its children cannot give a file the set-user-ID bit. */
int forbid_setuid_files(Error **error);
