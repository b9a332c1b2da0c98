/* The host's PATH leads out of the system folders: through profile links, and into the home. The box gets
 * those programs read-only, in the same places, but none of what lies beside them: ~/.cargo holds a token
 * next to bin/, and ~/.local/share holds everything. */
#include "daemon/bwrap/layout.h"

#include "daemon/base/paths.h"
#include "proto/file.h"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <unistd.h>

/* Each bind takes bwrap longer than the one before. */
enum { MAX_SHOWN = 400 };

/* pyenv, rbenv and their kin have both folders. Many a project has one of them. */
#define VERSION_MANAGER "shims/../versions"

/* A folder that has `marker` is an installation, whose programs need `parts`. */
static const struct {
    const char *marker, *parts;
} installations[] = {
    {"pyvenv.cfg", "bin lib lib64 pyvenv.cfg"},
    {"conda-meta", "bin condabin lib libexec include share ssl"},
    {"Cellar", "bin sbin lib include share opt Cellar"},
    {VERSION_MANAGER, "."},
    {"bin/python3", "bin lib include"},
    {"lib/node_modules", "bin lib/node_modules include/node"},
    {"pkg/tool", "bin pkg lib src go.env VERSION"},  /* Go */
    {"lib/modules", "bin lib conf include release"}, /* Java */
    {"lib/rustlib", "bin lib libexec"},
};

static void show_program(Layout *layout, const char *path, unsigned depth);

static bool has(const char *folder, const char *name) {
    AUTO_FREE char *path = strf("%s/%s", folder, name);
    return file_exists(path);
}

/* Shows the installation that a real folder of programs belongs to, if there is one. */
static bool show_installation(Layout *layout, const char *folder, unsigned depth) {
    AUTO_FREE char *prefix = path_parent(folder);
    /* ~/.local is everybody's prefix, and a repository is somebody's project, unless it is pyenv's own. */
    if (layout_is_private(layout, prefix) || streq(path_name(prefix), ".local") ||
        (has(prefix, ".git") && !has(prefix, VERSION_MANAGER) && !has(prefix, "Cellar")))
        return false;
    for (size_t i = 0; i < COUNT(installations); i++) {
        if (!has(prefix, installations[i].marker))
            continue;
        AUTO_FREE char *parts = xstrdup(installations[i].parts);
        for (char *rest = parts, *part; (part = strsep(&rest, " "));) {
            AUTO_FREE char *path = strf("%s/%s", prefix, part);
            layout_show(layout, path);
        }
        /* A virtual environment borrows its interpreter. */
        AUTO_FREE char *python = strf("%s/bin/python", prefix);
        if (depth == 0)
            show_program(layout, python, depth + 1);
        return layout_shows(layout, folder);
    }
    return false;
}

static bool is_program(const struct stat *status) {
    return S_ISREG(status->st_mode) && (status->st_mode & 0111);
}

static void show_program(Layout *layout, const char *path, unsigned depth) {
    struct stat status;
    if (layout->shown.count >= MAX_SHOWN || stat(path, &status) < 0 || !is_program(&status))
        return;
    AUTO_FREE char *real = layout_follow(layout, path);
    if (!real || layout_shows(layout, real))
        return;
    AUTO_FREE char *folder = path_parent(real);
    char *modules = strstr(real, "/node_modules/");
    if (modules)
        modules[strlen("/node_modules")] = '\0';
    if (modules || !show_installation(layout, folder, depth))
        layout_show(layout, real);
}

/* A folder of nothing but programs and links is shown whole; of any other, only the programs. */
static void show_folder(Layout *layout, const char *folder) {
    AUTO_STRV Strv names = {0};
    AUTO_STRV Strv programs = {0};
    AUTO_STRV Strv links = {0};
    dir_list(folder, &names, NULL);
    bool pure = true;
    for (size_t i = 0; i < names.count; i++) {
        struct stat status = {0};
        AUTO_FREE char *path = strf("%s/%s", folder, names.items[i]);
        lstat(path, &status);
        if (S_ISLNK(status.st_mode))
            strv_take(&links, TAKE(path));
        else if (is_program(&status))
            strv_take(&programs, TAKE(path));
        else
            pure = false;
    }
    /* In the box's own home, a read-only ~/.local/bin would keep it from installing anything. */
    if (pure && !path_below(folder, layout->home))
        layout_show(layout, folder);
    for (size_t i = 0; i < programs.count && !layout_shows(layout, folder); i++)
        show_program(layout, programs.items[i], 0);
    for (size_t i = 0; i < links.count; i++)
        show_program(layout, links.items[i], 0);
}

/* Rust's programs are stubs, which look for the toolchains in the home. */
static void show_toolchains(Layout *layout) {
    const char *chosen = getenv("RUSTUP_HOME");
    AUTO_FREE char *folder = chosen ? xstrdup(chosen) : strf("%s/.rustup", paths.home);
    if (!has(folder, "toolchains"))
        return;
    layout_show(layout, folder);
    json_set_str(layout->variables, "RUSTUP_HOME", folder);
}

/* pnpm's programs are scripts, which run packages from its own folder. */
static void show_pnpm_packages(Layout *layout, const char *folder) {
    AUTO_FREE char *home = streq(path_name(folder), "bin") ? path_parent(folder) : xstrdup(folder);
    AUTO_FREE char *global = strf("%s/global", home);
    AUTO_FREE char *store = strf("%s/store", home);
    AUTO_STRV Strv versions = {0};
    if (!str_ends(home, "pnpm") || !file_exists(global))
        return;
    layout_show(layout, global);
    dir_list(store, &versions, NULL);
    for (size_t i = 0; i < versions.count; i++) {
        AUTO_FREE char *links = strf("%s/%s/links", store, versions.items[i]);
        layout_show(layout, links);
    }
}

static bool may_show(const Layout *layout, const char *folder, const char *real) {
    /* A folder in a project may be a link of a box's making. */
    if (layout_is_private(layout, folder) || layout_is_private(layout, real))
        return false;
    /* WSL adds Windows's PATH, where every file looks like a program and none could run. */
    struct statfs system;
    return layout_shows(layout, real) || (statfs(real, &system) == 0 && system.f_type != V9FS_MAGIC);
}

void layout_add_programs(Layout *layout, const char *path) {
    AUTO_FREE char *folders = xstrdup(path);
    for (char *rest = folders, *folder; (folder = strsep(&rest, ":"));) {
        AUTO_FREE char *real =
            *folder == '/' && !strv_has(&layout->path, folder) ? realpath(folder, NULL) : NULL;
        if (!real || !may_show(layout, folder, real))
            continue;
        free(layout_follow(layout, folder));
        if (!layout_shows(layout, real) && !show_installation(layout, real, 0))
            show_folder(layout, real);
        /* Programs of the system are never links into a home; those that an administrator added may be. */
        if (streq(folder, "/usr/local/bin"))
            show_folder(layout, real);
        if (has(real, "rustup"))
            show_toolchains(layout);
        show_pnpm_packages(layout, real);
        strv_add(&layout->path, folder);
    }
}
