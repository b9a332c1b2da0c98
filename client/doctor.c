#include "client/cli.h"
#include "client/display.h"

#include <stdio.h>

/* Each line of text is a row, and the first one has the two labels. */
static void add_rows(Strv *cells, const char *status, const char *name, const char *text) {
    AUTO_FREE char *copy = xstrdup(text);
    for (char *rest = copy, *line; (line = strsep(&rest, "\n")); status = name = "")
        strv_add(cells, status, name, line);
}

static void print_checks(Json *checks) {
    AUTO_STRV Strv cells = {0};
    JSON_FOREACH (check, checks) {
        add_rows(&cells, json_str(check, "status"), json_str(check, "name"), json_str(check, "detail"));
        add_rows(&cells, "", "  fix:", json_str(check, "fix"));
    }
    display_table(&cells, 3);
}

static int doctor_run(Cli *cli, Error **error) {
    AUTO_JSON Json *result = NULL;
    if (cli_call("doctor", NULL, &result, error) < 0)
        return -1;
    if (cli->json)
        puts(json_pretty(result));
    else
        print_checks(json_get(result, "checks"));
    return json_object_get_boolean(json_get(result, "ok")) ? 0 : 1;
}

CLI_COMMAND(doctor_command) = {
    .name = "doctor",
    .summary = "Check this host for what agentbox needs, and say how to mend it",
    .details = "A warning limits some boxes or their speed. The exit status is 1 only if a check failed.\n"
               "The daemon does the checking, with the PATH that it was started with.",
    .example = "agentbox doctor",
    .reports = true,
    .run = doctor_run,
};
