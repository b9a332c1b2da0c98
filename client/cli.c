/* The table of commands, and what their implementations share. */
#include "client/cli.h"

#include "client/connection.h"

#include <stdio.h>

TABLE_DECLARE(cli_rows, CliCommand);

static int compare_commands(const void *a, const void *b) {
    return strcmp((*(const CliCommand *const *)a)->name, (*(const CliCommand *const *)b)->name);
}

const CliCommand **cli_commands(void) {
    static const CliCommand **sorted;
    if (sorted)
        return sorted;
    size_t count = 0;
    TABLE_FOREACH (row, cli_rows)
        count++;
    sorted = xalloc((count + 1) * sizeof(void *));
    for (size_t i = 0; i < count; i++)
        sorted[i] = cli_rows_begin[i];
    qsort(sorted, count, sizeof(void *), compare_commands);
    return sorted;
}

Option *cli_all_options(const CliCommand *command) {
    static const Option implied[] = {
        {"json", 0, NULL, "print the result as JSON", false},
        {"directory", 'C', "DIR", "act as if started in DIR", false},
        {"box", 0, "NAME", "another box of the project (the first is \"default\")", false},
        {"help", 'h', NULL, "show this help", false},
    };
    size_t count = 0;
    while (command->options && command->options[count].name)
        count++;
    Option *all = xalloc((count + COUNT(implied) + 1) * sizeof(Option));
    for (size_t i = 0; i < count; i++)
        all[i] = command->options[i];
    for (size_t i = command->reports ? 0 : 1; i < COUNT(implied); i++)
        all[count++] = implied[i];
    return all;
}

Json *cli_params(const Cli *cli) {
    Json *params = JSON_OBJECT("project", cli->folder);
    json_share(params, cli->options, "box");
    return params;
}

int cli_call(const char *method, Json *params, Json **result, Error **error) {
    AUTO_DAEMON Daemon daemon = DAEMON_INIT;
    AUTO_JSON Json *asked = json_object_new_object();
    json_merge(asked, params);
    json_set_bool(asked, "progress", true);
    return daemon_connect(&daemon, true, error) < 0 ? -1 : daemon_call(&daemon, method, asked, result, error);
}

int cli_report(const Cli *cli, const char *method, Json *params, void (*print)(Json *result), Error **error) {
    AUTO_JSON Json *result = NULL;
    if (cli_call(method, params, &result, error) < 0)
        return -1;
    if (cli->json)
        puts(json_pretty(result));
    else if (print)
        print(result);
    return 0;
}
