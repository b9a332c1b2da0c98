/* A VM's chain of qcow2 layers, through qemu-img. */
#include "daemon/vm/private.h"

#include "daemon/base/process.h"
#include "daemon/box/store.h"
#include "daemon/image/image.h"
#include "proto/file.h"

enum { COMPACT_FROM = 32, EMPTY_LAYER_SIZE = 256 * KIB, CHECK_CORRUPT = 2, CHECK_LEAKS = 3 };

const char *disk_top(Json *disk) {
    Json *layers = json_get(disk, "layers");
    return json_count(layers) ? json_str(json_object_array_get_idx(layers, json_count(layers) - 1), NULL)
                              : NULL;
}

/* In the store, so that layers name each other without a path and the state folder can be moved. */
static int qemu_img(const char *const *argv, Buf *output, Error **error) {
    AUTO_FREE char *store = store_path("");
    return dir_make(store, 0700, error) < 0
               ? -1
               : command_check(&(Command){.argv = argv, .cwd = store, .output = output}, error);
}

static int flush_work(void *path, Error **error) {
    AUTO_FREE char *folder = path_parent(path);
    return file_sync(path, error) < 0 ? -1 : file_sync(folder, error);
}

int disk_flush(const char *name, Error **error) {
    AUTO_FREE char *path = store_path(name);
    return task_offload(flush_work, path, error);
}

char *disk_new_file(Json *disk, const char *ending, const char *below, Error **error) {
    AUTO_FREE char *name = store_new_name(ending);
    AUTO_FREE char *size = strf("%lldM", (long long)json_int(disk, "sizeMiB", 0));
    AUTO_STRV Strv argv = {0};
    strv_add(&argv, "qemu-img", "create", "-q", "-f", "qcow2");
    /* -u: the layer below may be in use. */
    if (below)
        strv_add(&argv, "-u", "-F", "qcow2", "-b", below);
    strv_add(&argv, name, size);
    return qemu_img((const char *const *)argv.items, NULL, error) < 0 ? NULL : TAKE(name);
}

int disk_add_layer(Json *disk, Error **error) {
    AUTO_FREE char *name = disk_new_file(disk, ".qcow2", disk_top(disk), error);
    if (!name || disk_flush(name, error) < 0)
        return -1;
    json_append(json_ensure_array(disk, "layers"), json_object_new_string(name));
    return 0;
}

static int import_part(const char *path, const char *key, const char *ending, Json *image, Error **error) {
    AUTO_FREE char *name = strf("%.24s.%s", key, ending);
    json_set_str(image, ending, name);
    return store_import(path, name, error);
}

static int virtual_size(const char *name, int64_t *mebibytes, Error **error) {
    AUTO_BUF Buf output = {0};
    if (qemu_img(ARGV("qemu-img", "info", "-U", "--output=json", "-f", "qcow2", name), &output, error) < 0)
        return -1;
    AUTO_JSON Json *info = json_parse(buf_text(&output), output.length, error);
    *mebibytes = (json_int(info, "virtual-size", 0) + (int64_t)MIB - 1) / (int64_t)MIB;
    return info ? 0 : -1;
}

int disk_use_image(Box *box, Error **error) {
    AUTO_JSON Json *debian = json_copy(json_get(box_manifest(box), "debian"));
    __attribute__((cleanup(debian_image_clear))) DebianImage built = {0};
    AUTO_JSON Json *image = json_object_new_object();
    BoxState before = box->state;
    box->state = BOX_BUILDING;
    int status = debian_image_get(debian, &box->progress, &built, error);
    box->state = before;
    int64_t least = 0, wanted = json_int(box_setting(box, "vm.diskSize"), NULL, INT64_MAX);
    if (status < 0 || import_part(built.kernel, built.key, "kernel", image, error) < 0 ||
        import_part(built.initrd, built.key, "initrd", image, error) < 0 ||
        import_part(built.root, built.key, "qcow2", image, error) < 0 ||
        (wanted < 16384 && virtual_size(json_str(image, "qcow2"), &least, error) < 0))
        return -1;
    if (wanted < least)
        return error_set(error, "vm.diskSize is %lld MiB, but the system alone needs %lld MiB",
                         (long long)wanted, (long long)least);
    json_set(image, "cmdline", json_from_strings((const char *const *)built.cmdline.items));
    json_set(box_disk(box), "image", TAKE(image));
    json_set(box_disk(box), "debian", TAKE(debian));
    json_set(box_disk(box), "mirrors", json_from_strings((const char *const *)built.mirrors.items));
    return 0;
}

static int grow(Box *box, Error **error) {
    int64_t size = json_int(box_disk(box), "sizeMiB", 0), wanted = machine_disk_size(box);
    if (wanted < size)
        progress_notice(&box->progress, "the disk stays at %lld MiB: vm.diskSize can only grow it",
                        (long long)size);
    if (wanted <= size)
        return 0;
    AUTO_FREE char *text = strf("%lldM", (long long)wanted);
    if (qemu_img(ARGV("qemu-img", "resize", "-q", "-f", "qcow2", disk_top(box_disk(box)), text), NULL,
                 error) < 0)
        return -1;
    json_set_int(box_disk(box), "sizeMiB", wanted);
    return 0;
}

/* Copies into the top what the middle layers hold. It reads the same at every moment, so a crash does no
 * harm. */
static int compact(Box *box, Error **error) {
    Json *layers = json_get(box_disk(box), "layers");
    if (json_count(layers) < COMPACT_FROM)
        return 0;
    AUTO_FREE char *base = xstrdup(json_str(json_object_array_get_idx(layers, 0), NULL));
    AUTO_FREE char *top = xstrdup(disk_top(box_disk(box)));
    progress_step(&box->progress, "Merging the disk's layers");
    if (qemu_img(ARGV("qemu-img", "rebase", "-q", "-f", "qcow2", "-F", "qcow2", "-b", base, top), NULL,
                 error) < 0)
        return -1;
    json_set(box_disk(box), "layers", JSON_ARRAY(base, top));
    store_want_sweep();
    return 0;
}

/* A QEMU that was killed leaves clusters that are counted and unused. */
static void mend_leaks(Box *box, const char *layer) {
    AUTO_FREE char *path = store_path(layer);
    int verdict = command_run(&(Command){.argv = ARGV("qemu-img", "check", "-q", "-f", "qcow2", path)}, NULL);
    if (verdict == CHECK_LEAKS)
        qemu_img(ARGV("qemu-img", "check", "-q", "-r", "leaks", "-f", "qcow2", layer), NULL, NULL);
    if (verdict == CHECK_CORRUPT)
        progress_notice(&box->progress, "the box's disk is damaged; `qemu-img check %s` says how", path);
}

/* If the top was never written, QEMU may have ended before it moved there. */
static void mend_written_layers(Box *box) {
    AUTO_STRV Strv layers = {0};
    json_strv(box_disk(box), "layers", &layers);
    mend_leaks(box, layers.items[layers.count - 1]);
    if (layers.count > 2 && store_size(layers.items[layers.count - 1]) <= EMPTY_LAYER_SIZE)
        mend_leaks(box, layers.items[layers.count - 2]);
}

int disk_maintain(Box *box, Error **error) {
    Json *layers = json_get(box_disk(box), "layers");
    JSON_FOREACH (layer, layers) {
        AUTO_FREE char *path = store_path(json_object_get_string(layer));
        if (!file_exists(path))
            return error_set(
                error,
                "the box's disk %s is missing; `agentbox snapshot restore --force NAME` goes back to "
                "a snapshot, and `agentbox destroy --force` gives the box up",
                path);
    }
    mend_written_layers(box);
    if (grow(box, error) < 0)
        return -1;
    AUTO_ERROR Error *cause = NULL;
    if (compact(box, &cause) < 0)
        progress_notice(&box->progress, "the disk's layers stay unmerged: %s", cause->message);
    return 0;
}
