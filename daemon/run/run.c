/* Throw-away boxes, which need no config and no Nix. Each lives as long as one call: "run" for one command,
 * "lease" for whatever its caller does meanwhile. */
#include "daemon/box/exec.h"
#include "daemon/net/net.h"
#include "daemon/run/manifest.h"
#include "daemon/run/place.h"
#include "daemon/run/work.h"

#include <errno.h>

typedef struct Purpose {
    int (*use)(Box *box, Call *call, const char *inside, Error **error);
    /* Whether a sandbox holds its copy of the project in memory, which is several times faster to fill and to
     * empty than a disk. */
    bool in_memory;
} Purpose;

static int check_params(Json *params, Error **error) {
    const char *backend = json_str(params, "backend");
    if (backend && !streq(backend, "bwrap") && !streq(backend, "vm"))
        return error_kind(error, "usage", "the backend must be bwrap or vm, not \"%s\"", backend);
    if (json_flag(params, "write") && json_flag(params, "discard"))
        return error_kind(error, "usage", "--write keeps the changes and --discard drops them: choose one");
    if (json_flag(params, "detach") || json_flag(params, "ssh"))
        return error_kind(error, "usage", "`run` has no detached jobs and no SSH; those need `agentbox up`");
    JSON_FOREACH (item, json_get(params, "allow")) {
        const char *entry = json_str(item, NULL);
        if ((!preset_like(entry) || host_is_alias(entry)) && net_check_allowable(entry, NULL, error) < 0)
            return error_prefix(error, "--allow");
    }
    return 0;
}

static bool keeps_work(Json *params) {
    return json_str(params, "project") && !json_flag(params, "write") && !json_flag(params, "discard");
}

static int use_box(Box *box, Call *call, const Place *place, Purpose purpose, Error **error) {
    if (keeps_work(call->params) && work_begin(box, place->inside ? place->root : place->folder, error) < 0)
        return -1;
    return purpose.use(box, call, place->inside ? place->inside : "", error);
}

static int serve_in_new_box(Call *call, const Place *place, Purpose purpose, bool *started, Error **error) {
    AUTO_FREE char *tag = random_hex(4);
    AUTO_FREE char *name = strf("run-%s", tag);
    AUTO_BOX Box *box = box_new(place->root, name, true, error);
    if (!box)
        return -1;
    Json *built = json_object_new_object();
    json_set(built, "manifest", run_manifest(call->params, purpose.in_memory, keeps_work(call->params)));
    *started = box_configure(box, built, error) == 0 && box_ready(box, call, error) == 0;
    int status = *started ? use_box(box, call, place, purpose, error) : -1;
    AUTO_ERROR Error *worse = NULL;
    if (work_finish(box, call, &worse) == 0)
        return status;
    error_clear(error);
    return error_move(error, &worse);
}

static int serve(Call *call, Purpose purpose, Error **error) {
    AUTO_PLACE Place place = {0};
    if (check_params(call->params, error) < 0 || place_find(&place, call, error) < 0)
        return -1;
    AUTO_ERROR Error *failure = NULL;
    bool started = false;
    if (serve_in_new_box(call, &place, purpose, &started, &failure) == 0)
        return 0;
    if (started || !purpose.in_memory || !strstr(failure->message, strerror(ENOSPC)))
        return error_move(error, &failure);
    progress_notice(&call->progress, "The project is too large for memory, so it is copied to the disk.");
    purpose.in_memory = false;
    return serve_in_new_box(call, &place, purpose, &started, error);
}

static int run_run(Call *call, Error **error) {
    bool in_memory = !streq(json_str(call->params, "backend"), "vm") && !json_flag(call->params, "write");
    return serve(call, (Purpose){exec_serve, in_memory}, error);
}

RPC_METHOD(run_method) = {"run", "project:s! backend:s allow:S write:b discard:b " EXEC_PARAMS, run_run};

/* Being cancelled is how a lease ends well. */
static int lend(Box *box, Call *call, UNUSED const char *inside, Error **error) {
    AUTO_JSON Json *ready =
        JSON_OBJECT("project", box->project, "box", box->name, "workspace", box_workspace(box));
    WaitQueue never = {0};
    box_hold(box);
    int status = call_notify(call, "ready", ready, error);
    if (status == 0)
        waitq_wait(&never, -1);
    box_unhold(box);
    return status;
}

static int lease_run(Call *call, Error **error) {
    return serve(call, (Purpose){lend, false}, error);
}

RPC_METHOD(lease_method) = {"lease", "project:s backend:s allow:S discard:b", lease_run};
