#include "daemon/box/store.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/base/progress.h"
#include "proto/file.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

static unsigned users;
static bool wanted, sweeping;
static WaitQueue swept;

char *store_path(const char *name) {
    return strf("%s/store/%s", paths.state, name);
}

char *store_new_name(const char *suffix) {
    AUTO_FREE char *stem = random_hex(8);
    return strf("%s%s", stem, suffix);
}

uint64_t store_size(const char *name) {
    AUTO_FREE char *path = store_path(name);
    struct stat status;
    return lstat(path, &status) == 0 ? (uint64_t)status.st_blocks * 512 : 0;
}

static int import_work(void *argument, Error **error) {
    const char *from = ((const char **)argument)[0], *to = ((const char **)argument)[1];
    if (link(from, to) == 0 || errno == EEXIST)
        return file_sync(to, error);
    AUTO_FREE char *name = store_new_name(".partial");
    AUTO_FREE char *partial = store_path(name);
    if (file_copy(from, partial, 0400, error) < 0 || file_sync(partial, error) < 0)
        return -1;
    return rename(partial, to) < 0 ? error_errno(error, "cannot create %s", to) : 0;
}

int store_import(const char *path, const char *name, Error **error) {
    AUTO_FREE char *target = store_path(name);
    return file_exists(target) ? 0 : task_offload(import_work, (const char *[]){path, target}, error);
}

/* Reads the records as plain text, so that those of a later release keep their files too. */
static int read_records(const char *folder, const char *file, bool nested, Buf *text, Error **error) {
    AUTO_STRV Strv names = {0};
    if (dir_list(folder, &names, error) < 0)
        return -1;
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *record = strf("%s/%s/%s", folder, names.items[i], file);
        AUTO_FREE char *damaged = strf("%s.damaged", record);
        AUTO_FREE char *snapshots = strf("%s/%s/snapshots", folder, names.items[i]);
        if (file_exists(damaged))
            return error_set(error, "no disk is freed while %s is there, since any may belong to it",
                             damaged);
        if (file_exists(record) && file_read(record, 64 * MIB, text, error) < 0)
            return -1;
        if (nested && file_exists(snapshots) &&
            read_records(snapshots, "snapshot.json", false, text, error) < 0)
            return -1;
    }
    return 0;
}

static int sweep_work(void *freed, Error **error) {
    AUTO_FREE char *boxes = strf("%s/boxes", paths.state);
    AUTO_FREE char *templates = strf("%s/templates", paths.state);
    AUTO_FREE char *store = store_path("");
    AUTO_BUF Buf text = {0};
    AUTO_STRV Strv names = {0};
    if (read_records(boxes, "box.json", true, &text, error) < 0 ||
        read_records(templates, "template.json", false, &text, error) < 0 ||
        dir_list(store, &names, error) < 0)
        return -1;
    for (size_t i = 0; i < names.count; i++) {
        /* The stem alone, because Nix adds endings to the name of a GC root. */
        if (memmem(buf_text(&text), text.length, names.items[i], strcspn(names.items[i], ".")))
            continue;
        AUTO_FREE char *path = store_path(names.items[i]);
        *(uint64_t *)freed += store_size(names.items[i]);
        if (tree_remove(path, error) < 0)
            return -1;
    }
    return 0;
}

static void wait_for_sweep(void) {
    task_shield();
    while (sweeping)
        waitq_wait(&swept, -1);
    task_unshield();
}

int store_sweep(uint64_t *freed, Error **error) {
    wait_for_sweep();
    wanted = users > 0;
    if (wanted)
        return error_kind(error, "busy",
                          "a box is being built or changed; its unused disks are freed when that ends");
    sweeping = true;
    int status = task_offload(sweep_work, freed, error);
    sweeping = false;
    waitq_wake(&swept);
    return status;
}

void store_enter(void) {
    wait_for_sweep();
    users++;
}

void store_leave(void) {
    AUTO_ERROR Error *error = NULL;
    if (--users == 0 && wanted && store_sweep(&(uint64_t){0}, &error) < 0)
        daemon_log(LOG_WARNING, NULL, "%s", error->message);
}

void store_want_sweep(void) {
    wanted = true;
}
