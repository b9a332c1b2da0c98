/* The manual page and docs/commands.md: one text, from the table of commands, in either markup. */
#include "client/cli.h"
#include "config.h"

#include <ctype.h>
#include <stdio.h>

typedef struct Term {
    const char *name, *meaning;
} Term;

/* In all prose, `backticks` mark what is typed. */
typedef struct Markup {
    const char *head, *foot;
    const char *section, *command, *first_paragraph, *paragraph; /* each goes before its text */
    const char *code_begin, *code_end;
    const char *table; /* after the name of its first column; NULL where tables have no heading */
    const char *row_begin, *row_middle, *row_end;
    bool capitals; /* for the titles of sections */
    void (*prose)(const char *text, bool in_table);
    void (*code)(const char *text);
} Markup;

static const char introduction[] =
    "`agentbox` gives each project a sandbox, a box, in which coding agents work without reaching the rest\n"
    "of the machine. Run it anywhere inside a project. Progress and notices go to stderr.";

static const Term statuses[] = {
    {"0", "success"},
    {"1", "failure"},
    {"2", "bad usage"},
    {"124", "a command in a box timed out"},
    {"125", "agentbox itself failed, or was used wrongly, where the status is otherwise a command's own"},
    {"126, 127", "the command cannot be run, or was not found"},
    {"128+N", "signal N ended the command"},
    {0},
};

static const Term variables[] = {
    {"AGENTBOX_SOCKET", "the daemon's socket, in place of `$XDG_RUNTIME_DIR/agentbox/agentboxd.sock`"},
    {"AGENTBOX_LIBVIRT_URI", "read by the daemon: a libvirt connection to use in place of its own choice"},
    {"AGENTBOX_VIRTIOFSD", "read by the daemon: the virtiofsd that serves mounts"},
    {"NO_COLOR", "turns colour off"},
    {0},
};

static const Term files[] = {
    {".agentbox/flake.nix", "the project's config"},
    {"$XDG_STATE_HOME/agentbox", "boxes, their disks and snapshots (default: `~/.local/state/agentbox`)"},
    {"$XDG_CACHE_HOME/agentbox", "images; safe to remove at any time (default: `~/.cache/agentbox`)"},
    {0},
};

static void roff_escape(const char *text, bool prose) {
    bool bold = false;
    for (const char *at = text; *at; at++) {
        if (*at == '.' && (at == text || at[-1] == '\n'))
            fputs("\\&", stdout);
        if (*at == '`' && prose)
            fputs((bold = !bold) ? "\\fB" : "\\fR", stdout);
        else if (*at == '\n' && at[1] == '\n' && prose)
            fputs("\n.PP", stdout);
        else if (strchr("\\-'`~^", *at)) /* left as they are, these print as look-alikes */
            printf("\\%s", *at == '\\'   ? "e"
                           : *at == '-'  ? "-"
                           : *at == '\'' ? "(aq"
                           : *at == '`'  ? "(ga"
                           : *at == '~'  ? "(ti"
                                         : "(ha");
        else
            putchar(*at);
    }
}

static void roff_prose(const char *text, UNUSED bool in_table) {
    roff_escape(text, true);
}

static void roff_code(const char *text) {
    roff_escape(text, false);
}

static void markdown_prose(const char *text, bool in_table) {
    bool typed = false;
    for (; *text; text++) {
        typed ^= *text == '`';
        if ((in_table && *text == '|') || (!typed && strchr("*<\\", *text)))
            putchar('\\');
        putchar(*text);
    }
}

static void markdown_code(const char *text) {
    fputs(text, stdout);
}

static const Markup roff = {
    .head = ".TH AGENTBOX 1 \"\" \"agentbox " VERSION "\" \"User Commands\"\n.nh\n.ad l\n"
            ".SH NAME\nagentbox \\- per-project sandboxes for coding agents\n.SH SYNOPSIS\n",
    .foot = ".SH SEE ALSO\n.BR agentboxd (1)\n",
    .section = ".SH ",
    .command = ".SS ",
    .first_paragraph = "",
    .paragraph = ".PP\n",
    .code_begin = ".PP\n.RS 4\n.EX\n",
    .code_end = "\n.EE\n.RE\n",
    .row_begin = ".TP\n",
    .row_middle = "\n",
    .row_end = "\n",
    .capitals = true,
    .prose = roff_prose,
    .code = roff_code,
};

static const Markup markdown = {
    .head = "# Commands\n\n<!-- Written by scripts/update-docs from the client's table of commands. -->\n",
    .foot = "",
    .section = "\n## ",
    .command = "\n### ",
    .first_paragraph = "\n",
    .paragraph = "\n",
    .code_begin = "\n```sh\n",
    .code_end = "\n```\n",
    .table = " | Meaning |\n|---|---|\n",
    .row_begin = "| ",
    .row_middle = " | ",
    .row_end = " |\n",
    .prose = markdown_prose,
    .code = markdown_code,
};

static void put_line(const Markup *markup, const char *before, const char *text) {
    fputs(before, stdout);
    markup->prose(text, false);
    putchar('\n');
}

static void put_section(const Markup *markup, const char *title) {
    AUTO_FREE char *shown = xstrdup(title);
    for (char *at = shown; *at && markup->capitals; at++)
        *at = (char)toupper((unsigned char)*at);
    put_line(markup, markup->section, shown);
}

static void put_code(const Markup *markup, const char *text) {
    fputs(markup->code_begin, stdout);
    markup->code(text);
    fputs(markup->code_end, stdout);
}

static void put_row(const Markup *markup, const char *column, bool first, Term term) {
    AUTO_FREE char *name = strf("`%s`", term.name);
    if (first && markup->table)
        printf("\n| %s%s", column, markup->table);
    fputs(markup->row_begin, stdout);
    markup->prose(name, true);
    fputs(markup->row_middle, stdout);
    markup->prose(term.meaning, true);
    fputs(markup->row_end, stdout);
}

static void put_terms(const Markup *markup, const char *title, const char *column, const Term *terms) {
    put_section(markup, title);
    for (const Term *term = terms; term->name; term++)
        put_row(markup, column, term == terms, *term);
}

/* Leaves out the last `common` options. */
static void put_options(const Markup *markup, const CliCommand *command, size_t common) {
    AUTO_FREE Option *options = cli_all_options(command);
    for (const Option *option = options; option[common].name; option++) {
        AUTO_FREE char *letter = option->letter ? strf("-%c, ", option->letter) : xstrdup("");
        AUTO_FREE char *name = strf("%s--%s%s%s", letter, option->name, option->value ? " " : "",
                                    option->value ? option->value : "");
        AUTO_FREE char *meaning = strf("%s%s", option->help, option->repeats ? " (may be repeated)" : "");
        put_row(markup, "Option", option == options, (Term){name, meaning});
    }
}

static void put_command(const Markup *markup, const CliCommand *command, size_t common) {
    AUTO_FREE char *summary = strf("%s.", command->summary);
    AUTO_FREE char *usage = strf("`agentbox %s [OPTION...]%s%s`", command->name,
                                 command->arguments ? " " : "", command->arguments ? command->arguments : "");
    AUTO_FREE char *alias = command->alias ? strf("Also: `agentbox %s`", command->alias) : NULL;
    put_line(markup, markup->command, command->name);
    put_line(markup, markup->first_paragraph, usage);
    put_line(markup, markup->paragraph, summary);
    if (alias)
        put_line(markup, markup->paragraph, alias);
    if (command->details)
        put_line(markup, markup->paragraph, command->details);
    put_options(markup, command, common);
    put_code(markup, command->example);
}

static int manual_run(Cli *cli, UNUSED Error **error) {
    const Markup *markup = json_flag(cli->options, "markdown") ? &markdown : &roff;
    const CliCommand bare = {0};
    AUTO_FREE Option *implied = cli_all_options(&bare);
    size_t common = 0;
    while (implied[common].name)
        common++;

    fputs(markup->head, stdout);
    put_line(markup, markup->first_paragraph, "`agentbox [-C DIR] [--box NAME] COMMAND [OPTION...]`");
    put_section(markup, "Description");
    put_line(markup, markup->first_paragraph, introduction);
    for (const CliCommand **command = cli_commands(); *command; command++)
        put_row(markup, "Command", command == cli_commands(), (Term){(*command)->name, (*command)->summary});
    put_section(markup, "Options of every command");
    put_options(markup, &bare, 0);
    put_section(markup, "Commands");
    for (const CliCommand **command = cli_commands(); *command; command++)
        put_command(markup, *command, common);
    put_terms(markup, "Exit status", "Status", statuses);
    put_terms(markup, "Environment", "Variable", variables);
    put_terms(markup, "Files", "Path", files);
    fputs(markup->foot, stdout);
    return 0;
}

CLI_COMMAND(manual_command) = {
    .name = "manual",
    .summary = "Print the manual page, with every command and option",
    .example = "agentbox manual | man -l -",
    .options = CLI_OPTIONS({"markdown", 0, NULL, "print it as Markdown"}),
    .run = manual_run,
};
