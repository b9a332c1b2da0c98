#include "daemon/bwrap/layout.h"

#include "daemon/base/paths.h"
#include "daemon/box/box.h"
#include "daemon/mounts/trail.h"
#include "proto/file.h"
#include "proto/sandbox.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static void add_private(Layout *layout, const char *real) {
    /* A service account's home may be /usr/sbin, and anyone may type `run` in /usr/lib. */
    AUTO_FREE char *parent = path_parent(real);
    if (!streq(parent, "/usr") && !streq(real, "/usr") && !strv_has(&layout->private, real))
        strv_add(&layout->private, real);
}

void layout_init(Layout *layout, const char *home) {
    *layout = (Layout){.home = home,
                       .staged = geteuid() == 0 ? json_object_new_array() : NULL,
                       .variables = json_object_new_object()};
    AUTO_FREE char *daemon_socket = socket_daemon_path();
    const char *const folders[] = {paths.home, paths.state, paths.cache, paths.run, daemon_socket};
    for (size_t i = 0; i < COUNT(folders); i++) {
        AUTO_FREE char *real = realpath(folders[i], NULL);
        add_private(layout, real ? real : folders[i]);
        if (i == 0)
            layout->host_home = TAKE(real);
    }
    for (Box *box = box_next(NULL); box; box = box_next(box))
        add_private(layout, box->project);
}

void layout_clear(Layout *layout) {
    Strv *const lists[] = {&layout->options, &layout->files,  &layout->path,  &layout->own,  &layout->storage,
                           &layout->private, &layout->system, &layout->shown, &layout->links};
    for (size_t i = 0; i < COUNT(lists); i++)
        strv_clear(lists[i]);
    free(layout->host_home);
    json_clear(&layout->staged);
    json_clear(&layout->variables);
}

static bool any_holds(const Strv *folders, const char *path) {
    for (size_t i = 0; i < folders->count; i++)
        if (path_below(path, folders->items[i]))
            return true;
    return false;
}

/* bwrap makes its mount points while it can still reach the whole host, and the box may have left a link, or
 * anything else, where one must go. The box is not running now, so what is in the way is safely moved aside.
 * type is what dest must be if it exists; 0 if it must not. */
static void clear_way(const Layout *layout, const char *dest, mode_t type) {
    for (size_t i = 0; i < layout->own.count; i++) {
        const char *inside = path_below(dest, layout->own.items[i]);
        for (const char *end = inside; end && *end; end += *end == '/') {
            end += strcspn(end, "/");
            AUTO_FREE char *path = strf("%s/%.*s", layout->storage.items[i], (int)(end - inside), inside);
            struct stat status;
            if (lstat(path, &status) < 0) {
                /* Perhaps the box closed the folder above, which would not stop bwrap. */
                AUTO_FREE char *parent = path_parent(path);
                if (access(parent, X_OK) == 0 || chmod(parent, 0700) < 0 || lstat(path, &status) < 0)
                    break;
            }
            if ((status.st_mode & S_IFMT) == (*end ? S_IFDIR : type))
                continue;
            AUTO_FREE char *parent = path_parent(path);
            AUTO_FREE char *tag = random_hex(4);
            AUTO_FREE char *aside = strf("%s.displaced-%s", path, tag);
            if (access(parent, W_OK) < 0)
                chmod(parent, 0700);
            if (S_ISLNK(status.st_mode) || rename(path, aside) < 0)
                unlink(path);
            break;
        }
    }
}

void layout_bind(Layout *layout, const char *host, const char *dest, Access access) {
    static const struct {
        const char *option, *kind;
    } ways[] = {
        [ACCESS_READ] = {"--ro-bind", "plain"},     [ACCESS_OWN] = {"--bind", "plain"},
        [ACCESS_SHARED] = {"--ro-bind", "shared"},  [ACCESS_WRITTEN] = {"--bind", "written"},
        [ACCESS_DEVICE] = {"--dev-bind", "device"},
    };
    struct stat status;
    clear_way(layout, dest, stat(host, &status) == 0 && S_ISDIR(status.st_mode) ? S_IFDIR : S_IFREG);
    AUTO_FREE char *staged = layout->staged ? strf(SANDBOX_STAGE "/%zu", json_count(layout->staged)) : NULL;
    if (staged)
        json_append(layout->staged, JSON_OBJECT("path", host, "kind", ways[access].kind));
    strv_add(&layout->options, ways[access].option, staged ? staged : host, dest);
    if (access == ACCESS_OWN) {
        strv_add(&layout->own, dest);
        strv_add(&layout->storage, host);
    }
}

void layout_add_file(Layout *layout, const char *dest, const char *text) {
    AUTO_FREE char *fd = strf("%zu", SANDBOX_FD_FILES + layout->files.count);
    strv_add(&layout->files, text);
    strv_add(&layout->options, "--perms", "0644", "--file", fd, dest);
}

bool layout_shows(const Layout *layout, const char *path) {
    if (any_holds(&layout->shown, path))
        return true;
    for (size_t i = 0; i < layout->private.count; i++)
        if (path_below(path, layout->private.items[i]) &&
            any_holds(&layout->system, layout->private.items[i]))
            return false;
    return any_holds(&layout->system, path);
}

bool layout_is_private(const Layout *layout, const char *path) {
    static const char *const made_anew[] = {"/proc", "/dev", "/sys", "/run/agentbox", SANDBOX_HOST};
    for (size_t i = 0; i < COUNT(made_anew); i++)
        if (path_below(path, made_anew[i]) || path_below(made_anew[i], path))
            return true;
    for (size_t i = 0; i < layout->private.count; i++) {
        const char *folder = layout->private.items[i];
        if (path_below(folder, path) || (path_below(path, folder) && !streq(folder, layout->host_home)))
            return true;
    }
    return streq(path, "/tmp") || streq(path, "/var/tmp") || path_below(layout->home, path);
}

static void add_link(Layout *layout, const char *link, const char *target, const char *rest) {
    /* Where /home is a link, the box needs a folder there for its own home, so the link moves one down. */
    bool moves = path_below(layout->home, link);
    int length = moves ? (int)strcspn(rest + (*rest == '/'), "/") + (*rest == '/') : 0;
    AUTO_FREE char *real = moves ? realpath(link, NULL) : xstrdup(target);
    AUTO_FREE char *from = strf("%s%.*s", link, length, rest);
    if (!real || layout_shows(layout, link) || strv_has(&layout->links, from) ||
        layout_is_private(layout, from))
        return;
    AUTO_FREE char *to = strf("%s%.*s", real, length, rest);
    clear_way(layout, from, 0);
    strv_add(&layout->links, from);
    strv_add(&layout->options, "--symlink", to, from);
}

char *layout_follow(Layout *layout, const char *path) {
    AUTO_TRAIL Trail trail = {0};
    if (*path != '/' || access(path, F_OK) < 0 || trail_follow(path, &trail, NULL) < 0 || !trail.arrived)
        return NULL;
    for (size_t i = 0; i < trail.links.count; i++)
        add_link(layout, trail.links.items[i], trail.targets.items[i], trail.rests.items[i]);
    return TAKE(trail.end);
}

void layout_show(Layout *layout, const char *path) {
    AUTO_FREE char *real = layout_follow(layout, path);
    if (!real || layout_shows(layout, real) || layout_is_private(layout, real))
        return;
    layout_bind(layout, real, real, ACCESS_READ);
    strv_add(&layout->shown, real);
}

/* What the spare uid cannot reach needs no cover, and bwrap could not put one there. */
static bool open_to_all(const char *folder) {
    struct stat status;
    AUTO_FREE char *parent = path_parent(folder);
    return stat(folder, &status) == 0 && (status.st_mode & S_IXOTH) &&
           (streq(folder, "/") || open_to_all(parent));
}

bool layout_lets_read(const Layout *layout, const char *path) {
    struct stat status;
    AUTO_FREE char *parent = path_parent(path);
    return layout_shows(layout, path) &&
           (!layout->staged ||
            (open_to_all(parent) && stat(path, &status) == 0 && (status.st_mode & S_IROTH)));
}

/* A project or a home may lie in a system folder: /opt/app, /usr/src/app, /usr/home/me. */
static void cover_private(Layout *layout) {
    for (size_t i = 0; i < layout->private.count; i++) {
        const char *path = layout->private.items[i];
        AUTO_FREE char *parent = path_parent(path);
        struct stat status;
        if (!layout_shows(layout, parent) || stat(path, &status) < 0 ||
            (layout->staged && !open_to_all(parent)))
            continue;
        AUTO_FREE char *dest = strf("%s%s", path_below(path, "/etc") ? SANDBOX_HOST : "", path);
        if (S_ISDIR(status.st_mode))
            strv_add(&layout->options, "--tmpfs", dest);
        else
            strv_add(&layout->options, "--ro-bind", "/dev/null", dest);
    }
}

void layout_add_system(Layout *layout, const char *store) {
    static const char *const folders[] = {"/usr",   "/bin",       "/sbin",     "/lib",
                                          "/lib32", "/lib64",     "/libx32",   "/usr/local",
                                          "/opt",   "/gnu/store", "/nix/store"};
    for (size_t i = 0; i < COUNT(folders); i++) {
        AUTO_FREE char *real =
            store && streq(folders[i], "/nix/store") ? NULL : layout_follow(layout, folders[i]);
        if (!real || any_holds(&layout->system, real))
            continue;
        strv_add(&layout->options, "--ro-bind", real, real);
        strv_add(&layout->system, real);
    }
    if (store) {
        layout_bind(layout, store, "/nix/store", ACCESS_READ);
        strv_add(&layout->system, "/nix/store");
    }
    strv_add(&layout->options, "--ro-bind", "/etc", SANDBOX_HOST "/etc");
    strv_add(&layout->system, "/etc");
    cover_private(layout);
    /* NixOS reaches its programs and its graphics drivers through these. */
    free(layout_follow(layout, "/run/current-system"));
    free(layout_follow(layout, "/run/opengl-driver"));
}
