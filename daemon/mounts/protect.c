/* A protected name is protected along its whole way: each folder and link that leads to it is pinned, or the
 * box could move one aside and put a look-alike in its place. */
#include "daemon/mounts/protect.h"

#include "daemon/build/build.h"
#include "daemon/build/files.h"
#include "daemon/mounts/trail.h"
#include "daemon/workspace/git.h"
#include "proto/file.h"
#include "proto/tree.h"

#include <sys/stat.h>

enum { MAX_GUARDS = 20000, MAX_NESTING = 16 };

typedef enum Kind { PIN, READ_ONLY, RESERVE } Kind;

typedef struct Survey {
    const Binds *binds;
    Json *kinds; /* by real path */
    Json *seen;  /* the checkouts and git folders that were visited */
} Survey;

const char *writable_root(const Binds *binds, const char *path) {
    const char *root = NULL;
    for (const Bind *bind = binds->items; bind < binds->items + binds->count; bind++)
        if (bind->writable && path_below(path, bind->host) && (!root || path_below(root, bind->host)))
            root = bind->host;
    return root;
}

static char *beside(const char *folder, const char *path) {
    return path_resolve(folder, NULL, path);
}

static bool first_visit(Survey *survey, const char *path) {
    bool first = !json_object_object_get_ex(survey->seen, path, NULL);
    json_set_bool(survey->seen, path, true);
    return first;
}

static void mark(Survey *survey, const char *path, Kind kind) {
    const char *root = writable_root(survey->binds, path);
    Json *before = json_object_object_get(survey->kinds, path);
    if (root && !streq(root, path) && json_int(before, NULL, -1) < kind)
        json_set_int(survey->kinds, path, kind);
}

static void pin_trail(Survey *survey, const Trail *trail) {
    for (size_t i = 0; i < trail->folders.count; i++)
        mark(survey, trail->folders.items[i], PIN);
    for (size_t i = 0; i < trail->links.count; i++)
        mark(survey, trail->links.items[i], READ_ONLY);
}

/* Protects folder/name and what it leads to. With RESERVE the name itself stays taken whatever the host does.
 */
static int protect(Survey *survey, const char *folder, const char *name, Kind kind, Error **error) {
    AUTO_FREE char *path = beside(folder, name);
    AUTO_TRAIL Trail trail = {0};
    if (trail_follow(path, &trail, error) < 0)
        return -1;
    if (!trail.type && !trail.links.count && kind != RESERVE)
        return 0;
    for (const Bind *bind = survey->binds->items; bind < survey->binds->items + survey->binds->count; bind++)
        if (bind->writable && path_below(bind->host, trail.end))
            return error_set(error, "%s cannot be mounted writable, because %s must stay read-only",
                             bind->host, path);
    pin_trail(survey, &trail);
    /* Files come and go as git checks them out, and a place-holder would be in its way. */
    mark(survey, trail.end, S_ISREG(trail.type) ? READ_ONLY : trail.links.count ? RESERVE : kind);
    if (streq(path, trail.end) || strv_has(&trail.links, path))
        mark(survey, path, kind);
    return 0;
}

/* Protects what the links in a folder lead to, such as .git/hooks/pre-commit -> ../../scripts/pre-commit. */
static int protect_links(Survey *survey, const char *folder, unsigned depth, Error **error) {
    AUTO_STRV Strv names = {0};
    dir_list(folder, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *path = beside(folder, names.items[i]);
        struct stat status;
        /* An old-style HEAD is a link to a ref that need not exist. */
        if (lstat(path, &status) < 0 || streq(names.items[i], "HEAD"))
            continue;
        if ((S_ISLNK(status.st_mode) && protect(survey, folder, names.items[i], READ_ONLY, error) < 0) ||
            (S_ISDIR(status.st_mode) && depth && protect_links(survey, path, depth - 1, error) < 0))
            return -1;
    }
    return 0;
}

static int protect_git_folder(Survey *survey, const char *path, Error **error) {
    if (!first_visit(survey, path))
        return 0;
    AUTO_FREE char *hooks = beside(path, "hooks");
    return protect(survey, "/", path, RESERVE, error) < 0 || protect_links(survey, path, 0, error) < 0
               ? -1
               : protect_links(survey, hooks, MAX_NESTING, error);
}

static int protect_checkout(Survey *survey, const char *folder, Kind kind, unsigned depth, Error **error);

/* `git status` runs git in each submodule, with whatever config it finds there. */
static int protect_submodules(Survey *survey, const char *folder, unsigned depth, Error **error) {
    AUTO_FREE char *list = beside(folder, ".gitmodules");
    if (!file_exists(list))
        return 0;
    if (depth > MAX_NESTING)
        return error_set(error, "the submodules at %s nest more than %d deep", folder, MAX_NESTING);
    AUTO_BUF Buf index = {0};
    if (protect(survey, folder, ".gitmodules", READ_ONLY, error) < 0)
        return -1;
    /* Where git finds no repository, it enters no submodule either. */
    if (git_run(&(Git){.folder = folder, .output = &index}, ARGV("ls-files", "-z", "--stage"), NULL) < 0)
        return 0;
    for (size_t at = 0; at < index.length; at += strlen(index.data + at) + 1) {
        const char *name = str_after(index.data + at, "160000 ") ? strchr(index.data + at, '\t') : NULL;
        if (!name)
            continue;
        AUTO_FREE char *module = beside(folder, name + 1);
        AUTO_FREE char *marker = beside(module, ".git");
        if ((file_exists(marker) ? protect_checkout(survey, module, READ_ONLY, depth + 1, error)
                                 : protect(survey, "/", module, READ_ONLY, error)) < 0)
            return -1;
    }
    return 0;
}

static int protect_checkout(Survey *survey, const char *folder, Kind kind, unsigned depth, Error **error) {
    AUTO_FREE char *marker = beside(folder, ".git");
    if (!first_visit(survey, folder))
        return 0;
    if (protect(survey, folder, ".git", kind, error) < 0)
        return -1;
    struct stat status;
    if (stat(marker, &status) == 0) {
        AUTO_FREE char *pointer = git_pointer(marker, "gitdir: ");
        if (!pointer && !S_ISDIR(status.st_mode))
            return 0;
        AUTO_FREE char *own = beside(folder, pointer ? pointer : ".git");
        AUTO_FREE char *note = beside(own, "commondir");
        AUTO_FREE char *relative = git_pointer(note, "");
        AUTO_FREE char *common = beside(own, relative ? relative : own);
        if (protect_git_folder(survey, own, error) < 0 || protect_git_folder(survey, common, error) < 0)
            return -1;
    }
    return protect_submodules(survey, folder, depth, error);
}

static int protect_config(Survey *survey, const char *project, Error **error) {
    AUTO_FILES ConfigFiles files = {0};
    if (protect(survey, project, CONFIG_FOLDER, RESERVE, error) < 0 ||
        (config_present(project) && files_read_config(project, NULL, &files, error) < 0))
        return -1;
    for (size_t i = 0; i < files.count; i++)
        if (protect(survey, project, files.items[i].path, READ_ONLY, error) < 0)
            return -1;
    return 0;
}

/* The repositories that folder belongs to: its own, and those above it. */
static int protect_checkouts(Survey *survey, const char *folder, Kind kind, Error **error) {
    AUTO_FREE char *at = xstrdup(folder);
    for (; writable_root(survey->binds, at) && !streq(at, "/"); kind = READ_ONLY) {
        if (protect_checkout(survey, at, kind, 0, error) < 0)
            return -1;
        AUTO_FREE char *child = TAKE(at);
        at = path_parent(child);
    }
    return 0;
}

/* A dest inside another bind needs a folder in that bind's host folder to be mounted on. */
static int survey_mount_point(Survey *survey, const Bind *bind, Error **error) {
    const Bind *outer = NULL;
    for (const Bind *other = survey->binds->items; other < bind; other++)
        if (path_below(bind->dest, other->dest))
            outer = other;
    if (!outer)
        return 0;
    AUTO_FREE char *point = beside(outer->host, path_below(bind->dest, outer->dest));
    AUTO_TRAIL Trail trail = {0};
    if (trail_follow(point, &trail, error) < 0)
        return -1;
    if (!streq(trail.end, point) || (trail.type ? !S_ISDIR(trail.type) : !outer->writable))
        return error_set(error, "the mount at %s lies inside that at %s, so %s must be a folder, and no link",
                         bind->dest, outer->dest, point);
    struct stat status;
    pin_trail(survey, &trail);
    if (lstat(point, &status) < 0 || status.st_mode & S_ISVTX)
        mark(survey, point, RESERVE);
    return 0;
}

static int survey_bind(Survey *survey, const Bind *bind, Error **error) {
    AUTO_TRAIL Trail trail = {0};
    if (trail_follow(bind->host, &trail, error) < 0)
        return -1;
    pin_trail(survey, &trail);
    if (!bind->writable)
        return 0;
    return protect_checkout(survey, bind->host, READ_ONLY, 0, error) < 0
               ? -1
               : protect(survey, bind->host, CONFIG_FOLDER, READ_ONLY, error);
}

static int survey_all(Survey *survey, const Protected *what, Error **error) {
    if (what->source && what->writable_git)
        first_visit(survey, what->source);
    if (what->source && (protect_checkouts(survey, what->source, RESERVE, error) < 0 ||
                         protect(survey, what->source, CONFIG_FOLDER, RESERVE, error) < 0))
        return -1;
    /* Also where the project itself is not mounted: a bind may hold its git folder or a part of its config.
     */
    Kind kind = writable_root(survey->binds, what->project) ? RESERVE : READ_ONLY;
    if (protect_checkout(survey, what->project, kind, 0, error) < 0 ||
        protect_checkouts(survey, what->project, kind, error) < 0 ||
        protect_config(survey, what->project, error) < 0)
        return -1;
    for (size_t i = 0; i < survey->binds->count; i++)
        if (survey_bind(survey, &survey->binds->items[i], error) < 0)
            return -1;
    return 0;
}

static bool is_covered(Json *kinds, const char *path) {
    AUTO_FREE char *above = xstrdup(path);
    for (char *slash; (slash = strrchr(above, '/'));) {
        *slash = '\0';
        if (json_int(json_object_object_get(kinds, above), NULL, PIN) != PIN)
            return true;
    }
    return false;
}

int protect_binds(Binds *binds, const Protected *what, Error **error) {
    static const char *const names[] = {"pin", "readOnly", "reserve"};
    AUTO_JSON Json *kinds = json_object_new_object();
    AUTO_JSON Json *seen = json_object_new_object();
    Survey survey = {binds, kinds, seen};
    if (binds_writable(binds) && survey_all(&survey, what, error) < 0)
        return -1;
    for (size_t i = 0; i < binds->count; i++)
        if (survey_mount_point(&survey, &binds->items[i], error) < 0)
            return -1;

    AUTO_STRV Strv sorted = {0};
    json_object_object_foreach (kinds, path, kind)
        if (kind && !is_covered(kinds, path))
            strv_add(&sorted, path);
    if (sorted.count > MAX_GUARDS)
        return error_set(error, "a writable mount would need more than %d protected paths", MAX_GUARDS);
    strv_sort(&sorted);
    binds->guards = json_object_new_array();
    for (size_t i = 0; i < sorted.count; i++) {
        const char *item = sorted.items[i], *root = writable_root(binds, item);
        json_append(binds->guards,
                    JSON_OBJECT("root", root, "path", path_below(item, root), "kind",
                                names[json_int(json_object_object_get(kinds, item), NULL, PIN)]));
    }
    return 0;
}
