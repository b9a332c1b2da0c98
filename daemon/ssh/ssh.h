/* A VM's SSH keys and port. Keys only, and the host key is pinned from the moment that it is made. */
#pragma once

#include "daemon/box/box.h"

#include <libssh/libssh.h>

/* All that a worker needs to reach a box. */
typedef struct SshTarget {
    int port;
    char *user, *client_key, *host_key;
} SshTarget;

#define AUTO_SSH_TARGET __attribute__((cleanup(ssh_target_clear)))

/* Fails if the box has no SSH. */
int ssh_target(Box *box, SshTarget *target, Error **error);
void ssh_target_clear(SshTarget *target);
/* Blocks, so it is for workers. Connects, checks the host key and, if asked, logs in. End it with ssh_free().
 */
ssh_session ssh_open(const SshTarget *target, bool log_in, Error **error);
/* For tasks: does the same and hangs up. */
int ssh_check(Box *box, bool log_in, Error **error);

/* Blocks. Makes the ed25519 key at path unless it is there, and returns its public half as OpenSSH writes it.
 */
char *ssh_key_ensure(const char *path, Error **error);
