/* Finds the command, parses its options, runs it and reports its error. */
#include "client/cli.h"
#include "client/display.h"
#include "config.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

/* The option that a word names, and in *attached the value that the word itself carries. */
static const Option *find_option(const Option *options, const char *word, const char **attached) {
    for (const Option *option = options; option->name; option++) {
        const char *rest = word[1] == '-' ? str_after(word + 2, option->name) : NULL;
        if (rest && (!*rest || *rest == '=')) {
            *attached = *rest ? rest + 1 : NULL;
            return option;
        }
        if (word[1] == option->letter) {
            *attached = word[2] ? word + 2 : NULL;
            return option;
        }
    }
    return NULL;
}

/* Consumes the option at **words, and its value. */
static int parse_option(Cli *cli, const Option *options, char ***words, Error **error) {
    const char *word = *(*words)++, *value = NULL;
    const Option *option = find_option(options, word, &value);
    if (!option)
        return error_kind(error, "usage", "unknown option %s", word);
    if (!option->value && value)
        return error_kind(error, "usage", "%s: --%s takes no value", word, option->name);
    if (option->value && !value && !**words)
        return error_kind(error, "usage", "%s needs a value: %s", word, option->value);
    if (option->value && !value)
        value = *(*words)++;

    if (option->repeats)
        json_append(json_ensure_array(cli->options, option->name), json_object_new_string(value));
    else if (value)
        json_set_str(cli->options, option->name, value);
    else
        json_set_bool(cli->options, option->name, true);
    return 0;
}

static bool is_option(const char *word) {
    return word && word[0] == '-' && word[1];
}

static int find_command(Cli *cli, char ***words, Error **error) {
    const char *first = (*words)[0], *second = (*words)[1];
    AUTO_STRV Strv choices = {0};
    for (const CliCommand **command = cli_commands(); *command; command++) {
        const char *rest = str_after((*command)->name, first);
        bool two_words = rest && *rest == ' ';
        if (streq(rest, "") || streq((*command)->alias, first) || (two_words && streq(rest + 1, second))) {
            cli->command = *command;
            *words += two_words ? 2 : 1;
            return 0;
        }
        if (two_words)
            strv_add(&choices, rest + 1);
    }
    if (choices.count && (streq(second, "--help") || streq(second, "-h")))
        return 0;
    AUTO_FREE char *list = strv_join(&choices, ", ");
    return choices.count ? error_kind(error, "usage", "`%s` must be followed by one of: %s", first, list)
                         : error_kind(error, "usage", "unknown command \"%s\"", first);
}

static int parse(Cli *cli, char **words, Error **error) {
    AUTO_FREE Option *leading = cli_all_options(&(CliCommand){.reports = true});
    while (is_option(*words))
        if (parse_option(cli, leading, &words, error) < 0)
            return -1;
    if (streq(*words, "help")) {
        json_set_bool(cli->options, "help", true);
        words++;
    }
    if (*words && find_command(cli, &words, error) < 0)
        return -1;
    if (!cli->command)
        return 0;

    AUTO_FREE Option *options = cli_all_options(cli->command);
    for (bool literal = false; *words;) {
        if (!literal && streq(*words, "--")) {
            literal = true;
            words++;
        } else if (!literal && is_option(*words)) {
            if (parse_option(cli, options, &words, error) < 0)
                return -1;
        } else {
            literal |= cli->command->runs_command;
            strv_add(&cli->arguments, *words++);
        }
    }
    return 0;
}

static int run(Cli *cli, char **words, Error **error) {
    if (parse(cli, words, error) < 0)
        return -1;
    const CliCommand *command = cli->command;
    if (!command || json_flag(cli->options, "help")) {
        command ? cli_help(command) : cli_overview();
        return *words ? 0 : EXIT_USAGE;
    }
    if (cli->arguments.count < command->min_arguments)
        return error_kind(error, "usage", "`%s` needs %s", command->name, command->arguments);
    if (cli->arguments.count > command->max_arguments)
        return error_kind(error, "usage", "unexpected argument \"%s\"",
                          cli->arguments.items[command->max_arguments]);
    const char *folder = json_str(cli->options, "directory");
    bool moved = !folder || chdir(folder) == 0;
    /* The boxes of a project whose folder is gone can still be named by its old path. */
    if (!moved && (errno != ENOENT || *folder != '/' || !command->outlives_project))
        return error_errno(error, "cannot enter %s", folder);
    cli->folder = moved ? getcwd(NULL, 0) : xstrdup(folder);
    if (!cli->folder)
        return error_errno(error, "cannot tell the current folder");
    cli->json = json_flag(cli->options, "json");
    return command->run(cli, error);
}

int main(UNUSED int argc, char **argv) {
    if (streq(argv[1], "--version"))
        return puts("agentbox " VERSION) < 0;
    /* A closed standard descriptor would otherwise be reused for the daemon's socket. */
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0)
            return 1;

    Cli cli = {.options = json_object_new_object()};
    AUTO_ERROR Error *error = NULL;
    int status = run(&cli, argv + 1, &error);
    if (status == 0 && fflush(stdout) != 0)
        status = error_errno(&error, "cannot write the output");
    if (status < 0) {
        bool usage = error && streq(error->kind, "usage");
        AUTO_FREE char *hint = strf(" (see `agentbox %s%s--help`)", cli.command ? cli.command->name : "",
                                    cli.command ? " " : "");
        AUTO_FREE char *message = strf("%s%s", error ? error->message : "failed", usage ? hint : "");
        display_error(message);
        status = cli.command && cli.command->runs_command ? EXIT_OWN_FAILURE : usage ? EXIT_USAGE : 1;
    }
    json_clear(&cli.options);
    strv_clear(&cli.arguments);
    free(cli.folder);
    return status;
}
