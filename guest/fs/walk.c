/* Listing folders and walking trees. Glob patterns are matched as anchored .gitignore rules, which mean the
 * same. */
#include "guest/fs/fs.h"

#include "proto/file.h"
#include "proto/tree-ignore.h"
#include "proto/tree.h"

#include <dirent.h>
#include <fcntl.h>
#include <unistd.h>

enum { MAX_ALTERNATIVES = 256 };

/* The rules of one .gitignore, and through `outer` those of the folders above it. */
typedef struct Level {
    Ignore rules;
    size_t prefix; /* the length of its folder's path, with the slash */
    const struct Level *outer;
} Level;

typedef struct Walk {
    FsCall *call;
    Ignore wanted;
    bool skips_ignored;
    size_t root_length; /* with the slash */
    int64_t deadline, unreadable;
    bool (*visit)(void *context, const WalkEntry *entry);
    void *context;
} Walk;

static int compare_entries(const void *a, const void *b) {
    return strcmp(*(char *const *)a + 1, *(char *const *)b + 1);
}

/* Each item is a DT_ byte followed by the name. */
static void list_folder(DIR *folder, Strv *entries) {
    for (struct dirent *entry; (entry = readdir(folder));) {
        struct stat status;
        unsigned char type = entry->d_type;
        if (streq(entry->d_name, ".") || streq(entry->d_name, ".."))
            continue;
        if (type == DT_UNKNOWN && fstatat(dirfd(folder), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0)
            type = IFTODT(status.st_mode);
        size_t size = strlen(entry->d_name) + 1;
        char *item = xalloc(size + 1);
        *item = (char)type;
        memcpy(item + 1, entry->d_name, size);
        strv_take(entries, item);
    }
    if (entries->count)
        qsort(entries->items, entries->count, sizeof(char *), compare_entries);
}

static char *child_path(const char *folder, const char *name) {
    char *path = xalloc(strlen(folder) + strlen(name) + 2);
    stpcpy(stpcpy(stpcpy(path, folder), str_ends(folder, "/") ? "" : "/"), name);
    return path;
}

/* A symlink is described by what it leads to, since that is what reading or listing it gives. */
static bool add_entry(void *context, const WalkEntry *entry) {
    FsCall *call = context;
    struct stat status;
    if (fstatat(entry->folder, entry->name, &status, 0) < 0 &&
        fstatat(entry->folder, entry->name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return true;
    if (!fs_make_room(call))
        return false;
    const char *type = S_ISDIR(status.st_mode) ? "folder" : S_ISREG(status.st_mode) ? "file" : "other";
    fs_add_field(call, "%s", entry->path);
    fs_add_field(call, "%s", type);
    fs_add_field(call, "%lld", (long long)status.st_size);
    fs_add_field(call, "%lld", (long long)fs_modified_ms(&status));
    return true;
}

int fs_ls(FsCall *call, Error **error) {
    DIR *folder = opendir(call->path);
    if (!folder)
        return error_errno(error, "cannot list %s", call->path);
    AUTO_STRV Strv entries = {0};
    list_folder(folder, &entries);
    for (size_t i = 0; i < entries.count; i++) {
        AUTO_FREE char *path = child_path(call->path, entries.items[i] + 1);
        if (!add_entry(call, &(WalkEntry){dirfd(folder), entries.items[i] + 1, path}))
            break;
    }
    closedir(folder);
    return 0;
}

/* The first of the characters `stops` that is not escaped, in brackets or in inner braces; or the text's end.
 */
static const char *scan_to(const char *at, const char *stops) {
    for (unsigned depth = 0; *at && (depth || !strchr(stops, *at)); at++) {
        const char *close = *at == '[' && at[1] ? strchr(at + 2, ']') : NULL;
        if (close)
            at = close;
        else if (*at == '\\' && at[1])
            at++;
        else
            depth += (*at == '{') - (*at == '}' && depth);
    }
    return at;
}

/* Adds a rule for each alternative of {a,b}. Braces before `from` stand for themselves. */
static int add_pattern(Ignore *rules, const char *pattern, size_t from, Error **error) {
    const char *open = scan_to(pattern + from, "{");
    const char *close = *open ? scan_to(open + 1, "}") : open;
    if (*open && (!*close || scan_to(open + 1, ",}") == close))
        return add_pattern(rules, pattern, (size_t)(open + 1 - pattern), error);
    if (!*open) {
        if (rules->count >= MAX_ALTERNATIVES)
            return error_kind(error, "limit", "the pattern has more than %d alternatives", MAX_ALTERNATIVES);
        AUTO_FREE char *line = strf("/%s", pattern);
        size_t before = rules->count;
        ignore_add(rules, line);
        return rules->count > before ? 0 : error_kind(error, "usage", "the glob pattern is empty");
    }
    for (const char *start = open + 1, *end; start <= close; start = end + 1) {
        end = scan_to(start, ",}");
        int before = (int)(open - pattern);
        AUTO_FREE char *chosen = strf("%.*s%.*s%s", before, pattern, (int)(end - start), start, close + 1);
        if (add_pattern(rules, chosen, (size_t)before, error) < 0)
            return -1;
    }
    return 0;
}

static void level_clear(Level *level) {
    ignore_clear(&level->rules);
}

static void level_load(Level *level, const char *folder) {
    AUTO_FREE char *path = child_path(folder, ".gitignore");
    AUTO_BUF Buf text = {0};
    level->prefix = strlen(path) - strlen(".gitignore");
    if (file_read(path, MIB, &text, NULL) == 0)
        ignore_add(&level->rules, buf_text(&text));
}

static bool is_left_out(const Level *level, const WalkEntry *entry) {
    static const char *const endless[] = {"/proc", "/sys", "/dev"};
    for (size_t i = 0; entry->type == DT_DIR && i < COUNT(endless); i++)
        if (streq(entry->path, endless[i]))
            return true;
    for (; level; level = level->outer) {
        Verdict verdict = ignore_match(&level->rules, entry->path + level->prefix, entry->type == DT_DIR);
        if (verdict != VERDICT_NONE)
            return verdict == VERDICT_MATCHED;
    }
    return streq(entry->name, ".git");
}

/* Returns false to end the whole walk. */
static bool walk_folder(Walk *walk, const char *path, const Level *outer) {
    DIR *folder = strlen(path) < TREE_MAX_PATH ? opendir(path) : NULL;
    walk->unreadable += !folder;
    if (!folder)
        return true;
    __attribute__((cleanup(level_clear))) Level level = {.outer = outer};
    if (walk->skips_ignored)
        level_load(&level, path);
    AUTO_STRV Strv entries = {0};
    list_folder(folder, &entries);
    bool going = true;
    for (size_t i = 0; going && i < entries.count; i++) {
        AUTO_FREE char *child = child_path(path, entries.items[i] + 1);
        WalkEntry entry = {dirfd(folder), entries.items[i] + 1, child, (unsigned char)*entries.items[i]};
        const char *relative = child + walk->root_length;
        if (i % 32 == 0 && now_ms() > walk->deadline) {
            json_set_bool(walk->call->result, "truncated", true);
            going = false;
        }
        if (!going || is_left_out(&level, &entry))
            continue;
        if (ignore_match(&walk->wanted, relative, entry.type == DT_DIR) == VERDICT_MATCHED)
            going = walk->visit(walk->context, &entry);
        if (going && entry.type == DT_DIR && ignore_reaches_into(&walk->wanted, relative))
            going = walk_folder(walk, child, &level);
    }
    closedir(folder);
    return going;
}

/* The top of the repository that holds a folder, or else the folder itself. */
static char *repository_top(const char *folder) {
    for (char *top = xstrdup(folder);;) {
        AUTO_FREE char *git = child_path(top, ".git");
        if (file_exists(git))
            return top;
        AUTO_FREE char *inner = top;
        if (streq(inner, "/"))
            return xstrdup(folder);
        top = path_parent(inner);
    }
}

/* Collects the rules on the way down from folder to the walk's root, and then walks. */
static void walk_from(Walk *walk, const char *folder, const Level *outer) {
    const char *root = walk->call->path;
    if (streq(folder, root)) {
        walk_folder(walk, root, outer);
        return;
    }
    __attribute__((cleanup(level_clear))) Level level = {.outer = outer};
    level_load(&level, folder);
    AUTO_FREE char *next = xstrndup(root, level.prefix + strcspn(root + level.prefix, "/"));
    walk_from(walk, next, &level);
}

int fs_walk(FsCall *call, const char *pattern, bool (*visit)(void *context, const WalkEntry *entry),
            void *context, Error **error) {
    AUTO_CLOSE int root = open(call->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (root < 0)
        return error_errno(error, "cannot search %s", call->path);
    while (str_after(pattern, "./"))
        pattern += 2;
    if (strchr(pattern, '\n') || str_after(pattern, "../") || strstr(pattern, "/../"))
        return error_kind(error, "usage",
                          "a glob pattern cannot hold \"..\" or a line break; choose the path instead");
    Walk walk = {.call = call,
                 .skips_ignored = json_flag(call->request, "skipIgnored"),
                 .root_length = strlen(call->path) + !str_ends(call->path, "/"),
                 .deadline = now_ms() + FS_SEARCH_MS,
                 .visit = visit,
                 .context = context};
    int status = add_pattern(&walk.wanted, pattern, 0, error);
    AUTO_FREE char *top = walk.skips_ignored ? repository_top(call->path) : xstrdup(call->path);
    if (status == 0)
        walk_from(&walk, top, NULL);
    ignore_clear(&walk.wanted);
    json_set_int(call->result, "unreadable", json_int(call->result, "unreadable", 0) + walk.unreadable);
    return status;
}

int fs_glob(FsCall *call, Error **error) {
    return fs_walk(call, json_str(call->request, "pattern"), add_entry, call, error);
}
