/* Patterns as in .gitignore. They are matched here and not by git, because both sides need the answer for
 * each event without starting a process, and in folders that are no repository. */
#pragma once

#include "proto/util.h"

typedef struct IgnoreRule {
    Strv parts;    /* split at the slashes */
    bool anchored; /* it had a slash before its end; otherwise it matches a name at any depth */
    bool negated, folders_only;
    bool plain; /* not anchored, and without wildcards after a leading star */
} IgnoreRule;

typedef struct Ignore {
    IgnoreRule *rules;
    size_t count;
} Ignore;

typedef enum Verdict { VERDICT_NONE, VERDICT_MATCHED, VERDICT_NEGATED } Verdict;

/* Appends the lines of text; later ones take precedence. text may be NULL. */
void ignore_add(Ignore *ignore, const char *text);
void ignore_clear(Ignore *ignore);
/* path is relative to the folder of the rules. Its parents are the caller's concern. */
Verdict ignore_match(const Ignore *ignore, const char *path, bool folder);
/* Whether an anchored rule could match something below this folder. */
bool ignore_reaches_into(const Ignore *ignore, const char *folder);
/* Appends lines that mean in the folder `below` what the rules mean there. */
void ignore_rebase(const Ignore *ignore, const char *below, Buf *text);
/* Appends a line that matches just this path. */
void ignore_quote(const char *path, Buf *text);
