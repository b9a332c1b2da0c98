/* The box's copy of the project, kept in step with the host by three-way merges.
 *
 * For each path the store has a base, and the two scanners say which sides may differ from it. A push carries
 * the host's change into the box and makes the host's version the base; a pull does the reverse. Whatever the
 * other side changed is thus still a difference from the base afterwards, and is carried the other way in its
 * turn.
 *
 * All that is declared here blocks, and runs on one worker at a time; session.c sees to that. After a failure
 * the Workspace is dropped, and the next call starts again from the store. */
#pragma once

#include "daemon/workspace/store.h"
#include "proto/sync.h"
#include "proto/tree-scan.h"

typedef struct Repo Repo;

typedef struct Setup {
    char *folder; /* on the host */
    char *root;   /* in the box */
    char *store, *box_name;
    char *backups;
    char *excluded, *included; /* patterns */
    bool live;                 /* watch the host */
    bool throwaway;
    bool cloned;      /* the box's files came from a clone, and not from the project's folder */
    bool without_git; /* the patterns exclude .git */
} Setup;

typedef struct Workspace {
    Setup setup;
    Store store;
    Strv notices; /* for the user */

    Tree tree;
    Scanner *scanner;
    bool scanned;
    int events;
    char *root_rules; /* the ignore rules from outside the tree */
    PathMap repos;    /* of Repo, by folder */
    List watches;
    bool repos_stirred;
    List host_differs;

    Wire wire;
    unsigned asked; /* the flags of the batch under way */
    int offers;     /* the journal of the push under way, if `offering` */
    bool offering;
    PathMap box_repos;
    size_t box_bytes; /* of memory that the box's paths take */
    List box_differs;
    char *box_trouble; /* why the box's changes may be incomplete */
    bool box_blind;
    bool has_news; /* a scan on another errand saw changes that the user has not heard of */
    bool spent;    /* it must be opened again before the next use */
    bool owes_push;
    bool fills; /* while it is opened: the first copy comes next */
} Workspace;

typedef enum Outcome {
    OUTCOME_UNCHANGED, /* the source holds the base */
    OUTCOME_ARRIVED,   /* the target needs nothing */
    OUTCOME_TAKE,
    OUTCOME_MERGED,
    OUTCOME_CONFLICT,
    OUTCOME_HELD, /* left out of a pull */
} Outcome;

/* One path on its way through a push or a pull. */
typedef struct Item {
    Entry *entry;
    Version host, box, merged;
    FileState host_state, box_state;
    Outcome outcome;
    int failure; /* an errno */
    bool fetched, sent;
} Item;

typedef struct Items {
    Item *items;
    size_t count;
} Items;

#define AUTO_ITEMS __attribute__((cleanup(items_clear)))
#define ITEMS_FOREACH(item, list)                                                                            \
    for (Item *item = (list)->items; item && item < (list)->items + (list)->count; item++)

/* What a push, pull or diff was asked to do, and what came of it. */
typedef struct Request {
    Strv paths; /* relative to the root, which is ""; none means all */
    bool force;
    bool thorough; /* trust no events */
    Strv added, modified, deleted, merged;
    Strv conflicts, failures;               /* paths; sentences */
    Strv refused, ignored, links, exposing; /* left out of a pull */
    Strv sensitive, refs;
    char *backup; /* the folder with what a pull has replaced */
    int patch;    /* a descriptor */
} Request;

#define AUTO_REQUEST __attribute__((cleanup(request_clear)))

/* workspace.c */
int workspace_open(Workspace *workspace, Error **error);
/* Instead of workspace_open(): reads the host's repositories, enough for path_is_barred(), and no store. */
void workspace_survey(Workspace *workspace);
void workspace_free(Workspace *workspace);
void workspace_notice(Workspace *workspace, const char *format, ...) PRINTF(2, 3);
/* Brings the host's states up to date. */
int host_refresh(Workspace *workspace, bool thorough, Error **error);
/* Whether a push is sure to have nothing to do. Two system calls, so the loop may ask. */
bool host_quiet(const Workspace *workspace);
/* Sets item->host and host_state from the file as it is now. Fails with errno. */
int host_read(Workspace *workspace, Item *item, Keep keep);
/* Puts the entry on the lists of the sides that may differ from its base, and takes it off the others. */
void entry_classify(Workspace *workspace, Entry *entry);
void entry_settle(Workspace *workspace, Entry *entry, const Version *base, const FileState *host,
                  const FileState *box);

/* request.c */
bool request_covers(const Request *request, const char *path);
/* Counts path as added, modified or deleted. */
void request_note(Request *request, const char *path, const Version *before, const Version *after);
/* Names the path, or the file or symlink that stands where one of its folders should. */
void request_conflict(Workspace *workspace, Request *request, const char *path);
/* "a, b, c and 4 more", sorted. */
char *paths_summary(Strv *paths);
/* Appends all that it has counted as changed. */
void request_changed(const Request *request, Strv *changed);
/* Before another attempt, which will find them again. */
void request_forget_problems(Request *request);
void request_clear(Request *request);
/* Whether its outcome changes the other side. */
bool item_writes(const Item *item);
Item *items_add(Items *items, Entry *entry);
/* By path, and without repeats. */
void items_sort(Items *items);
void items_clear(Items *items);

/* offers.c: what a push sends, until the store has recorded it. offers_add() fails with errno. */
int offers_add(Workspace *workspace, const char *path, const Version *sent, const Version *host);
void offers_close(Workspace *workspace, bool recorded);
/* Records what an interrupted push did get into the box. */
int offers_recover(Workspace *workspace, Error **error);

/* greet.c */
int peer_greet(Workspace *workspace, Error **error);

/* peer.c: batches for the helper. Send requests on the wire, call peer_ask(), take the answers, call
 * peer_finish(). */
void peer_ask(Workspace *workspace, unsigned flags);
const char *peer_answer(Workspace *workspace, SyncType type, SyncHeader *header, Error **error);
int peer_finish(Workspace *workspace, Error **error);
/* Brings the box's states up to date. */
int peer_scan(Workspace *workspace, bool thorough, Error **error);
/* Follows symlinks. The path may be absolute. */
int peer_stat(Workspace *workspace, const char *path, FileState *state, Error **error);
/* Sets each item's box and box_state, or its failure. */
int peer_fetch(Workspace *workspace, Items *items, Keep keep, Error **error);
/* The covered paths that the box has really changed, with their content. */
int peer_changes(Workspace *workspace, Request *request, Keep keep, Items *items, Error **error);
/* The files that the box has changed since the last call. */
int peer_news(Workspace *workspace, Request *request, Error **error);

/* merge.c: how to carry the change from base to source into target. */
Outcome merge_versions(Store *store, const Version *base, const Version *source, const Version *target,
                       Version *merged);

/* push.c, pull.c, patch.c: conflicts, and failures of single files, go into the request. */
int workspace_push(Workspace *workspace, Request *request, Error **error);
int workspace_pull(Workspace *workspace, Request *request, Error **error);
int workspace_diff(Workspace *workspace, Request *request, Error **error);

/* unsaved.c: lists the edits and refs that exist only in the box. */
int workspace_unsaved(Workspace *workspace, Request *request, Error **error);

/* admit.c: whether the host obeys this path as git's or agentbox's config, so that no box may change it.
 * It is relative to the source, or absolute with no symlink among its folders. */
bool path_is_barred(const Workspace *workspace, const char *path);
bool admit_change(Workspace *workspace, Request *request, const Item *item);
/* Holds back each .gitignore by which the box would get files that the host ignores, such as .env. */
void admit_rules(Workspace *workspace, Request *request, Items *items);

/* backup.c: copies the host's file, if it is one, into request->backup. Fails with errno. */
int backup_file(Workspace *workspace, Request *request, const char *path);

/* sensitive.c: whether programs on the host run or obey this file without being asked. */
bool path_is_sensitive(const char *path);
bool link_leaves_tree(const char *path, const char *target);
