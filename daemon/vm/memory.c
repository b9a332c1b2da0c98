/* Saving a VM's disk and memory, in such an order that a crash at any step leaves the old state or the new. */
#include "daemon/vm/private.h"

#include "daemon/base/io.h"
#include "daemon/box/store.h"
#include "proto/file.h"

#include <unistd.h>

/* libvirt opens chains of up to 200. */
enum { MAX_LAYERS = 190 };

int vm_mark_paused(Box *box, Error **error) {
    AUTO_FREE char *marker = domain_file(box->id, "paused");
    return file_write(marker, "", 0, 0600, error);
}

static int pause_vm(Box *box, Error **error) {
    return vm_mark_paused(box, error) < 0 ? -1 : virt_pause(box->id, error);
}

int vm_resume(Box *box, Error **error) {
    AUTO_FREE char *marker = domain_file(box->id, "paused");
    AUTO_FREE char *tag = xstrdup(json_str(box_disk(box), "memory"));
    /* Loading it again would roll the disk back, so the record forgets it before the guest can write. */
    json_object_object_del(box_disk(box), "memory");
    json_object_object_del(box_disk(box), "topIsMemory");
    if (tag && box_save(box, error) < 0) {
        json_set_str(box_disk(box), "memory", tag);
        return -1;
    }
    AUTO_ERROR Error *cause = NULL;
    if (tag && virt_drop_memory(box->id, tag, &cause) < 0)
        daemon_log(LOG_WARNING, box->id, "%s", cause->message);
    if (virt_resume(box->id, error) < 0)
        return -1;
    unlink(marker);
    return 0;
}

/* So that the disk alone is whole, should the memory never load. */
static void flush_guest(Box *box) {
    AUTO_JSON Json *request = JSON_OBJECT("op", "flush");
    if (link_session(box->link))
        link_call(box->link, request, &(Exchange){.timeout_ms = 20000}, NULL);
}

/* The record names the new top before QEMU uses it. Until then it is empty, so the chain reads the same either way. */
static int freeze_top(Box *box, Error **error) {
    AUTO_JSON Json *longer = json_copy(box_disk(box));
    if (json_count(json_get(longer, "layers")) >= MAX_LAYERS)
        return error_kind(error, "limit", "the disk has reached its limit of %d layers; `agentbox restart` merges them",
                          MAX_LAYERS);
    if (disk_add_layer(longer, error) < 0)
        return -1;
    AUTO_JSON Json *before = json_object_get(json_get(box_disk(box), "layers"));
    json_share(box_disk(box), longer, "layers");
    if (box_save(box, error) == 0)
        return 0;
    json_set(box_disk(box), "layers", TAKE(before));
    return -1;
}

static int copy_layer(void *argument, Error **error) {
    const char *const *names = argument;
    AUTO_FREE char *from = store_path(names[0]);
    AUTO_FREE char *to = store_path(names[1]);
    AUTO_FREE char *folder = store_path("");
    return file_copy(from, to, 0600, error) < 0 || file_sync(to, error) < 0 ? -1 : file_sync(folder, error);
}

/* The top is new and empty, so after the internal snapshot it holds the memory alone, and is quick to copy. */
static int keep_memory(Box *box, Json *disk, Error **error) {
    AUTO_FREE char *tag = random_hex(8);
    AUTO_FREE char *saved = store_new_name(".memory");
    AUTO_FREE char *top = xstrdup(disk_top(box_disk(box)));
    if (virt_save_memory(box->id, tag, error) < 0)
        return -1;
    int status = task_offload(copy_layer, (const char *[]){top, saved}, error);
    json_set_str(disk, "memory", tag);
    json_set_str(disk, "saved", saved);
    return virt_drop_memory(box->id, tag, error) < 0 ? -1 : status;
}

int vm_capture(Box *box, Json *disk, UNUSED const char *folder, Error **error) {
    if (!vm_pid(box->id)) {
        json_object_object_del(disk, "memory");
        if (disk_maintain(box, error) < 0)
            return -1;
        json_set(disk, "layers", json_copy(json_get(box_disk(box), "layers")));
        json_share(disk, box_disk(box), "sizeMiB");
        return freeze_top(box, error);
    }
    flush_guest(box);
    if (freeze_top(box, error) < 0)
        return -1;
    AUTO_FREE char *top = store_path(disk_top(box_disk(box)));
    /* QEMU cannot save the state of a shared folder. */
    bool with_memory = !json_flag(disk, "shared");
    int status = pause_vm(box, error) < 0 || virt_switch_layer(box->id, top, error) < 0 ||
                         (with_memory && keep_memory(box, disk, error) < 0)
                     ? -1
                     : 0;
    return vm_resume(box, error) < 0 ? -1 : status;
}

int vm_derive(UNUSED Box *box, Json *disk, UNUSED const char *folder, Error **error) {
    AUTO_FREE char *saved = xstrdup(json_str(disk, "saved"));
    AUTO_FREE char *path = saved ? store_path(saved) : NULL;
    json_object_object_del(disk, "saved");
    if (!saved || !json_get(disk, "memory") || !file_exists(path)) {
        json_object_object_del(disk, "memory");
        return disk_add_layer(disk, error);
    }
    AUTO_FREE char *top = store_new_name(".qcow2");
    if (task_offload(copy_layer, (const char *[]){saved, top}, error) < 0)
        return -1;
    json_append(json_get(disk, "layers"), json_object_new_string(top));
    json_set_bool(disk, "topIsMemory", true);
    return 0;
}

int vm_suspend(Box *box, Error **error) {
    if (json_flag(box_disk(box), "shared"))
        return error_set(error, "QEMU cannot save the memory of a box with mounts; `agentbox stop` ends it instead");
    AUTO_FREE char *tag = random_hex(8);
    flush_guest(box);
    if (pause_vm(box, error) == 0 && virt_save_memory(box->id, tag, error) == 0) {
        json_set_str(box_disk(box), "memory", tag);
        if (box_save(box, error) == 0)
            return 0;
        json_object_object_del(box_disk(box), "memory");
        virt_drop_memory(box->id, tag, NULL);
    }
    vm_resume(box, NULL);
    return -1;
}
