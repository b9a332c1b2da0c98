/* A VM's clock, randomness and identity, and the manifest's files and activation. */
#include "daemon/box/system.h"

#include "daemon/base/paths.h"
#include "daemon/box/exec.h"

#include <errno.h>

enum { ACTIVATION_TIMEOUT_MS = 600000, MAX_HOSTNAME = 63 };

bool box_is_vm(const Box *box) {
    return box->backend && streq(box->backend->name, "vm");
}

char *box_hostname(const Box *box) {
    const char *configured = json_str(box_setting(box, "vm.hostname"), NULL);
    if (!configured)
        configured = "dev-vm";
    if (streq(box->name, "default"))
        return xstrdup(configured);
    char *name = strf("%.*s-%.*s", MAX_HOSTNAME / 2, configured, MAX_HOSTNAME / 2, box->name);
    for (char *at = name; (at = strpbrk(at, "._"));)
        *at = '-';
    return name;
}

char *box_system_key(const Box *box) {
    AUTO_JSON Json *parts = json_object_new_object();
    json_share(parts, box_manifest(box), "boot");
    json_set(parts, "mounts", json_object_get(box_setting(box, "mounts")));
    json_set_bool(parts, "mounted", streq(json_str(box_setting(box, "project.source.type"), NULL), "mount"));
    const char *text = json_text(parts);
    return sha256_hex(text, strlen(text));
}

static Json *machine_request(void) {
    Json *request = JSON_OBJECT("op", "machine");
    json_set_int(request, "timeMs", unix_ms());
    return request;
}

/* The helper does it as it reads the request, so there is no need to wait for a guest that may be wrecked. */
void box_set_clock(Box *box) {
    AUTO_JSON Json *request = machine_request();
    Remote *remote = link_open(box->link, request, NULL);
    remote_clear(&remote);
}

static int set_identity(Box *box, bool renew, Error **error) {
    AUTO_JSON Json *request = machine_request();
    AUTO_FREE char *seed = random_hex(32);
    json_set_str(request, "seed", seed);
    if (renew) {
        AUTO_FREE char *hostname = box_hostname(box);
        AUTO_FREE char *machine_id = sha256_hex(box->id, strlen(box->id));
        machine_id[32] = '\0';
        json_set_str(request, "hostname", hostname);
        json_set_str(request, "machineId", machine_id);
    }
    return link_call(box->link, request, NULL, error);
}

static int activate_manifest(Box *box, Error **error) {
    AUTO_JSON Json *wanted = json_object_new_object();
    json_share(wanted, box_manifest(box), "files");
    json_share(wanted, box_manifest(box), "activation");
    const char *text = json_text(wanted);
    AUTO_FREE char *hash = sha256_hex(text, strlen(text));
    if (streq(hash, json_str(box_disk(box), "activated")))
        return 0;
    json_set_str(wanted, "op", "system.files");
    if (json_count(json_get(wanted, "files")) && link_call(box->link, wanted, NULL, error) < 0)
        return error_prefix(error, "cannot write the config's files in the box");
    Json *commands = json_get(wanted, "activation");
    JSON_FOREACH (argv, commands) {
        AUTO_JSON Json *request = JSON_OBJECT("op", "exec", "user", "root");
        json_set(request, "argv", json_object_get(argv));
        json_set_bool(request, "skipLogin", true);
        if (exec_checked(box, request, ACTIVATION_TIMEOUT_MS, &box->progress, error) < 0)
            return error_prefix(error, "cannot apply the config in the box");
    }
    json_set_str(box_disk(box), "activated", hash);
    return 0;
}

static int system_attach(Box *box, Arrival arrival, Error **error) {
    if (!box_is_vm(box))
        return 0;
    if (set_identity(box, arrival != ARRIVED_RESUMED, error) < 0)
        return -1;
    AUTO_ERROR Error *cause = NULL;
    if (arrival == ARRIVED_RESUMED || activate_manifest(box, &cause) == 0)
        return 0;
    /* A box that holds work must start even with a full disk, or nobody could make room. */
    if (!json_str(box_disk(box), "activated") || !strstr(cause->message, strerror(ENOSPC)))
        return error_move(error, &cause);
    progress_notice(&box->progress, "%s\nMake room in the box, then run `agentbox restart`.", cause->message);
    return 0;
}

BOX_SERVICE(system_service) = {.order = ORDER_SYSTEM, .attach = system_attach};
