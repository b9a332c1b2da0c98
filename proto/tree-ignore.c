#include "proto/tree-ignore.h"

#include "proto/file.h"

#include <fnmatch.h>

static void trim(char *line) {
    size_t length = strlen(line), kept = 0;
    length -= length && line[length - 1] == '\r';
    for (size_t i = 0; i < length; i++) {
        bool escaped = line[i] == '\\' && i + 1 < length;
        i += escaped;
        if (escaped || line[i] != ' ')
            kept = i + 1;
    }
    line[kept] = '\0';
}

static bool is_any_depth(const char *part) {
    return part[0] == '*' && part[1] == '*' && !part[strspn(part, "*")];
}

static void add_line(Ignore *ignore, char *line) {
    trim(line);
    IgnoreRule rule = {.negated = *line == '!', .folders_only = str_ends(line, "/")};
    if (*line == '#')
        return;
    line += rule.negated;
    line[strlen(line) - rule.folders_only] = '\0';
    if (!*line)
        return;
    rule.anchored = strchr(line, '/');
    rule.plain = !rule.anchored && !strpbrk(line + (*line == '*'), "*?[\\");
    line += *line == '/';
    while (line)
        strv_add(&rule.parts, strsep(&line, "/"));
    /* A trailing pair of stars matches what is inside a folder, but not the folder. */
    if (rule.anchored && is_any_depth(rule.parts.items[rule.parts.count - 1]))
        strv_add(&rule.parts, "*");
    if ((ignore->count & (ignore->count - 1)) == 0)
        ignore->rules = xrealloc(ignore->rules, (2 * ignore->count + 1) * sizeof(IgnoreRule));
    ignore->rules[ignore->count++] = rule;
}

void ignore_add(Ignore *ignore, const char *text) {
    const char *after_mark = str_after(text, "\xef\xbb\xbf");
    AUTO_FREE char *copy = xstrdup(after_mark ? after_mark : text);
    for (char *rest = copy; rest;)
        add_line(ignore, strsep(&rest, "\n"));
}

void ignore_clear(Ignore *ignore) {
    for (size_t i = 0; i < ignore->count; i++)
        strv_clear(&ignore->rules[i].parts);
    free(ignore->rules);
    *ignore = (Ignore){0};
}

static const char *next_part(const char *path) {
    path += strcspn(path, "/");
    return path + (*path == '/');
}

/* Against the first part of path. */
static bool part_matches(const char *pattern, const char *path) {
    return fnmatch(pattern, path, FNM_PATHNAME | FNM_LEADING_DIR) == 0;
}

/* Only the latest pair of stars is ever retried, which is enough and keeps the time quadratic. */
static bool parts_match(char *const *parts, const char *path) {
    char *const *retry = NULL;
    const char *retry_path = NULL;
    while (*path) {
        if (*parts && is_any_depth(*parts)) {
            retry = ++parts;
            retry_path = path;
        } else if (*parts && part_matches(*parts, path)) {
            parts++;
            path = next_part(path);
        } else if (retry) {
            parts = retry;
            path = retry_path = next_part(retry_path);
        } else {
            return false;
        }
    }
    return !*parts;
}

static bool rule_matches(const IgnoreRule *rule, const char *path, const char *name) {
    const char *first = rule->parts.items[0];
    if (rule->plain)
        return *first == '*' ? str_ends(name, first + 1) : *first == *name && streq(first, name);
    return rule->anchored ? parts_match(rule->parts.items, path) : part_matches(first, name);
}

Verdict ignore_match(const Ignore *ignore, const char *path, bool folder) {
    const char *name = ignore->count ? path_name(path) : path;
    for (size_t i = ignore->count; i-- > 0;) {
        const IgnoreRule *rule = &ignore->rules[i];
        if ((folder || !rule->folders_only) && rule_matches(rule, path, name))
            return rule->negated ? VERDICT_NEGATED : VERDICT_MATCHED;
    }
    return VERDICT_NONE;
}

/* The parts that are left once `folder` has used up its share; NULL if none are, or if it does not match. */
static char *const *parts_below(char *const *parts, const char *folder) {
    for (; *folder && *parts && !is_any_depth(*parts); parts++, folder = next_part(folder))
        if (!part_matches(*parts, folder))
            return NULL;
    return *parts ? parts : NULL;
}

bool ignore_reaches_into(const Ignore *ignore, const char *folder) {
    for (const IgnoreRule *rule = ignore->rules; ignore->count && rule < ignore->rules + ignore->count;
         rule++)
        if (rule->anchored && !rule->negated && parts_below(rule->parts.items, folder))
            return true;
    return false;
}

static void add_rule_text(const IgnoreRule *rule, char *const *parts, Buf *text) {
    buf_printf(text, "%s", rule->negated ? "!" : "");
    for (; *parts; parts++)
        buf_printf(text, "%s%s", rule->anchored ? "/" : "", *parts);
    buf_printf(text, "%s\n", rule->folders_only ? "/" : "");
}

static void rebase_rule(const IgnoreRule *rule, const char *below, Buf *text) {
    /* reached[i]: the folders so far can be matched by the first i parts. */
    size_t count = rule->parts.count;
    AUTO_FREE bool *reached = xalloc(count + 1);
    reached[0] = true;
    for (; *below; below = next_part(below)) {
        for (size_t i = 0; i < count; i++)
            reached[i + 1] |= reached[i] && is_any_depth(rule->parts.items[i]);
        for (size_t i = count; i-- > 0;) {
            if (!reached[i] || is_any_depth(rule->parts.items[i]))
                continue;
            reached[i] = false;
            reached[i + 1] |= part_matches(rule->parts.items[i], below);
        }
    }
    for (size_t i = 0; i < count; i++)
        if (reached[i])
            add_rule_text(rule, rule->parts.items + i, text);
}

void ignore_rebase(const Ignore *ignore, const char *below, Buf *text) {
    for (size_t i = 0; i < ignore->count; i++)
        rebase_rule(&ignore->rules[i], ignore->rules[i].anchored ? below : "", text);
}

void ignore_quote(const char *path, Buf *text) {
    buf_printf(text, "/");
    for (; *path; path++)
        buf_printf(text, "%s%c", strchr("*?[\\ ", *path) ? "\\" : "",
                   *path == '\n' || *path == '\r' ? '?' : *path);
    buf_printf(text, "\n");
}
