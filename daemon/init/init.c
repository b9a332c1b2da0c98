/* The method "init": writes a first config from what the project holds, and approves it. */
#include "daemon/base/paths.h"
#include "daemon/build/approval.h"
#include "daemon/build/build.h"
#include "daemon/build/nix.h"
#include "daemon/init/template.h"
#include "daemon/rpc/rpc.h"
#include "daemon/workspace/git.h"
#include "proto/file.h"

#include <ctype.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_HOSTNAME = 63 };

typedef struct Init {
    const char *folder;
    char *project, *path, *reason, *text;
    Plan plan;
} Init;

static void init_clear(Init *init) {
    free(init->project);
    free(init->path);
    free(init->reason);
    free(init->text);
    free(init->plan.hostname);
    free(init->plan.git_url);
    free(init->plan.git_ref);
    strv_clear(&init->plan.agents);
    needs_clear(&init->plan.needs);
}

/* Sets *chosen to the word that the parameter spells, in any letter case, or to NULL if it is absent. */
static int choose(Json *params, const char *name, const char *const *words, const char **chosen,
                  Error **error) {
    const char *given = json_str(params, name);
    AUTO_STRV Strv list = {0};
    for (*chosen = NULL; *words; words++) {
        if (given && strcasecmp(given, *words) == 0)
            *chosen = *words;
        strv_add(&list, *words);
    }
    AUTO_FREE char *known = strv_join(&list, ", ");
    return given && !*chosen
               ? error_kind(error, "usage", "the %s \"%s\" is not one of: %s", name, given, known)
               : 0;
}

/* A tool answers to its option's name, its command and its package. */
static int add_agent(Plan *plan, Json *table, const char *given, Error **error) {
    AUTO_STRV Strv names = {0};
    json_object_object_foreach (table, name, agent) {
        const char *spellings[] = {name, json_str(agent, "command"), json_str(agent, "nixpkgs")};
        for (size_t i = 0; i < COUNT(spellings); i++) {
            if (!spellings[i] || strcasecmp(given, spellings[i]) != 0)
                continue;
            if (!strv_has(&plan->agents, name))
                strv_add(&plan->agents, name);
            return 0;
        }
        strv_add(&names, name);
    }
    AUTO_FREE char *known = strv_join(&names, ", ");
    return error_kind(error, "usage", "the agent \"%s\" is not one of: %s", given, known);
}

static int read_params(Init *init, Json *params, Error **error) {
    static const char *const backends[] = {"vm", "bwrap", NULL}, *const guests[] = {"nixos", "debian", NULL},
                             *const sources[] = {"copy", "git", "mount", NULL};
    Plan *plan = &init->plan;
    const char *backend = NULL;
    if (choose(params, "backend", backends, &backend, error) < 0 ||
        choose(params, "guest", guests, &plan->guest, error) < 0 ||
        choose(params, "source", sources, &plan->source, error) < 0)
        return -1;
    if (streq(backend, "bwrap") && plan->guest)
        return error_kind(error, "usage", "a bwrap box runs on the host's own system, so it takes no guest");
    plan->guest = streq(backend, "bwrap") ? "host" : plan->guest;
    plan->source = plan->source ? plan->source : "copy";

    AUTO_FREE char *path = strf("%s/nix/agents.json", paths.data);
    AUTO_JSON Json *table = json_load(path, error);
    JSON_FOREACH (agent, json_get(params, "agents"))
        if (!table || add_agent(plan, table, json_str(agent, NULL), error) < 0)
            return -1;
    return table ? 0 : -1;
}

static char *make_hostname(const char *project) {
    AUTO_BUF Buf name = {0};
    for (const char *c = path_name(project); *c && name.length < MAX_HOSTNAME - strlen("-vm"); c++) {
        if (isascii(*c) && isalnum(*c))
            buf_printf(&name, "%c", tolower(*c));
        else if (name.length && !str_ends(name.data, "-"))
            buf_printf(&name, "-");
    }
    return strf("%s%svm", name.length ? name.data : "dev", str_ends(buf_text(&name), "-") ? "" : "-");
}

static int inspect_work(void *argument, Error **error) {
    Init *init = argument;
    init->project = realpath(init->folder, NULL);
    if (!init->project)
        return error_errno(error, "cannot use the folder %s", init->folder);
    AUTO_FREE char *home = realpath(paths.home, NULL);
    if (home && path_below(home, init->project))
        return error_set(error,
                         "%s holds your whole home folder, keys included; run `agentbox init` in a project",
                         init->project);
    init->path = strf("%s/" CONFIG_FLAKE, init->project);
    if (config_present(init->project))
        return error_kind(error, "exists", "%s has a config already, %s; edit that", init->project,
                          file_exists(init->path) ? CONFIG_FLAKE : "flake.nix");
    init->plan.hostname = make_hostname(init->project);
    return needs_detect(init->project, &init->plan.needs, error);
}

/* The first line that git prints, or NULL. */
static char *ask_git(const char *project, const char *const *arguments) {
    AUTO_FREE char *line = git_line(&(Git){.folder = project}, arguments, NULL);
    return line && *line ? TAKE(line) : NULL;
}

static int find_remote(Init *init, const Progress *progress, Error **error) {
    const char *project = init->project;
    AUTO_FREE char *branch = ask_git(project, ARGV("symbolic-ref", "--quiet", "--short", "HEAD"));
    AUTO_FREE char *remote_key = strf("branch.%s.remote", branch ? branch : "HEAD");
    AUTO_FREE char *merge_key = strf("branch.%s.merge", branch ? branch : "HEAD");
    AUTO_FREE char *tracked = ask_git(project, ARGV("config", "--get", remote_key));
    AUTO_FREE char *upstream = ask_git(project, ARGV("config", "--get", merge_key));
    AUTO_FREE char *first = ask_git(project, ARGV("remote"));
    const char *remotes[] = {tracked, "origin", first};
    AUTO_FREE char *url = NULL;
    for (size_t i = 0; i < COUNT(remotes) && !url; i++) {
        AUTO_FREE char *key = remotes[i] ? strf("remote.%s.url", remotes[i]) : NULL;
        url = key ? ask_git(project, ARGV("config", "--get", key)) : NULL;
    }
    if (!url)
        return error_set(error, "%s has no git remote to clone; add one, or leave out `--source git`",
                         project);
    /* The flake is committed and lands in the store, so a token in the remote's URL stays out of it. */
    init->plan.git_url = git_without_secrets(url);

    const char *ref = upstream && !streq(tracked, ".") ? str_after(upstream, "refs/heads/") : NULL;
    if (branch && !ref)
        progress_notice(
            progress, "The branch %s has no upstream; the remote must have it before `agentbox up`.", branch);
    init->plan.git_ref = branch ? xstrdup(ref ? ref : branch) : ask_git(project, ARGV("rev-parse", "HEAD"));
    return 0;
}

static void pick_guest(Init *init) {
    AUTO_ERROR Error *obstacle = NULL;
    if (init->plan.guest) {
        init->reason = xstrdup("as asked");
    } else if (nix_check_nixos(&obstacle) == 0) {
        init->plan.guest = "nixos";
        init->reason = xstrdup("Nix is recent enough and reaches its binary cache");
    } else {
        init->plan.guest = "debian";
        init->reason = xstrdup(obstacle->message);
    }
}

static int write_work(void *argument, Error **error) {
    const Init *init = argument;
    AUTO_FREE char *folder = path_parent(init->path);
    if (dir_make(folder, 0777, error) < 0)
        return -1;
    AUTO_CLOSE int parent = open(folder, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (parent < 0)
        return error_errno(error, "%s must be a real folder", folder);
    AUTO_CLOSE int fd = openat(parent, "flake.nix", O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd >= 0 && fd_write_all(fd, init->text, strlen(init->text)) == 0)
        return 0;
    error_errno(error, "cannot write %s", init->path);
    if (fd >= 0)
        unlinkat(parent, "flake.nix", 0);
    return -1;
}

static int init_run(Call *call, Error **error) {
    __attribute__((cleanup(init_clear))) Init init = {.folder = json_str(call->params, "project")};
    if (read_params(&init, call->params, error) < 0 || task_offload(inspect_work, &init, error) < 0 ||
        (streq(init.plan.source, "git") && find_remote(&init, &call->progress, error) < 0))
        return -1;
    if (init.plan.needs.unread)
        progress_notice(&call->progress,
                        "package.json: %s; its \"packageManager\" and \"engines\" were not read",
                        init.plan.needs.unread->message);
    pick_guest(&init);
    if (task_cancelled())
        return error_kind(error, "cancelled", "init was cancelled");
    init.text = template_flake(&init.plan);

    /* Only our own text is approved: a lock or module that was already in the folder came from someone else.
     */
    AUTO_FILES ConfigFiles written = {0};
    AUTO_FILES ConfigFiles present = {0};
    files_put(&written, CONFIG_FLAKE, init.text);
    if (task_offload(write_work, &init, error) < 0 || approval_add(init.project, &written, error) < 0)
        return -1;
    bool approved =
        config_read(init.project, &present, NULL) == 0 && approval_check(init.project, &present, NULL) == 0;

    AUTO_JSON Json *result = JSON_OBJECT("path", init.path, "guest", init.plan.guest, "reason", init.reason);
    json_merge(call->result, result);
    json_set_bool(call->result, "approved", approved);
    Json *detected = json_ensure_array(call->result, "detected");
    for (size_t i = 0; i < init.plan.needs.evidence.count; i++)
        json_append(detected, json_object_new_string(init.plan.needs.evidence.items[i]));
    return 0;
}

RPC_METHOD(init_method) = {"init", "project:s! box:s guest:s backend:s source:s agents:S", init_run};
