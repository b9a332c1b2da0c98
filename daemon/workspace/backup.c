/* What a pull replaces or deletes is kept for a while. It may exist nowhere else: `git clean` or `git reset
 * --hard` in the box reads as a change to the very files that the user has not committed. */
#include "daemon/workspace/workspace.h"

#include "proto/file.h"

#include <time.h>

enum { KEPT_SECONDS = 7 * 24 * 60 * 60 };

static void remove_expired(const char *all, time_t now) {
    AUTO_STRV Strv names = {0};
    dir_list(all, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *path = tree_join(all, names.items[i]);
        struct stat status;
        if (lstat(path, &status) == 0 && status.st_mtime < now - KEPT_SECONDS)
            tree_remove(path, NULL);
    }
}

static char *make_folder(const Setup *setup) {
    char stamp[32];
    time_t now = time(NULL);
    strftime(stamp, sizeof(stamp), "%Y%m%d-%H%M%S", localtime_r(&now, &(struct tm){0}));
    remove_expired(setup->backups, now);
    AUTO_FREE char *folder = strf("%s/%.100s-%s-XXXXXX", setup->backups, path_name(setup->folder), stamp);
    return dir_make(setup->backups, 0700, NULL) == 0 && mkdtemp(folder) ? TAKE(folder) : NULL;
}

int backup_file(Workspace *workspace, Request *request, const char *path) {
    AUTO_READER FileReader file = {0};
    AUTO_TREE Tree backup = TREE_INIT;
    if (tree_read(&workspace->tree, path, &file) < 0)
        return -1;
    if (!S_ISREG(file.state.mode) && !S_ISLNK(file.state.mode))
        return 0;
    if (!request->backup && !(request->backup = make_folder(&workspace->setup)))
        return -1;
    const TreeChange copy = {
        .mode = file.state.mode, .mtime = file.mtime, .size = file.left, .content = &file.reader};
    return tree_open(&backup, request->backup) < 0 ? -1 : tree_apply(&backup, path, &copy, &(FileState){0});
}
