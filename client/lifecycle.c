/* The commands that start, stop and describe boxes. */
#include "client/cli.h"
#include "client/connection.h"
#include "client/display.h"
#include "proto/text.h"

#include <poll.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static void say_state(Json *status) {
    AUTO_FREE char *port = strf(", SSH on 127.0.0.1:%d", (int)json_int(status, "sshPort", 0));
    bool reachable = json_get(status, "sshPort") && streq(json_str(status, "state"), "running");
    display_notice("box %s is %s%s", json_str(status, "name"), json_str(status, "state"),
                   reachable ? port : "");
}

/* For commands whose method has their own name. */
static int change_state(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    json_share(params, cli->options, "force");
    if (json_flag(cli->options, "yes"))
        json_set_bool(params, "approve", true);
    return cli_report(cli, cli->command->name, params,
                      streq(cli->command->name, "destroy") ? NULL : say_state, error);
}

CLI_COMMAND(up_command) = {
    .name = "up",
    .alias = "start",
    .summary = "Build the box if its config changed, start it, and return when it is ready",
    .details = "If you interrupt this command the box goes on starting; `agentbox stop` ends that.",
    .example = "agentbox up",
    .options = CLI_OPTIONS({"yes", 'y', NULL, "approve the config as it is now, like `agentbox allow`"}),
    .reports = true,
    .run = change_state,
};

CLI_COMMAND(stop_command) = {
    .name = "stop",
    .alias = "down",
    .summary = "Shut the box down; its disk stays",
    .details = "A box that has not shut down after a minute is switched off.",
    .example = "agentbox stop",
    .options = CLI_OPTIONS({"force", 'f', NULL,
                            "switch it off at once; what it has not yet written is lost"}),
    .outlives_project = true,
    .reports = true,
    .run = change_state,
};

CLI_COMMAND(restart_command) = {
    .name = "restart",
    .summary = "Shut the box down and boot it again, with the config that it has",
    .example = "agentbox restart",
    .reports = true,
    .run = change_state,
};

CLI_COMMAND(suspend_command) = {
    .name = "suspend",
    .summary = "Save the box's memory to disk and free it; the next use wakes the box",
    .example = "agentbox suspend",
    .reports = true,
    .run = change_state,
};

CLI_COMMAND(destroy_command) = {
    .name = "destroy",
    .summary = "Remove the box with its disk and snapshots",
    .details = "It refuses while the box holds edits, commits or stashes that exist nowhere else.",
    .example = "agentbox destroy --box experiment",
    .options = CLI_OPTIONS({"force", 'f', NULL, "remove it whatever it holds"}),
    .outlives_project = true,
    .reports = true,
    .run = change_state,
};

static char *describe(const char *key, Json *value) {
    if (!value)
        return xstrdup("-");
    if (str_ends(key, "Bytes"))
        return text_size((uint64_t)json_int(value, NULL, 0));
    return xstrdup(json_str(value, NULL) ? json_str(value, NULL) : json_text(value));
}

/* Whatever the daemon's services report, one item a row. */
static void print_status(Json *status) {
    AUTO_STRV Strv cells = {0};
    json_object_object_foreach (status, key, value) {
        if (json_object_is_type(value, json_type_array)) {
            JSON_FOREACH (item, value) {
                strv_add(&cells, item_index ? "" : key);
                strv_take(&cells, describe(key, json_get(item, "text") ? json_get(item, "text") : item));
            }
        } else if (value && !streq(key, "failure")) {
            strv_add(&cells, key);
            strv_take(&cells, describe(key, value));
        }
    }
    display_table(&cells, 2);
    AUTO_FREE char *failure = text_safe_lines(json_str(status, "failure"));
    if (*failure)
        printf("\n%s\n", failure);
}

static int status_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    return cli_report(cli, "status", params, print_status, error);
}

CLI_COMMAND(status_command) = {
    .name = "status",
    .summary = "Describe the box",
    .example = "agentbox status --json",
    .outlives_project = true,
    .reports = true,
    .run = status_run,
};

static void print_list(Json *result) {
    static const char *const keys[] = {"name",      "state",   "backend", "memoryBytes",
                                       "diskBytes", "sshPort", "project"};
    AUTO_STRV Strv cells = {0};
    strv_add(&cells, "BOX", "STATE", "BACKEND", "MEMORY", "DISK", "SSH", "PROJECT");
    Json *boxes = json_get(result, "boxes");
    JSON_FOREACH (box, boxes)
        for (size_t i = 0; i < COUNT(keys); i++) {
            AUTO_FREE char *text = describe(keys[i], json_get(box, keys[i]));
            bool partial = streq(keys[i], "diskBytes") && json_flag(box, "diskPartial");
            strv_take(&cells, strf("%s%s", partial ? "over " : "", text));
        }
    display_table(&cells, COUNT(keys));
}

static int list_run(Cli *cli, Error **error) {
    return cli_report(cli, "list", NULL, print_list, error);
}

CLI_COMMAND(list_command) = {
    .name = "list",
    .alias = "ls",
    .summary = "List the boxes of all projects, with their memory and disk use",
    .example = "agentbox list",
    .reports = true,
    .run = list_run,
};

static void print_text(Json *result) {
    fputs(json_str(result, "text"), stdout);
}

static int ssh_config_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    return cli_report(cli, "ssh.config", params, print_text, error);
}

CLI_COMMAND(ssh_config_command) = {
    .name = "ssh-config",
    .summary = "Print a Host block for OpenSSH, and so for editors",
    .example = "agentbox ssh-config >> ~/.ssh/config",
    .reports = true,
    .run = ssh_config_run,
};

static int daemon_stop_run(UNUSED Cli *cli, Error **error) {
    AUTO_DAEMON Daemon daemon = DAEMON_INIT;
    AUTO_ERROR Error *cause = NULL;
    AUTO_JSON Json *info = NULL;
    if (daemon_connect(&daemon, false, &cause) < 0)
        return streq(cause->kind, "absent") ? 0 : error_move(error, &cause);
    if (daemon_call(&daemon, "daemon.stop", NULL, &info, error) < 0)
        return -1;
    AUTO_CLOSE int process = (int)syscall(SYS_pidfd_open, (pid_t)json_int(info, "pid", 0), 0);
    if (process >= 0 && poll(&(struct pollfd){.fd = process, .events = POLLIN}, 1, 120000) == 0)
        return error_set(error, "the daemon (pid %d) is still finishing its work",
                         (int)json_int(info, "pid", 0));
    return 0;
}

CLI_COMMAND(daemon_stop_command) = {
    .name = "daemon stop",
    .summary = "End the daemon; boxes keep running, and the next command adopts them",
    .example = "agentbox daemon stop",
    .run = daemon_stop_run,
};

static int daemon_status_run(Cli *cli, Error **error) {
    return cli_report(cli, "daemon.info", NULL, print_status, error);
}

CLI_COMMAND(daemon_status_command) = {
    .name = "daemon status",
    .summary = "Show the daemon's pid, version and folders, starting it if need be",
    .example = "agentbox daemon status",
    .reports = true,
    .run = daemon_status_run,
};
