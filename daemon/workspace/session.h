/* A box's workspace as tasks see it: one lock, behind which jobs run on a worker. */
#pragma once

#include "daemon/box/box.h"
#include "daemon/workspace/workspace.h"

typedef struct Session {
    Box *box;
    TaskLock lock;
    Workspace *workspace; /* NULL until needed; only the holder of the lock may use it across a wait */
    char *project;        /* what the workspace was opened for; `adopt` changes the box's */
    Remote *remote;
    Remote *alarm;      /* ends when the box's copy may have changed */
    const char *clone;  /* while set, this folder is the source */
    uint64_t pushes;    /* begun so far */
    uint64_t good_push; /* the number of the last that left nothing behind */
    bool frozen, settling;
    bool resumed;  /* the box was not booted for the `up` that comes next */
    bool given_up; /* on a source that is not required, until the next `up` */
} Session;

typedef int (*Job)(Workspace *workspace, Request *request, Error **error);

/* service.c */
Session *session_of(Box *box);
bool source_is(const Box *box, const char *type);
/* The host folder that is copied, or that a clone's changes are pulled into. */
char *source_folder(const Box *box);
bool source_is_live(const Box *box);
int source_check_marker(const Box *box, const char *folder, Error **error);

/* session.c: all but session_lock() are for the holder of the lock. */
int session_lock(Session *session, Error **error);
void session_unlock(Session **session);
#define AUTO_UNLOCK __attribute__((cleanup(session_unlock)))
bool session_is_open(const Session *session);
/* job may be NULL, to open the workspace and no more. */
int session_run(Session *session, const Progress *progress, Job job, Request *request, Error **error);
/* Flushes the box's disk and then the store, and notes that nothing older can be lost. Takes the lock itself.
 */
void session_settle(Session *session);
/* Does the host's half of opening, which needs no running box. Takes the lock itself. */
void session_prepare(Session *session);
void session_close(Session *session);
char *session_store(Box *box);
/* See workspace_survey(). It is apart from the session, so it needs no lock and serves a mounted source too.
 */
int survey_open(Box *box, Workspace **survey, Error **error);
void survey_close(Workspace **survey);
#define AUTO_SURVEY __attribute__((cleanup(survey_close)))

/* clone.c: makes the box's copy a fresh clone. Unless forced, it refuses while work exists only in the box.
 */
int clone_refresh(Session *session, const Progress *progress, bool force, Error **error);
/* Whether the box's copy came from the repository and ref that the config names. */
bool clone_is_configured(const Session *session);

/* report.c. params are those of the call, or NULL; commands are written for its folder and box. */
int report_problems(Box *box, Json *params, Request *request, Error **error);
int report_unsaved(Box *box, Request *request, const char *consequence, const char *forcing, Error **error);
/* An array of the first paths in sorted order, as valid UTF-8. */
Json *report_paths(Strv *paths, size_t limit);
/* `agentbox WORDS`, with --box where it is needed. */
char *report_command(const Box *box, const char *words);
