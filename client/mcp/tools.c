/* The table of tools. A model is not trusted, so nothing here approves a config, opens the network, names a
 * host path, becomes root or pulls: those stay with the user, on the command line. */
#include "client/mcp/tools.h"

#include "proto/file.h"

#define PARAMETERS(...) ((const Parameter[]){__VA_ARGS__, {0}})
#define REQUIRED true

static void rename_param(ToolUse *use, const char *from, const char *to, Json *value) {
    json_set(use->params, to, value);
    json_object_object_del(use->params, from);
}

static void end_line(Buf *text) {
    if (text->length && text->data[text->length - 1] != '\n')
        buf_add(text, "\n", 1);
}

static void add_string(Buf *text, Json *string) {
    buf_add(text, json_object_get_string(string), (size_t)json_object_get_string_len(string));
}

static long long number(Json *result, const char *key) {
    return (long long)json_int(result, key, 0);
}

static int prepare_exec(ToolUse *use, UNUSED Error **error) {
    use->streams = !json_flag(use->arguments, "background");
    rename_param(use, "background", "detach", json_object_new_boolean(!use->streams));
    if (use->streams && !json_get(use->params, "timeout"))
        json_set_int(use->params, "timeout", 600);
    return 0;
}

static void render_exec(const ToolUse *use, Json *result, Buf *text) {
    if (!use->streams) {
        buf_printf(text, "Started job %s. job_logs shows its output.", json_str(result, "job"));
        return;
    }
    excerpt_render(&use->output[0], text);
    end_line(text);
    buf_printf(text, "%s", use->output[1].total ? "[stderr]\n" : "");
    excerpt_render(&use->output[1], text);
    end_line(text);
    if (json_flag(result, "timedOut"))
        buf_printf(text, "[timed out after %g seconds, and ended]", json_number(use->params, "timeout", 0));
    else
        buf_printf(text, "[exit status %lld]", number(result, "exitCode"));
}

static int prepare_job(ToolUse *use, UNUSED Error **error) {
    json_set_str(use->params, "job", json_text(json_get(use->arguments, "job")));
    return 0;
}

static void render_job(UNUSED const ToolUse *use, Json *job, Buf *text) {
    buf_printf(text, "job %s: %s", json_str(job, "job"),
               json_flag(job, "timedOut") ? "timed out" : json_str(job, "state"));
    if (json_get(job, "exitCode"))
        buf_printf(text, " with status %lld", number(job, "exitCode"));
    buf_printf(text, ": %s\n", json_str(job, "command"));
}

static void render_jobs(const ToolUse *use, Json *result, Buf *text) {
    JSON_FOREACH (job, json_get(result, "jobs"))
        render_job(use, job, text);
    buf_printf(text, "%s", text->length ? "" : "There are no jobs.");
}

static void render_logs(const ToolUse *use, Json *result, Buf *text) {
    render_job(use, result, text);
    add_string(text, json_get(result, "text"));
}

static int prepare_read(ToolUse *use, Error **error) {
    int64_t line = json_int(use->arguments, "line", 1);
    if (line < 1 || json_int(use->params, "limit", 1) < 1)
        return error_set(error, "line and limit must be at least 1");
    rename_param(use, "line", "offset", json_object_new_int64(line - 1));
    json_set_int(use->params, "limit", SMALLER(json_int(use->params, "limit", 0), 1000));
    return 0;
}

static void render_read(const ToolUse *use, Json *result, Buf *text) {
    Json *content = json_get(result, "content");
    const char *at = json_object_get_string(content), *end = at + json_object_get_string_len(content);
    for (long long line = number(use->params, "offset") + 1; at < end; line++) {
        const char *feed = memchr(at, '\n', (size_t)(end - at)), *stop = feed ? feed : end;
        buf_printf(text, "%lld\t", line);
        buf_add(text, at, (size_t)(stop - at) - (feed && feed > at && feed[-1] == '\r'));
        buf_add(text, "\n", 1);
        at = stop + 1;
    }
    if (!text->length)
        buf_printf(text, "[nothing to show: the file has %lld lines]", number(result, "totalLines"));
    if (json_flag(result, "truncated"))
        buf_printf(text, "[... the rest of this line is cut ...]\n");
    if (json_get(result, "nextOffset"))
        buf_printf(text, "[the file goes on: read again from line %lld]",
                   (long long)SMALLER(number(result, "nextOffset"), INT64_MAX - 1) + 1);
}

static void render_write(UNUSED const ToolUse *use, Json *result, Buf *text) {
    buf_printf(text, "Wrote %lld bytes to %s.", number(result, "size"), json_str(result, "path"));
}

static void render_edit(UNUSED const ToolUse *use, Json *result, Buf *text) {
    long long count = number(result, "replacements");
    buf_printf(text, "Replaced %lld occurrence%s in %s.", count, count == 1 ? "" : "s",
               json_str(result, "path"));
}

/* As grep and find do, paths begin with the one that was asked for; that is shorter, and other tools accept
 * it. */
static void add_path(const ToolUse *use, Json *result, Json *item, Buf *text) {
    const char *given = json_str(use->arguments, "path"), *path = json_str(item, "path");
    const char *below =
        streq(json_str(result, "path"), "/") ? NULL : path_below(path, json_str(result, "path"));
    given = given && below ? given : "";
    bool slash = *given && *below && !str_ends(given, "/");
    AUTO_FREE char *whole = strf("%s%s%s", given, slash ? "/" : "", below ? below : path);
    AUTO_FREE char *safe = text_safe(whole);
    buf_printf(text, "%s", safe);
}

static void end_list(Json *result, Buf *text) {
    buf_printf(text, "%s", text->length ? "" : "Nothing found.\n");
    if (json_flag(result, "truncated"))
        buf_printf(text, "[... the list is cut here; narrow the search or raise the limit ...]\n");
    if (number(result, "unreadable"))
        buf_printf(text, "[%lld files or folders could not be read]\n", number(result, "unreadable"));
}

static void render_entries(const ToolUse *use, Json *result, Buf *text) {
    JSON_FOREACH (entry, json_get(result, "entries")) {
        add_path(use, result, entry, text);
        if (streq(json_str(entry, "type"), "folder"))
            buf_add(text, "/", 1);
        else if (streq(use->method, "fs.ls"))
            buf_printf(text, "\t%lld bytes", number(entry, "size"));
        buf_add(text, "\n", 1);
    }
    end_list(result, text);
}

static void render_matches(const ToolUse *use, Json *result, Buf *text) {
    JSON_FOREACH (match, json_get(result, "matches")) {
        add_path(use, result, match, text);
        if (!json_flag(use->params, "filesOnly"))
            buf_printf(text, ":%lld:%s", number(match, "line"), json_str(match, "text"));
        buf_add(text, "\n", 1);
    }
    end_list(result, text);
}

static void render_diff(UNUSED const ToolUse *use, Json *result, Buf *text) {
    add_string(text, json_get(result, "patch"));
    JSON_FOREACH (path, json_get(result, "refused"))
        buf_printf(text, "[left out, because a box may not write it on the host: %s]\n",
                   json_str(path, NULL));
    if (json_str(result, "problem"))
        buf_printf(text, "[agentbox: %s]", json_str(result, "problem"));
    buf_printf(text, "%s", text->length ? "" : "The box has no changes that the host lacks.");
}

static int prepare_snapshot(ToolUse *use, UNUSED Error **error) {
    use->method = json_get(use->params, "name") ? "snapshot.save" : "snapshot.list";
    return 0;
}

static void render_snapshot(const ToolUse *use, Json *result, Buf *text) {
    if (json_get(use->params, "name"))
        buf_printf(text, "Saved the snapshot %s.", json_str(use->params, "name"));
    JSON_FOREACH (snapshot, json_get(result, "snapshots"))
        buf_printf(text, "%s\n", json_text(snapshot));
    buf_printf(text, "%s", text->length ? "" : "There are no snapshots.");
}

static void render_restore(const ToolUse *use, Json *result, Buf *text) {
    buf_printf(text, "Restored the snapshot %s.", json_str(use->params, "name"));
    if (json_str(result, "replaced"))
        buf_printf(text, " What the box held before is kept as the snapshot %s.",
                   json_str(result, "replaced"));
}

static int prepare_fork(ToolUse *use, Error **error) {
    const char *fork = json_str(use->arguments, "name");
    if (!*fork)
        return error_set(error, "the fork's name is empty");
    AUTO_FREE char *name = fork_box_name(use->params, fork);
    json_set_str(use->params, "name", name);
    json_object_object_del(use->params, "remove");
    if (json_flag(use->arguments, "remove")) {
        use->method = "destroy";
        rename_param(use, "name", "box", json_object_new_string(name));
        rename_param(use, "snapshot", "force", json_object_new_boolean(true));
    }
    return 0;
}

static void render_fork(const ToolUse *use, Json *result, Buf *text) {
    const char *fork = json_str(use->arguments, "name");
    if (streq(use->method, "destroy"))
        buf_printf(text, "Removed the fork %s.", fork);
    else
        buf_printf(text,
                   "Give other tools fork=\"%s\" to work in it. The user gets its changes with "
                   "`agentbox pull --box %s`.",
                   fork, json_str(result, "name"));
}

static void render_status(UNUSED const ToolUse *use, Json *result, Buf *text) {
    buf_printf(text, "%s", json_text(result));
}

#define FILE_PATH                                                                                            \
    { "path", "string", "The file in the box; a relative path starts in the project", REQUIRED }
#define SEARCH_PATH                                                                                          \
    { "path", "string", "Where to search (default: the project)" }
#define SKIP_IGNORED                                                                                         \
    { "skipIgnored", "boolean", "Leave out what .gitignore names (default: true)" }
#define JOB                                                                                                  \
    { "job", "integer", "The job's number", REQUIRED }

const Tool mcp_tools[] = {
    {"exec",
     "Run a shell command in the box, in its copy of the project. Returns the output, with the middle cut if "
     "it is "
     "long, and the exit status. Each call has a new shell and no input. Start servers with background.",
     PARAMETERS({"command", "string", "The shell text", REQUIRED},
                {"cwd", "string", "The folder to run in (default: the project)"},
                {"timeout", "number", "Seconds until it is ended (default: 600; none in the background)"},
                {"background", "boolean", "Start it as a job and return at once"}),
     OVERWRITES, "exec", NULL, prepare_exec, render_exec},
    {"jobs", "List the background jobs and their states.", NULL, READS, "job.list", NULL, NULL, render_jobs},
    {"job_logs", "Show a background job's state and its output so far.", PARAMETERS(JOB), READS, "job.logs",
     "{\"maxOutput\":32768}", prepare_job, render_logs},
    {"job_kill", "End a background job and all that it started.", PARAMETERS(JOB), OVERWRITES, "job.kill",
     NULL, prepare_job, render_job},
    {"read",
     "Read a text file in the box. Each line comes after its number and a tab, which are not in the file.",
     PARAMETERS(FILE_PATH, {"line", "integer", "The first line to read (default: 1)"},
                {"limit", "integer", "How many lines (default and most: 1000)"}),
     READS, "fs.read", "{\"limit\":1000,\"maxBytes\":30000}", prepare_read, render_read},
    {"write", "Create or replace a file in the box, with any missing folders.",
     PARAMETERS(FILE_PATH, {"content", "string", "The whole content", REQUIRED}), OVERWRITES, "fs.write",
     NULL, NULL, render_write},
    {"edit", "Replace exact text in a file in the box. It fails unless the text occurs once, or all is set.",
     PARAMETERS(FILE_PATH, {"old", "string", "The text to replace", REQUIRED},
                {"new", "string", "What to put in its place", REQUIRED},
                {"all", "boolean", "Replace every occurrence"}),
     OVERWRITES, "fs.edit", NULL, NULL, render_edit},
    {"ls", "List a folder in the box.",
     PARAMETERS({"path", "string", "The folder (default: the project)"},
                {"limit", "integer", "The most entries (default: 500)"}),
     READS, "fs.ls", "{\"limit\":500}", NULL, render_entries},
    {"glob", "Find files in the box by name.",
     PARAMETERS({"pattern", "string", "For example **/*.py or src/*.{c,h}; only ** enters folders", REQUIRED},
                SEARCH_PATH, SKIP_IGNORED, {"limit", "integer", "The most paths (default: 500)"}),
     READS, "fs.glob", "{\"limit\":500,\"skipIgnored\":true}", NULL, render_entries},
    {"grep", "Search the text files in the box. Returns path:line:text for each matching line.",
     PARAMETERS({"pattern", "string", "An extended regular expression, as for grep -E", REQUIRED},
                SEARCH_PATH, {"glob", "string", "Only files that match, for example *.py"},
                {"regex", "boolean", "False takes the pattern literally (default: true)"},
                {"ignoreCase", "boolean", "Ignore the case of ASCII letters"},
                {"filesOnly", "boolean", "Return only the files' paths"}, SKIP_IGNORED,
                {"limit", "integer", "The most matches (default: 200)"}),
     READS, "fs.grep", "{\"limit\":200,\"regex\":true,\"skipIgnored\":true}", NULL, render_matches},
    {"diff",
     "Show, as a patch, the box's changes to the project that the user has not yet pulled to the host.",
     PARAMETERS({"paths", "array", "Only these files or folders"}), READS, "diff", NULL, NULL, render_diff},
    {"snapshot",
     "Save the box's disk, and a VM's memory, before a risky step. Without a name, list the snapshots.",
     PARAMETERS({"name", "string", "A new name of letters, digits and dashes"}), ADDS, "snapshot.save", NULL,
     prepare_snapshot, render_snapshot},
    {"restore", "Put the box back as it was at a snapshot. Commands that are running end.",
     PARAMETERS({"name", "string", "The snapshot", REQUIRED}), OVERWRITES, "snapshot.restore", NULL, NULL,
     render_restore},
    {"fork",
     "Make an independent copy of the box to try something in, or remove such a fork with all that it holds.",
     PARAMETERS({"name", "string", "The fork's name, of letters, digits and dashes", REQUIRED},
                {"snapshot", "string", "Copy this snapshot instead of the present state"},
                {"remove", "boolean", "Remove the fork instead"}),
     OVERWRITES, "fork", NULL, prepare_fork, render_fork},
    {"status", "Show the box's state, backend, ports and whether its config has changed.", NULL, READS,
     "status", NULL, NULL, render_status},
    {0},
};
