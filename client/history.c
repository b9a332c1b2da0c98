/* The command `history`. */
#include "client/cli.h"
#include "client/display.h"

#include <time.h>

static char *start_text(Json *entry) {
    char text[32];
    struct tm local;
    time_t seconds = (time_t)(json_int(entry, "startedMs", 0) / 1000);
    bool known = localtime_r(&seconds, &local) && strftime(text, sizeof(text), "%F %T", &local);
    return xstrdup(known ? text : "-");
}

static char *duration_text(Json *entry) {
    double ms = json_number(entry, "durationMs", -1);
    return ms < 0 ? xstrdup("-") : ms < 1000 ? strf("%.0f ms", ms) : strf("%.1f s", ms / 1000);
}

static char *ending_text(Json *entry) {
    const char *state = json_str(entry, "state"), *job = json_str(entry, "job");
    AUTO_FREE char *how = streq(state, "exited") ? strf("exit %d", (int)json_int(entry, "exitCode", 0))
                                                 : xstrdup(state ? state : "-");
    return job ? strf("%s (job %s)", how, job) : TAKE(how);
}

static void print_history(Json *result) {
    Json *entries = json_get(result, "entries");
    if (!json_count(entries)) {
        display_notice("nothing has run in this box");
        return;
    }
    AUTO_STRV Strv cells = {0};
    strv_add(&cells, "STARTED", "TOOK", "ENDED", "USER", "COMMAND");
    JSON_FOREACH (entry, entries) {
        const char *change = str_after(json_str(entry, "method"), "fs."), *user = json_str(entry, "user");
        strv_take(&cells, start_text(entry));
        strv_take(&cells, duration_text(entry));
        strv_take(&cells, ending_text(entry));
        strv_add(&cells, user ? user : "-");
        strv_take(&cells, change ? strf("(%s) %s", change, json_str(entry, "command"))
                                 : xstrdup(json_str(entry, "command")));
    }
    display_table(&cells, 5);
}

static int history_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    const char *count = json_str(cli->options, "last");
    if (count) {
        char *end;
        long long limit = strtoll(count, &end, 10);
        if (*end || limit < 1)
            return error_kind(error, "usage", "--last %s: give a whole number above 0", count);
        json_set_int(params, "limit", limit);
    } else if (json_flag(cli->options, "all")) {
        json_set_int(params, "limit", INT32_MAX);
    }
    return cli_report(cli, "history", params, print_history, error);
}

CLI_COMMAND(history_command) = {
    .name = "history",
    .summary = "Show what ran in the box, when, and how it ended",
    .details = "It lists commands, and the files that agents' tools wrote or edited, oldest first.\n"
               "What is typed inside a shell or an SSH login is not recorded.",
    .example = "agentbox history --last 10",
    .options = CLI_OPTIONS({"last", 'n', "COUNT", "show the last COUNT entries (default: 50)"},
                           {"all", 'a', NULL, "show all that are kept"}),
    .reports = true,
    .run = history_run,
};
