/* The command `run`. */
#include "client/cli.h"
#include "client/connection.h"

#include <unistd.h>

/* The box of a daemon that died holds the command's work, which only the next daemon can save. */
static void replace_lost_daemon(Error **error) {
    AUTO_DAEMON Daemon daemon = DAEMON_INIT;
    if (!str_after((*error)->message, "the daemon went away") || daemon_connect(&daemon, true, NULL) < 0)
        return;
    error_clear(error);
    error_set(error, "the daemon died. A new one now removes the box, and first saves any changes as a patch "
                     "in $XDG_STATE_HOME/agentbox/patches (~/.local/state/agentbox/patches)");
}

static int run_run(Cli *cli, Error **error) {
    if (json_get(cli->options, "box"))
        return error_kind(error, "usage", "`run` makes a box of its own; for a named one, use `exec`");
    AUTO_JSON Json *params = JSON_OBJECT("project", cli->folder);
    static const char *const shared[] = {"backend", "allow", "write", "discard"};
    for (size_t i = 0; i < COUNT(shared); i++)
        json_share(params, cli->options, shared[i]);
    if (cli_exec_params(cli, params, error) < 0)
        return -1;
    /* `run -- claude` is typed at a terminal, and must find one in the box. */
    bool terminal = json_get(cli->options, "tty") ||
                    (isatty(STDIN_FILENO) && isatty(STDOUT_FILENO) && isatty(STDERR_FILENO));
    int status = cli_exec("run", params, terminal ? STREAMS_TERMINAL : STREAMS_PLAIN, NULL, error);
    if (status < 0)
        replace_lost_daemon(error);
    return status;
}

CLI_COMMAND(run_command) = {
    .name = "run",
    .arguments = "[-- CMD ARG...]",
    .max_arguments = ANY_NUMBER,
    .summary = "Run a command, or a shell, in a throw-away box",
    .details =
        "Needs no config and no Nix. The box gets a copy of the project, without what git ignores, and no\n"
        "network but what --allow names. If the command changes the copy, the changes are saved as a\n"
        "patch outside the project, and its commits as a git bundle.",
    .example = "agentbox run --allow npm -- npm test",
    .options = CLI_OPTIONS({"backend", 0, "bwrap|vm", "bubblewrap (the default), or a Debian VM", false},
                           {"allow", 0, "HOST", "let the box reach this host, or a preset", true},
                           {"write", 0, NULL, "write to the project itself, not to a copy", false},
                           {"discard", 0, NULL, "drop the changes instead of saving a patch", false},
                           {"command", 'c', "TEXT", "run this text in the shell", false},
                           {"cwd", 0, "DIR", "start in this folder of the box", false},
                           {"env", 'e', "NAME=VALUE", "set a variable", true},
                           {"timeout", 0, "SECONDS", "end the command after this long", false},
                           {"root", 0, NULL, "run as root (in a VM only)", false},
                           {"tty", 't', NULL, "give the command a terminal, even if this is none", false}),
    .runs_command = true,
    .run = run_run,
};
