/* A flake may give any JSON as its manifest. A box takes it, and starts until it needs a program. */
#include "tests/fuzz/fuzz.h"

#include "daemon/box/exec.h"
#include "daemon/box/private.h"

static void run(char *input, size_t length) {
    Json *manifest = json_parse(input, length, NULL);
    if (!manifest)
        return;
    fuzz_make_project();
    Json *built = json_object_new_object();
    json_set(built, "manifest", manifest);
    Box *box = box_new(PROJECT, "default", false, NULL);
    AUTO_ERROR Error *error = NULL;
    if (box_configure(box, built, &error) == 0) {
        CHECK(box_operate(box, NULL, box_start, NULL, &error) < 0);
        json_object_put(exec_request(box, false));
        AUTO_JSON Json *status = json_object_new_object();
        box_describe(box, status);
    }
    CHECK(error);
    box_unref(&box);
    fuzz_reset_daemon();
}

FUZZ_TARGET(manifest_target) = {"manifest", run};
