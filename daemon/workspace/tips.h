/* One repository of the box beside its twin on the host, for pulling its commits or finding those at risk. */
#pragma once

#include "daemon/workspace/repo.h"

typedef struct Fetch {
    Workspace *workspace;
    const char *folder;
    const Repo *repo; /* NULL if the host has none */
    PathMap box, given;
    PathMap tips;   /* by their names below refs/agentbox/BOX/ */
    Strv worktrees; /* the paths of those that the box has linked to it */
} Fetch;

#define AUTO_FETCH __attribute__((cleanup(fetch_clear)))

/* Fills in all but workspace and folder. */
int fetch_read(Fetch *fetch, Error **error);
void fetch_clear(Fetch *fetch);
/* reflog.c: the last step of fetch_read(). Adds the commits that none of the tips so far holds. */
int fetch_read_dropped(Fetch *fetch, Error **error);
/* Visits each repository of the box. Only a lost box fails it; other failures go into the request. */
int fetch_each(Workspace *workspace, Request *request, int (*visit)(Fetch *, Request *, Error **),
               Error **error);

/* A scratch repository that sees the host's objects, and neither its config nor its remotes, so a missing
 * object is never fetched. */
char *fetch_quarantine(const Fetch *fetch, const char *near, Error **error);
int fetch_host_refs(const Fetch *fetch, PathMap *refs, Error **error);
