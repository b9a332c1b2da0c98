#pragma once

#include "daemon/box/box.h"

/* A new "exec" request that runs a script from the config, as the user in the workspace. */
Json *script_request(Box *box, const char *name, const char *script);
