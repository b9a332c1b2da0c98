/* Which files of a project make up its config. */
#include "daemon/build/files.h"

#include "daemon/base/process.h"
#include "daemon/build/build.h"
#include "proto/file.h"

#include <ctype.h>
#include <dirent.h>
#include <fcntl.h>
#include <regex.h>
#include <sys/stat.h>

#define INCLUDE_LIST CONFIG_FOLDER "/include"

enum { MAX_FILES = 10000, MAX_BYTES = 64 * MIB, MAX_DEPTH = 100 };

typedef enum Scope { EVERYTHING, NIX_BELOW, NIX_HERE } Scope;

static bool exists_in(const char *folder, const char *name) {
    AUTO_FREE char *path = strf("%s/%s", folder, name);
    struct stat status;
    return lstat(path, &status) == 0;
}

bool config_present(const char *folder) {
    if (exists_in(folder, CONFIG_FLAKE))
        return true;
    /* Nothing may be evaluated yet, so the text decides whether a root flake has our input. */
    AUTO_FREE char *path = strf("%s/flake.nix", folder);
    AUTO_BUF Buf flake = {0};
    regex_t pattern;
    if (file_read(path, MAX_BYTES, &flake, NULL) < 0 ||
        regcomp(&pattern, "^[^#]*agentbox\"?(\\.(url|lib|nixosModules)|[ \t]*=[ \t]*\\{)",
                REG_EXTENDED | REG_NEWLINE | REG_NOSUB) != 0)
        return false;
    bool found = regexec(&pattern, buf_text(&flake), 0, NULL, 0) == 0;
    regfree(&pattern);
    return found;
}

/* The copy goes to the world-readable store, so a cloned link must not bring in a file from elsewhere. */
static int add_file(ConfigFiles *files, const char *root, const char *path, Error **error) {
    if (files_find(files, path))
        return 0;
    AUTO_FREE char *named = strf("%s/%s", root, path);
    AUTO_FREE char *real = realpath(named, NULL);
    struct stat status;
    if (!real || stat(real, &status) < 0)
        return error_errno(error, "cannot read %s", named);
    if (!path_below(real, root))
        return error_set(error, "%s is a link that leaves the project; put the file itself there", named);
    if (!S_ISREG(status.st_mode))
        return error_set(error, "%s is not a regular file, so it cannot be part of the config", named);
    files->bytes += (size_t)status.st_size;
    if (files->count >= MAX_FILES || files->bytes > MAX_BYTES)
        return error_set(error, "with %s the config passes its limit of %d files and %zu MiB", named,
                         MAX_FILES, MAX_BYTES / MIB);

    AUTO_BUF Buf content = {0};
    bool typed = str_ends(path, ".nix") || streq(path_name(path), "flake.lock") || streq(path, INCLUDE_LIST);
    if ((typed ? file_read_typed : file_read)(real, MAX_BYTES, &content, error) < 0)
        return -1;
    files_put_bytes(files, path, buf_text(&content), content.length)->executable = status.st_mode & S_IXUSR;
    return 0;
}

static int add_if_present(ConfigFiles *files, const char *root, const char *path, Error **error) {
    return exists_in(root, path) ? add_file(files, root, path, error) : 0;
}

/* What editors and `nix build` leave beside a flake must not void its approval. */
static bool is_litter(const char *name, mode_t type) {
    return streq(name, ".git") || streq(name, ".direnv") || str_after(name, ".#") || str_ends(name, "~") ||
           str_ends(name, ".swp") || (S_ISLNK(type) && str_after(name, "result"));
}

static int add_folder(ConfigFiles *files, const char *root, const char *folder, Scope scope, unsigned depth,
                      Error **error) {
    AUTO_FREE char *full = strf("%s/%s", root, folder);
    if (depth > MAX_DEPTH)
        return error_set(error, "%s lies more than %d folders deep", full, MAX_DEPTH);
    DIR *listing = opendir(full);
    if (!listing)
        return scope == EVERYTHING ? error_errno(error, "cannot list %s", full) : 0;
    int result = 0;
    for (const struct dirent *entry; result == 0 && (entry = readdir(listing));) {
        const char *name = entry->d_name;
        struct stat status = {.st_mode = DTTOIF(entry->d_type)};
        if (entry->d_type == DT_UNKNOWN)
            fstatat(dirfd(listing), name, &status, AT_SYMLINK_NOFOLLOW);
        bool descend = S_ISDIR(status.st_mode);
        bool wanted = scope == EVERYTHING ||
                      (descend ? scope == NIX_BELOW && !streq(name, "node_modules") : str_ends(name, ".nix"));
        if (!wanted || streq(name, ".") || streq(name, "..") || is_litter(name, status.st_mode))
            continue;
        AUTO_FREE char *path = streq(folder, ".") ? xstrdup(name) : strf("%s/%s", folder, name);
        result = descend ? add_folder(files, root, path, scope, depth + 1, error)
                         : add_file(files, root, path, error);
    }
    closedir(listing);
    return result;
}

/* Git knows which files are ignored. Outside a repository, none is. */
static int add_all_nix(ConfigFiles *files, const char *project, Error **error) {
    AUTO_BUF Buf listed = {0};
    /* A repository's own config could name an fsmonitor program, and nothing here is approved yet. */
    const Command git = {.argv = ARGV("git", "-c", "core.fsmonitor=", "ls-files", "-z", "--cached",
                                      "--others", "--exclude-standard", "--", "*.nix"),
                         .cwd = project,
                         .output = &listed};
    if (command_run(&git, NULL) != 0 || listed.length == 0)
        return add_folder(files, project, ".", NIX_BELOW, 0, error);
    for (const char *path = listed.data; path < listed.data + listed.length; path += strlen(path) + 1)
        if (!is_litter(path_name(path), S_IFREG) && add_if_present(files, project, path, error) < 0)
            return -1;
    return 0;
}

static int add_extra(ConfigFiles *files, const char *project, const char *line, Error **error) {
    AUTO_FREE char *copy = xstrdup(line);
    AUTO_STRV Strv parts = {0};
    for (char *rest = copy, *part; (part = strsep(&rest, "/"));)
        if (*part && !streq(part, "."))
            strv_add(&parts, part);
    if (*line == '/' || parts.count == 0 || strv_has(&parts, ".."))
        return error_set(error, "\"%s\" is not a relative path below the project", line);
    AUTO_FREE char *path = strv_join(&parts, "/");
    AUTO_FREE char *full = strf("%s/%s", project, path);
    struct stat status;
    return lstat(full, &status) == 0 && S_ISDIR(status.st_mode)
               ? add_folder(files, project, path, EVERYTHING, 0, error)
               : add_file(files, project, path, error);
}

static int add_extras(ConfigFiles *files, const char *project, Error **error) {
    const ConfigFile *list = files_find(files, INCLUDE_LIST);
    AUTO_FREE char *text = list ? xstrdup(buf_text(&list->content)) : NULL;
    unsigned number = 1;
    for (char *rest = text, *line; (line = strsep(&rest, "\n")); number++) {
        line += strspn(line, " \t");
        for (char *end = line + strlen(line); end > line && isspace((unsigned char)end[-1]);)
            *--end = '\0';
        if (*line && *line != '#' && add_extra(files, project, line, error) < 0)
            return error_prefix(error, "%s/" INCLUDE_LIST ":%u", project, number);
    }
    return 0;
}

static int add_root_flake(ConfigFiles *files, const char *project, Json *folders, Error **error) {
    files->has_root = true;
    if (add_file(files, project, "flake.nix", error) < 0 ||
        add_if_present(files, project, "flake.lock", error) < 0 ||
        add_if_present(files, project, INCLUDE_LIST, error) < 0 || add_extras(files, project, error) < 0)
        return -1;
    JSON_FOREACH (folder, folders)
        if (add_folder(files, project, json_str(folder, NULL), NIX_HERE, 0, error) < 0)
            return -1;
    return folders ? 0 : add_all_nix(files, project, error);
}

static bool mentions_dev_shell(const ConfigFiles *files) {
    for (size_t i = 0; i < files->count; i++)
        if (strstr(buf_text(&files->items[i].content), "devShell"))
            return true;
    return false;
}

int files_read_config(const char *project, Json *folders, ConfigFiles *files, Error **error) {
    if (!config_present(project))
        return error_kind(error, "no-project", "%s has no agentbox config; `agentbox init` writes one",
                          project);
    files->prefix = exists_in(project, CONFIG_FLAKE) ? CONFIG_FOLDER "/" : "";
    if (*files->prefix && add_folder(files, project, CONFIG_FOLDER, EVERYTHING, 0, error) < 0)
        return -1;
    /* The root flake is approved with any config that might ask for its dev shell. */
    if (!*files->prefix || (mentions_dev_shell(files) && exists_in(project, "flake.nix")))
        return add_root_flake(files, project, folders, error);
    return 0;
}

int files_read_tree(const char *root, ConfigFiles *files, Error **error) {
    AUTO_FREE char *real = realpath(root, NULL);
    return real ? add_folder(files, real, ".", EVERYTHING, 0, error)
                : error_errno(error, "cannot read %s", root);
}
