#include "daemon/run/place.h"

#include "daemon/base/paths.h"
#include "daemon/build/build.h"
#include "proto/file.h"

#include <sys/stat.h>

void place_clear(Place *place) {
    free(place->folder);
    free(place->root);
}

/* The home, what lies above it, and folders like /tmp: to copy one would hand the box everything. */
static bool holds_everything(const char *folder, const char *home) {
    struct stat status;
    return path_below(home, folder) || path_below(paths.state, folder) || path_below(folder, paths.state) ||
           (stat(folder, &status) == 0 && (status.st_mode & S_ISVTX));
}

static int find_work(void *argument, Error **error) {
    Place *place = argument;
    struct stat status;
    if (!place->given)
        return 0;
    if (*place->given != '/')
        return error_set(error, "the project must be an absolute path, not \"%s\"", place->given);
    place->folder = realpath(place->given, NULL);
    if (!place->folder || stat(place->folder, &status) < 0)
        return error_errno(error, "cannot use %s", place->given);
    if (!S_ISDIR(status.st_mode))
        return error_set(error, "%s is not a folder", place->given);
    AUTO_FREE char *real_home = realpath(paths.home, NULL);
    const char *home = real_home ? real_home : paths.home;
    if (holds_everything(place->folder, home))
        return 0;
    for (place->root = xstrdup(place->folder); !holds_everything(place->root, home);) {
        AUTO_FREE char *git = strf("%s/.git", place->root);
        if (file_exists(git) || config_present(place->root))
            return 0;
        AUTO_FREE char *inner = place->root;
        place->root = path_parent(inner);
    }
    free(place->root);
    place->root = xstrdup(place->folder);
    return 0;
}

/* A folder that stays empty, as the project of a command that has none. */
static int use_empty_project(Place *place, Call *call, Error **error) {
    if (json_flag(call->params, "write"))
        return error_set(error, "--write would open all of %s to the box; run it in a project",
                         place->folder);
    if (place->given)
        progress_notice(&call->progress, "%s is no project, so the box starts in an empty folder.",
                        place->folder);
    AUTO_FREE char *empty = strf("%s/empty", paths.run);
    if (dir_make(empty, 0700, error) < 0)
        return -1;
    place->root = realpath(empty, NULL);
    return place->root ? 0 : error_errno(error, "cannot use %s", empty);
}

int place_find(Place *place, Call *call, Error **error) {
    place->given = json_str(call->params, "project");
    if (task_offload(find_work, place, error) < 0)
        return -1;
    if (!place->root)
        return use_empty_project(place, call, error);
    place->inside = path_below(place->folder, place->root);
    return 0;
}
