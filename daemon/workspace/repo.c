/* Reading the host's repositories, and noticing when they change. */
#include "daemon/workspace/repo.h"

#include "daemon/base/paths.h"
#include "daemon/mounts/trail.h"
#include "proto/file.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <strings.h>
#include <sys/inotify.h>
#include <unistd.h>

typedef struct RepoWatch {
    List node;
    int watch;
    Repo *repo;
    char name[]; /* of the one entry that matters in the folder, or "" */
} RepoWatch;

/* All that the box learns of the host's git config. */
static const char *const shared_keys[] = {
    "user.name",
    "user.email",
    "init.defaultbranch",
    "core.autocrlf",
    "core.eol",
    "core.filemode",
    "core.sparsecheckout",
    "core.sparsecheckoutcone",
    "index.sparse",
    "extensions.partialclone",
    "remote.*.url",
    "remote.*.pushurl",
    "remote.*.fetch",
    "remote.*.promisor",
    "remote.*.partialclonefilter",
    "branch.*.remote",
    "branch.*.merge",
    "submodule.*.url",
    "submodule.*.active",
    "submodule.active",
};

static char *resolve(const char *folder, const char *path) {
    return path_resolve(folder, paths.home, path);
}

/* The real folder that a one-line file names after `label`. */
static char *read_pointer(const char *folder, const char *name, const char *label) {
    AUTO_FREE char *path = tree_join(folder, name);
    AUTO_FREE char *named = git_pointer(path, label);
    AUTO_FREE char *target = named ? path_resolve(folder, NULL, named) : NULL;
    return target ? realpath(target, NULL) : NULL;
}

static char *git_dir_of(const char *folder) {
    AUTO_FREE char *path = tree_join(folder, ".git");
    AUTO_FREE char *head = tree_join(path, "HEAD");
    return file_exists(head) ? realpath(path, NULL) : read_pointer(folder, ".git", "gitdir: ");
}

/* Only a .git counts, which no box can make. Git's own search would also take a folder that a box has filled
 * with HEAD, objects and a config. Returns the top of the checkout. */
static char *find_checkout(const char *folder, bool upwards, char **git_dir) {
    for (AUTO_FREE char *top = xstrdup(folder);;) {
        if ((*git_dir = git_dir_of(top)))
            return TAKE(top);
        if (!upwards || streq(top, "/"))
            return NULL;
        AUTO_FREE char *below = top;
        top = path_parent(below);
    }
}

/* path within the project, or NULL. */
static char *in_project(const Workspace *workspace, const char *path) {
    AUTO_FREE char *real = path_real(path);
    return xstrdup(path_below(real, workspace->setup.folder));
}

/* Each link on the way to it too, or a box could put a file of its own in the link's place. */
static void guard(const Workspace *workspace, Repo *repo, const char *path) {
    AUTO_TRAIL Trail trail = {0};
    AUTO_FREE char *real = path_real(path);
    /* An empty setting names the project's folder. */
    if (path_below(workspace->setup.folder, real))
        return;
    strv_add(&repo->guarded, real);
    if (trail_follow(path, &trail, NULL) == 0 && trail.links.count && !trail.type)
        strv_add(&repo->guarded, trail.end);
    strv_add_array(&repo->guarded, (const char *const *)trail.links.items);
}

static void take_setting(Workspace *workspace, Repo *repo, const char *file, const char *key,
                         const char *value, char **excludes) {
    if (streq(key, "core.excludesfile")) {
        free(*excludes);
        *excludes = resolve(repo->folder, value);
    } else if (streq(key, "core.hookspath")) {
        free(repo->hooks);
        repo->hooks = resolve(repo->top ? repo->top : repo->folder, value);
    } else if (fnmatch("include*.path", key, 0) == 0) {
        AUTO_FREE char *folder = path_parent(file);
        AUTO_FREE char *included = resolve(folder, value);
        guard(workspace, repo, included);
    }
    repo->sha256 |= streq(key, "extensions.objectformat") && streq(value, "sha256");
    repo->partial |= streq(key, "extensions.partialclone") || fnmatch("remote.*.promisor", key, 0) == 0;
    if (streq(key, "core.sparsecheckout"))
        repo->sparse = streq(value, "true") && !*repo->prefix;
    /* A part of a checkout has a history of its own in the box, which fits no remote. */
    for (size_t i = 0; i < (*repo->prefix ? 6 : COUNT(shared_keys)); i++) {
        AUTO_FREE char *clean = fnmatch(shared_keys[i], key, 0) == 0 ? git_without_secrets(value) : NULL;
        if (clean && !strstr(key, "://"))
            strv_take(&repo->config, strf("%s\n%s", key, clean));
    }
}

static int read_config(Workspace *workspace, Repo *repo, char **excludes, Error **error) {
    AUTO_BUF Buf text = {0};
    const Git git = {.folder = repo->top ? repo->top : "/", .output = &text};
    if (git_run(&git, ARGV("config", "--list", "--show-origin", "-z"), error) < 0)
        return -1;
    AUTO_FREE char *file = NULL;
    const char *origin = NULL;
    for (char *at = text.data, *next; at && at < text.data + text.length; at = next) {
        char *key = at + strlen(at) + 1, *value = key;
        next = key + strlen(key) + 1;
        strsep(&value, "\n");
        /* The rest came from our own command line. */
        if (!str_after(at, "file:"))
            continue;
        if (!streq(at, origin)) {
            origin = at;
            free(file);
            file = resolve(git.folder, str_after(at, "file:"));
            guard(workspace, repo, file);
        }
        take_setting(workspace, repo, file, key, value ? value : "true", excludes);
    }
    return 0;
}

/* Appends the rules of a file that applies to the folder `top`, as they apply to the repository's folder. */
static void add_rules(const Repo *repo, const char *top, const char *file, Buf *rules) {
    AUTO_BUF Buf text = {0};
    Ignore ignore = {0};
    file_read(file, MIB, &text, NULL);
    ignore_add(&ignore, text.data);
    ignore_rebase(&ignore, path_below(repo->folder, top), rules);
    ignore_clear(&ignore);
}

static bool add_watch(Workspace *workspace, Repo *repo, const char *path, uint32_t events, const char *name) {
    int added = workspace->events < 0 ? -1 : inotify_add_watch(workspace->events, path, events | IN_MASK_ADD);
    if (added < 0) {
        repo->unwatched |= file_exists(path);
        return false;
    }
    RepoWatch *item = xalloc(sizeof(RepoWatch) + strlen(name) + 1);
    item->watch = added;
    item->repo = repo;
    memcpy(item->name, name, strlen(name));
    list_append(&workspace->watches, &item->node);
    return true;
}

/* A file that may not exist yet, nor its folder. */
static void watch_file(Workspace *workspace, Repo *repo, const char *path) {
    AUTO_FREE char *parent = path_parent(path);
    if (file_exists(path))
        add_watch(workspace, repo, path, IN_MODIFY | IN_ATTRIB | IN_MOVE_SELF, "");
    else if (file_exists(parent))
        add_watch(workspace, repo, parent, IN_CREATE | IN_MOVED_TO, path_name(path));
    else if (!streq(parent, path))
        watch_file(workspace, repo, parent);
}

static void watch(Workspace *workspace, Repo *repo, const char *folder, const char *name, int depth) {
    AUTO_FREE char *path = tree_join(folder, name);
    if (!add_watch(workspace, repo, path, SCAN_EVENTS, ""))
        return;
    AUTO_STRV Strv names = {0};
    if (depth)
        dir_list(path, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *inner = strf("%s/%s/", path, names.items[i]);
        if (file_exists(inner))
            watch(workspace, repo, path, names.items[i], depth - 1);
    }
}

static void read_rules(Workspace *workspace, Repo *repo, const char *excludes) {
    AUTO_BUF Buf rules = {0};
    AUTO_BUF Buf hidden = {0};
    add_rules(repo, repo->top ? repo->top : repo->folder, excludes, &rules);
    if (repo->top) {
        AUTO_FREE char *local = tree_join(repo->common, "info/exclude");
        add_rules(repo, repo->top, local, &rules);
        for (const char *rest = repo->prefix; *rest; rest += strcspn(rest, "/"), rest += *rest == '/') {
            AUTO_FREE char *above = strf("%s/%.*s", repo->top, (int)(rest - repo->prefix), repo->prefix);
            AUTO_FREE char *file = tree_join(above, ".gitignore");
            add_rules(repo, streq(repo->top, "/") ? above + 1 : above, file, &rules);
            watch_file(workspace, repo, file);
        }
        const char *folders[] = {repo->git_dir, repo->common};
        for (size_t i = 0; i < COUNT(folders); i++) {
            const char *inside = path_below(folders[i], repo->folder);
            if (inside && *inside && !tree_path_protected(inside)) {
                ignore_quote(inside, &hidden);
                guard(workspace, repo, folders[i]);
            }
        }
    }
    /* Changing these rules would bring ignored files into the box. */
    guard(workspace, repo, excludes);
    watch_file(workspace, repo, excludes);
    AUTO_FREE char *global = tree_join(paths.home, ".gitconfig");
    watch_file(workspace, repo, global);
    repo->hidden = xstrdup(buf_text(&hidden));
    repo->rules = strf("%s%s", buf_text(&rules), repo->hidden);
}

static int read_pins(Repo *repo, Error **error) {
    AUTO_BUF Buf text = {0};
    const Git git = {.folder = repo->top, .output = &text};
    const char *inside = *repo->prefix ? repo->prefix : ".";
    if (git_run(&git,
                ARGV("--literal-pathspecs", "ls-files", "-z", "--cached", "--ignored", "--exclude-standard",
                     "--", inside),
                error) < 0)
        return -1;
    for (const char *at = buf_text(&text); *at; at += strlen(at) + 1) {
        const char *path = *repo->prefix ? path_below(at, repo->prefix) : at;
        if (path)
            strv_take(&repo->pins, tree_join(repo->key.path, path));
    }
    return 0;
}

static void unload(Workspace *workspace, Repo *repo) {
    AUTO_STAGE Stage unused = {0};
    stage_take_early(repo, &unused);
    LIST_FOREACH (node, &workspace->watches) {
        if (CONTAINER(node, RepoWatch, node)->repo != repo)
            continue;
        list_remove(node);
        free(CONTAINER(node, RepoWatch, node));
    }
    char *texts[] = {repo->folder, repo->top,   repo->git_dir, repo->common,
                     repo->prefix, repo->rules, repo->hidden,  repo->hooks};
    for (size_t i = 0; i < COUNT(texts); i++)
        free(texts[i]);
    strv_clear(&repo->config);
    strv_clear(&repo->pins);
    strv_clear(&repo->guarded);
    *repo = (Repo){.key = repo->key, .failures = repo->failures};
}

static void load(Workspace *workspace, Repo *repo) {
    repo->folder = tree_join(workspace->setup.folder, repo->key.path);
    repo->top = find_checkout(repo->folder, !*repo->key.path, &repo->git_dir);
    repo->prefix = xstrdup(repo->top ? path_below(repo->folder, repo->top) : "");
    /* A checkout that ignores the whole project, as one of a home folder may, has no say in it. */
    if (*repo->prefix &&
        git_run(&(Git){.folder = repo->top}, ARGV("check-ignore", "-q", "--", repo->prefix), NULL) == 0) {
        free(TAKE(repo->top));
        free(TAKE(repo->git_dir));
    }
    if (repo->top) {
        repo->common = read_pointer(repo->git_dir, "commondir", "");
        repo->common = repo->common ? repo->common : xstrdup(repo->git_dir);
        static const char *const deep[] = {"refs/heads", "refs/tags", "refs/remotes", "reftable", "info"};
        watch(workspace, repo, repo->git_dir, "", 0);
        watch(workspace, repo, repo->git_dir, "reftable", 0);
        watch(workspace, repo, repo->common, "", 0);
        watch(workspace, repo, repo->common, "refs", 0);
        for (size_t i = 0; i < COUNT(deep); i++)
            watch(workspace, repo, repo->common, deep[i], 16);
    }
    const char *config_home = getenv("XDG_CONFIG_HOME");
    AUTO_FREE char *excludes = config_home && *config_home ? tree_join(config_home, "git/ignore")
                                                           : tree_join(paths.home, ".config/git/ignore");
    AUTO_ERROR Error *error = NULL;
    repo->usable = read_config(workspace, repo, &excludes, &error) == 0 && repo->top;
    if (workspace->fills && !*repo->key.path)
        stage_begin_early(workspace, repo);
    repo->usable = repo->usable && read_pins(repo, &error) == 0;
    if (repo->top && error)
        workspace_notice(workspace, "the box gets the files of %s without its repository: %s", repo->folder,
                         error->message);
    read_rules(workspace, repo, excludes);
    repo->unsent = repo->usable && !workspace->setup.without_git;
    workspace->repos_stirred |= repo->unsent || repo->unwatched;
}

static void pin(Workspace *workspace, const Repo *repo) {
    for (size_t i = 0; workspace->scanner && i < repo->pins.count; i++)
        scanner_pin(workspace->scanner, repo->pins.items[i]);
}

void repos_pin(Workspace *workspace) {
    for (const Repo *repo = NULL; (repo = map_next(&workspace->repos, repo));)
        pin(workspace, repo);
}

static void reload(Workspace *workspace, Repo *repo) {
    AUTO_FREE char *rules = TAKE(repo->rules);
    AUTO_FREE char *pins = strv_join(&repo->pins, "//");
    unload(workspace, repo);
    load(workspace, repo);
    AUTO_FREE char *new_pins = strv_join(&repo->pins, "//");
    if (streq(rules, repo->rules) && streq(pins, new_pins))
        return;
    /* The helper was given the root's rules when it started. */
    workspace->spent |= !*repo->key.path && !streq(rules, repo->rules);
    scanner_unpin_all(workspace->scanner);
    repos_pin(workspace);
}

Repo *repo_visit(Workspace *workspace, const char *folder) {
    Repo *repo = map_ensure(&workspace->repos, folder, sizeof(Repo));
    if (!repo->folder) {
        load(workspace, repo);
        pin(workspace, repo);
        return repo;
    }
    AUTO_FREE char *git_dir = git_dir_of(repo->folder);
    if (git_dir && !streq(git_dir, repo->git_dir))
        reload(workspace, repo);
    return repo;
}

void repos_take_event(Workspace *workspace, int watched, const char *name) {
    if (str_ends(name, ".lock") || streq(name, "FETCH_HEAD") || streq(name, "COMMIT_EDITMSG"))
        return;
    LIST_FOREACH (node, &workspace->watches) {
        const RepoWatch *item = CONTAINER(node, RepoWatch, node);
        item->repo->stale |= item->watch == watched && (!*item->name || streq(item->name, name));
    }
    for (Repo *repo = NULL; watched < 0 && (repo = map_next(&workspace->repos, repo));)
        repo->stale = true;
}

void repos_reload(Workspace *workspace) {
    for (Repo *repo = NULL; (repo = map_next(&workspace->repos, repo));) {
        /* The way to a nested one may have become a symlink, and then it leads to no part of the project. */
        AUTO_CLOSE int folder =
            repo->stale || repo->unwatched ? tree_folder(&workspace->tree, repo->key.path, O_PATH) : -2;
        if (folder == -1)
            repo->usable = repo->unsent = false;
        else if (repo->stale || (repo->unwatched && workspace->scanned))
            reload(workspace, repo);
    }
}

void repos_clear(Workspace *workspace) {
    for (Repo *repo = NULL; (repo = map_next(&workspace->repos, repo));)
        unload(workspace, repo);
    map_clear(&workspace->repos);
}

bool repos_guard(const Workspace *workspace, const char *given) {
    AUTO_FREE char *path = path_resolve(workspace->setup.folder, NULL, given);
    for (const Repo *repo = NULL; (repo = map_next(&workspace->repos, repo));)
        for (size_t i = 0; i < repo->guarded.count; i++) {
            /* Also a folder on the way to it, which could be made a symlink. */
            const char *guarded = repo->guarded.items[i];
            size_t shared = SMALLER(strlen(path), strlen(guarded));
            if (strncasecmp(path, guarded, shared) == 0 && strchr("/", path[shared]) &&
                strchr("/", guarded[shared]))
                return true;
        }
    return false;
}

void repos_hooks(const Workspace *workspace, Strv *hooks) {
    for (const Repo *repo = NULL; (repo = map_next(&workspace->repos, repo));) {
        AUTO_FREE char *folder =
            repo->hooks || !repo->common ? xstrdup(repo->hooks) : tree_join(repo->common, "hooks");
        AUTO_STRV Strv names = {0};
        if (!folder)
            continue;
        dir_list(folder, &names, NULL);
        strv_add(&names, "");
        for (size_t i = 0; i < names.count; i++) {
            AUTO_FREE char *path = tree_join(folder, names.items[i]);
            char *inside = in_project(workspace, path);
            if (inside)
                strv_take(hooks, inside);
        }
    }
}

void repo_format(const Repo *repo, Buf *config) {
    buf_printf(config,
               "[core]\n\trepositoryformatversion = %d\n\tbare = false\n\tlogallrefupdates = true\n%s",
               repo->sha256 || repo->partial, repo->sha256 ? "[extensions]\n\tobjectformat = sha256\n" : "");
}
