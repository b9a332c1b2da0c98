/* Keys and connections, through libssh. */
#include "daemon/ssh/ssh.h"

#include "proto/file.h"

#include <stdio.h>
#include <sys/stat.h>

static void key_clear(ssh_key *key) {
    ssh_key_free(*key);
}

#define AUTO_KEY __attribute__((cleanup(key_clear)))

static int key_load(const char *path, ssh_key *key, Error **error) {
    return ssh_pki_import_privkey_file(path, NULL, NULL, NULL, key) == SSH_OK
               ? 0
               : error_set(error,
                           "cannot read the SSH key %s; remove it, and `agentbox restart` makes another",
                           path);
}

static int key_make(const char *path, ssh_key *key, Error **error) {
    /* The box's folder is private, so the key is safe until its mode is set. */
    AUTO_FREE char *partial = strf("%s.partial", path);
    if (ssh_pki_generate(SSH_KEYTYPE_ED25519, 0, key) != SSH_OK ||
        ssh_pki_export_privkey_file(*key, NULL, NULL, NULL, partial) != SSH_OK || chmod(partial, 0600) < 0 ||
        file_sync(partial, NULL) < 0 || rename(partial, path) < 0)
        return error_errno(error, "cannot make the SSH key %s", path);
    return 0;
}

char *ssh_key_ensure(const char *path, Error **error) {
    AUTO_KEY ssh_key key = NULL;
    AUTO_FREE char *encoded = NULL;
    if ((file_exists(path) ? key_load(path, &key, error) : key_make(path, &key, error)) < 0)
        return NULL;
    if (ssh_pki_export_pubkey_base64(key, &encoded) != SSH_OK) {
        error_set(error, "cannot encode the SSH key %s", path);
        return NULL;
    }
    return strf("ssh-ed25519 %s\n", encoded);
}

static int establish(ssh_session session, const SshTarget *target, bool log_in, Error **error) {
    AUTO_KEY ssh_key pinned = NULL;
    AUTO_KEY ssh_key shown = NULL;
    AUTO_KEY ssh_key ours = NULL;
    if (key_load(target->host_key, &pinned, error) < 0 || key_load(target->client_key, &ours, error) < 0)
        return -1;
    /* The user's own ssh_config and known_hosts have no say: a ProxyCommand there must not redirect this. */
    ssh_options_set(session, SSH_OPTIONS_PROCESS_CONFIG, &(bool){false});
    ssh_options_set(session, SSH_OPTIONS_HOST, "127.0.0.1");
    ssh_options_set(session, SSH_OPTIONS_PORT, &(unsigned){(unsigned)target->port});
    ssh_options_set(session, SSH_OPTIONS_USER, target->user);
    ssh_options_set(session, SSH_OPTIONS_HOSTKEYS, "ssh-ed25519");
    ssh_options_set(session, SSH_OPTIONS_TIMEOUT, &(long){60});
    ssh_options_set(session, SSH_OPTIONS_NODELAY, &(int){1});
    if (ssh_connect(session) != SSH_OK)
        return error_kind(error, "unreachable", "SSH does not answer on 127.0.0.1:%d: %s", target->port,
                          ssh_get_error(session));
    if (ssh_get_server_publickey(session, &shown) != SSH_OK ||
        ssh_key_cmp(shown, pinned, SSH_KEY_CMP_PUBLIC) != 0)
        return error_set(error, "the SSH server on 127.0.0.1:%d does not have the box's host key",
                         target->port);
    if (log_in && ssh_userauth_publickey(session, NULL, ours) != SSH_AUTH_SUCCESS)
        return error_set(error, "the box's SSH server refused its key: %s", ssh_get_error(session));
    return 0;
}

ssh_session ssh_open(const SshTarget *target, bool log_in, Error **error) {
    ssh_session session = ssh_new();
    if (session && establish(session, target, log_in, error) == 0)
        return session;
    ssh_free(session);
    error_set(error, "cannot start an SSH session");
    return NULL;
}

void ssh_target_clear(SshTarget *target) {
    free(target->user);
    free(target->client_key);
    free(target->host_key);
    *target = (SshTarget){0};
}

typedef struct Check {
    SshTarget target;
    bool log_in;
} Check;

static int check_work(void *argument, Error **error) {
    Check *check = argument;
    ssh_session session = ssh_open(&check->target, check->log_in, error);
    if (!session)
        return -1;
    ssh_disconnect(session);
    ssh_free(session);
    return 0;
}

int ssh_check(Box *box, bool log_in, Error **error) {
    Check check = {.log_in = log_in};
    int status = ssh_target(box, &check.target, error) < 0 ? -1 : task_offload(check_work, &check, error);
    ssh_target_clear(&check.target);
    return status;
}
