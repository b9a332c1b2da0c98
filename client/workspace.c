/* The commands `diff`, `pull`, `push` and `cp`. */
#include "client/cli.h"

#include "client/connection.h"
#include "client/display.h"
#include "proto/file.h"
#include "proto/text.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_NAMED = 20 };

static const struct {
    const char *key, *reason;
} omissions[] = {
    {"refused", "left out, because a box may not change the host's git or agentbox config"},
    {"ignored", "left out, because the host ignores them (`agentbox cp` copies any file)"},
    {"links", "left out, as symlinks that lead out of the project (`agentbox pull --force PATH` takes one)"},
    {"exposing", "left out, to keep ignored files out of the box (`agentbox pull --force PATH` takes one)"},
};

static Json *params_with_paths(const Cli *cli) {
    Json *params = cli_params(cli);
    json_share(params, cli->options, "force");
    if (cli->arguments.count)
        json_set(params, "paths", json_from_strings((const char *const *)cli->arguments.items));
    return params;
}

static size_t print_changes(Json *result) {
    static const char *const kinds[] = {"added", "modified", "merged", "deleted"};
    size_t count = 0;
    for (size_t i = 0; i < COUNT(kinds); i++)
        JSON_FOREACH (path, json_get(result, kinds[i])) {
            AUTO_FREE char *safe = text_safe(json_str(path, NULL));
            printf("%-9s %s\n", kinds[i], safe);
            count++;
        }
    return count;
}

static void notice_paths(Json *result, const char *key, const char *text) {
    Json *paths = json_get(result, key);
    AUTO_BUF Buf names = {0};
    JSON_FOREACH (path, paths) {
        AUTO_FREE char *safe = text_safe(json_str(path, NULL));
        /* Every sensitive file is named, or one could hide behind many. */
        if (path_index < MAX_NAMED || streq(key, "sensitive"))
            buf_printf(&names, "%s%s", path_index ? ", " : "", safe);
        else if (path_index == MAX_NAMED)
            buf_printf(&names, " and %zu more", json_count(paths) - MAX_NAMED);
    }
    if (names.length)
        display_notice("%s: %s", text, names.data);
}

static int conclude(Json *result, Error **error) {
    fflush(stdout);
    if (json_str(result, "backup"))
        display_notice("the host's earlier versions stay for a week in %s", json_str(result, "backup"));
    for (size_t i = 0; i < COUNT(omissions); i++)
        notice_paths(result, omissions[i].key, omissions[i].reason);
    notice_paths(result, "sensitive", "review these first, because the host may run or follow them unasked");
    return json_str(result, "problem") ? error_set(error, "%s", json_str(result, "problem")) : 0;
}

/* A terminal gets no control characters from the box; anything else gets the exact bytes. */
static int print_patch(int fd, Error **error) {
    AUTO_CLOSE int copy = dup(fd);
    FILE *patch = lseek(fd, 0, SEEK_SET) < 0 ? NULL : fdopen(copy, "r");
    if (!patch)
        return error_errno(error, "cannot read the patch");
    fd_take(&copy);
    bool terminal = isatty(STDOUT_FILENO);
    AUTO_FREE char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, patch)) > 0;) {
        if (!terminal)
            fwrite(line, 1, (size_t)length, stdout);
        /* Git looks for a NUL only at a file's start, and one further on must not hide the rest of its line.
         */
        for (const char *at = line; terminal && at <= line + length; at += strlen(at) + 1) {
            AUTO_FREE char *safe = text_safe_lines(at);
            printf("%s%s", at > line ? "\\x00" : "", safe);
        }
    }
    fclose(patch);
    return fflush(stdout) != 0 || ferror(stdout) ? error_errno(error, "cannot write the patch") : 0;
}

static int diff_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = params_with_paths(cli);
    AUTO_JSON Json *result = NULL;
    bool names = json_flag(cli->options, "name-status");
    json_set_bool(params, "namesOnly", names);
    if (cli->json || names) {
        if (cli_call("diff", params, &result, error) < 0)
            return -1;
        if (cli->json)
            puts(json_pretty(result));
        else
            print_changes(result);
        return conclude(result, error);
    }
    AUTO_DAEMON Daemon daemon = DAEMON_INIT;
    AUTO_CLOSE int patch = memfd_create("patch", MFD_CLOEXEC);
    if (patch < 0)
        return error_errno(error, "cannot make room for the patch");
    json_set_bool(params, "progress", true);
    int status = daemon_connect(&daemon, true, error) < 0
                     ? -1
                     : daemon_request(&daemon, "diff", params, &patch, 1, error);
    while (status == 0)
        status = daemon_fill(&daemon, error) < 0 ? -1 : daemon_response(&daemon, &result, error);
    display_settle();
    if (status < 0)
        return -1;
    return print_patch(patch, error) < 0 ? -1 : conclude(result, error);
}

CLI_COMMAND(diff_command) = {
    .name = "diff",
    .arguments = "[PATH...]",
    .max_arguments = ANY_NUMBER,
    .summary = "Show the box's changes to the project, as a patch",
    .details = "`git apply` takes the patch. Files that git ignores are not in it.",
    .example = "agentbox diff | git apply --stat",
    .options = CLI_OPTIONS({"name-status", 0, NULL, "list the changed files instead", false}),
    .reports = true,
    .run = diff_run,
};

static int carry(Cli *cli, const char *method, Error **error) {
    AUTO_JSON Json *params = params_with_paths(cli);
    AUTO_JSON Json *result = NULL;
    if (cli_call(method, params, &result, error) < 0)
        return -1;
    if (cli->json) {
        puts(json_pretty(result));
        return conclude(result, error);
    }
    size_t count = print_changes(result);
    JSON_FOREACH (ref, json_get(result, "refs")) {
        AUTO_FREE char *safe = text_safe(json_str(ref, NULL));
        printf("%-9s %s\n", "commits", safe);
        count++;
    }
    for (size_t i = 0; i < COUNT(omissions); i++)
        count += json_count(json_get(result, omissions[i].key));
    if (!count && !json_get(result, "problem"))
        puts(streq(method, "pull") ? "Nothing new in the box." : "The box is up to date.");
    return conclude(result, error);
}

static int pull_run(Cli *cli, Error **error) {
    return carry(cli, "pull", error);
}

CLI_COMMAND(pull_command) = {
    .name = "pull",
    .arguments = "[PATH...]",
    .max_arguments = ANY_NUMBER,
    .summary = "Bring the box's edits and commits to the host",
    .details = "Edits are merged into the host's files. Branches and stashes arrive as refs/agentbox/BOX/*;\n"
               "your own branches, index, .git config and .agentbox are never touched. With paths, only\n"
               "those files are pulled.",
    .example = "agentbox pull",
    .options = CLI_OPTIONS({"force", 'f', NULL, "where both sides changed a file, take the box's", false}),
    .reports = true,
    .run = pull_run,
};

static int push_run(Cli *cli, Error **error) {
    return carry(cli, "push", error);
}

CLI_COMMAND(push_command) = {
    .name = "push",
    .arguments = "[PATH...]",
    .max_arguments = ANY_NUMBER,
    .summary = "Bring the host's edits to the box now",
    .details =
        "A live copy does this before each command. `push --force PATH` makes PATH in the box the same\n"
        "as on the host, so `push --force .` discards all of the box's edits. A box with a git source\n"
        "gets a new clone.",
    .example = "agentbox push --force src/main.c",
    .options = CLI_OPTIONS({"force", 'f', NULL, "where both sides changed a file, take the host's", false}),
    .reports = true,
    .run = push_run,
};

static int cp_run(Cli *cli, Error **error) {
    AUTO_JSON Json *params = cli_params(cli);
    json_set_str(params, "source", cli->arguments.items[0]);
    json_set_str(params, "destination", cli->arguments.items[1]);
    json_share(params, cli->options, "root");
    json_share(params, cli->options, "follow");
    return cli_report(cli, "cp", params, NULL, error);
}

CLI_COMMAND(cp_command) = {
    .name = "cp",
    .arguments = "SOURCE DESTINATION",
    .min_arguments = 2,
    .max_arguments = 2,
    .summary = "Copy a file or folder between the host and the box",
    .details =
        "Write the box's side as box:PATH, which is absolute, under ~/, or relative to the box's twin of\n"
        "the current folder. Folders are copied whole, and symlinks as symlinks.",
    .example = "agentbox cp box:dist/app.tar.gz .",
    .options = CLI_OPTIONS({"root", 0, NULL, "read or write as root in the box", false},
                           {"follow", 'L', NULL, "copy what the host's symlinks point to", false}),
    .reports = true,
    .run = cp_run,
};
