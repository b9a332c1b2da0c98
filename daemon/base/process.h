/* Child processes, from a task or a worker. */
#pragma once

#include "daemon/base/task.h"

#include <sys/types.h>

#define ARGV(...) ((const char *const[]){__VA_ARGS__, NULL})

typedef struct Command {
    const char *const *argv; /* argv[0] is looked up on PATH */
    const char *const *env;  /* changes to ours: "NAME=value" sets, "NAME" removes */
    const char *cwd;

    /* For process_spawn(): fds[i] becomes the child's descriptor i. 0 to 2 are /dev/null where missing or -1.
     */
    const int *fds;
    size_t fd_count;
    bool outlives_daemon;

    /* For command_run(). */
    const Buf *input;
    Buf *output;         /* gets stdout; without it, stdout is treated like stderr */
    size_t output_limit; /* 0: 256 MiB */
    void (*on_line)(void *context, const char *line); /* each line of stderr, as it comes */
    void *context;
    Buf *errors;    /* gets the end of stderr */
    int timeout_ms; /* 0: none */
} Command;

typedef struct Process {
    pid_t pid;
    int fd; /* a pidfd, so that no other process is ever signalled in its place */
} Process;

/* Starts it in a session of its own. Unless it outlives the daemon, it gets SIGTERM when the calling thread
 * ends. */
int process_spawn(const Command *command, Process *process, Error **error);
/* Reaps it and returns its exit status, or 128 + signal. -1 on a time-out or cancellation, with it still
 * running. */
int process_wait(Process *process, int timeout_ms);
/* Ends its process group, politely at first, and reaps it. Does nothing if it has been reaped. */
void process_end(Process *process);

/* Runs it to its end and returns its exit status, or -1 if it could not run, timed out or was cancelled. */
int command_run(const Command *command, Error **error);
/* The same, but a status other than 0 is an error that quotes the end of stderr. */
int command_check(const Command *command, Error **error);
