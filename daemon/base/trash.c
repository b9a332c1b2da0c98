#include "daemon/base/trash.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/base/progress.h"
#include "proto/file.h"

#include <stdio.h>

static TaskGroup removals;

static void remove_task(void *argument) {
    AUTO_FREE char *path = argument;
    AUTO_ERROR Error *error = NULL;
    if (io_remove(path, &error) < 0)
        daemon_log(LOG_WARNING, NULL, "%s", error->message);
}

int trash_put(const char *path, Error **error) {
    AUTO_FREE char *folder = strf("%s/trash", paths.state);
    AUTO_FREE char *name = random_hex(8);
    AUTO_FREE char *target = strf("%s/%s", folder, name);
    /* On a full disk even this may fail, and removing is the cure. */
    if (dir_make(folder, 0700, NULL) < 0 || rename(path, target) < 0)
        return io_remove(path, error);
    task_spawn(&removals, remove_task, TAKE(target));
    return 0;
}

void trash_resume(void) {
    AUTO_FREE char *folder = strf("%s/trash", paths.state);
    AUTO_STRV Strv names = {0};
    dir_list(folder, &names, NULL);
    for (size_t i = 0; i < names.count; i++)
        task_spawn(&removals, remove_task, strf("%s/%s", folder, names.items[i]));
}

void trash_wait(void) {
    task_group_join(&removals);
}
