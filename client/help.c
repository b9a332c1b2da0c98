#include "client/cli.h"
#include "client/display.h"

#include <stdio.h>

void cli_help(const CliCommand *command) {
    printf("Usage: agentbox %s [OPTION...]%s%s\n\n%s.\n", command->name, command->arguments ? " " : "",
           command->arguments ? command->arguments : "", command->summary);
    if (command->alias)
        printf("Also: agentbox %s\n", command->alias);
    if (command->details)
        printf("\n%s\n", command->details);
    AUTO_FREE Option *options = cli_all_options(command);
    AUTO_STRV Strv cells = {0};
    for (const Option *option = options; option->name; option++) {
        AUTO_FREE char *letter = option->letter ? strf("-%c,", option->letter) : xstrdup("   ");
        strv_take(&cells, strf("  %s --%s %s", letter, option->name, option->value ? option->value : ""));
        strv_add(&cells, option->help);
    }
    puts("\nOptions:");
    display_table(&cells, 2);
    printf("\nExample:\n  %s\n", command->example);
}

void cli_overview(void) {
    puts("agentbox: a sandbox for each project, for AI coding agents.\n\n"
         "Usage: agentbox [-C DIR] [--box NAME] COMMAND [OPTION...]\n\nCommands:");
    AUTO_STRV Strv cells = {0};
    for (const CliCommand **command = cli_commands(); *command; command++) {
        strv_take(&cells, strf("  %s", (*command)->name));
        strv_add(&cells, (*command)->summary);
    }
    display_table(&cells, 2);
    puts("\nTo begin:\n  agentbox init && agentbox up && agentbox exec -- uname -a\n\n"
         "`agentbox COMMAND --help` describes a command; `agentbox --version` prints the version.");
}
