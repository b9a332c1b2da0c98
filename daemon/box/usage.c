/* The disk space of a box: its folder, and what it and its snapshots hold in the store. */
#include "daemon/box/private.h"

#include "daemon/box/store.h"

#include <fts.h>
#include <sys/stat.h>

/* A sandbox's files lie in its folder, and it may have millions. */
enum { PATIENCE_MS = 500, SNAPSHOT_RECORD_LEVEL = 3 };

typedef struct Usage {
    char *folder;
    Json *stored; /* its keys are names in the store */
    uint64_t bytes;
    bool partial;
} Usage;

/* Not the image, which belongs to no one box. */
static void note_stored(Usage *usage, const char *record_path) {
    AUTO_JSON Json *record = json_load(record_path, NULL);
    Json *layers = json_get(record, "disk.layers");
    JSON_FOREACH (layer, layers)
        if (json_str(layer, NULL) && !streq(json_str(layer, NULL), json_str(record, "disk.image.qcow2")))
            json_set_bool(usage->stored, json_str(layer, NULL), true);
    if (json_str(record, "disk.memory"))
        json_set_bool(usage->stored, json_str(record, "disk.memory"), true);
}

static bool is_record(const FTSENT *entry) {
    if (entry->fts_level == SNAPSHOT_RECORD_LEVEL)
        return streq(entry->fts_name, "snapshot.json") &&
               streq(entry->fts_parent->fts_parent->fts_name, "snapshots");
    return entry->fts_level == 1 && streq(entry->fts_name, "box.json");
}

static int measure_work(void *argument, UNUSED Error **error) {
    Usage *usage = argument;
    int64_t deadline = deadline_in(PATIENCE_MS);
    FTS *walk = fts_open((char *[]){usage->folder, NULL}, FTS_PHYSICAL | FTS_NOCHDIR | FTS_XDEV, NULL);
    for (FTSENT *entry; walk && !usage->partial && (entry = fts_read(walk));) {
        if (entry->fts_info == FTS_F || entry->fts_info == FTS_D)
            usage->bytes += (uint64_t)entry->fts_statp->st_blocks * 512;
        if (is_record(entry))
            note_stored(usage, entry->fts_path);
        usage->partial = !time_left(deadline);
    }
    if (walk)
        fts_close(walk);
    for (struct lh_entry *name = json_object_get_object(usage->stored)->head; name; name = name->next)
        usage->bytes += store_size(lh_entry_k(name));
    return 0;
}

void box_measure_disk(Box *box, Json *status) {
    AUTO_JSON Json *stored = json_object_new_object();
    Usage usage = {.folder = box->folder, .stored = stored};
    if (task_offload(measure_work, &usage, NULL) < 0)
        return;
    json_set_int(status, "diskBytes", (int64_t)usage.bytes);
    if (usage.partial)
        json_set_bool(status, "diskPartial", true);
}
