#include "daemon/snapshot/snapshot.h"

#include "daemon/base/io.h"
#include "daemon/base/trash.h"
#include "daemon/box/store.h"
#include "daemon/box/system.h"
#include "proto/file.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#define HIDDEN ".partial"

enum { MAX_SNAPSHOTS = 1000 };

char *snapshot_folder(const Box *box, const char *name) {
    return strf("%s/snapshots/%s", box->folder, name);
}

Json *snapshot_load(const Box *box, const char *name, Error **error) {
    AUTO_FREE char *folder = snapshot_folder(box, name);
    AUTO_FREE char *path = strf("%s/snapshot.json", folder);
    if (box_check_name("snapshot", name, error) < 0)
        return NULL;
    if (!file_exists(folder)) {
        error_kind(error, "no-snapshot",
                   "the box has no snapshot \"%s\"; `agentbox snapshot list` names them", name);
        return NULL;
    }
    AUTO_JSON Json *record = json_load(path, error);
    if (json_int(record, "version", 0) != SNAPSHOT_VERSION || !json_get_object(record, "disk")) {
        error_set(error, "%s is damaged, or was written by a later release of agentbox", path);
        return NULL;
    }
    json_set_str(record, "name", name);
    return TAKE(record);
}

static int compare_ages(const void *a, const void *b) {
    int64_t first = json_int(*(Json *const *)a, "createdMs", 0),
            second = json_int(*(Json *const *)b, "createdMs", 0);
    return (first > second) - (first < second);
}

Json *snapshots_load(const Box *box) {
    AUTO_FREE char *folder = snapshot_folder(box, "");
    AUTO_STRV Strv names = {0};
    Json *records = json_object_new_array();
    dir_list(folder, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        if (names.items[i][0] == '.')
            continue;
        Json *record = snapshot_load(box, names.items[i], NULL);
        json_append(records, record ? record : JSON_OBJECT("name", names.items[i]));
    }
    json_object_array_sort(records, compare_ages);
    return records;
}

/* Services replace their files by rename, so a link is as good as a copy. */
static int link_tree(const char *from, const char *to, Error **error) {
    struct stat status;
    if (lstat(from, &status) < 0)
        return 0;
    if (!S_ISDIR(status.st_mode))
        return link(from, to) == 0 ? 0 : file_copy(from, to, 0600, error);
    AUTO_STRV Strv names = {0};
    if (dir_make(to, 0700, error) < 0 || dir_list(from, &names, error) < 0)
        return -1;
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *source = strf("%s/%s", from, names.items[i]);
        AUTO_FREE char *target = strf("%s/%s", to, names.items[i]);
        if (link_tree(source, target, error) < 0)
            return -1;
    }
    return file_sync(to, error);
}

static int link_work(void *argument, Error **error) {
    const char *const *ends = argument;
    return link_tree(ends[0], ends[1], error);
}

static int capture(Box *box, Json *record, const char *folder, Error **error) {
    AUTO_FREE char *files = box_disk_path(box, "");
    AUTO_FREE char *kept = strf("%s/disk", folder);
    bool frozen = box->ready;
    int status = frozen ? SERVICES_TRY(freeze, box, error) : 0;
    json_set(record, "disk", json_copy(box_disk(box)));
    if (status == 0)
        status = task_offload(link_work, (const char *[]){files, kept}, error);
    if (status == 0)
        status = box->backend->capture(box, json_get(record, "disk"), folder, error);
    if (frozen)
        SERVICES_TELL_BACKWARDS(thaw, box);
    if (json_str(record, "name"))
        json_set_int(record, "folderBytes", (int64_t)folder_bytes(folder));
    return status;
}

static int publish_work(void *argument, Error **error) {
    const char *const *ends = argument;
    AUTO_FREE char *parent = path_parent(ends[1]);
    return rename(ends[0], ends[1]) < 0 ? error_errno(error, "cannot create %s", ends[1])
                                        : file_sync(parent, error);
}

static int check_room(Box *box, const char *name, Error **error) {
    AUTO_FREE char *all = snapshot_folder(box, "");
    AUTO_STRV Strv names = {0};
    if (!box->backend || !json_get(box_disk(box), "guest"))
        return error_set(error, "the box has never been started, so there is nothing to save");
    if (!name)
        return 0;
    if (box_check_name("snapshot", name, error) < 0 || dir_list(all, &names, error) < 0)
        return -1;
    if (strv_has(&names, name))
        return error_kind(error, "exists",
                          "the box has a snapshot \"%s\" already; `agentbox snapshot rm %s` removes it", name,
                          name);
    return names.count < MAX_SNAPSHOTS
               ? 0
               : error_kind(error, "limit", "the limit is %d snapshots", MAX_SNAPSHOTS);
}

char *snapshot_take(Box *box, const char *name, bool automatic, Json **result, Error **error) {
    AUTO_FREE char *partial = snapshot_folder(box, HIDDEN);
    AUTO_FREE char *path = strf("%s/snapshot.json", partial);
    AUTO_FREE char *folder = snapshot_folder(box, name ? name : HIDDEN);
    AUTO_JSON Json *record = JSON_OBJECT("name", name);
    json_set_int(record, "version", SNAPSHOT_VERSION);
    json_set_int(record, "createdMs", unix_ms());
    json_set_bool(record, "automatic", automatic);
    if (check_room(box, name, error) < 0)
        return NULL;

    task_shield();
    bool done = io_remove(partial, error) == 0 && dir_make(partial, 0700, error) == 0 &&
                capture(box, record, partial, error) == 0 &&
                (!name || (io_store_json(path, record, error) == 0 &&
                           task_offload(publish_work, (const char *[]){partial, folder}, error) == 0));
    if (!done) {
        io_remove(partial, NULL);
        store_want_sweep();
    }
    task_unshield();
    if (done && result)
        *result = TAKE(record);
    return done ? TAKE(folder) : NULL;
}

int snapshot_remove(Box *box, const char *name, Error **error) {
    AUTO_FREE char *partial = snapshot_folder(box, HIDDEN);
    AUTO_FREE char *folder = snapshot_folder(box, name);
    store_want_sweep();
    return io_remove(partial, error) < 0 ||
                   task_offload(publish_work, (const char *[]){folder, partial}, error) < 0
               ? -1
               : trash_put(partial, error);
}

static int switch_to(Box *box, Json *disk, const char *files, Error **error) {
    AUTO_JSON Json *before = json_copy(box->record);
    box_reset_services(box);
    json_object_object_del(disk, "once");
    json_set(box->record, "disk", json_object_get(disk));
    json_set_str(box->record, "diskFolder", files);
    json_set_str(box->record, "arrival", "restored");
    if (box_save(box, error) < 0) {
        json_object_put(box->record);
        box->record = TAKE(before);
        return -1;
    }
    box->state = box_has_memory(box) ? BOX_SUSPENDED : BOX_STOPPED;
    return 0;
}

int snapshot_apply(Box *box, Json *record, const char *folder, BoxOperation vacate, void *argument,
                   Error **error) {
    AUTO_JSON Json *disk = json_copy(json_get(record, "disk"));
    AUTO_FREE char *tag = random_hex(4);
    AUTO_FREE char *name = strf("disk-%s", tag);
    AUTO_FREE char *kept = strf("%s/disk", folder);
    AUTO_FREE char *old_files = box_disk_path(box, "");
    AUTO_FREE char *new_files = box_path(box, name);
    AUTO_FREE char *system = box_system_key(box);
    if (json_get(disk, "memory") && !streq(system, json_str(disk, "system"))) {
        progress_notice(
            &box->progress,
            "the config's mounts or system have changed since this was saved, so it boots from its disk");
        json_object_object_del(disk, "memory");
    }
    store_want_sweep();
    task_shield();
    bool done = dir_make(box->folder, 0700, error) == 0 &&
                task_offload(link_work, (const char *[]){kept, new_files}, error) == 0 &&
                box->backend->derive(box, disk, folder, error) == 0 &&
                (!vacate || vacate(box, argument, error) == 0) && switch_to(box, disk, name, error) == 0;
    io_remove(done ? old_files : new_files, NULL);
    task_unshield();
    return done ? 0 : -1;
}

void snapshot_explain_missing_memory(Box *box, Json *record) {
    if (box_alive(box) && !json_get(record, "disk.memory"))
        progress_notice(&box->progress, "this holds the box's files but not its processes: %s",
                        json_flag(record, "disk.shared") ? "QEMU cannot save the memory of a box with mounts"
                                                         : "only a VM's memory can be saved");
}
