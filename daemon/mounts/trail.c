#include "daemon/mounts/trail.h"

#include "proto/file.h"

#include <errno.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_LINKS = 40 };

static void step(char **at, const char *name) {
    if (!*name || streq(name, "."))
        return;
    AUTO_FREE char *from = *at;
    *at = streq(name, "..") ? path_parent(from) : strf("%s/%s", streq(from, "/") ? "" : from, name);
}

int trail_follow(const char *path, Trail *trail, Error **error) {
    AUTO_FREE char *way = xstrdup(path);
    trail->end = xstrdup("/");
    for (char *rest = way, *name; (name = strsep(&rest, "/"));) {
        step(&trail->end, name);
        struct stat status = {0};
        if (lstat(trail->end, &status) < 0 && errno != ENOENT)
            return error_errno(error, "cannot look at %s", trail->end);
        trail->type = status.st_mode & S_IFMT;
        if (S_ISDIR(trail->type)) {
            strv_add(&trail->folders, trail->end);
            continue;
        }
        if (!S_ISLNK(trail->type)) {
            trail->arrived = trail->type && !rest;
            return 0;
        }
        strv_add(&trail->links, trail->end);
        if (trail->links.count > MAX_LINKS)
            return error_set(error, "%s leads through more than %d symbolic links", path, MAX_LINKS);
        AUTO_FREE char *target = link_read(trail->end);
        if (!target)
            return error_errno(error, "cannot read the link %s", trail->end);
        AUTO_FREE char *folder = path_parent(trail->end);
        AUTO_FREE char *left = rest ? strf("/%s", rest) : xstrdup("");
        strv_add(&trail->targets, target);
        strv_add(&trail->rests, left);
        rest = strf("%s/%s%s", *target == '/' ? "" : folder, target, left);
        free(way);
        way = rest;
        free(trail->end);
        trail->end = xstrdup("/");
    }
    trail->arrived = true;
    return 0;
}

void trail_clear(Trail *trail) {
    strv_clear(&trail->folders);
    strv_clear(&trail->links);
    strv_clear(&trail->targets);
    strv_clear(&trail->rests);
    free(trail->end);
    *trail = (Trail){0};
}
