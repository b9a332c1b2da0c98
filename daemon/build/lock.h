/* flake.lock. The input `agentbox` is a path on this machine, so it never enters a project's lock. */
#pragma once

#include "proto/json.h"

/* A copy without that input and what only it uses. */
Json *lock_without_library(Json *lock);
/* Whether two locks pin the same inputs, whatever their nodes are called. */
bool lock_same(Json *a, Json *b);
/* Pins lock's input `nixpkgs` to that of `from`, if it has one. */
void lock_take_nixpkgs(Json *lock, Json *from);
