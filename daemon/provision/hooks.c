/* hooks.postCreate and hooks.postStart. Their marks lie with the disk, so a fork or a restored snapshot does
 * not run again what its state already holds. */
#include "daemon/provision/hooks.h"

#include "daemon/box/exec.h"
#include "daemon/box/system.h"

#define CREATED "postCreateDone"
#define STARTED "postStartDone"

Json *script_request(Box *box, const char *name, const char *script) {
    Json *request = exec_request(box, false);
    /* Not the login shell, which may be one that reads scripts differently. */
    json_set(request, "argv", JSON_ARRAY("bash", "-e", "-c", script, name));
    return request;
}

static int run_hook(Box *box, const char *name, const char *mark, Error **error) {
    const char *script = json_str(box_setting(box, name), NULL);
    if (!script || !script[strspn(script, " \t\r\n")] || json_flag(box_disk(box), mark))
        return 0;
    AUTO_JSON Json *request = script_request(box, name, script);
    progress_step(&box->progress, "Running %s", name);
    if (exec_checked(box, request, -1, &box->progress, error) < 0)
        return error_prefix(error, "%s failed (`agentbox up` runs it again)", name);
    /* The mark must not outlast what the hook wrote, if the power goes now. */
    AUTO_JSON Json *flush = JSON_OBJECT("op", "flush");
    if (streq(mark, CREATED) && box_is_vm(box) &&
        link_call(box->link, flush, &(Exchange){.timeout_ms = -1}, error) < 0)
        return -1;
    json_set_bool(box_disk(box), mark, true);
    return box_save(box, error);
}

static int hooks_attach(Box *box, Arrival arrival, UNUSED Error **error) {
    if (arrival == ARRIVED_BOOTED)
        json_object_object_del(box_disk(box), STARTED);
    return 0;
}

static int hooks_up(Box *box, Error **error) {
    return run_hook(box, "hooks.postCreate", CREATED, error) < 0
               ? -1
               : run_hook(box, "hooks.postStart", STARTED, error);
}

BOX_SERVICE(hooks_service) = {.order = ORDER_HOOKS, .attach = hooks_attach, .up = hooks_up};
