/* Searching files for lines. Whole buffers are searched, and lines are only looked for around a hit. */
#include "guest/fs/fs.h"

#include "proto/file.h"

#include <dirent.h>
#include <fcntl.h>
#include <regex.h>
#include <unistd.h>

#define CHUNK (128 * KIB)
#define MAX_LINE (32 * MIB) /* a longer one is searched in pieces */
#define SPECIAL "\\.[]()*+?{}|^$"

enum { SHOWN = 500, SHOWN_BEFORE = 100 };

typedef struct Search {
    FsCall *call;
    char *literal; /* what every matching line holds; may be empty */
    bool folds, has_regex, files_only, met_binary;
    regex_t regex;
    Buf text;
    const char *path;
    int64_t line; /* the number of the first line in text */
} Search;

typedef enum Progress { GO_ON, NEXT_FILE, STOP } Progress;

/* The closing bracket of the set that starts at `at`, or the pattern's last character. */
static const char *set_end(const char *at) {
    at += 1 + (at[1] == '^');
    for (at += *at == ']'; *at && *at != ']'; at++) {
        const char *class_end = str_after(at, "[:") ? strstr(at, ":]") : NULL;
        at = class_end ? class_end + 1 : at;
    }
    return *at ? at : at - 1;
}

/* POSIX reads \d as "d", and a backslash in a set as itself. Nobody who types them means that. */
static char *posix_pattern(const char *pattern) {
    static const char letters[] = "dDtws";
    static const char *const outside[] = {"[0-9]", "[^0-9]", "\t", NULL, NULL};
    static const char *const inside[] = {"0-9", NULL, "\t", "[:alnum:]_", "[:space:]"};
    AUTO_BUF Buf posix = {0};
    for (const char *at = pattern, *set = NULL; *at; at++) {
        bool in_set = set && at <= set, escape = *at == '\\' && at[1];
        const char *letter = escape ? strchr(letters, at[1]) : NULL;
        const char *meaning = letter ? (in_set ? inside : outside)[letter - letters] : NULL;
        bool pair = meaning || (escape && (!in_set || at + 1 < set));
        if (*at == '[' && !in_set)
            set = set_end(at);
        buf_add(&posix, meaning ? meaning : at, meaning ? strlen(meaning) : 1U + pair);
        at += pair;
    }
    return xstrdup(buf_text(&posix));
}

/* The longest run of plain characters that every match holds. Finding it is far quicker than the regex. */
static char *required_text(const char *pattern) {
    const char *best = pattern;
    size_t best_length = 0;
    int depth = 0;
    for (const char *at = pattern; *at; at++) {
        size_t run = strcspn(at, SPECIAL);
        size_t sure = run - (run && at[run] && strchr("*+?{", at[run]));
        if (!depth && sure > best_length) {
            best = at;
            best_length = sure;
        }
        at += run;
        if (!*at)
            break;
        if (*at == '|' && !depth)
            return xstrdup("");
        depth += (*at == '(') - (*at == ')' && depth);
        if (*at == '[')
            at = set_end(at);
        else if (*at == '{' && strchr(at, '}'))
            at = strchr(at, '}');
        else if (*at == '\\' && at[1])
            at++;
    }
    return xstrndup(best, best_length);
}

static int search_prepare(Search *search, Json *request, Error **error) {
    const char *pattern = json_str(request, "pattern");
    search->folds = json_flag(request, "ignoreCase");
    search->files_only = json_flag(request, "filesOnly");
    if (strchr(pattern, '\n'))
        return error_kind(error, "usage", "the pattern holds a line break, but lines are matched one by one");
    if (!json_flag(request, "regex") || !strpbrk(pattern, SPECIAL)) {
        search->literal = xstrdup(pattern);
        return 0;
    }
    AUTO_FREE char *posix = posix_pattern(pattern);
    int code = regcomp(&search->regex, posix, REG_EXTENDED | REG_NEWLINE | (search->folds ? REG_ICASE : 0));
    if (code) {
        char cause[128];
        regerror(code, &search->regex, cause, sizeof(cause));
        return error_kind(error, "usage", "the pattern is no POSIX extended regular expression: %s", cause);
    }
    search->has_regex = true;
    search->literal = required_text(posix);
    return 0;
}

/* Where the line [start, end) matches, given that the literal is at hit; or NULL. */
static const char *confirm(const Search *search, const char *start, const char *end, const char *hit) {
    regmatch_t range = {0, (regoff_t)(end - start)};
    if (!search->has_regex)
        return hit;
    return regexec(&search->regex, start, end - start > SHOWN, &range, REG_STARTEND) ? NULL
                                                                                     : start + range.rm_so;
}

static Progress report(Search *search, const char *start, const char *end, const char *hit) {
    if (!fs_make_room(search->call))
        return STOP;
    const char *from = end - start > SHOWN && hit - start > SHOWN_BEFORE ? hit - SHOWN_BEFORE : start;
    const char *to = from + SMALLER(end - from, SHOWN);
    fs_add_field(search->call, "%s", search->path);
    fs_add_field(search->call, "%lld", (long long)search->line);
    fs_add_field(search->call, "%s%.*s%s", from > start ? "[...]" : "", (int)(to - from), from,
                 to < end ? "[...]" : "");
    return search->files_only ? NEXT_FILE : GO_ON;
}

static int64_t count_lines(const char *at, const char *end) {
    int64_t count = 0;
    for (; (at = memchr(at, '\n', (size_t)(end - at))); at++)
        count++;
    return count;
}

/* Searches [at, end), which holds whole lines, no NUL, and is followed by a NUL at or after end. */
static Progress search_lines(Search *search, const char *at, const char *end, bool more_follows) {
    const char *counted = at;
    while (at < end) {
        const char *hit = search->folds ? strcasestr(at, search->literal) : strstr(at, search->literal);
        if (!hit || hit >= end)
            break;
        const char *before = memrchr(at, '\n', (size_t)(hit - at)),
                   *feed = memchr(hit, '\n', (size_t)(end - hit));
        const char *start = before ? before + 1 : at, *stop = feed ? feed : end;
        at = stop + 1;
        stop -= stop > start && stop[-1] == '\r';
        if (!(hit = confirm(search, start, stop, hit)))
            continue;
        search->line += count_lines(counted, start);
        counted = start;
        Progress progress = report(search, start, stop, hit);
        if (progress != GO_ON)
            return progress;
    }
    search->line += more_follows ? count_lines(counted, end) : 0;
    return GO_ON;
}

static bool pass_over(Search *search) {
    json_set_int(search->call->result, "unreadable", json_int(search->call->result, "unreadable", 0) + 1);
    return true;
}

/* A file is searched up to the first chunk that holds a NUL. Returns false once the list is full. */
static bool search_file(Search *search, int fd, const char *path) {
    Buf *text = &search->text;
    buf_consume(text, text->length);
    search->path = path;
    search->line = 1;
    for (bool first = true;; first = false) {
        char *chunk = buf_reserve(text, CHUNK);
        ssize_t n = fd_read_full(fd, chunk, CHUNK);
        if (n < 0)
            return pass_over(search);
        if (memchr(chunk, '\0', (size_t)n)) {
            search->met_binary = true;
            return true;
        }
        buf_commit(text, (size_t)n);
        const char *feed = n == CHUNK ? memrchr(chunk, '\n', CHUNK) : NULL;
        if (n == CHUNK && !feed && text->length < MAX_LINE)
            continue;
        const char *end = feed ? feed + 1 : text->data + text->length;
        const char *marked = first ? str_after(text->data, "\xef\xbb\xbf") : NULL;
        Progress progress = search_lines(search, marked ? marked : text->data, end, n == CHUNK);
        if (progress != GO_ON || n != CHUNK)
            return progress != STOP;
        buf_consume(text, (size_t)(end - text->data));
    }
}

static bool visit(void *context, const WalkEntry *entry) {
    if (entry->type != DT_REG)
        return true;
    AUTO_CLOSE int fd = openat(entry->folder, entry->name, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    return fd < 0 ? pass_over(context) : search_file(context, fd, entry->path);
}

static int search_path(Search *search, Error **error) {
    FsCall *call = search->call;
    struct stat status;
    if (stat(call->path, &status) == 0 && S_ISDIR(status.st_mode)) {
        const char *glob = json_str(call->request, "glob"), *below = path_below(glob ? glob : "", call->path);
        if (str_after(glob, "!"))
            return error_kind(error, "usage",
                              "the glob names the files to search, and cannot exclude with \"!\"");
        glob = !glob || !*glob ? "*" : *glob != '/' ? glob : below ? below : glob + 1;
        AUTO_FREE char *pattern = strf("%s%s", strchr(glob, '/') ? "" : "**/", glob);
        return fs_walk(call, pattern, visit, search, error);
    }
    AUTO_CLOSE int fd = fs_open_file(call->path, O_RDONLY, &status, error);
    if (fd < 0)
        return -1;
    search_file(search, fd, call->path);
    return search->met_binary ? fs_not_text(call->path, error) : 0;
}

int fs_grep(FsCall *call, Error **error) {
    Search search = {.call = call};
    int status = search_prepare(&search, call->request, error) < 0 ? -1 : search_path(&search, error);
    if (search.has_regex)
        regfree(&search.regex);
    free(search.literal);
    buf_clear(&search.text);
    return status;
}
