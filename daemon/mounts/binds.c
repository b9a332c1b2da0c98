#include "daemon/mounts/binds.h"

#include "daemon/base/paths.h"
#include "daemon/mounts/mounts.h"
#include "daemon/mounts/protect.h"
#include "daemon/mounts/trail.h"
#include "daemon/workspace/git.h"
#include "proto/file.h"
#include "proto/tree.h"

#include <sys/stat.h>
#include <unistd.h>

typedef struct Planning {
    char *project;
    Json *settings;
    Binds *binds;
    Strv links, named; /* each link on the way to a host folder, and that folder's real path */
    char *skipped;     /* why a source that is not required was left out */
} Planning;

static void planning_clear(Planning *planning) {
    free(planning->project);
    json_clear(&planning->settings);
    strv_clear(&planning->links);
    strv_clear(&planning->named);
    free(planning->skipped);
}

bool binds_writable(const Binds *binds) {
    for (size_t i = 0; i < binds->count; i++)
        if (binds->items[i].writable)
            return true;
    return false;
}

void binds_clear(Binds *binds) {
    for (size_t i = 0; i < binds->count; i++) {
        free(binds->items[i].host);
        free(binds->items[i].dest);
    }
    free(binds->items);
    json_clear(&binds->guards);
    *binds = (Binds){0};
}

/* Approvals, keys, secrets and the daemon's socket would let the box out. */
static int check_private(const char *host, bool writable, Error **error) {
    AUTO_FREE char *socket = socket_daemon_path();
    const char *ours[] = {paths.state, paths.run, socket, writable ? paths.cache : NULL};
    for (size_t i = 0; i < COUNT(ours) && ours[i]; i++) {
        AUTO_TRAIL Trail trail = {0};
        if (trail_follow(ours[i], &trail, NULL) == 0 &&
            (path_below(trail.end, host) || path_below(host, trail.end)))
            return error_set(error, "%s overlaps %s, which is agentbox's own; mount a narrower folder", host,
                             ours[i]);
    }
    return 0;
}

static int check_dest(const Binds *binds, const char *dest, Error **error) {
    static const char *const reserved[] = {"/dev",       "/proc",       "/sys",    "/run/agentbox",
                                           "/nix/store", "/etc/passwd", "/usr/bin"};
    for (size_t i = 0; i < COUNT(reserved); i++)
        if (path_below(reserved[i], dest))
            return error_set(error, "a mount at %s would hide the box's own %s", dest, reserved[i]);
    for (size_t i = 0; i < binds->count; i++)
        if (streq(binds->items[i].dest, dest))
            return error_set(error, "two mounts have the dest %s", dest);
    return 0;
}

static int add_bind(Planning *planning, const char *typed, const char *dest, bool writable, Error **error) {
    if (!typed || !dest)
        return error_set(error, "a mount needs hostPath and dest");
    AUTO_FREE char *path = path_resolve(planning->project, paths.home, typed);
    AUTO_FREE char *place = path_tidy("/", dest);
    AUTO_TRAIL Trail trail = {0};
    if (trail_follow(path, &trail, error) < 0)
        return -1;
    if (!trail.type)
        return error_kind(error, "absent", "the host folder %s does not exist", trail.end);
    if (!S_ISDIR(trail.type))
        return error_set(error, "%s is not a folder; `hostShares` takes single files", trail.end);
    if (access(trail.end, R_OK | X_OK | (writable ? W_OK : 0)) < 0)
        return error_errno(error, "cannot %s %s", writable ? "write to" : "read", trail.end);
    Binds *binds = planning->binds;
    if (check_private(trail.end, writable, error) < 0 || check_dest(binds, place, error) < 0)
        return -1;
    for (size_t i = 0; i < trail.links.count; i++) {
        strv_add(&planning->links, trail.links.items[i]);
        strv_add(&planning->named, trail.end);
    }
    binds->items = xrealloc(binds->items, (binds->count + 1) * sizeof(Bind));
    binds->items[binds->count++] = (Bind){TAKE(trail.end), TAKE(place), writable};
    return 0;
}

/* Approval covers the config's text, not where a link points that a clone, a pull or the box can change. */
static int check_links(const Planning *planning, Error **error) {
    for (size_t i = 0; i < planning->links.count; i++) {
        const char *link = planning->links.items[i], *end = planning->named.items[i];
        const char *root = writable_root(planning->binds, link);
        if (root ? !path_below(end, root)
                 : path_below(link, planning->project) && !path_below(end, planning->project))
            return error_set(error,
                             "%s is a link that leads out to %s; to mount that folder, name it in the config",
                             link, end);
    }
    return 0;
}

/* A linked worktree's repository lies elsewhere, and git in the box needs it where .git says. It is shared
 * only if it names this worktree in turn, since anyone can write a .git file. */
static int add_repository(Planning *planning, const char *source, const char *dest, bool writable,
                          Error **error) {
    AUTO_FREE char *marker = strf("%s/.git", source);
    AUTO_FREE char *pointer = git_pointer(marker, "gitdir: ");
    if (!pointer)
        return 0;
    AUTO_FREE char *named = path_tidy(source, pointer);
    AUTO_FREE char *own = realpath(named, NULL);
    AUTO_FREE char *note = strf("%s/gitdir", named);
    AUTO_FREE char *back = git_pointer(note, "");
    if (!own || !back || path_below(own, source))
        return 0;
    AUTO_FREE char *claimed = path_tidy(own, back);
    AUTO_FREE char *worktrees = path_parent(own);
    if (!streq(claimed, marker) || !streq(path_name(worktrees), "worktrees"))
        return 0;
    AUTO_FREE char *common = path_parent(worktrees);
    AUTO_FREE char *in_box = path_tidy(dest, pointer);
    AUTO_FREE char *place = path_tidy(in_box, "../..");
    return add_bind(planning, common, place, writable, error);
}

static int compare_binds(const void *a, const void *b) {
    return strcmp(((const Bind *)a)->dest, ((const Bind *)b)->dest);
}

static int add_source(Planning *planning, Protected *what, Error **error) {
    Json *source = json_get(planning->settings, "project.source");
    const char *path = json_str(source, "path"), *dest = json_str(planning->settings, "project.destPath");
    if (!streq(json_str(source, "type"), "mount"))
        return 0;
    AUTO_ERROR Error *cause = NULL;
    if (add_bind(planning, path ? path : planning->project, dest, true, &cause) < 0) {
        if (json_flag(source, "required") || !streq(cause->kind, "absent"))
            return error_move(error, &cause);
        planning->skipped = xstrdup(cause->message);
        return 0;
    }
    what->source = planning->binds->items[0].host;
    what->writable_git = json_flag(source, "mount.writableGit");
    return add_repository(planning, what->source, dest, what->writable_git, error);
}

static int plan_work(void *argument, Error **error) {
    Planning *planning = argument;
    Binds *binds = planning->binds;
    Protected what = {.project = planning->project};
    if (add_source(planning, &what, error) < 0)
        return error_prefix(error, "cannot mount the project");
    Json *mounts = json_get(planning->settings, "mounts");
    if (json_count(mounts) > MAX_MOUNTS)
        return error_set(error, "`mounts` has more than the limit of %d entries", MAX_MOUNTS);
    JSON_FOREACH (mount, mounts)
        if (add_bind(planning, json_str(mount, "hostPath"), json_str(mount, "dest"),
                     json_flag(mount, "writable"), error) < 0)
            return error_prefix(error, "mounts");
    if (binds->count)
        qsort(binds->items, binds->count, sizeof(Bind), compare_binds);
    return check_links(planning, error) < 0 ? -1 : protect_binds(binds, &what, error);
}

int binds_plan(Box *box, Binds *binds, Error **error) {
    __attribute__((cleanup(planning_clear)))
    Planning planning = {.project = xstrdup(box->project),
                         .settings = json_copy(json_get(box_manifest(box), "settings")),
                         .binds = binds};
    if (task_offload(plan_work, &planning, error) < 0)
        return -1;
    if (planning.skipped)
        progress_notice(&box->progress, "The project is not mounted: %s", planning.skipped);
    Json *list = json_object_new_array();
    for (const Bind *bind = binds->items; bind < binds->items + binds->count; bind++) {
        Json *item = JSON_OBJECT("hostPath", bind->host, "dest", bind->dest, "type", "bind");
        json_set_bool(item, "writable", bind->writable);
        json_append(list, item);
    }
    json_set(box_section(box, MOUNTS_SECTION), "list", list);
    return 0;
}
