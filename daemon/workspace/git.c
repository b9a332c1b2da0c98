#include "daemon/workspace/git.h"

#include "proto/file.h"

#include <ctype.h>
#include <strings.h>
#include <sys/stat.h>

static int run_with_fds(const Command *command, Error **error) {
    Process process;
    if (process_spawn(command, &process, error) < 0)
        return -1;
    int status = process_wait(&process, command->timeout_ms ? command->timeout_ms : -1);
    process_end(&process);
    return status == 0
               ? 0
               : error_set(error, status < 0 ? "git did not finish in time" : "git failed with status %d",
                           status);
}

int git_run(const Git *git, const char *const *arguments, Error **error) {
    AUTO_STRV Strv argv = {0};
    AUTO_STRV Strv env = {0};
    strv_add(&argv, "git", "-c", "core.fsmonitor=false", "-c", "core.hooksPath=/dev/null", "-c",
             "safe.bareRepository=explicit", "-c", "gc.auto=0", "-c", "maintenance.auto=false");
    strv_add_array(&argv, arguments);
    /* The daemon may have been started from a git hook, whose variables name another repository. */
    strv_add(&env, "GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY",
             "GIT_ALTERNATE_OBJECT_DIRECTORIES", "GIT_NAMESPACE", "GIT_PREFIX", "GIT_CONFIG",
             "GIT_EXTERNAL_DIFF", "GIT_DIFF_OPTS", "GIT_OPTIONAL_LOCKS=0", "GIT_TERMINAL_PROMPT=0",
             "GIT_NO_REPLACE_OBJECTS=1", "LC_ALL=C");
    if (git->sealed)
        strv_add(&env, "GIT_DIR=.", "GIT_CONFIG_GLOBAL=/dev/null", "GIT_CONFIG_NOSYSTEM=1",
                 "GIT_ATTR_NOSYSTEM=1", "GIT_CONFIG_COUNT", "GIT_CONFIG_PARAMETERS", "HOME=/dev/null",
                 "XDG_CONFIG_HOME");
    strv_add_array(&env, git->env);
    AUTO_BUF Buf unwanted = {0};
    const Command command = {.argv = (const char *const *)argv.items,
                             .env = (const char *const *)env.items,
                             .cwd = git->folder,
                             .input = git->input,
                             .output = git->output ? git->output : &unwanted,
                             .output_limit = 1024 * MIB,
                             .fds = git->fds,
                             .fd_count = git->fd_count,
                             .timeout_ms = git->timeout_ms};
    buf_clear(command.output);
    return git->fds ? run_with_fds(&command, error) : command_check(&command, error);
}

char *git_line(const Git *git, const char *const *arguments, Error **error) {
    AUTO_BUF Buf output = {0};
    Git collecting = *git;
    collecting.output = &output;
    if (git_run(&collecting, arguments, error) < 0)
        return NULL;
    return xstrndup(buf_text(&output), strcspn(buf_text(&output), "\n"));
}

static int put(const char *folder, const char *name, const char *text, Error **error) {
    AUTO_FREE char *path = strf("%s/%s", folder, name);
    return text ? file_write(path, text, strlen(text), 0644, error) : dir_make(path, 0755, error);
}

char *git_scratch(const char *near, const char *config, const char *alternate, Error **error) {
    AUTO_SCRATCH char *folder = strf("%s.git", near);
    AUTO_BUF Buf alternates = {0};
    git_quote(alternate ? alternate : "", &alternates);
    buf_printf(&alternates, "\n");
    if (tree_remove(folder, error) < 0 || put(folder, "refs", NULL, error) < 0 ||
        put(folder, "objects/info", NULL, error) < 0 ||
        put(folder, "HEAD", "ref: refs/heads/main\n", error) < 0 ||
        put(folder, "config", config, error) < 0 ||
        (alternate && put(folder, "objects/info/alternates", alternates.data, error) < 0))
        return NULL;
    return TAKE(folder);
}

void git_scratch_remove(char **folder) {
    if (*folder)
        tree_remove(*folder, NULL);
    free(TAKE(*folder));
}

char *git_pointer(const char *file, const char *prefix) {
    AUTO_BUF Buf text = {0};
    struct stat status;
    if (stat(file, &status) < 0 || !S_ISREG(status.st_mode) || file_read(file, 64 * KIB, &text, NULL) < 0)
        return NULL;
    while (text.length && strchr("\r\n", text.data[text.length - 1]))
        text.data[--text.length] = '\0';
    return xstrdup(str_after(buf_text(&text), prefix));
}

void git_quote(const char *text, Buf *out) {
    buf_add(out, "\"", 1);
    for (; *text; text++)
        if (*text == '\n')
            buf_add(out, "\\n", 2);
        else if (*text == '"' || *text == '\\')
            buf_printf(out, "\\%c", *text);
        else
            buf_add(out, text, 1);
    buf_add(out, "\"", 1);
}

char *git_without_secrets(const char *text) {
    AUTO_BUF Buf clean = {0};
    for (const char *mark; (mark = strstr(text, "://"));) {
        const char *start = mark + 3, *end = start + strcspn(start, " \t\r\n");
        bool ssh = mark - text >= 3 && strncasecmp(mark - 3, "ssh", 3) == 0;
        bool local = *start == '/';
        buf_add(&clean, text, (size_t)(start - text));
        /* A password may hold a bare slash; then what follows its colon is no port. */
        const char *host_end = start + strcspn(start, "/ \t\r\n"),
                   *colon = memchr(start, ':', (size_t)(host_end - start));
        bool spills = colon && *start != '[' && colon + 1 + strspn(colon + 1, "0123456789") != host_end;
        const char *at = memrchr(start, '@', (size_t)(host_end - start));
        if (!at && spills)
            at = memrchr(start, '@', (size_t)(end - start));
        if (at && ssh)
            buf_printf(&clean, "%.*s@", (int)((colon && colon < at ? colon : at) - start), start);
        start = at ? at + 1 : start;
        buf_add(&clean, start, local ? (size_t)(end - start) : strcspn(start, "?# \t\r\n"));
        text = end;
    }
    buf_printf(&clean, "%s", text);
    return xstrdup(buf_text(&clean));
}

bool git_is_id(const char *text) {
    size_t length = text ? strspn(text, "0123456789abcdef") : 0;
    return (length == 40 || length == 64) && !text[length];
}

bool git_is_ref(const char *name) {
    for (const char *at = name; *at; at++)
        if (iscntrl((unsigned char)*at) || strchr(" ~^:?*[\\", *at))
            return false;
    return str_after(name, "refs/") && strlen(name) < 1000 && !strstr(name, "..") && !strstr(name, "//") &&
           !strstr(name, "/.") && !strstr(name, "@{") && !strstr(name, ".lock/") &&
           !str_ends(name, ".lock") && !str_ends(name, "/") && !str_ends(name, ".");
}
