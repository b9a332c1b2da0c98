/* A project's config files, held in memory, so that what is hashed is exactly what Nix gets. All of this
 * blocks. */
#pragma once

#include "proto/json.h"

#define CONFIG_FOLDER ".agentbox"
#define CONFIG_FLAKE CONFIG_FOLDER "/flake.nix"

typedef struct ConfigFile {
    char *path; /* relative to the root */
    Buf content;
    bool executable;
} ConfigFile;

typedef struct ConfigFiles {
    ConfigFile *items;
    size_t count, bytes;
    const char *prefix; /* of the flake's own paths: ".agentbox/", or "" for a root flake */
    bool has_root;      /* whether the project's root flake is among them */
} ConfigFiles;

#define AUTO_FILES __attribute__((cleanup(files_clear)))

/* A root flake's *.nix files are looked for in the whole project, or, given `folders`, directly in those
 * alone. */
int files_read_config(const char *project, Json *folders, ConfigFiles *files, Error **error);
/* Everything under root. */
int files_read_tree(const char *root, ConfigFiles *files, Error **error);
void files_clear(ConfigFiles *files);

const ConfigFile *files_find(const ConfigFiles *files, const char *path);
/* Adds a file, or replaces its content. */
void files_put(ConfigFiles *files, const char *path, const char *text);
ConfigFile *files_put_bytes(ConfigFiles *files, const char *path, const char *bytes, size_t length);
char *files_hash(const ConfigFiles *files);
/* A new array of the folders that hold *.nix files, for files_read_config(). */
Json *files_folders(const ConfigFiles *files);
int files_write(const ConfigFiles *files, const char *root, Error **error);

/* Reads a file that people edit, without a byte order mark, and with line feeds for its line ends. */
int file_read_typed(const char *path, size_t limit, Buf *content, Error **error);
