/* Completion for bash, zsh and fish. Each shell's script only passes the typed words to `agentbox
 * completions`, so the logic is written once and always matches the installed program.
 *
 * The answer's first line tells what the shell should add by itself: "files", "folders" or "none". Each
 * further line is a candidate, a tab and its description. */
#include "client/cli.h"

#include <stdio.h>

static const char bash_script[] = "_agentbox() {\n"
                                  "    local current=${COMP_WORDS[COMP_CWORD]} kind word\n"
                                  "    COMPREPLY=()\n"
                                  "    {\n"
                                  "        read -r kind\n"
                                  "        while IFS=$'\\t' read -r word _; do COMPREPLY+=(\"$word\"); done\n"
                                  "    } < <(command agentbox completions bash -- "
                                  "\"${COMP_WORDS[@]:1:COMP_CWORD-1}\" \"$current\" 2>/dev/null)\n"
                                  "    case $kind in\n"
                                  "    files) compopt -o default 2>/dev/null ;;\n"
                                  "    folders) compopt -o dirnames 2>/dev/null ;;\n"
                                  "    esac\n"
                                  "    return 0\n"
                                  "}\n"
                                  "complete -F _agentbox agentbox\n";

static const char zsh_script[] =
    "#compdef agentbox\n"
    "_agentbox() {\n"
    "    local -a answer candidates\n"
    "    answer=(${(f)\"$(command agentbox completions zsh -- \"${(@Q)words[2,CURRENT-1]}\" \"$PREFIX\" "
    "2>/dev/null)\"})\n"
    "    case $answer[1] in\n"
    "    files) _files ;;\n"
    "    folders) _files -/ ;;\n"
    "    *)\n"
    "        candidates=(${${answer[2,-1]//:/\\\\:}/$'\\t'/:})\n"
    "        _describe agentbox candidates\n"
    "        ;;\n"
    "    esac\n"
    "}\n"
    "if [[ $funcstack[1] == _agentbox ]]; then _agentbox \"$@\"; else compdef _agentbox agentbox; fi\n";

static const char fish_script[] =
    "function __agentbox_complete\n"
    "    set -l words (commandline -opc)\n"
    "    set -e words[1]\n"
    "    set -l current (commandline -ct)\n"
    "    set -l answer (command agentbox completions fish -- $words \"$current\" 2>/dev/null)\n"
    "    switch \"$answer[1]\"\n"
    "        case files\n"
    "            __fish_complete_path \"$current\"\n"
    "        case folders\n"
    "            __fish_complete_directories \"$current\"\n"
    "        case '*'\n"
    "            string join \\n -- $answer[2..]\n"
    "    end\n"
    "end\n"
    "complete -c agentbox -f -a '(__agentbox_complete)'\n";

/* What the words before the cursor have settled. */
typedef struct Line {
    const CliCommand *command;
    const char *group; /* the first word of a command of two */
    const char *value; /* the kind of value that the last option still wants */
    unsigned arguments;
    bool literal; /* options have ended */
} Line;

static Option *options_of(const Line *line) {
    return cli_all_options(line->command ? line->command : &(CliCommand){.reports = true});
}

static void take_option(Line *line, const char *word) {
    AUTO_FREE Option *options = options_of(line);
    for (const Option *option = options; option->name; option++)
        if (streq(str_after(word, "--"), option->name) || (word[1] == option->letter && !word[2]))
            line->value = option->value;
}

static void take_name(Line *line, const char *word) {
    AUTO_FREE char *name = line->group ? strf("%s %s", line->group, word) : xstrdup(word);
    for (const CliCommand **command = cli_commands(); *command; command++)
        if (streq((*command)->name, name) || streq((*command)->alias, name))
            line->command = *command;
    if (!streq(name, "help"))
        line->group = word;
}

static void take_word(Line *line, const char *word) {
    if (line->value) {
        /* bash passes --name=value as three words. */
        line->value = streq(word, "=") ? line->value : NULL;
    } else if (!line->literal && streq(word, "--")) {
        line->literal = true;
    } else if (!line->literal && word[0] == '-' && word[1]) {
        take_option(line, word);
    } else if (line->command) {
        line->arguments++;
        line->literal |= line->command->runs_command;
    } else {
        take_name(line, word);
    }
}

static void offer(const char *typed, const char *word, const char *description) {
    if (str_after(word, typed))
        printf("%s\t%s\n", word, description);
}

static void offer_names(const Line *line, const char *typed) {
    AUTO_FREE char *group = line->group ? strf("%s ", line->group) : xstrdup("");
    AUTO_STRV Strv seen = {0};
    for (const CliCommand **command = cli_commands(); *command; command++) {
        const char *rest = str_after((*command)->name, group);
        AUTO_FREE char *word = rest ? xstrndup(rest, strcspn(rest, " ")) : NULL;
        if (!word || strv_has(&seen, word))
            continue;
        strv_add(&seen, word);
        AUTO_FREE char *several = strf("The %s commands", word);
        offer(typed, word, streq(word, rest) ? (*command)->summary : several);
    }
}

static void offer_options(const Line *line, const char *typed) {
    AUTO_FREE Option *options = options_of(line);
    for (const Option *option = options; option->name; option++) {
        AUTO_FREE char *word = strf("--%s", option->name);
        offer(typed, word, option->help);
    }
}

/* kind is how help names the value: "DIR", "[PATH...]", "bash|zsh|fish". */
static void answer_value(const char *kind, const char *typed) {
    bool path = strstr(kind, "PATH") || strstr(kind, "FILE") || strstr(kind, "SRC") || strstr(kind, "CMD");
    puts(strstr(kind, "DIR") ? "folders" : path ? "files" : "none");
    AUTO_FREE char *choices = xstrndup(kind, strcspn(kind, " "));
    if (!strchr(choices, '|'))
        return;
    for (char *rest = choices, *choice; (choice = strsep(&rest, "[|]"));)
        if (*choice >= 'a' && *choice <= 'z')
            offer(typed, choice, "");
}

static void answer(char *const *words, size_t count) {
    Line line = {0};
    for (size_t i = 0; i + 1 < count; i++)
        take_word(&line, words[i]);
    const char *typed = words[count - 1];
    bool option = *typed == '-' && !line.literal;
    if (line.value) {
        answer_value(line.value, streq(typed, "=") ? "" : typed);
    } else if (!option && line.command && line.command->arguments &&
               line.arguments < line.command->max_arguments) {
        answer_value(line.command->arguments, typed);
    } else {
        puts("none");
        if (option || line.command)
            offer_options(&line, typed);
        else
            offer_names(&line, typed);
    }
}

static int completions_run(Cli *cli, Error **error) {
    const char *shell = cli->arguments.items[0];
    const char *script = streq(shell, "bash")   ? bash_script
                         : streq(shell, "zsh")  ? zsh_script
                         : streq(shell, "fish") ? fish_script
                                                : NULL;
    if (!script)
        return error_kind(error, "usage", "there are no completions for \"%s\": name bash, zsh or fish",
                          shell);
    if (cli->arguments.count > 1)
        answer(cli->arguments.items + 1, cli->arguments.count - 1);
    else
        fputs(script, stdout);
    return 0;
}

CLI_COMMAND(completions_command) = {
    .name = "completions",
    .arguments = "bash|zsh|fish [-- WORD...]",
    .min_arguments = 1,
    .max_arguments = ANY_NUMBER,
    .summary = "Print the completion script for a shell",
    .details =
        "Packages install these scripts already. With words, it prints what may complete the last one.",
    .example = "source <(agentbox completions bash)",
    .run = completions_run,
};
