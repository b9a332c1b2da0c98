/* The method "gc": frees what no box uses, and never a box. */
#include "daemon/snapshot/snapshot.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/base/trash.h"
#include "daemon/box/store.h"
#include "daemon/build/build.h"
#include "daemon/image/image.h"
#include "proto/file.h"

#include <errno.h>
#include <unistd.h>

static int remove_unused_templates(const Strv *used, Json *result, Error **error) {
    AUTO_FREE char *folder = strf("%s/templates", paths.state);
    AUTO_STRV Strv names = {0};
    int64_t count = 0;
    int status = dir_list(folder, &names, error);
    for (size_t i = 0; i < names.count && status == 0; i++) {
        AUTO_FREE char *path = strf("%s/%s", folder, names.items[i]);
        if (strv_has(used, names.items[i]))
            continue;
        status = io_remove(path, error);
        count++;
    }
    json_set_int(result, "templates", count);
    return status;
}

static int sweep(Call *call, uint64_t *freed, Error **error) {
    AUTO_ERROR Error *cause = NULL;
    if (store_sweep(freed, &cause) < 0 && !streq(cause->kind, "busy"))
        return error_move(error, &cause);
    if (cause)
        progress_notice(&call->progress, "%s", cause->message);
    return 0;
}

static int gc_run(Call *call, Error **error) {
    AUTO_STRV Strv templates = {0};
    AUTO_STRV Strv images = {0};
    Json *orphans = json_ensure_array(call->result, "orphans");
    for (Box *box = box_next(NULL); box; box = box_next(box)) {
        const char *image = json_str(box->record, "disk.image.qcow2");
        strv_add(&templates, json_str(box->record, "disk.template"));
        if (image)
            strv_take(&images, xstrndup(image, strcspn(image, ".")));
        if (box->stored && access(box->project, F_OK) < 0 && errno == ENOENT)
            json_append(orphans, JSON_OBJECT("name", box->name, "project", box->project));
    }
    uint64_t freed = 0;
    trash_wait();
    if (remove_unused_templates(&templates, call->result, error) < 0 || sweep(call, &freed, error) < 0 ||
        debian_image_prune(&images, &freed, error) < 0 || config_collect_garbage(&call->progress, error) < 0)
        return -1;
    json_set_int(call->result, "freedBytes", (int64_t)freed);
    return 0;
}

RPC_METHOD(gc_method) = {"gc", "", gc_run};
