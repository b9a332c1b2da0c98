/* The commands `exec` and `shell`. */
#include "client/cli.h"

#include <math.h>
#include <stdio.h>
#include <unistd.h>

static int add_variables(const Cli *cli, Json *params, Error **error) {
    Json *given = json_get(cli->options, "env");
    JSON_FOREACH (item, given) {
        const char *text = json_str(item, NULL), *equals = strchr(text, '=');
        AUTO_FREE char *name = xstrndup(text, strcspn(text, "="));
        const char *value = equals ? equals + 1 : getenv(name);
        if (!*name || !value)
            return error_kind(error, "usage", "-e %s: give NAME=VALUE, or the name of a variable that is set",
                              text);
        json_set_str(json_ensure_object(params, "env"), name, value);
    }
    return 0;
}

int cli_exec_params(const Cli *cli, Json *params, Error **error) {
    static const char *const as_given[] = {"cwd", "root", "command"};
    for (size_t i = 0; i < COUNT(as_given); i++)
        json_share(params, cli->options, as_given[i]);
    if (cli->arguments.count)
        json_set(params, "argv", json_from_strings((const char *const *)cli->arguments.items));
    const char *timeout = json_str(cli->options, "timeout");
    if (timeout) {
        char *end;
        double seconds = strtod(timeout, &end);
        if (*end || !(seconds > 0 && isfinite(seconds)))
            return error_kind(error, "usage", "--timeout %s: give a number of seconds above 0", timeout);
        json_set(params, "timeout", json_object_new_double(seconds));
    }
    return add_variables(cli, params, error);
}

static void print_job(Json *result) {
    puts(json_object_get_string(json_get(result, "job")));
}

static int exec_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    bool terminal = json_flag(cli->options, "tty"), detach = json_flag(cli->options, "detach");
    if (!cli->arguments.count && !json_get(cli->options, "command"))
        return error_kind(error, "usage",
                          "give a command: `agentbox exec -- CMD ARG...` or `agentbox exec -c TEXT`");
    if (terminal && (detach || cli->json))
        return error_kind(error, "usage", "-t cannot go with --detach or --json");
    if (cli_exec_params(cli, params, error) < 0)
        return -1;
    json_share(params, cli->options, "detach");
    json_share(params, cli->options, "ssh");
    if (json_flag(cli->options, "forward-agent")) {
        if (!json_flag(cli->options, "ssh") || !getenv("SSH_AUTH_SOCK"))
            return error_kind(error, "usage", "-A needs --ssh, and a running ssh-agent in SSH_AUTH_SOCK");
        json_set_str(params, "agentSocket", getenv("SSH_AUTH_SOCK"));
    }
    if (detach)
        return cli_report(cli, "exec", params, print_job, error);
    if (!cli->json)
        return cli_exec("exec", params, terminal ? STREAMS_TERMINAL : STREAMS_PLAIN, NULL, error);
    AUTO_JSON Json *result = NULL;
    int status = cli_exec("exec", params, STREAMS_INPUT_ONLY, &result, error);
    if (result)
        puts(json_pretty(result));
    return status;
}

CLI_COMMAND(exec_command) = {
    .name = "exec",
    .arguments = "-- CMD [ARG...]",
    .max_arguments = ANY_NUMBER,
    .summary = "Run a command in the box, in the twin of the current folder",
    .details =
        "The box is started or woken if need be. The exit status is the command's: 128+N after signal N,\n"
        "124 after a time-out, 126 or 127 if it cannot be run, and 125 if agentbox itself fails.\n"
        "With --json, the first and last 32 KiB of each stream come in the result.",
    .example = "agentbox exec --timeout 600 -- make test",
    .options = CLI_OPTIONS({"command", 'c', "TEXT", "run TEXT through the user's shell"},
                           {"cwd", 0, "DIR", "run in DIR, a path in the box"},
                           {"env", 'e', "NAME=VALUE", "set a variable; NAME alone passes yours on", true},
                           {"timeout", 0, "SECONDS", "then end the command and all that it started"},
                           {"tty", 't', NULL, "give the command a terminal"},
                           {"root", 0, NULL, "run as root"},
                           {"detach", 'd', NULL, "start it as a job, and print the job's name"},
                           {"ssh", 0, NULL, "run it through a real SSH login"},
                           {"forward-agent", 'A', NULL,
                            "with --ssh: lend your ssh-agent to this one command"}),
    .reports = true,
    .runs_command = true,
    .run = exec_run,
};

static int shell_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    if (cli_exec_params(cli, params, error) < 0)
        return -1;
    return cli_exec("exec", params, isatty(STDIN_FILENO) ? STREAMS_TERMINAL : STREAMS_PLAIN, NULL, error);
}

CLI_COMMAND(shell_command) = {
    .name = "shell",
    .summary = "Open a login shell in the box",
    .example = "agentbox shell",
    .options = CLI_OPTIONS({"cwd", 0, "DIR", "start in DIR, a path in the box"},
                           {"env", 'e', "NAME=VALUE", "set a variable; NAME alone passes yours on", true},
                           {"root", 0, NULL, "log in as root"}),
    .runs_command = true,
    .run = shell_run,
};
