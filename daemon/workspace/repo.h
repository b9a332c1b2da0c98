/* Git repositories: the one that holds the project, and those inside it (submodules and plain clones).
 *
 * Whatever its layout on the host, each becomes a plain .git folder in the box. That is built from the refs
 * and the index, not copied, so hooks, credentials, stashes and unreachable objects stay behind. */
#pragma once

#include "daemon/workspace/git.h"
#include "daemon/workspace/workspace.h"

struct Repo {
    PathKey key;                  /* its folder in the project */
    char *folder;                 /* absolute */
    char *top, *git_dir, *common; /* NULL if it is no repository */
    char *prefix;                 /* of the project within a larger checkout, else "" */
    char *rules;                  /* ignore rules from outside the tree */
    char *hidden;                 /* patterns for git's own folders, where they lie in the tree */
    Strv config;                  /* what the box may know of it: "key\nvalue" */
    Strv pins;                    /* files that are tracked although ignored */
    Strv guarded;                 /* the real paths that the host's git takes its config from */
    char *hooks;                  /* core.hooksPath, absolute */
    bool usable, sha256, partial, sparse;
    bool stale, unsent, unwatched;
    unsigned failures;
    struct Early *early;
};

/* repo.c */
/* Loads it if it is new. */
Repo *repo_visit(Workspace *workspace, const char *folder);
void repos_take_event(Workspace *workspace, int watch, const char *name);
/* Loads again those that events have touched. */
void repos_reload(Workspace *workspace);
void repos_pin(Workspace *workspace);
void repos_clear(Workspace *workspace);
/* Whether the host's git reads path as configuration. */
bool repos_guard(const Workspace *workspace, const char *path);
/* Appends the project's hook folders, and the files that hooks link to. */
void repos_hooks(const Workspace *workspace, Strv *hooks);
/* Appends the start of a config file for a repository of the same format. */
void repo_format(const Repo *repo, Buf *config);

/* refs.c: a table of Ref by full name. "HEAD" is in it when it is detached. */
typedef struct Ref {
    PathKey key;
    char id[65];
} Ref;

#define AUTO_REFS AUTO_MAP
#define REFS_FOREACH(ref, refs) for (const Ref *ref = NULL; (ref = map_next((refs), ref));)
#define REFS_FORMAT "--format=%(objectname) %(refname)"

void refs_set(PathMap *refs, const char *name, const char *id);
const char *refs_get(const PathMap *refs, const char *name);
/* Lines of "ID NAME"; any other is passed over. */
void refs_parse(PathMap *refs, const char *text);
char *refs_text(const PathMap *refs);
/* Appends a line for each id, with `mark` before it. */
void refs_add_ids(const PathMap *refs, const char *mark, Buf *lines);
/* Whether the refs hold that commit. */
bool refs_hold(const Git *sealed, const char *id, const PathMap *refs);
/* Keeps, of the lines in *names, those that name an object in that repository, as ids with `mark` before
 * each. */
int refs_existing(const Git *git, Buf *names, const char *mark, Error **error);
/* What the notes hold on the box's repository at folder: see follow.c. */
Json *repo_notes(Workspace *workspace, const char *folder);
/* The commits that the box was given, by id. */
void repo_given(Json *notes, PathMap *given);

/* box-git.c: runs git in the box. These return its status, or -1 if the box is lost; a status above 0 also
 * sets the error. */
int box_git(Workspace *workspace, const char *folder, const char *const *arguments, const Buf *input,
            Buf *output, Error **error);
int box_git_to_fd(Workspace *workspace, const char *folder, const char *const *arguments, const Buf *input,
                  int fd, Error **error);
/* Whether the box has a repository there: 1, 0 or -1. With refs, also reads those; 0 then if it has no git.
 */
int box_refs(Workspace *workspace, const char *folder, PathMap *refs, Error **error);

/* stage.c: a repository as the box is to have it, in a scratch folder. */
typedef struct Stage {
    char *folder;
    PathMap refs;
    char *branch;   /* what HEAD names; NULL if it is detached */
    char *index;    /* the index as a tree; NULL during a merge with conflicts */
    char *tree;     /* how the host names the tree of HEAD */
    char *shallow;  /* the file's content */
    char *symbolic; /* lines of "NAME TARGET" */
    bool packed;    /* with every object */
} Stage;

#define AUTO_STAGE __attribute__((cleanup(stage_clear)))

/* Returns 0 if there is nothing to give, else 1 or -1. */
int stage_prepare(const Setup *setup, const Repo *repo, Json *notes, Stage *stage, Error **error);
/* Prepares and packs a first copy on a thread of its own, while the files are on their way. The repository
 * must not change until stage_take_early(), which says whether there is such a stage. */
void stage_begin_early(const Workspace *workspace, Repo *repo);
bool stage_take_early(Repo *repo, Stage *stage);
/* Sends the objects that the box lacks, by the notes. */
int stage_send_objects(Workspace *workspace, const Repo *repo, Json *notes, const Stage *stage,
                       Error **error);
int stage_send_all(Workspace *workspace, const Repo *repo, const Stage *stage, Error **error);
void stage_clear(Stage *stage);

/* follow.c */
int repos_push(Workspace *workspace, Error **error);
/* Removes the box's repository, so that the next push gives it a new one. */
int repo_discard(Workspace *workspace, Error **error);

/* fetch.c */
int repos_pull(Workspace *workspace, Request *request, Error **error);

/* unsaved.c: writes the commits that only the box's repository at folder has as a bundle, if there are any,
 * with the refs that a pull would make. Adds their names to request->refs. */
int repo_bundle(Workspace *workspace, const char *folder, const char *path, Request *request, Error **error);
