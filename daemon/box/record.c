/* A box's stored record: box.json in its folder. docs/architecture.md describes the format. */
#include "daemon/box/private.h"

#include "daemon/base/io.h"
#include "daemon/box/store.h"
#include "proto/file.h"
#include "proto/text.h"

TABLE_DECLARE(box_backends, Backend);

const Backend *backend_find(const char *name) {
    TABLE_FOREACH (backend, box_backends)
        if (streq((*backend)->name, name))
            return *backend;
    return NULL;
}

Json *box_manifest(const Box *box) {
    return json_get(box->record, "config.manifest");
}

Json *box_setting(const Box *box, const char *path) {
    return json_get(json_get(box_manifest(box), "settings"), path);
}

Json *box_section(Box *box, const char *name) {
    return json_ensure_object(json_ensure_object(box->record, "sections"), name);
}

Json *box_disk(Box *box) {
    return json_ensure_object(box->record, "disk");
}

char *box_path(const Box *box, const char *name) {
    return strf("%s/%s", box->folder, name);
}

/* The record names the folder, so that a restore replaces both in one step. */
char *box_disk_path(Box *box, const char *name) {
    const char *folder = json_str(box->record, "diskFolder");
    return strf("%s/%s/%s", box->folder, folder ? folder : "disk", name);
}

bool box_throwaway(const Box *box) {
    return json_flag(box->record, "throwaway");
}

bool box_has_memory(Box *box) {
    return json_get(box->record, "disk.memory");
}

const char *box_state_name(BoxState state) {
    static const char *const names[] = {
        [BOX_STOPPED] = "stopped", [BOX_BUILDING] = "building",   [BOX_STARTING] = "starting",
        [BOX_RUNNING] = "running", [BOX_SUSPENDED] = "suspended", [BOX_FAILED] = "failed"};
    return names[state];
}

static int write_record(Box *box, Error **error) {
    AUTO_FREE char *path = box_path(box, "box.json");
    if (!box_throwaway(box))
        return io_store_json(path, box->record, error);
    const char *text = json_text(box->record);
    return dir_make(box->folder, 0700, error) < 0 ? -1 : file_write(path, text, strlen(text), 0600, error);
}

int box_save(Box *box, Error **error) {
    /* One at a time, so that an older record never lands on a newer one. */
    task_shield();
    task_lock(&box->saving, NULL);
    int status = box->gone ? 0 : write_record(box, error);
    task_unlock(&box->saving);
    task_unshield();
    if (status == 0 && !box->stored && !box->gone)
        box_ref(box)->stored = true;
    return status;
}

int box_check_manifest(Box *box, Json *manifest, Error **error) {
    const char *had = json_str(box->record, "disk.guest"), *guest = json_str(manifest, "guest");
    if (!backend_find(json_str(manifest, "backend")) || !guest)
        return error_set(error, "the flake's manifest names no backend and guest that this release knows");
    if (had && !streq(had, guest))
        return error_set(
            error,
            "this box's disk was made for the guest \"%s\", and the config now asks for \"%s\". Keep "
            "it and make a second box with `agentbox up --box NAME`, or `agentbox destroy` it first",
            had, guest);
    return 0;
}

int box_configure(Box *box, Json *built, Error **error) {
    AUTO_JSON Json *owned = built;
    if (box_check_manifest(box, json_get(built, "manifest"), error) < 0)
        return -1;
    if (box_manifest(box))
        store_want_sweep();
    box->backend = backend_find(json_str(built, "manifest.backend"));
    json_set(box->record, "config", TAKE(owned));
    return box_save(box, error);
}

void box_emit_progress(void *context, const char *kind, const char *text) {
    Box *box = context;
    LIST_FOREACH (node, &box->watchers) {
        const Progress *progress = &CONTAINER(node, Call, watching)->progress;
        progress->emit(progress->context, kind, text);
    }
    if (box->gone || box_throwaway(box) || dir_make(box->folder, 0700, NULL) < 0)
        return;
    AUTO_FREE char *path = box_path(box, "box.log");
    AUTO_FREE char *line = strf("%s%s\n", streq(kind, "log") ? "" : "== ", text);
    io_log_append(path, BOX_LOG_LIMIT, line, strlen(line));
}
