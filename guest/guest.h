/* The helper inside every box. Its main loop only moves bytes; each operation that may block runs in a child.
 */
#pragma once

#include "proto/mux.h"

#include <signal.h>
#include <sys/types.h>

#define GUEST_RUN_DIR "/run/agentbox"

typedef struct GuestOp {
    const char *name;
    /* Runs in a child, with the channel as its stdin, stdout and stderr, as the request's "user" (root
     * without one). Fills result, or fails. It gets SIGTERM if the daemon gives the channel up. */
    int (*run)(Json *request, Json *result, Error **error);
    bool keeps_root; /* run() sees to "user" itself */
    bool reusable;   /* run() leaves its process fit for another request */
    /* Instead of run(): serves the channel in the main loop, and must not block. A failure finishes the
     * channel. */
    int (*open)(Mux *mux, Channel *channel, Json *request, Error **error);
} GuestOp;

#define GUEST_OP(id) TABLE_ROW(guest_ops, GuestOp, id)

typedef struct Account {
    char *name, *home, *shell;
    uid_t uid;
    gid_t gid;
} Account;

#define AUTO_ACCOUNT __attribute__((cleanup(account_clear)))

/* A NULL name is the helper's own account. */
int account_find(const char *name, Account *account, Error **error);
/* Takes on its ids and groups for good. */
int account_enter(const Account *account, Error **error);
void account_clear(Account *account);
/* What login(1) would set before any profile runs. */
void plain_environment(const Account *account, Strv *environment);
/* The environment of a login shell of that account, which is run again only when its start-up files change.
 */
void login_environment(const Account *account, Strv *environment);
/* Makes the next command capture it anew. */
void login_forget(const Account *account);

/* In a VM: finds the devices that lead to the daemon. */
int devices_attach(Mux *mux, Error **error);

/* Starts an operation's child and joins it to the channel. */
int child_start(Mux *mux, Channel *channel, const GuestOp *op, Json *request, Error **error);
void child_reap_all(void);
#define CHILD_STREAMS 3
#define CHILD_MAX_REQUEST (32 * KIB) /* for a child that is used again; a larger one gets a new child */
#define CHILD_WAITS '+'              /* ahead of the result of a child that waits for another request */
/* fds are the streams, then the socket to the main loop. */
__attribute__((noreturn)) void child_main(const GuestOp *op, Json *request, const int *fds);
/* Sent to an "exec" child with sigqueue(): the value is a signal for its command. */
#define SIGNAL_RELAY SIGRTMIN
/* Runs the request's command on our own descriptors, watches over it, and fills "exitCode" and "timedOut". */
int supervise(Json *request, Json *result, Error **error);
