/* The disk space of a box: its folder, and what it and its snapshots hold in the store. */
#include "daemon/box/private.h"

#include "daemon/box/store.h"
#include "proto/file.h"

#include <fts.h>
#include <sys/stat.h>

/* A sandbox's files lie in its folder, and it may have millions. */
enum { PATIENCE_MS = 500 };

typedef struct Usage {
    const char *folder;
    int64_t deadline;
    uint64_t bytes;
    bool partial;
} Usage;

/* Snapshots never change, so each has its size in its record. */
static int walk_work(void *argument, UNUSED Error **error) {
    Usage *usage = argument;
    FTS *walk =
        fts_open((char *[]){(char *)usage->folder, NULL}, FTS_PHYSICAL | FTS_NOCHDIR | FTS_XDEV, NULL);
    for (FTSENT *entry; walk && !usage->partial && (entry = fts_read(walk));) {
        if (entry->fts_level == 1 && streq(entry->fts_name, "snapshots"))
            fts_set(walk, entry, FTS_SKIP);
        else if (entry->fts_info == FTS_F || entry->fts_info == FTS_D)
            usage->bytes += (uint64_t)entry->fts_statp->st_blocks * 512;
        usage->partial = !time_left(usage->deadline);
    }
    return walk ? fts_close(walk) : 0;
}

uint64_t folder_bytes(const char *folder) {
    Usage usage = {.folder = folder, .deadline = -1};
    task_offload(walk_work, &usage, NULL);
    return usage.bytes;
}

/* Not the image, which belongs to no one box. The keys of `counted` are names in the store. */
static void count_record(Usage *usage, const char *path, Json *counted) {
    AUTO_JSON Json *record = json_load(path, NULL);
    AUTO_STRV Strv names = {0};
    json_strv(record, "disk.layers", &names);
    strv_add(&names, json_str(record, "disk.memory"));
    for (size_t i = 0; i < names.count; i++) {
        if (streq(names.items[i], json_str(record, "disk.image.qcow2")) ||
            json_object_object_get(counted, names.items[i]))
            continue;
        json_set_bool(counted, names.items[i], true);
        usage->bytes += store_size(names.items[i]);
    }
    usage->bytes += (uint64_t)json_int(record, "folderBytes", 0);
}

static int measure_work(void *argument, Error **error) {
    Usage *usage = argument;
    AUTO_JSON Json *counted = json_object_new_object();
    AUTO_FREE char *own = strf("%s/box.json", usage->folder);
    AUTO_FREE char *snapshots = strf("%s/snapshots", usage->folder);
    AUTO_STRV Strv names = {0};
    count_record(usage, own, counted);
    dir_list(snapshots, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *path = strf("%s/%s/snapshot.json", snapshots, names.items[i]);
        count_record(usage, path, counted);
    }
    return walk_work(usage, error);
}

void box_measure_disk(Box *box, Json *status) {
    Usage usage = {.folder = box->folder, .deadline = deadline_in(PATIENCE_MS)};
    if (task_offload(measure_work, &usage, NULL) < 0)
        return;
    json_set_int(status, "diskBytes", (int64_t)usage.bytes);
    if (usage.partial)
        json_set_bool(status, "diskPartial", true);
}
