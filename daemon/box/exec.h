/* Running commands in a box. */
#pragma once

#include "daemon/box/box.h"
#include "proto/text.h"

#define EXEC_PARAMS                                                                                          \
    "argv:S command:s cwd:s env:M timeout:n root:b terminal:o stdin:d encoding:s maxOutput:i detach:b "      \
    "ssh:b "                                                                                                 \
    "agentSocket:s "

struct Exec {
    Call *call;    /* tell the user things through call->progress, and programs through call->result */
    Json *request; /* for the helper: {"op", "argv" or "command", "cwd", "env", "user", "timeoutMs",
                      "terminal"} */
    int64_t started_ms;
    int exit_code; /* -1 if it has none, because it is detached or agentbox failed */
};

/* Another way to run an exec, chosen by a boolean parameter. It fills call->result and exit_code. */
typedef struct ExecMode {
    const char *parameter;
    int (*run)(Box *box, Exec *exec, Error **error);
} ExecMode;

#define EXEC_MODE(id) TABLE_ROW(exec_modes, ExecMode, id)

/* Serves a call that has EXEC_PARAMS, in the twin of the project's folder `inside`. Wakes the box. */
int exec_serve(Box *box, Call *call, const char *inside, Error **error);

/* For the captured form: the call's "stdin", its bound on each stream, and its result (which clears the
 * excerpts). */
int exec_given_input(Call *call, Buf *input, Error **error);
size_t exec_output_limit(const Call *call);
void exec_report_output(Call *call, Excerpt excerpts[2]);

/* The account that commands run as, its home, and the project's place in the box. */
const char *box_user(const Box *box);
const char *box_home(const Box *box);
const char *box_workspace(const Box *box);
/* A new request for the helper's "exec", as the user in the workspace or as root in /; add "argv" or
 * "command". */
Json *exec_request(Box *box, bool root);
/* Runs such a request with its output going to progress, line by line. A status other than 0 is an error that
 * quotes the last lines. timeout_ms is as in Exchange. */
int exec_checked(Box *box, Json *request, int timeout_ms, const Progress *progress, Error **error);
