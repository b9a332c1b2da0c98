/* The commands `snapshot ...`, `fork` and `gc`. */
#include "client/cli.h"
#include "client/display.h"
#include "proto/text.h"

#include <stdio.h>

static int call_with_name(Cli *cli, const char *method, void (*print)(Json *result), Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    json_set_str(params, "name", cli->arguments.items[0]);
    json_share(params, cli->options, "snapshot");
    json_share(params, cli->options, "force");
    return cli_report(cli, method, params, print, error);
}

static void say_saved(Json *result) {
    display_notice("saved %s (%s)", json_str(result, "name"),
                   json_flag(result, "memory") ? "disk and memory" : "disk");
}

static int save_run(Cli *cli, Error **error) {
    return call_with_name(cli, "snapshot.save", say_saved, error);
}

CLI_COMMAND(save_command) = {
    .name = "snapshot save",
    .arguments = "NAME",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Save the box's disk and, for a running VM, its memory",
    .example = "agentbox snapshot save before-upgrade",
    .reports = true,
    .run = save_run,
};

static void say_restored(Json *result) {
    const char *replaced = json_str(result, "replaced");
    display_notice("restored %s%s%s", json_str(result, "name"),
                   replaced ? "; the state that it replaced is the snapshot " : "", replaced ? replaced : "");
}

static int restore_run(Cli *cli, Error **error) {
    return call_with_name(cli, "snapshot.restore", say_restored, error);
}

CLI_COMMAND(restore_command) = {
    .name = "snapshot restore",
    .arguments = "NAME",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Put the box back as it was",
    .details = "The state that this replaces is kept as a snapshot named before-restore-N. The last ten of "
               "those stay.",
    .options = CLI_OPTIONS({"force", 'f', NULL, "do not keep the present state: for a damaged or full disk"}),
    .example = "agentbox snapshot restore before-upgrade",
    .reports = true,
    .run = restore_run,
};

static int remove_run(Cli *cli, Error **error) {
    return call_with_name(cli, "snapshot.rm", NULL, error);
}

CLI_COMMAND(remove_command) = {
    .name = "snapshot rm",
    .arguments = "NAME",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Remove a snapshot",
    .example = "agentbox snapshot rm before-upgrade",
    .reports = true,
    .run = remove_run,
};

static void print_list(Json *result) {
    AUTO_STRV Strv cells = {0};
    strv_add(&cells, "SNAPSHOT", "CREATED", "HOLDS");
    Json *snapshots = json_get(result, "snapshots");
    JSON_FOREACH (snapshot, snapshots) {
        const char *created = json_str(snapshot, "created");
        strv_add(&cells, json_str(snapshot, "name"), created ? created : "-",
                 !created                        ? "(unreadable)"
                 : json_flag(snapshot, "memory") ? "disk and memory"
                                                 : "disk");
    }
    display_table(&cells, 3);
}

static int list_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    return cli_report(cli, "snapshot.list", params, print_list, error);
}

CLI_COMMAND(list_command) = {
    .name = "snapshot list",
    .summary = "List the box's snapshots, oldest first",
    .example = "agentbox snapshot list",
    .reports = true,
    .run = list_run,
};

static void say_forked(Json *status) {
    display_notice("box %s is running; use it with `agentbox --box %s ...`", json_str(status, "name"),
                   json_str(status, "name"));
}

static int fork_run(Cli *cli, Error **error) {
    return call_with_name(cli, "fork", say_forked, error);
}

CLI_COMMAND(fork_command) = {
    .name = "fork",
    .arguments = "NEWBOX",
    .min_arguments = 1,
    .max_arguments = 1,
    .summary = "Make and start a copy of the box, running programs included",
    .example = "agentbox fork try-b && agentbox --box try-b exec -- make test",
    .options = CLI_OPTIONS({"snapshot", 's', "NAME", "copy this snapshot, not the box as it is now"}),
    .reports = true,
    .run = fork_run,
};

static void print_gc(Json *result) {
    AUTO_FREE char *freed = text_size((uint64_t)json_int(result, "freedBytes", 0));
    printf("Freed %s.\n", freed);
    Json *orphans = json_get(result, "orphans");
    AUTO_STRV Strv cells = {0};
    JSON_FOREACH (orphan, orphans)
        strv_add(&cells, "", json_str(orphan, "name"), json_str(orphan, "project"));
    if (cells.count)
        puts("\nThese boxes' project folders are gone. In a moved project, `agentbox adopt OLD-PATH` takes "
             "them over;\n"
             "`agentbox -C OLD-PATH --box NAME destroy --force` removes one.");
    display_table(&cells, 3);
}

static int gc_run(Cli *cli, Error **error) {
    return cli_report(cli, "gc", NULL, print_gc, error);
}

CLI_COMMAND(gc_command) = {
    .name = "gc",
    .summary = "Free the images, templates and Nix roots that no box uses",
    .example = "agentbox gc",
    .reports = true,
    .run = gc_run,
};
