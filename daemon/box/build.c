/* When a box needs Nix, and when it does not. */
#include "daemon/box/private.h"

#include "daemon/box/exec.h"
#include "daemon/box/store.h"
#include "daemon/build/build.h"

static int is_current(Box *box, Json *config, bool *current, Error **error) {
    AUTO_JSON Json *held = json_object_get(config);
    bool changed = true;
    int status = config ? config_changed(box->project, held, &changed, error) : 0;
    *current = !changed;
    return status;
}

bool box_config_stale(Box *box) {
    bool current = false;
    return json_get(box->record, "config.hash") &&
           (is_current(box, json_get(box->record, "config"), &current, NULL) < 0 || !current);
}

/* Another box of the project may have built this very config. */
static Json *config_of_sibling(Box *box) {
    AUTO_JSON Json *configs = json_object_new_array();
    for (Box *other = box_next(NULL); other; other = box_next(other))
        if (other != box && streq(other->project, box->project) && json_get(other->record, "config.hash"))
            json_append(configs, json_copy(json_get(other->record, "config")));
    JSON_FOREACH (config, configs) {
        bool current = false;
        if (is_current(box, config, &current, NULL) == 0 && current)
            return json_object_get(config);
    }
    return NULL;
}

static int build(Box *box, Json **built, Error **error) {
    if ((*built = config_of_sibling(box)))
        return 0;

    AUTO_FREE char *name = store_new_name(".root");
    AUTO_FREE char *root = store_path(name);
    AUTO_ERROR Error *cause = NULL;
    BoxState before = box->state;
    if (before == BOX_STOPPED || before == BOX_FAILED)
        box->state = BOX_BUILDING;
    int status = config_build(box->project, root, &box->progress, built, &cause);
    box->state = before;
    if (status == 0) {
        json_set_str(*built, "root", name);
        return 0;
    }
    if (!streq(cause->kind, "unapproved") && !task_cancelled()) {
        progress_log(&box->progress, "%s", cause->message);
        if (!box_manifest(box) && box_save(box, NULL) == 0)
            box_set_failed(box, cause->message);
    }
    return error_move(error, &cause);
}

static bool sibling_builds(const Box *box) {
    for (Box *other = box_next(NULL); other; other = box_next(other))
        if (other->building && streq(other->project, box->project))
            return true;
    return false;
}

/* A project's boxes take turns: the first build writes the project's lock, and the others share its result.
 */
int box_build(Box *box, Json **built, Error **error) {
    static WaitQueue ended;
    bool current = box_throwaway(box);
    if (!current && is_current(box, json_get(box->record, "config"), &current, error) < 0)
        return -1;
    if (current)
        return 0;
    while (sibling_builds(box))
        if (waitq_wait(&ended, -1) < 0)
            return error_kind(error, "cancelled", "cancelled");
    box->building = true;
    int status = build(box, built, error);
    box->building = false;
    waitq_wake(&ended);
    return status;
}

static int warn_if_stale(Box *box, Exec *exec, UNUSED Error **error) {
    if (box_config_stale(box))
        progress_notice(&exec->call->progress,
                        "the config has changed; the box keeps its last approved build until `agentbox up`");
    if (box->up_failed)
        progress_notice(&exec->call->progress,
                        "the box's set-up failed (see `agentbox logs`); `agentbox up` tries it again");
    return 0;
}

BOX_SERVICE(stale_service) = {.order = ORDER_SYSTEM, .before_exec = warn_if_stale};
