/* From a project's flake to a manifest. Config is code: Nix sees only a copy whose hash the user approved. */
#pragma once

#include "daemon/base/progress.h"
#include "proto/json.h"

/* Whether folder is the root of a project: it has .agentbox/flake.nix, or a root flake that uses agentbox.
 * Blocks. */
bool config_present(const char *folder);

/* The others are for tasks. `built` is what config_build() gave earlier. */

/* Whether the project's config differs from the one that was built. Cheap: every exec asks. */
int config_changed(const char *project, Json *built, bool *changed, Error **error);
/* Approves the config as it is now. */
int config_approve(const char *project, const Progress *progress, Error **error);
/* Builds the config, or fails with the kind "unapproved". Sets *built to {"hash", "manifest", ...}, in which
 * every store path can be opened as it stands. gc_root becomes a symbolic link that keeps those paths alive.
 */
int config_build(const char *project, const char *gc_root, const Progress *progress, Json **built,
                 Error **error);
/* For a bubblewrap box the manifest's `sandbox` gains "store", the host folder that the box must see as
 * /nix/store, and, with a dev shell, "devEnv": bash text that enters it. "profile" and "devEnv" use the box's
 * paths. A dev shell is kept alive by further links, whose names start with gc_root's. */

/* Frees what no such link keeps in our private store. The system's store is left to its owner. */
int config_collect_garbage(const Progress *progress, Error **error);
