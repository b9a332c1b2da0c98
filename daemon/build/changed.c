/* Whether a build is still that of the project's config. */
#include "daemon/build/build.h"

#include "daemon/base/task.h"
#include "daemon/build/approval.h"
#include "daemon/build/library.h"

typedef struct Comparison {
    const char *project;
    char *hash;
    Json *folders;
    bool same;
} Comparison;

static bool hashes_to(const Comparison *comparison, Json *folders) {
    AUTO_FILES ConfigFiles files = {0};
    if (files_read_config(comparison->project, folders, &files, NULL) < 0)
        return false;
    AUTO_FREE char *hash = files_hash(&files);
    return streq(hash, comparison->hash);
}

/* Searching a large project for *.nix is too slow for every command, so the folders that had some are looked
 * at first. That misses only files in new folders, which count once the user has approved them. */
static int compare_work(void *argument, UNUSED Error **error) {
    Comparison *comparison = argument;
    AUTO_STRV Strv approved = {0};
    if (comparison->folders)
        approval_list(comparison->project, &approved);
    bool latest = approved.count && streq(approved.items[0], comparison->hash);
    comparison->same = (latest && hashes_to(comparison, comparison->folders)) || hashes_to(comparison, NULL);
    return 0;
}

/* A config that cannot be read counts as changed; the build then says what is wrong with it. */
int config_changed(const char *project, Json *built, bool *changed, Error **error) {
    AUTO_FREE char *hash = xstrdup(json_str(built, "hash"));
    AUTO_FREE char *its_library = xstrdup(json_str(built, "library"));
    AUTO_JSON Json *folders = json_get(built, "folders") ? json_copy(json_get(built, "folders")) : NULL;
    Comparison comparison = {.project = project, .hash = hash, .folders = folders};
    if (library_load(error) < 0 || task_offload(compare_work, &comparison, error) < 0)
        return -1;
    *changed = !comparison.same || !streq(its_library, library_hash());
    return 0;
}
