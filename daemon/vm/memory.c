/* Saving a VM's disk and memory.
 *
 * QEMU saves memory as an internal snapshot of the qcow2 layer that it writes to. So a paused VM is put on an
 * empty file for a moment, saves there, and returns to its top layer. The file then holds the memory and no
 * disk data: it can be copied, loaded above any layer with the same content, or lost, without harm to a disk.
 */
#include "daemon/vm/private.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/box/store.h"
#include "daemon/box/system.h"
#include "proto/file.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <unistd.h>

/* libvirt opens chains of up to 200. */
enum { MAX_LAYERS = 190, FLUSH_TIMEOUT_MS = 10000, WRITE_BEHIND_US = 4000 };

int vm_mark_paused(Box *box, Error **error) {
    AUTO_FREE char *marker = domain_file(box->id, "paused");
    return file_write(marker, "", 0, 0600, error);
}

static int pause_vm(Box *box, Error **error) {
    return vm_mark_paused(box, error) < 0 ? -1 : virt_pause(box->id, error);
}

static bool holds_unknown_layer(pid_t qemu, const char *xml) {
    AUTO_FREE char *folder = strf("/proc/%d/fd", qemu);
    AUTO_STRV Strv fds = {0};
    dir_list(folder, &fds, NULL);
    for (size_t i = 0; i < fds.count; i++) {
        AUTO_FREE char *link = strf("%s/%s", folder, fds.items[i]);
        AUTO_FREE char *target = link_read(link);
        const char *name = target ? path_name(target) : "";
        if ((strstr(name, ".qcow2") || strstr(name, MEMORY_ENDING)) &&
            !memmem(xml, strlen(xml), name, strcspn(name, ".")))
            return true;
    }
    return false;
}

/* libvirt may have died between a change of layer and its note of that, and the guest would then write to a
 * file that is about to be freed. Ending the VM costs only what it could not flush before the pause. */
static int check_layers(Box *box, Error **error) {
    AUTO_FREE char *xml = virt_live_xml(box->id, error);
    if (!xml || !holds_unknown_layer(vm_pid(box->id), xml))
        return xml ? 0 : -1;
    progress_notice(&box->progress,
                    "libvirt lost track of the VM's disk, so the box will boot from it again");
    return vm_end(box->id, error) < 0 ? -1 : error_kind(error, "stopped", "the box had to be switched off");
}

static int resume(Box *box, bool after_failure, Error **error) {
    AUTO_FREE char *marker = domain_file(box->id, "paused");
    AUTO_FREE char *memory = xstrdup(json_str(box_disk(box), "memory"));
    /* It would no longer match the disk, so the record forgets it before the guest can write. */
    json_object_object_del(box_disk(box), "memory");
    if (memory && box_save(box, error) < 0) {
        json_set_str(box_disk(box), "memory", memory);
        return -1;
    }
    if (virt_leave_memory(box->id, error) < 0 ||
        (after_failure && file_exists(marker) && check_layers(box, error) < 0))
        return -1;
    int was_paused = virt_resume(box->id, error);
    if (was_paused < 0)
        return -1;
    if (was_paused)
        box_set_clock(box);
    unlink(marker);
    if (memory) {
        template_return_memory(memory);
        store_want_sweep();
    }
    return 0;
}

int vm_resume(Box *box, Error **error) {
    return resume(box, false, error);
}

int vm_recover(Box *box, Error **error) {
    return resume(box, true, error);
}

/* So that the disk alone is whole, should the memory never load. */
static void flush_guest(Box *box) {
    AUTO_JSON Json *request = JSON_OBJECT("op", "flush");
    if (link_session(box->link) &&
        link_call(box->link, request, &(Exchange){.timeout_ms = FLUSH_TIMEOUT_MS}, NULL) < 0 &&
        json_flag(box_disk(box), "shared"))
        progress_notice(&box->progress,
                        "the box did not write out its caches in time, so its latest writes may be left out");
}

/* The record names the new top before QEMU uses it. Until then it is empty, so the chain reads the same
 * either way. */
static int freeze_top(Box *box, Error **error) {
    AUTO_JSON Json *longer = json_copy(box_disk(box));
    if (json_count(json_get(longer, "layers")) >= MAX_LAYERS)
        return error_kind(error, "limit",
                          "the disk has reached its limit of %d layers; `agentbox restart` merges them",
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

/* QEMU writes to the file that it loads, so each start needs its own. One that is missing fails that start
 * instead. */
static int copy_memory(Json *disk, Error **error) {
    AUTO_FREE char *from = json_str(disk, "memory") ? store_path(json_str(disk, "memory")) : NULL;
    AUTO_FREE char *name = store_new_name(MEMORY_ENDING);
    AUTO_FREE char *to = store_path(name);
    if (!from || !file_exists(from))
        return 0;
    json_set_str(disk, "memory", name);
    return io_copy(from, to, error);
}

typedef struct WriteBehind {
    const char *path;
    atomic_bool done;
} WriteBehind;

static int write_behind_work(void *argument, UNUSED Error **error) {
    WriteBehind *behind = argument;
    AUTO_CLOSE int fd = open(behind->path, O_RDONLY | O_CLOEXEC);
    while (!behind->done && sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE) == 0)
        usleep(WRITE_BEHIND_US);
    return 0;
}

static void write_behind_task(void *behind) {
    task_offload(write_behind_work, behind, NULL);
}

/* QEMU flushes the file at the end, with the guest still paused. Most of it can be on the disk by then. */
static int write_memory(Box *box, const char *path, Error **error) {
    WriteBehind behind = {path};
    TaskGroup writer = {0};
    task_spawn(&writer, write_behind_task, &behind);
    int status = virt_save_memory(box->id, error);
    behind.done = true;
    task_group_join(&writer);
    return status;
}

/* For a paused VM, which stays on the new file until vm_resume(). */
static int save_memory(Box *box, Json *disk, Error **error) {
    AUTO_FREE char *name = disk_new_file(box_disk(box), MEMORY_ENDING, NULL, error);
    AUTO_FREE char *path = name ? store_path(name) : NULL;
    if (!path || virt_switch_layer(box->id, path, error) < 0 || write_memory(box, path, error) < 0) {
        store_want_sweep();
        /* QEMU reports it as a mere I/O error. */
        return host_disk_is_full()
                   ? error_prefix(error, "No space left on the disk that holds %s", paths.state)
                   : -1;
    }
    json_set_str(disk, "memory", name);
    return 0;
}

int vm_capture(Box *box, Json *disk, UNUSED const char *folder, Error **error) {
    bool running = vm_pid(box->id);
    json_object_object_del(disk, "memory");
    if (!running && !json_get(box_disk(box), "memory") && disk_maintain(box, error) < 0)
        return -1;
    json_set(disk, "layers", json_copy(json_get(box_disk(box), "layers")));
    json_share(disk, box_disk(box), "sizeMiB");
    flush_guest(box);
    if (freeze_top(box, error) < 0)
        return -1;
    if (!running) {
        json_share(disk, box_disk(box), "memory");
        return copy_memory(disk, error) < 0 ? -1
               : json_str(disk, "memory")   ? disk_flush(json_str(disk, "memory"), error)
                                            : 0;
    }
    AUTO_FREE char *top = store_path(disk_top(box_disk(box)));
    int status = pause_vm(box, error) < 0 ? -1 : virt_switch_layer(box->id, top, error);
    /* QEMU cannot save the state of a shared folder. */
    if (status == 0 && !json_flag(disk, "shared"))
        status = save_memory(box, disk, error);
    if (status == 0 && vm_resume(box, error) == 0)
        return 0;
    vm_recover(box, NULL);
    return -1;
}

int vm_derive(UNUSED Box *box, Json *disk, UNUSED const char *folder, Error **error) {
    bool once = json_flag(disk, "once");
    json_object_object_del(disk, "once");
    return !once && copy_memory(disk, error) < 0 ? -1 : disk_add_layer(disk, error);
}

int vm_suspend(Box *box, Error **error) {
    if (json_flag(box_disk(box), "shared"))
        return error_set(error,
                         "QEMU cannot save the memory of a box with mounts; `agentbox stop` ends it instead");
    flush_guest(box);
    if (pause_vm(box, error) == 0 && save_memory(box, box_disk(box), error) == 0 && box_save(box, error) == 0)
        return 0;
    json_object_object_del(box_disk(box), "memory");
    store_want_sweep();
    vm_recover(box, NULL);
    return -1;
}
