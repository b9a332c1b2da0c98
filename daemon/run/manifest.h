#pragma once

#include "proto/json.h"

/* The manifest for the params of "run": what the flake library makes of a config that sets nothing else. */
Json *run_manifest(Json *params, bool project_in_memory, bool keeps_work);
