/* An approval names a project as well as a hash: the same flake means something else in another folder.
 * Earlier hashes stay approved, so that going back to a branch asks nothing. */
#include "daemon/build/approval.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/build/build.h"

enum { FORMAT = 1, HASHES_KEPT = 64 };

static char *record_path(const char *project) {
    AUTO_FREE char *key = sha256_hex(project, strlen(project));
    return strf("%s/approved/%s.json", paths.state, key);
}

void approval_list(const char *project, Strv *hashes) {
    AUTO_FREE char *path = record_path(project);
    AUTO_JSON Json *record = json_load(path, NULL);
    if (json_int(record, "version", 0) == FORMAT)
        json_strv(record, "hashes", hashes);
}

int approval_add(const char *project, const ConfigFiles *files, Error **error) {
    static TaskLock lock;
    if (task_lock(&lock, error) < 0)
        return -1;
    AUTO_FREE char *hash = files_hash(files);
    AUTO_STRV Strv earlier = {0};
    approval_list(project, &earlier);
    Json *hashes = JSON_ARRAY(hash);
    for (size_t i = 0; i < SMALLER(earlier.count, HASHES_KEPT); i++)
        if (!streq(earlier.items[i], hash))
            json_append(hashes, json_object_new_string(earlier.items[i]));

    AUTO_JSON Json *record = JSON_OBJECT("project", project);
    json_set_int(record, "version", FORMAT);
    json_set(record, "hashes", hashes);
    AUTO_FREE char *path = record_path(project);
    int result = earlier.count && streq(earlier.items[0], hash) ? 0 : io_store_json(path, record, error);
    task_unlock(&lock);
    return result;
}

int approval_check(const char *project, const ConfigFiles *files, Error **error) {
    AUTO_FREE char *hash = files_hash(files);
    AUTO_STRV Strv hashes = {0};
    approval_list(project, &hashes);
    if (strv_has(&hashes, hash))
        return 0;
    return error_kind(error, "unapproved",
                      "the config %s/%sflake.nix %s. It can share any of your files with the box, so read it "
                      "first; then run `agentbox allow`, or `agentbox up --yes`",
                      project, files->prefix,
                      hashes.count ? "has changed and is not approved" : "is not approved");
}

typedef struct Reading {
    const char *project;
    ConfigFiles *files;
} Reading;

static int read_work(void *argument, Error **error) {
    const Reading *reading = argument;
    return files_read_config(reading->project, NULL, reading->files, error);
}

int config_read(const char *project, ConfigFiles *files, Error **error) {
    return task_offload(read_work, &(Reading){project, files}, error);
}

int config_approve(const char *project, const Progress *progress, Error **error) {
    AUTO_FILES ConfigFiles files = {0};
    if (config_read(project, &files, error) < 0 || approval_add(project, &files, error) < 0)
        return -1;
    progress_log(progress, "Approved %s/%sflake.nix", project, files.prefix);
    return 0;
}
