/* What the daemon and the helper agree on when a bubblewrap box starts. */
#pragma once

/* The descriptors that bwrap is started with. */
enum {
    SANDBOX_FD_ARGUMENTS = 3, /* bwrap's options */
    SANDBOX_FD_STAGE,         /* for `--stage`: a JSON array of {"path", "kind"} */
    SANDBOX_FD_LISTENER,
    SANDBOX_FD_LOCK,   /* the helper locks this file, which tells any daemon its pid */
    SANDBOX_FD_FILTER, /* the seccomp program */
    SANDBOX_FD_FILES,  /* the first of the files that bwrap copies in */
};

/* The ids of the box's user, inside. */
enum { SANDBOX_USER_ID = 1000 };
/* Its ids on the host when the daemon is root: in the range that distributions leave unassigned. */
enum { SANDBOX_SPARE_ID = 65530 };

/* `--stage` shows item N of its list as SANDBOX_STAGE/N, in a mount namespace of its own. */
#define SANDBOX_STAGE "/tmp"
/* The box sees the host's /etc below this; its own /etc is mostly links to there. */
#define SANDBOX_HOST "/run/host"
/* The helper's last words on stderr, once it is confined. */
#define SANDBOX_READY "agentbox-guest: ready\n"
