/* The commands `ps`, `logs` and `kill`. */
#include "client/cli.h"

#include "client/connection.h"
#include "client/display.h"
#include "proto/file.h"
#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

static char *state_of(Json *job) {
    if (!streq(json_str(job, "state"), "exited"))
        return xstrdup(json_str(job, "state"));
    return json_flag(job, "timedOut") ? xstrdup("timed out")
                                      : strf("exited %lld", (long long)json_int(job, "exitCode", 0));
}

static char *age_of(Json *job) {
    long long seconds = LARGER(time(NULL) - json_int(job, "startedMs", 0) / 1000, 0);
    if (!json_get(job, "startedMs"))
        return xstrdup("-");
    if (seconds < 120)
        return strf("%lld s ago", seconds);
    return seconds < 7200 ? strf("%lld min ago", seconds / 60) : strf("%lld h ago", seconds / 3600);
}

static void print_jobs(Json *result) {
    AUTO_STRV Strv cells = {0};
    strv_add(&cells, "JOB", "STATE", "STARTED", "COMMAND");
    JSON_FOREACH (job, json_get(result, "jobs")) {
        const char *command = json_str(job, "command");
        strv_add(&cells, json_str(job, "job"));
        strv_take(&cells, state_of(job));
        strv_take(&cells, age_of(job));
        strv_add(&cells, command ? command : "");
    }
    display_table(&cells, 4);
}

static int ps_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    return cli_report(cli, "job.list", params, print_jobs, error);
}

CLI_COMMAND(ps_command) = {
    .name = "ps",
    .summary = "List the box's detached jobs",
    .details = "`agentbox exec --detach` starts one. A job is \"lost\" if the box stopped under it.",
    .example = "agentbox ps",
    .reports = true,
    .run = ps_run,
};

static int signal_number(const char *name) {
    char *end;
    long number = strtol(name, &end, 10);
    if (*name && !*end)
        return number > 0 && number < NSIG ? (int)number : 0;
    for (int i = 1; i < NSIG; i++)
        if (sigabbrev_np(i) && strcasecmp(sigabbrev_np(i), name + (strncasecmp(name, "SIG", 3) ? 0 : 3)) == 0)
            return i;
    return 0;
}

static void print_killed(Json *job) {
    AUTO_FREE char *state = state_of(job);
    printf("Job %s: %s\n", json_str(job, "job"), state);
}

static int kill_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    const char *name = json_str(cli->options, "signal");
    if (name && !signal_number(name))
        return error_kind(error, "usage", "there is no signal \"%s\"", name);
    if (name)
        json_set_int(params, "signal", signal_number(name));
    json_set_str(params, "job", cli->arguments.items[0]);
    return cli_report(cli, "job.kill", params, print_killed, error);
}

CLI_COMMAND(kill_command) = {
    .name = "kill",
    .arguments = "JOB",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "End a detached job and all that it started",
    .details = "Sends SIGTERM, then SIGKILL after a second, and returns when the job is gone.",
    .example = "agentbox kill 3",
    .options = CLI_OPTIONS({"signal", 's', "SIGNAL", "only send this signal to its process group", false}),
    .reports = true,
    .run = kill_run,
};

/* The box's log holds its console, which the guest writes. */
static void print_text(Json *params) {
    Json *value = json_get(params, "text");
    AUTO_FREE char *safe = text_safe_lines(value ? json_object_get_string(value) : "");
    display_settle();
    fputs(safe, stdout);
    fflush(stdout);
}

static void on_notification(const char *method, Json *params) {
    if (streq(method, "output"))
        print_text(params);
}

/* Closes the pipe at its end. */
static int copy_output(int *pipe_end, Error **error) {
    static char chunk[64 * KIB];
    ssize_t n = read(*pipe_end, chunk, sizeof(chunk));
    if (n <= 0) {
        fd_close(pipe_end);
        return 0;
    }
    display_settle();
    if (fd_write_all(STDOUT_FILENO, chunk, (size_t)n) == 0)
        return 0;
    if (errno == EPIPE)
        exit(128 + SIGPIPE);
    return error_errno(error, "cannot write the log");
}

/* A job's bytes come through a pipe, unchanged, as those of `exec` do. */
static int show_job(Daemon *daemon, Json *params, Error **error) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(error, "cannot make a pipe");
    AUTO_CLOSE int output = ends[0];
    int status = daemon_request(daemon, "job.logs", params, &ends[1], 1, error);
    close(ends[1]);
    AUTO_JSON Json *result = NULL;
    while (status >= 0 && (!result || output >= 0)) {
        struct pollfd waits[] = {{output, POLLIN, 0}, {result ? -1 : daemon->fd, POLLIN, 0}};
        poll(waits, COUNT(waits), display_tick());
        if (waits[0].revents)
            status = copy_output(&output, error);
        else if (waits[1].revents)
            status = daemon_fill(daemon, error) < 0 ? -1 : daemon_response(daemon, &result, error);
    }
    AUTO_FREE char *dropped = text_size((uint64_t)json_int(result, "droppedBytes", 0));
    if (json_int(result, "droppedBytes", 0))
        display_notice("%s of older output is no longer kept", dropped);
    return status < 0 ? -1 : 0;
}

static int logs_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    json_share(params, cli->options, "follow");
    if (cli->arguments.count)
        json_set_str(params, "job", cli->arguments.items[0]);
    if (cli->json && json_flag(params, "follow"))
        return error_kind(error, "usage", "--json and --follow do not go together");
    if (cli->json)
        return cli_report(cli, cli->arguments.count ? "job.logs" : "logs", params, NULL, error);

    AUTO_DAEMON Daemon daemon = DAEMON_INIT;
    json_set_bool(params, "progress", true);
    if (daemon_connect(&daemon, true, error) < 0)
        return -1;
    if (cli->arguments.count)
        return show_job(&daemon, params, error);
    AUTO_JSON Json *result = NULL;
    daemon.on_notification = on_notification;
    if (daemon_call(&daemon, "logs", params, &result, error) < 0)
        return -1;
    print_text(result);
    return 0;
}

CLI_COMMAND(logs_command) = {
    .name = "logs",
    .arguments = "[JOB]",
    .max_arguments = 1,
    .summary = "Show a job's output, or the box's build, hooks and console",
    .example = "agentbox logs 3 -f",
    .options = CLI_OPTIONS({"follow", 'f', NULL, "keep showing new output; for a job, until it ends", false}),
    .reports = true,
    .run = logs_run,
};
