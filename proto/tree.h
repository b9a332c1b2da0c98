/* Files below one folder, reached so that no path and no symlink can lead out of it.
 * These functions fail with -1 and errno; ESTALE means that the file was not in the expected state. */
#pragma once

#include "proto/util.h"

#include <sys/stat.h>

#define TREE_MAX_PATH 4000
#define TREE_MAX_DEPTH 256
#define TREE_CHUNK (64 * KIB)
#define TREE_TEMPORARY ".agentbox-part-"

/* Changes whenever the file does. All zero for a missing file; a folder has only its mode. */
typedef struct FileState {
    uint64_t mark; /* of inode and mtime */
    int64_t ctime;
    uint64_t size;
    uint32_t mode;
    uint32_t unsure; /* set by whoever keeps a state that was racy when the file was read */
} FileState;

FileState file_state(const struct stat *status);
bool file_state_equal(const FileState *a, const FileState *b);
/* Whether it changed so lately that another change now could get the same timestamps. */
bool file_state_racy(const FileState *state);

/* Relative, within the limits, and without an empty part, "." or "..". */
bool tree_path_valid(const char *path);
/* Whether any file system could take a part of path for .git or .agentbox. */
bool tree_path_protected(const char *path);
/* Either may be "". */
char *tree_join(const char *folder, const char *name);
/* A path that is absolute, relative to folder, or (unless home is NULL) under "~". */
char *path_resolve(const char *folder, const char *home, const char *typed);
/* The same as an absolute path without ".", ".." or doubled slashes, worked out from the text alone. */
char *path_tidy(const char *folder, const char *path);
/* realpath() for a path that need not exist. */
char *path_real(const char *path);

typedef struct Tree {
    int root;
    bool follows; /* symlinks among a path's parents; only for paths that the user typed */
    int parent;   /* the last folder used, since files come folder by folder */
    char *parent_path;
} Tree;

#define TREE_INIT                                                                                            \
    { .root = -1, .parent = -1 }
#define AUTO_TREE __attribute__((cleanup(tree_close)))

int tree_open(Tree *tree, const char *folder);
void tree_close(Tree *tree);
/* Whether that path still leads to the folder that was opened. */
bool tree_is_at(const Tree *tree, const char *folder);
/* Drops the cached folder, which may have been moved since. */
void tree_forget(Tree *tree);
/* A new descriptor for the folder at path, which may be "". */
int tree_folder(const Tree *tree, const char *path, int flags);
/* The folder that holds path, borrowed until the next call. */
int tree_parent(Tree *tree, const char *path, bool make);
/* A path that is missing, or lies behind a symlink, has the zero state. */
int tree_stat(Tree *tree, const char *path, FileState *state);

/* Content, piece by piece: returns the length of the next one, 0 at the end, or -1. */
typedef struct Reader {
    ssize_t (*next)(struct Reader *reader, const char **bytes);
} Reader;

/* Reads a file, a symlink's target, or a range of a descriptor. */
typedef struct FileReader {
    Reader reader;
    int fd;
    bool owns_fd;
    uint64_t offset, left;
    FileState state;
    int64_t mtime;
    char *buffer;
} FileReader;

#define AUTO_READER __attribute__((cleanup(file_reader_close)))

/* What is neither file nor symlink has a state and no content. */
int file_reader_open(FileReader *file, int folder, const char *name, bool follow);
int tree_read(Tree *tree, const char *path, FileReader *file);
FileReader file_reader_range(int fd, uint64_t offset, uint64_t size);
/* Takes over at most TREE_CHUNK bytes from malloc(). */
FileReader file_reader_bytes(char *bytes, size_t length);
void file_reader_close(FileReader *file);
/* More than limit bytes is EFBIG. */
int reader_to_buf(Reader *reader, size_t limit, Buf *content);
/* Call before each write of what a guest sent: true when the disk is nearly full. */
bool disk_running_out(int fd, size_t adding);
/* Stops with ENOSPC short of filling the disk. */
int reader_to_fd(Reader *reader, int fd);

typedef struct TreeChange {
    uint32_t mode;             /* 0 removes */
    int64_t mtime;             /* 0: now */
    uint64_t size;             /* a hint */
    const FileState *expected; /* NULL: whatever is there goes */
    bool clears;               /* a folder that is in the way goes too, with all that it holds */
    Reader *content;
} TreeChange;

/* Replaces, makes or removes one file, symlink or folder; a reader never sees part of a large file. *result
 * is its new state, or zero if someone has changed it again already. The content may be left partly unread.
 */
int tree_apply(Tree *tree, const char *path, const TreeChange *change, FileState *result);
