#include "daemon/build/library.h"

#include "daemon/base/paths.h"
#include "daemon/base/task.h"
#include "daemon/build/files.h"

static ConfigFiles library;
static char *hash;

static int read_work(void *files, Error **error) {
    AUTO_FREE char *folder = strf("%s/nix", paths.data);
    return files_read_tree(folder, files, error);
}

int library_load(Error **error) {
    AUTO_FILES ConfigFiles files = {0};
    if (!hash && task_offload(read_work, &files, error) < 0)
        return error_prefix(error, "agentbox's own Nix library is missing");
    /* Another task may have been quicker. */
    if (!hash) {
        library = files;
        files = (ConfigFiles){0};
        hash = files_hash(&library);
    }
    return 0;
}

const char *library_hash(void) {
    return hash;
}

int library_write(const char *folder, Error **error) {
    return files_write(&library, folder, error);
}
