/* The one place that runs bwrap. For tasks. */
#pragma once

#include "daemon/base/process.h"
#include "daemon/bwrap/layout.h"

typedef struct Launch {
    /* Set by the caller. */
    const Layout *layout;
    const Strv *prefix;         /* words before bwrap's own; may be NULL */
    const char *const *command; /* runs as PID 1 and as root of the new namespaces */
    int listener, lock;         /* stay the caller's; -1 for none */
    const Buf *filter;          /* may be NULL */
    bool outlives_daemon;

    Process process;
    int options, errors; /* our ends of its descriptors */
} Launch;

#define LAUNCH_INIT .listener = -1, .lock = -1, .options = -1, .errors = -1
#define AUTO_LAUNCH __attribute__((cleanup(launch_clear)))

/* Starts bwrap, which does nothing until launch_proceed(). */
int launch_start(Launch *launch, Error **error);
/* Lets it go on, and waits until the command prints `ready` on stderr or, given NULL, ends with success. */
int launch_proceed(Launch *launch, const char *ready, Error **error);
/* Ends the process too, unless the caller has taken it. */
void launch_clear(Launch *launch);
/* Ends a bwrap with all that runs in it, and reaps it. */
void launch_kill(Process *process);

/* advice.c: the cause and the fix, if what bwrap said is the host's refusal of namespaces; else NULL. The
 * text lasts until the next call. */
const char *namespace_advice(const char *said);
