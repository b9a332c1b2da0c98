#include "daemon/build/files.h"

#include "daemon/base/paths.h"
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

static void tidy_typed(Buf *content) {
    if (str_after(buf_text(content), "\xef\xbb\xbf"))
        buf_consume(content, 3);
    size_t kept = 0;
    for (size_t i = 0; i < content->length; i++)
        if (content->data[i] != '\r' || content->data[i + 1] != '\n')
            content->data[kept++] = content->data[i] == '\r' ? '\n' : content->data[i];
    if (kept < content->length)
        content->data[content->length = kept] = '\0';
}

int file_read_typed(const char *path, size_t limit, Buf *content, Error **error) {
    if (file_read(path, limit, content, error) < 0)
        return -1;
    if (memchr(buf_text(content), '\0', content->length))
        return error_set(error, "%s holds NUL bytes; save it as UTF-8 text", path);
    tidy_typed(content);
    return 0;
}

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

/* The index of the first file that does not sort before path. */
static size_t position(const ConfigFiles *files, const char *path) {
    size_t low = 0, high = files->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (strcmp(files->items[middle].path, path) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const ConfigFile *files_find(const ConfigFiles *files, const char *path) {
    size_t i = position(files, path);
    return i < files->count && streq(files->items[i].path, path) ? &files->items[i] : NULL;
}

static ConfigFile *ensure(ConfigFiles *files, const char *path) {
    size_t i = position(files, path);
    if (!files_find(files, path)) {
        files->items = xrealloc(files->items, (files->count + 1) * sizeof(ConfigFile));
        memmove(&files->items[i + 1], &files->items[i], (files->count++ - i) * sizeof(ConfigFile));
        files->items[i] = (ConfigFile){.path = xstrdup(path)};
    }
    return &files->items[i];
}

void files_put(ConfigFiles *files, const char *path, const char *text) {
    Buf *content = &ensure(files, path)->content;
    buf_clear(content);
    buf_add(content, text, strlen(text));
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

    ConfigFile *file = ensure(files, path);
    file->executable = status.st_mode & S_IXUSR;
    bool typed = str_ends(path, ".nix") || streq(path_name(path), "flake.lock") || streq(path, INCLUDE_LIST);
    int result = (typed ? file_read_typed : file_read)(real, MAX_BYTES, &file->content, error);
    /* A read leaves spare room, which thousands of small files would multiply. */
    Buf fitted = {0};
    buf_add(&fitted, buf_text(&file->content), file->content.length);
    buf_clear(&file->content);
    file->content = fitted;
    return result;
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

void files_clear(ConfigFiles *files) {
    for (size_t i = 0; i < files->count; i++) {
        free(files->items[i].path);
        buf_clear(&files->items[i].content);
    }
    free(files->items);
    *files = (ConfigFiles){0};
}

char *files_hash(const ConfigFiles *files) {
    AUTO_BUF Buf summary = {0};
    for (size_t i = 0; i < files->count; i++) {
        const ConfigFile *file = &files->items[i];
        AUTO_FREE char *hash = sha256_hex(buf_text(&file->content), file->content.length);
        buf_printf(&summary, "%s %d %zu %s\n", hash, file->executable, strlen(file->path), file->path);
    }
    return sha256_hex(buf_text(&summary), summary.length);
}

Json *files_folders(const ConfigFiles *files) {
    AUTO_STRV Strv folders = {0};
    strv_add(&folders, ".");
    for (size_t i = 0; i < files->count; i++) {
        AUTO_FREE char *folder = path_parent(files->items[i].path);
        if (str_ends(files->items[i].path, ".nix") && !strv_has(&folders, folder))
            strv_add(&folders, folder);
    }
    return json_from_strings((const char *const *)folders.items);
}

int files_write(const ConfigFiles *files, const char *root, Error **error) {
    for (size_t i = 0; i < files->count; i++) {
        const ConfigFile *file = &files->items[i];
        AUTO_FREE char *path = strf("%s/%s", root, file->path);
        AUTO_FREE char *folder = path_parent(path);
        if (dir_make(folder, 0700, error) < 0 || file_write(path, file->content.data, file->content.length,
                                                            file->executable ? 0700 : 0600, error) < 0)
            return -1;
    }
    return 0;
}
