/* Telling the user what a long operation is doing, and the daemon's own log. */
#pragma once

#include "proto/util.h"

#include <syslog.h>

/* Call these on the loop thread only. A NULL Progress drops everything. */
typedef struct Progress {
    void (*emit)(void *context, const char *kind, const char *text);
    void *context;
} Progress;

/* A new phase: "Building the configuration". */
void progress_step(const Progress *progress, const char *format, ...) PRINTF(2, 3);
/* A passing detail, such as a line of a build log. A terminal shows only the latest. */
void progress_log(const Progress *progress, const char *format, ...) PRINTF(2, 3);
/* Something that the user should read, even when all goes well. */
void progress_notice(const Progress *progress, const char *format, ...) PRINTF(2, 3);

/* For what no caller is there to hear. priority is LOG_ERR, LOG_WARNING or LOG_INFO; box may be NULL. */
void daemon_log(int priority, const char *box, const char *format, ...) PRINTF(3, 4);
