/* The command `adopt`. */
#include "client/cli.h"

#include "client/display.h"
#include "proto/text.h"

#include <stdio.h>

static void print_adopted(Json *result) {
    AUTO_STRV Strv boxes = {0};
    json_strv(result, "boxes", &boxes);
    AUTO_FREE char *names = strv_join(&boxes, ", ");
    AUTO_FREE char *line = strf("Adopted from %s: %s", json_str(result, "from"), names);
    AUTO_FREE char *safe = text_safe(line);
    puts(safe);
    if (!json_flag(result, "approved"))
        display_notice("The config here is not one that you approved; read it, then run `agentbox allow`");
}

static int adopt_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    const char *typed = cli->arguments.items[0];
    AUTO_FREE char *from = *typed == '/' ? xstrdup(typed) : strf("%s/%s", cli->folder, typed);
    json_set_str(params, "from", from);
    return cli_report(cli, "adopt", params, print_adopted, error);
}

CLI_COMMAND(adopt_command) = {
    .name = "adopt",
    .arguments = "OLD-PATH",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Take over the boxes of a project that was moved here",
    .details =
        "Boxes belong to a project's path, which `agentbox list` shows. Running ones are stopped first;\n"
        "their disks and snapshots stay. With --box, only that box is taken.",
    .example = "agentbox adopt ~/src/old-name",
    .reports = true,
    .run = adopt_run,
};
