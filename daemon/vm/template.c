/* Templates: the disk and memory of a freshly booted image, from which later boxes start without a boot. One
 * is taken before the first service runs, so it holds no project file, key or name. */
#include "daemon/vm/private.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "daemon/box/store.h"
#include "proto/file.h"

#include <fcntl.h>
#include <stdio.h>

enum { TEMPLATE_VERSION = 1, SETTLE_TIMEOUT_MS = 60000 };

/* Everything that the guest could tell at that point. NULL for a box whose devices cannot be saved. */
static char *folder_for(Box *box) {
    AUTO_JSON Json *machine = json_copy(json_get(box_disk(box), "machine"));
    if (json_flag(box_disk(box), "shared") || json_count(box_setting(box, "mounts")) ||
        streq(json_str(box_setting(box, "project.source.type"), NULL), "mount"))
        return NULL;
    json_object_object_del(machine, "type");
    json_object_object_del(machine, "root");
    json_share(machine, box_disk(box), "sizeMiB");
    const char *text = json_text(machine);
    AUTO_FREE char *key = sha256_hex(text, strlen(text));
    return strf("%s/templates/%.16s", paths.state, key);
}

static char *spare_path(const char *stem) {
    AUTO_FREE char *name = strf("%.*s.spare", (int)strcspn(stem, "."), stem);
    return store_path(name);
}

/* QEMU writes to the memory file that it loads, but leaves it fit to be loaded again. So one used copy is
 * kept, which spares the next box making and flushing its own. A copy is named OWN.ORIGINAL.memory while a
 * box has it, and ORIGINAL.spare between boxes, so that it goes when the original does. */
static int borrow_memory(Json *disk) {
    const char *original = json_str(disk, "memory");
    if (!original)
        return -1;
    AUTO_FREE char *ending = strf(".%s", original);
    AUTO_FREE char *name = store_new_name(ending);
    AUTO_FREE char *from = store_path(original), *spare = spare_path(original), *to = store_path(name);
    /* One that is missing fails the start, which discards the template. */
    if (rename(spare, to) < 0 && file_exists(from) && io_copy(from, to, NULL) < 0)
        return -1;
    json_set_str(disk, "memory", name);
    return 0;
}

void template_return_memory(const char *name) {
    const char *ending = strchr(name, '.');
    if (!ending || streq(ending, MEMORY_ENDING))
        return;
    AUTO_FREE char *from = store_path(name), *spare = spare_path(ending + 1);
    renameat2(AT_FDCWD, from, AT_FDCWD, spare, RENAME_NOREPLACE);
}

bool template_use(Box *box) {
    AUTO_FREE char *folder = folder_for(box);
    AUTO_FREE char *path = folder ? strf("%s/template.json", folder) : NULL;
    AUTO_JSON Json *template = path ? json_load(path, NULL) : NULL;
    Json *disk = json_get(template, "disk");
    if (json_int(template, "version", 0) != TEMPLATE_VERSION || !disk_top(disk) || borrow_memory(disk) < 0 ||
        disk_add_layer(disk, NULL) < 0)
        return false;
    json_merge(box_disk(box), disk);
    json_set_str(box_disk(box), "template", path_name(folder));
    return true;
}

/* What is done now is spared every box that starts from the template. */
static int let_settle(Box *box) {
    AUTO_JSON Json *request = JSON_OBJECT("op", "exec", "user", "root");
    json_set(request, "argv", JSON_ARRAY("systemctl", "is-system-running", "--wait"));
    json_set_bool(request, "skipLogin", true);
    AUTO_ERROR Error *error = NULL;
    link_call(box->link, request, &(Exchange){.timeout_ms = SETTLE_TIMEOUT_MS}, &error);
    /* A unit that never finishes starting must not rule templates out. */
    return !error || streq(error->kind, "timeout") ? 0 : -1;
}

void template_save(Box *box) {
    bool pristine = json_flag(box_disk(box), "pristine");
    json_object_object_del(box_disk(box), "pristine");
    AUTO_FREE char *folder = folder_for(box);
    AUTO_FREE char *path = folder ? strf("%s/template.json", folder) : NULL;
    if (!pristine || !path || file_exists(path))
        return;
    progress_step(&box->progress, "Saving the booted system, so that the next box starts at once");
    if (let_settle(box) < 0)
        return;
    AUTO_JSON Json *template = json_object_new_object();
    AUTO_ERROR Error *error = NULL;
    Json *disk = json_ensure_object(template, "disk");
    json_set_int(template, "version", TEMPLATE_VERSION);
    json_set(disk, "layers", json_copy(json_get(box_disk(box), "layers")));
    json_share(disk, box_disk(box), "machine");
    task_shield();
    /* There is no memory if the VM has ended meanwhile. */
    if (vm_capture(box, disk, NULL, &error) < 0 ||
        (json_get(disk, "memory") && io_store_json(path, template, &error) < 0))
        progress_notice(&box->progress, "could not save the booted system: %s", error->message);
    task_unshield();
    store_want_sweep(); /* another box may have saved the same template meanwhile */
    json_set_str(box_disk(box), "template", path_name(folder));
}

void template_discard(Box *box) {
    AUTO_FREE char *folder = folder_for(box);
    if (folder && io_remove(folder, NULL) == 0)
        store_want_sweep();
}
