/* The environment of a call's client. A daemon that systemd started has none of the user's variables. */
#pragma once

#include "daemon/rpc/rpc.h"

/* A new object of the variables that the client's process began with. Empty if call is NULL. */
Json *call_environment(const Call *call);
