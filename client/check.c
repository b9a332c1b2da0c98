/* The command `check`. */
#include "client/cli.h"

#include "client/display.h"

#include <stdio.h>

static int check_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    AUTO_JSON Json *result = NULL;
    if (cli_call("check", params, &result, error) < 0)
        return -1;
    AUTO_STRV Strv cells = {0};
    JSON_FOREACH (check, json_get(result, "checks"))
        strv_add(&cells, json_flag(check, "ok") ? "ok" : "FAILED", json_str(check, "name"),
                 json_str(check, "detail"));
    if (cli->json)
        puts(json_pretty(result));
    else
        display_table(&cells, 3);
    return json_flag(result, "ok") ? 0 : 1;
}

CLI_COMMAND(check_command) = {
    .name = "check",
    .summary = "Verify the box's SSH, workspace, mounts, Docker and your own checks",
    .details = "Starts the box if need be, and prints a line for each. Exits with 1 if any failed.",
    .example = "agentbox check --json",
    .reports = true,
    .run = check_run,
};
