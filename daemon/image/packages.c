/* Brings a used Debian box to a changed package set through apt, in place, so that it keeps everything else.
 * box_disk()["debian"] is the manifest's `debian` object as the disk last had it. */
#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "daemon/image/image.h"
#include "proto/file.h"

static bool same_member(Json *a, Json *b, const char *key) {
    return json_object_equal(json_get(a, key), json_get(b, key));
}

/* The script travels with the request, so a box made by an earlier release gets this one's. */
static int run_script(Box *box, Json *wanted, Error **error) {
    AUTO_FREE char *path = strf("%s/image/set-packages.sh", paths.data);
    AUTO_BUF Buf script = {0};
    if (file_read(path, 64 * KIB, &script, error) < 0)
        return -1;
    AUTO_STRV Strv argv = {0};
    strv_add(&argv, "/bin/sh", "-c", buf_text(&script), "set-packages");
    if (debian_add_names(wanted, &argv, error) < 0)
        return -1;
    AUTO_JSON Json *request = exec_request(box, true);
    json_set(request, "argv", json_from_strings((const char *const *)argv.items));
    progress_step(&box->progress, "Changing the box's packages");
    if (exec_checked(box, request, -1, &box->progress, error) < 0)
        return error_prefix(error, "cannot change the box's packages");
    return 0;
}

static int packages_up(Box *box, Error **error) {
    AUTO_JSON Json *wanted = json_copy(json_get_object(box_manifest(box), "debian"));
    if (!wanted)
        return 0;
    Json *present = json_get_object(box_disk(box), "debian");
    if (present && !streq(debian_release(present), debian_release(wanted))) {
        progress_notice(&box->progress, "This box stays on Debian %s. Only a new box gets %s.",
                        debian_release(present), debian_release(wanted));
        json_set_str(wanted, "release", debian_release(present));
    }
    if (present && same_member(present, wanted, "packages") && same_member(present, wanted, "npm"))
        return 0;

    /* A run that fails half-way leaves neither set, so even a return to the old one must run again. */
    json_set(box_disk(box), "debian", JSON_OBJECT("release", debian_release(wanted)));
    if (box_save(box, error) < 0 || run_script(box, wanted, error) < 0)
        return -1;
    json_set(box_disk(box), "debian", TAKE(wanted));
    return box_save(box, error);
}

BOX_SERVICE(packages_service) = {.order = ORDER_PACKAGES, .up = packages_up};
