/* Turns what Nix prints with `--log-format internal-json` into progress, and into the text of a failure. */
#pragma once

#include "daemon/base/progress.h"
#include "proto/json.h"

typedef struct NixLog {
    const Progress *progress;
    Buf errors;
    Json *builds; /* by activity id: {"derivation", "tail"} */
} NixLog;

#define AUTO_NIX_LOG __attribute__((cleanup(nix_log_clear)))

/* A Command's on_line, whose context is the NixLog. */
void nix_log_line(void *context, const char *line);
int nix_log_failure(NixLog *log, int status, Error **error);
void nix_log_clear(NixLog *log);
