/* The host's git. It runs either in one of the user's own repositories, with hooks and monitors off, or
 * sealed: in a scratch repository of ours, with no configuration at all. A box can write to neither. */
#pragma once

#include "daemon/base/process.h"

typedef struct Git {
    const char *folder;
    bool sealed;            /* folder is the git directory itself */
    const char *const *env; /* optional additions */
    const Buf *input;
    Buf *output; /* emptied first */
    /* Instead of input and output. */
    const int *fds;
    size_t fd_count;
    int timeout_ms;
} Git;

/* A status other than 0 is an error. */
int git_run(const Git *git, const char *const *arguments, Error **error);
/* The first line of the output, or NULL. */
char *git_line(const Git *git, const char *const *arguments, Error **error);

/* Makes an empty scratch repository beside `near`. alternate, if not NULL, is a folder of objects that it can
 * read. */
char *git_scratch(const char *near, const char *config, const char *alternate, Error **error);
void git_scratch_remove(char **folder);
#define AUTO_SCRATCH __attribute__((cleanup(git_scratch_remove)))

/* The path that a file of git's such as .git or commondir holds after prefix, or NULL. */
char *git_pointer(const char *file, const char *prefix);
/* Appends text in C quotes, as git reads a path. */
void git_quote(const char *text, Buf *out);
/* The text without the passwords and tokens of any URL in it. */
char *git_without_secrets(const char *text);
bool git_is_id(const char *text);
/* As `git check-ref-format` judges, and not too long. */
bool git_is_ref(const char *name);
