/* The commands `skill install` and `skill show`. */
#include "integrations/skill.h"
#include "client/cli.h"
#include "client/display.h"
#include "proto/file.h"

#include <stdio.h>
#include <strings.h>

typedef struct Agent {
    const char *name, *alias;
    const char *folder;   /* below the home; its skills are in skills/ */
    const char *variable; /* replaces the folder's first part */
    bool always;          /* also if the folder is absent */
} Agent;

/* ~/.agents is Codex's place, and most other agents look there too. */
static const Agent agents[] = {
    {"claudecode", "claude", ".claude", "CLAUDE_CONFIG_DIR", true},
    {"codex", "agents", ".agents", NULL, true},
    {"cursor", NULL, ".cursor", NULL, false},
    {"opencode", NULL, ".config/opencode", "XDG_CONFIG_HOME", false},
    {"gemini", NULL, ".gemini", NULL, false},
    {"auggie", "augment", ".augment", NULL, false},
    {"crush", NULL, ".config/crush", "XDG_CONFIG_HOME", false},
    {"copilot", NULL, ".copilot", NULL, false},
};

static char *agent_folder(const Agent *agent, const char *home) {
    const char *moved = agent->variable ? getenv(agent->variable) : NULL;
    if (moved && *moved == '/')
        return strf("%s%s", moved, agent->folder + strcspn(agent->folder, "/"));
    return strf("%s/%s", home, agent->folder);
}

static int choose(const char *name, bool *chosen, Error **error) {
    AUTO_STRV Strv names = {0};
    name = strcasecmp(name, "claude-code") == 0 ? "claudecode" : name;
    for (size_t i = 0; i < COUNT(agents); i++) {
        if (strcasecmp(name, agents[i].name) == 0 ||
            (agents[i].alias && strcasecmp(name, agents[i].alias) == 0)) {
            chosen[i] = true;
            return 0;
        }
        strv_add(&names, agents[i].name);
    }
    AUTO_FREE char *list = strv_join(&names, ", ");
    return error_kind(error, "usage", "unknown agent \"%s\"; choose from %s", name, list);
}

/* A copy that differs may hold the user's own edits. */
static int keep_old(const char *path, Error **error) {
    for (unsigned number = 1;; number++) {
        AUTO_FREE char *kept = strf("%s.old-%u", path, number);
        if (file_exists(kept))
            continue;
        if (rename(path, kept) < 0)
            return error_errno(error, "cannot replace %s", path);
        display_notice("the earlier version is kept as %s", kept);
        return 0;
    }
}

static int install(const char *path, Error **error) {
    AUTO_BUF Buf present = {0};
    if (file_read(path, MIB, &present, NULL) == 0 && streq(buf_text(&present), SKILL_TEXT))
        return 0;
    AUTO_FREE char *folder = path_parent(path);
    if (dir_make(folder, 0755, error) < 0 || (file_exists(path) && keep_old(path, error) < 0))
        return -1;
    return file_write(path, SKILL_TEXT, strlen(SKILL_TEXT), 0644, error);
}

static int install_run(Cli *cli, Error **error) {
    const char *home = getenv("HOME");
    Json *named = json_get(cli->options, "agent");
    bool chosen[COUNT(agents)] = {false};
    JSON_FOREACH (name, named)
        if (choose(json_str(name, NULL), chosen, error) < 0)
            return -1;
    if (!home || *home != '/')
        return error_set(error, "HOME is not set to an absolute path");
    AUTO_JSON Json *result = json_object_new_object();
    for (size_t i = 0; i < COUNT(agents); i++) {
        AUTO_FREE char *folder = agent_folder(&agents[i], home);
        AUTO_FREE char *path = strf("%s/skills/agentbox/SKILL.md", folder);
        if (named ? !chosen[i] : !agents[i].always && !file_exists(folder))
            continue;
        if (install(path, error) < 0)
            return -1;
        json_append(json_ensure_array(result, "installed"),
                    JSON_OBJECT("agent", agents[i].name, "path", path));
        if (!cli->json)
            puts(path);
    }
    if (cli->json)
        puts(json_pretty(result));
    return 0;
}

CLI_COMMAND(install_command) = {
    .name = "skill install",
    .summary = "Teach your coding agents to use agentbox",
    .details = "Writes the skill to ~/.claude and ~/.agents, and for each other agent whose folder exists.\n"
               "The agents are claudecode, codex, cursor, opencode, gemini, auggie, crush and copilot.",
    .example = "agentbox skill install --agent claudecode",
    .options = CLI_OPTIONS({"agent", 0, "NAME", "install it for this agent only", true}),
    .reports = true,
    .run = install_run,
};

static int show_run(UNUSED Cli *cli, UNUSED Error **error) {
    fputs(SKILL_TEXT, stdout);
    return 0;
}

CLI_COMMAND(show_command) = {
    .name = "skill show",
    .summary = "Print the skill, to read it or to put it elsewhere",
    .example = "agentbox skill show > SKILL.md",
    .run = show_run,
};
