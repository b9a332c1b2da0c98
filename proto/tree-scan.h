/* Knows the state of each file of a tree that is not ignored, and reports changes. Both sides run one.
 *
 * It does nothing in the background: events wait in the kernel until scanner_update(). They only say where to
 * look, so without them (no watches left, a full queue, a network file system) it looks everywhere. */
#pragma once

#include "proto/tree-ignore.h"
#include "proto/tree-map.h"
#include "proto/tree.h"

typedef struct Scanner Scanner;

typedef struct ScanOptions {
    const char *excluded; /* patterns of what always stays out */
    const char *included; /* patterns of what comes in although it is ignored */
    int events;           /* a non-blocking inotify descriptor, borrowed; -1 for none */
    /* Optional. The state is zero once a path is gone or ignored. It may be reported again unchanged. */
    void (*changed)(void *context, const char *path, const FileState *state);
    /* Appends the ignore rules from outside the tree, for its root and for each folder that holds a .git. */
    void (*repository)(void *context, const char *folder, Buf *rules);
    /* Optional, for the watches that others add: each event, or with -1 the loss of any number of them. */
    void (*event)(void *context, int watch, const char *name);
    void *context;
} ScanOptions;

#define SCAN_MAX_RULES (1 * MIB)
#define SCAN_EVENTS (IN_CREATE | IN_DELETE | IN_MODIFY | IN_ATTRIB | IN_MOVE | IN_MOVE_SELF | IN_CLOSE_WRITE)

/* Borrows the tree. The first update reports everything. */
Scanner *scanner_new(Tree *tree, const ScanOptions *options);
void scanner_free(Scanner *scanner);
/* Whether an update is sure to find nothing. One system call. */
bool scanner_quiet(const Scanner *scanner);
/* Whether every update has to look everywhere. */
bool scanner_blind(const Scanner *scanner);
/* Takes the events from the kernel; an update begins with this. */
void scanner_drain(Scanner *scanner);
void scanner_update(Scanner *scanner);
/* Makes the next update look at path and all below it; "" is the root. */
void scanner_touch(Scanner *scanner, const char *path);
/* A pinned path counts even if it is ignored. */
void scanner_pin(Scanner *scanner, const char *path);
void scanner_unpin_all(Scanner *scanner);
/* Whether a file at this path would count, by the rules as of the last update. */
bool scanner_admits(Scanner *scanner, const char *path);
/* Why some part of the tree could not be looked at since the last call, or NULL; free() it. */
char *scanner_take_trouble(Scanner *scanner);

typedef struct ProposedRules {
    PathKey key; /* a folder */
    Buf text;    /* in place of its .gitignore */
} ProposedRules;

/* Appends the files that do not count now and would under those rules. It reads the whole tree. */
void scanner_try_rules(const Scanner *scanner, const PathMap *proposed, Strv *exposed);
