/* Lends the user's ssh-agent to one SSH session. All of this runs on that session's worker. */
#pragma once

#include "proto/util.h"

#include <libssh/callbacks.h>

typedef struct AgentLoan {
    const char *socket;
    int abandoned; /* hangs up when the command is given up */
    List channels;
    unsigned count;
} AgentLoan;

/* For libssh's channel_open_request_auth_agent_function, with the loan as its context. */
ssh_channel agent_loan_accept(ssh_session session, void *context);
/* Answers the requests that have come. Call it outside libssh's callbacks. */
void agent_loan_serve(AgentLoan *loan);
bool agent_loan_waiting(const AgentLoan *loan);
/* Call it after ssh_free(), which frees the channels. */
void agent_loan_clear(AgentLoan *loan);
