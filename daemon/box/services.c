/* Takes the services through a box's activations and sessions. */
#include "daemon/box/private.h"

TABLE_DECLARE(box_services, BoxService);

static const BoxService *sorted[BOX_MAX_SERVICES + 1];
static size_t count;

const BoxService **services(void) {
    if (count)
        return sorted;
    TABLE_FOREACH (row, box_services) {
        if (count == BOX_MAX_SERVICES)
            abort();
        size_t at = count++;
        for (; at && sorted[at - 1]->order > (*row)->order; at--)
            sorted[at] = sorted[at - 1];
        sorted[at] = *row;
    }
    return sorted;
}

size_t service_count(void) {
    services();
    return count;
}

void **box_slot(Box *box, const BoxService *service) {
    size_t index = 0;
    while (services()[index] != service)
        index++;
    return &box->slots[index];
}

void box_reset_services(Box *box) {
    for (size_t i = service_count(); i--;) {
        if (sorted[i]->reset) {
            sorted[i]->reset(box);
            continue;
        }
        if (sorted[i]->release)
            sorted[i]->release(box);
        box->slots[i] = NULL;
    }
}

int box_activate(Box *box, Error **error) {
    if (box->active)
        return 0;
    box->active = true;
    if (SERVICES_TRY(activate, box, error) == 0)
        return 0;
    box_deactivate(box);
    return -1;
}

void box_deactivate(Box *box) {
    if (!box->active)
        return;
    box->active = false;
    task_group_cancel(&box->active_tasks);
    task_group_join(&box->active_tasks);
    task_shield();
    SERVICES_TELL_BACKWARDS(deactivate, box);
    task_unshield();
}

/* The record says what the services still owe the guest, so a daemon that dies here leaves it to the next. */
int box_attach(Box *box, Error **error) {
    const char *owed = json_str(box->record, "arrival");
    Arrival arrival = streq(owed, "booted") ? ARRIVED_BOOTED : owed ? ARRIVED_RESTORED : ARRIVED_RESUMED;
    box->attached_session = link_session(box->link);
    if (SERVICES_TRY(attach, box, arrival, error) < 0)
        return -1;
    json_object_object_del(box->record, "arrival");
    if (arrival != ARRIVED_RESUMED && box_save(box, error) < 0)
        return -1;
    if (box->attached_session != link_session(box->link))
        return error_kind(error, "disconnected", "the helper in the box went away while the box was set up");
    box->ready = true;
    box->state = BOX_RUNNING;
    box->last_used = now_ms();
    free(TAKE(box->failure));
    return 0;
}

void box_detach(Box *box) {
    box->ready = false;
    bool attached = box->attached_session;
    box->attached_session = 0;
    task_group_cancel(&box->session_tasks);
    task_group_join(&box->session_tasks);
    if (!attached)
        return;
    task_shield();
    SERVICES_TELL_BACKWARDS(detach, box);
    task_unshield();
}

static void on_link_changed(void *context) {
    Box *box = context;
    if (box->ready && box->attached_session == link_session(box->link))
        return;
    box->ready = false;
    if (!box->checking && !box->gone) {
        box->checking = true;
        box_operate_later(box, box_reconcile);
    }
}

typedef struct Accepted {
    Box *box;
    const BoxService *service;
    Remote *remote;
    Json *request;
} Accepted;

static void accept_task(void *argument) {
    AUTO_FREE Accepted *accepted = argument;
    accepted->service->accept(accepted->box, accepted->remote, accepted->request);
    remote_clear(&accepted->remote);
    json_clear(&accepted->request);
    accepted->box->accepting--;
}

static void on_link_request(void *context, Remote *remote, Json *request) {
    Box *box = context;
    /* Tasks are counted too, because a guest can abort its channels faster than their tasks end. */
    bool welcome =
        box->attached_session == link_session(box->link) && box->accepting < 2 * MUX_MAX_GUEST_CHANNELS;
    for (const BoxService **service = services(); welcome && *service; service++) {
        if (!streq((*service)->accepts, json_str(request, "op")))
            continue;
        Accepted *accepted = xalloc(sizeof(Accepted));
        *accepted = (Accepted){box, *service, remote, json_object_get(request)};
        box->accepting++;
        task_spawn(&box->session_tasks, accept_task, accepted);
        return;
    }
    remote_clear(&remote);
}

const LinkHandlers box_link_handlers = {on_link_changed, on_link_request};
