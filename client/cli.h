/* The command line: one table of commands, from which parsing, help, completions and the man page follow. */
#pragma once

#include "proto/json.h"

enum { EXIT_USAGE = 2, EXIT_OWN_FAILURE = 125 };

typedef struct Option {
    const char *name; /* without the dashes */
    char letter;
    const char *value; /* how help names its value; NULL for a flag */
    const char *help;
    bool repeats;
} Option;

typedef struct Cli Cli;

typedef struct CliCommand {
    const char *name; /* one word, or two: "daemon stop" */
    const char *alias;
    const char *arguments; /* for help: "[PATH...]" */
    unsigned min_arguments, max_arguments;
    const char *summary; /* one line, without a full stop */
    const char *details; /* optional paragraphs */
    const char *example;
    const Option *options; /* ends with {0}; -C, --box and --help are implied */
    bool reports;          /* takes --json */
    bool runs_command;     /* options end at the first argument, and our own failures exit with 125 */
    bool outlives_project; /* -C may name a project folder that is gone */
    /* Returns the exit status, or -1 with an error, which main() prints. The kind "usage" means bad usage. */
    int (*run)(Cli *cli, Error **error);
} CliCommand;

#define ANY_NUMBER (~0U)
#define CLI_COMMAND(id) TABLE_ROW(cli_rows, CliCommand, id)
#define CLI_OPTIONS(...) ((const Option[]){__VA_ARGS__, {0}})

struct Cli {
    const CliCommand *command;
    Json *options; /* by name: true, a string, or an array of strings if it repeats */
    Strv arguments;
    char *folder; /* absolute; the process has moved there if -C named it */
    bool json;
};

/* New params that name the box: {"project", "box"}. */
Json *cli_params(const Cli *cli);
/* Calls the daemon, starting it if need be, and shows progress on stderr. result may be NULL. */
int cli_call(const char *method, Json *params, Json **result, Error **error);
/* Calls a method and prints its result: as JSON with --json, else through print, which may be NULL. */
int cli_report(const Cli *cli, const char *method, Json *params, void (*print)(Json *result), Error **error);

/* Adds --cwd, -e, --timeout, --root, -c and the arguments to params, as the method "exec" takes them. */
int cli_exec_params(const Cli *cli, Json *params, Error **error);
typedef enum Streams { STREAMS_PLAIN, STREAMS_TERMINAL, STREAMS_INPUT_ONLY } Streams;
/* Calls a method that takes exec's params, joined to our stdin, stdout, stderr, signals and, if asked,
 * terminal. Returns the command's exit status. result may be NULL. */
int cli_exec(const char *method, Json *params, Streams streams, Json **result, Error **error);

/* The sorted commands, ending with NULL. */
const CliCommand **cli_commands(void);
/* A command's own options and the implied ones, ending with {0}; free() it. */
Option *cli_all_options(const CliCommand *command);
void cli_help(const CliCommand *command);
void cli_overview(void);
