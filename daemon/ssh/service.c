/* Gives each VM its keys and a stable port on the host's loopback, and tells OpenSSH about both. */
#include "daemon/ssh/ssh.h"

#include "daemon/base/io.h"
#include "daemon/box/exec.h"
#include "daemon/box/system.h"
#include "proto/file.h"

/* Below the kernel's ephemeral range, so that no passing connection takes a stopped box's port. */
enum { FIRST_PORT = 22200, PORT_COUNT = 7800, CHECK_TIMEOUT_MS = 120000 };

static const BoxService ssh_service;

static bool enabled(const Box *box) {
    Json *setting = box_setting(box, "networking.ssh.enable");
    return box_is_vm(box) && (!setting || json_flag(setting, NULL));
}

static int port_of(const Box *box) {
    return (int)json_int(box->record, "sections.ssh.port", 0);
}

int ssh_target(Box *box, SshTarget *target, Error **error) {
    if (!enabled(box) || !port_of(box))
        return error_set(error, "this box has no SSH: %s",
                         !box->backend     ? "`agentbox up` makes it first"
                         : !box_is_vm(box) ? "only a VM does"
                         : !enabled(box)   ? "networking.ssh.enable is false"
                                           : "it has never been started");
    *target = (SshTarget){port_of(box), xstrdup(box_user(box)), box_path(box, "ssh_client_key"),
                          box_path(box, "ssh_host_key")};
    return 0;
}

static int listen_on_new_port(int *port, Error **error) {
    uint16_t start;
    random_fill(&start, sizeof(start));
    for (int i = 0; i < PORT_COUNT; i++) {
        *port = FIRST_PORT + (start + i) % PORT_COUNT;
        Box *other = box_next(NULL);
        while (other && port_of(other) != *port)
            other = box_next(other);
        int listener = other ? -1 : io_listen_loopback(port, NULL);
        if (listener >= 0)
            return listener;
    }
    return error_set(error, "no port from %d to %d is free for SSH", FIRST_PORT, FIRST_PORT + PORT_COUNT - 1);
}

static int ssh_activate(Box *box, Error **error) {
    int recorded = port_of(box), port = recorded;
    if (!enabled(box))
        return 0;
    int listener = recorded ? io_listen_loopback(&port, NULL) : -1;
    if (listener < 0 && (listener = listen_on_new_port(&port, error)) < 0)
        return -1;
    box_forward(box, &box->active_tasks, listener, 22);
    json_set_int(box_section(box, "ssh"), "port", port);
    if (!recorded || port == recorded)
        return 0;
    progress_notice(&box->progress,
                    "another program has SSH port %d, so the box now uses %d; run `agentbox "
                    "ssh-config` again",
                    recorded, port);
    return box_save(box, error);
}

typedef struct Keys {
    SshTarget target;
    char *known_hosts, *alias;
    Json *request;
} Keys;

static int keys_work(void *argument, Error **error) {
    Keys *keys = argument;
    AUTO_FREE char *client = ssh_key_ensure(keys->target.client_key, error);
    AUTO_FREE char *host = client ? ssh_key_ensure(keys->target.host_key, error) : NULL;
    AUTO_FREE char *pin = host ? strf("%s %s", keys->alias, host) : NULL;
    AUTO_BUF Buf secret = {0};
    if (!pin || file_write(keys->known_hosts, pin, strlen(pin), 0600, error) < 0 ||
        file_read(keys->target.host_key, 64 * KIB, &secret, error) < 0)
        return -1;
    Json *files = json_ensure_array(keys->request, "files");
    json_append(files,
                JSON_OBJECT("path", "/run/agentbox/ssh/host_key", "text", secret.data, "mode", "0600"));
    json_append(files,
                JSON_OBJECT("path", "/run/agentbox/ssh/authorized_keys", "text", client, "mode", "0644"));
    return 0;
}

static int ssh_attach(Box *box, Arrival arrival, Error **error) {
    if (!enabled(box) || arrival == ARRIVED_RESUMED)
        return 0;
    AUTO_JSON Json *request = JSON_OBJECT("op", "system.files");
    AUTO_FREE char *known_hosts = box_path(box, "known_hosts");
    AUTO_FREE char *alias = strf("agentbox-%s", box->id);
    Keys keys = {.known_hosts = known_hosts, .alias = alias, .request = request};
    int status = ssh_target(box, &keys.target, error) < 0 ? -1 : task_offload(keys_work, &keys, error);
    ssh_target_clear(&keys.target);
    /* Any pointer will do, to say that the check is owed. */
    *box_slot(box, &ssh_service) = box->warm ? NULL : box;
    return status < 0 ? -1 : link_call(box->link, request, NULL, error);
}

/* The helper answers early in the boot, perhaps before sshd's socket is there. */
static int ssh_up(Box *box, Error **error) {
    for (int64_t deadline = deadline_in(CHECK_TIMEOUT_MS); *box_slot(box, &ssh_service);) {
        AUTO_ERROR Error *cause = NULL;
        if (ssh_check(box, false, &cause) == 0)
            *box_slot(box, &ssh_service) = NULL;
        else if (!streq(cause->kind, "unreachable") || !box->ready || !time_left(deadline) ||
                 task_sleep(100) < 0)
            return error_move(error, &cause);
    }
    return 0;
}

static void ssh_status(Box *box, Json *status) {
    if (enabled(box) && port_of(box))
        json_set_int(status, "sshPort", port_of(box));
}

BOX_SERVICE(ssh_service) = {
    .order = ORDER_SSH, .activate = ssh_activate, .attach = ssh_attach, .up = ssh_up, .status = ssh_status};

/* ssh_config gives a meaning to quotes and backslashes, and in a path to % too. */
static int add_path(Buf *block, const char *keyword, const char *path, Error **error) {
    if (strchr(path, '\n') || strstr(path, "${"))
        return error_set(error, "OpenSSH cannot be given the path %s", path);
    buf_printf(block, "    %s \"", keyword);
    for (; *path; path++)
        buf_printf(block, "%s%c", *path == '%' ? "%" : strchr("\"\\", *path) ? "\\" : "", *path);
    buf_printf(block, "\"\n");
    return 0;
}

static int ssh_config_run(Call *call, Error **error) {
    Box *box = box_for_call(call, BOX_EXISTING, NULL, error);
    AUTO_SSH_TARGET SshTarget target = {0};
    if (!box || ssh_target(box, &target, error) < 0)
        return -1;
    AUTO_FREE char *known_hosts = box_path(box, "known_hosts");
    AUTO_FREE char *hostname = box_hostname(box);
    AUTO_FREE char *host = strf("%s-%.4s", hostname, box->id); /* two projects may share a hostname */
    AUTO_BUF Buf block = {0};
    buf_printf(
        &block,
        "Host %s\n    HostName 127.0.0.1\n    Port %d\n    User %s\n    HostKeyAlias agentbox-%s\n"
        "    StrictHostKeyChecking yes\n    IdentitiesOnly yes\n    ForwardAgent no\n    ForwardX11 no\n",
        host, target.port, target.user, box->id);
    if (add_path(&block, "IdentityFile", target.client_key, error) < 0 ||
        add_path(&block, "UserKnownHostsFile", known_hosts, error) < 0)
        return -1;
    AUTO_JSON Json *facts = JSON_OBJECT("host", host, "user", target.user, "identityFile", target.client_key,
                                        "knownHostsFile", known_hosts, "text", block.data);
    json_merge(call->result, facts);
    json_set_int(call->result, "port", target.port);
    return 0;
}

RPC_METHOD(ssh_config_method) = {"ssh.config", BOX_PARAMS, ssh_config_run};
