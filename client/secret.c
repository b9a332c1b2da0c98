/* The command `secret`. A value is only ever read from stdin, so that no process list shows it. */
#include "client/cli.h"

#include "client/display.h"
#include "proto/file.h"

#include <stdio.h>
#include <unistd.h>

static int read_value(Buf *value, Error **error) {
    if (!isatty(STDIN_FILENO))
        return fd_read_all(STDIN_FILENO, 64 * KIB, value, error) < 0
                   ? error_prefix(error, "cannot read the value")
                   : 0;
    const char *typed = getpass("Value (hidden): ");
    buf_printf(value, "%s", typed ? typed : "");
    return 0;
}

static int set_run(Cli *cli, Error **error) {
    if (!json_get(cli->options, "host"))
        return error_kind(error, "usage", "say with --host which host may get the value");
    AUTO_BUF Buf value = {0};
    if (read_value(&value, error) < 0)
        return -1;
    AUTO_JSON Json *params = cli_params(cli);
    json_set_str(params, "name", cli->arguments.items[0]);
    json_set(params, "hosts", json_object_get(json_get(cli->options, "host")));
    json_set(params, "value", json_object_new_string_len(buf_text(&value), (int)value.length));
    int status = cli_report(cli, "secret.set", params, NULL, error);
    if (status == 0 && !cli->json)
        printf("In the box, $%s now stands for the secret.\n", cli->arguments.items[0]);
    return status;
}

CLI_COMMAND(set_command) = {
    .name = "secret set",
    .arguments = "NAME",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Give the box the use of a secret, but not its value",
    .details =
        "Reads the value from stdin. In the box, $NAME holds a placeholder, which becomes the value in\n"
        "the headers of HTTPS requests to the named hosts. Those hosts are allowed too.",
    .example = "gh auth token | agentbox secret set GH_TOKEN --host api.github.com --host github.com",
    .options = CLI_OPTIONS({"host", 0, "HOST[:PORT]", "a host that gets the value", true}),
    .reports = true,
    .run = set_run,
};

static void print_secrets(Json *result) {
    AUTO_STRV Strv cells = {0};
    strv_add(&cells, "NAME", "HOSTS", "FROM");
    JSON_FOREACH (secret, json_get(result, "secrets")) {
        AUTO_STRV Strv hosts = {0};
        json_strv(secret, "hosts", &hosts);
        strv_add(&cells, json_str(secret, "name"));
        strv_take(&cells, strv_join(&hosts, " "));
        const char *variable = json_str(secret, "env");
        strv_take(&cells,
                  variable ? strf("$%s", variable) : xstrdup(json_str(secret, "file") ?: "secret set"));
    }
    display_table(&cells, 3);
}

static int list_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    return cli_report(cli, "secret.list", params, print_secrets, error);
}

CLI_COMMAND(list_command) = {
    .name = "secret list",
    .summary = "Show the box's secrets, without their values",
    .example = "agentbox secret list",
    .reports = true,
    .run = list_run,
};

static int remove_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    json_set_str(params, "name", cli->arguments.items[0]);
    return cli_report(cli, "secret.remove", params, NULL, error);
}

CLI_COMMAND(remove_command) = {
    .name = "secret rm",
    .arguments = "NAME",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Take a secret away from the box",
    .example = "agentbox secret rm GH_TOKEN",
    .reports = true,
    .run = remove_run,
};
