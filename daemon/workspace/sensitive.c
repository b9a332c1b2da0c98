/* Files that act on the host without being asked: on entering the folder, opening it in an editor,
 * committing, or starting an agent. */
#include "daemon/workspace/workspace.h"

/* A file or folder of such a name, at any depth. A HEAD can make a folder pass for a repository, with its
 * config. */
static const char names[] =
    "/.envrc/.direnv/.mise.toml/mise.toml/.mise/.autoenv/flake.nix/shell.nix/devenv.nix"
    "/.husky/.githooks/.pre-commit-config.yaml/lefthook.yml/.lefthook.yml/.gitattributes/.gitmodules"
    "/.lfsconfig/HEAD/.hg"
    "/.vscode/.idea/.zed/.helix/.devcontainer/.devcontainer.json/.exrc/.vimrc/.nvim.lua/.nvimrc"
    "/.dir-locals.el/.gdbinit/.lldbinit"
    "/.claude/CLAUDE.md/CLAUDE.local.md/AGENTS.md/GEMINI.md/.mcp.json/.codex/.cursor/.cursorrules/.gemini"
    "/.opencode/opencode.json/.crush.json/crush.json/.augment/.agents/.windsurf/copilot-instructions.md"
    "/.npmrc/.yarnrc/.yarnrc.yml/.pnpmfile.cjs/.cargo/";

bool path_is_sensitive(const char *path) {
    for (const char *at = path; *at; at += *at == '/') {
        size_t length = strcspn(at, "/");
        AUTO_FREE char *part = strf("/%.*s/", (int)length, at);
        if (strcasestr(names, part))
            return true;
        at += length;
    }
    return str_ends(path, ".code-workspace");
}

bool link_leaves_tree(const char *path, const char *target) {
    size_t depth = 0;
    for (const char *at = path; (at = strchr(at, '/')); at++)
        depth++;
    for (const char *rest; (rest = str_after(target, "../")) && depth; depth--)
        target = rest;
    /* A later ".." may come after another symlink, and then leads anywhere. */
    return *target == '/' || streq(target, "..") || str_after(target, "../") || strstr(target, "/../") ||
           str_ends(target, "/..") || tree_path_protected(target);
}
