#include "proto/tree-scan.h"

#include "proto/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <sys/vfs.h>
#include <unistd.h>

typedef struct Node Node;

typedef struct Folder {
    List children;
    Ignore rules;
    int watch;
    bool ignored, included; /* passed on to all below */
    bool repository;        /* the rules of the folders above end here */
} Folder;

struct Node {
    PathKey key;
    Node *parent;
    List sibling;
    Folder *folder; /* NULL for a file */
    FileState state;
    unsigned pass;
    bool racy, linked;
};

struct Scanner {
    Tree *tree;
    ScanOptions options;
    Ignore excluded, included;
    PathMap nodes, pins, touched;
    Node **watched; /* by watch; the root stands in for every file with hard links */
    size_t watched_count;
    Node *root;
    unsigned pass;
    const PathMap *proposed; /* only in a trial */
    bool blind, links_touched;
    char *trouble;
};

static void note_trouble(Scanner *scanner, const char *path) {
    if (!scanner->trouble)
        scanner->trouble = strf("%.200s: %m", *path ? path : ".");
}

/* Other machines change these without the kernel knowing. */
static bool is_remote(int fd) {
    static const unsigned long kinds[] = {NFS_SUPER_MAGIC,  V9FS_MAGIC,       FUSE_SUPER_MAGIC,
                                          CIFS_SUPER_MAGIC, SMB2_SUPER_MAGIC, AFS_SUPER_MAGIC,
                                          CEPH_SUPER_MAGIC, 0x786f4256 /* vboxsf */};
    struct statfs system;
    bool known = fstatfs(fd, &system) == 0;
    for (size_t i = 0; known && i < COUNT(kinds); i++)
        if ((unsigned long)system.f_type == kinds[i])
            return true;
    return false;
}

static int add_watch(Scanner *scanner, int folder, const char *name, Node *owner) {
    if (scanner->blind)
        return -1;
    AUTO_FREE char *path = strf("/proc/self/fd/%d/%s", folder, name);
    int watch =
        inotify_add_watch(scanner->options.events, path, SCAN_EVENTS | IN_DONT_FOLLOW | IN_EXCL_UNLINK);
    if (watch < 0) {
        scanner->blind |= errno != ENOENT || streq(name, ".");
        return -1;
    }
    if ((size_t)watch >= scanner->watched_count) {
        size_t count = 2 * (size_t)watch;
        scanner->watched = xrealloc(scanner->watched, count * sizeof(Node *));
        while (scanner->watched_count < count)
            scanner->watched[scanner->watched_count++] = NULL;
    }
    /* A folder that was moved keeps its watch, which passes to the node of its new name. */
    scanner->watched[watch] = owner;
    return watch;
}

static void drop_watch(Scanner *scanner, Node *node) {
    int watch = node->folder->watch;
    if (watch > 0 && scanner->watched[watch] == node) {
        scanner->watched[watch] = NULL;
        inotify_rm_watch(scanner->options.events, watch);
    }
}

static void free_folder(Node *node) {
    if (node->folder)
        ignore_clear(&node->folder->rules);
    free(TAKE(node->folder));
}

static void remove_node(Scanner *scanner, Node *node) {
    if (node->folder) {
        LIST_FOREACH (child, &node->folder->children)
            remove_node(scanner, CONTAINER(child, Node, sibling));
        drop_watch(scanner, node);
        free_folder(node);
    }
    if (scanner->options.changed)
        scanner->options.changed(scanner->options.context, node->key.path, &(FileState){0});
    list_remove(&node->sibling);
    map_remove(&scanner->nodes, node);
}

static bool rules_ignore(const Node *parent, const char *path, bool folder) {
    for (const Node *at = parent; at; at = at->folder->repository ? NULL : at->parent) {
        if (!at->folder->rules.count)
            continue;
        Verdict verdict =
            ignore_match(&at->folder->rules, path + strlen(at->key.path) + (at->parent != NULL), folder);
        if (verdict != VERDICT_NONE)
            return verdict == VERDICT_MATCHED;
    }
    return false;
}

/* *standing comes in as that of the folder above, and goes out as that of path. */
static bool admits(const Scanner *scanner, const Node *parent, const char *path, bool folder,
                   Folder *standing) {
    const char *name = path_name(path);
    if (*name == '.' && (streq(name, ".git") || str_after(name, TREE_TEMPORARY)))
        return false;
    if (ignore_match(&scanner->excluded, path, folder) == VERDICT_MATCHED)
        return false;
    Verdict wanted = ignore_match(&scanner->included, path, folder);
    standing->included = wanted == VERDICT_NONE ? standing->included : wanted == VERDICT_MATCHED;
    standing->ignored = standing->ignored || rules_ignore(parent, path, folder);
    return !standing->ignored || standing->included || map_find(&scanner->pins, path) ||
           (folder && ignore_reaches_into(&scanner->included, path));
}

static void scan_folder(Scanner *scanner, Node *node, int fd);

static void record(Scanner *scanner, Node *node, const FileState *state) {
    bool changed = node->racy || !file_state_equal(state, &node->state);
    node->state = *state;
    node->racy = !S_ISDIR(state->mode) && file_state_racy(state);
    node->pass = scanner->pass;
    if (changed && scanner->options.changed)
        scanner->options.changed(scanner->options.context, node->key.path, state);
}

static void examine(Scanner *scanner, Node *parent, int fd, const char *path) {
    const char *name = path_name(path);
    Node *node = map_find(&scanner->nodes, path);
    struct stat status = {0};
    if (fstatat(fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0 && errno != ENOENT) {
        /* What cannot be seen must not count as deleted. */
        note_trouble(scanner, path);
        if (node)
            node->pass = scanner->pass;
        return;
    }
    bool folder = S_ISDIR(status.st_mode);
    Folder standing = *parent->folder;
    bool counts = (folder || S_ISREG(status.st_mode) || S_ISLNK(status.st_mode)) &&
                  admits(scanner, parent, path, folder, &standing);
    if (node && (!counts || folder != (node->folder != NULL)))
        remove_node(scanner, TAKE(node));
    if (!counts)
        return;
    if (!node && !tree_path_valid(path)) {
        errno = ENAMETOOLONG;
        note_trouble(scanner, path);
        return;
    }
    if (!node) {
        node = map_ensure(&scanner->nodes, path, sizeof(Node));
        node->parent = parent;
        node->folder = folder ? xalloc(sizeof(Folder)) : NULL;
        list_append(&parent->folder->children, &node->sibling);
    }
    /* A write through another name of the file reaches only a watch on the file itself. */
    node->linked = S_ISREG(status.st_mode) && status.st_nlink > 1;
    if (node->linked && add_watch(scanner, fd, name, scanner->root) >= 0)
        fstatat(fd, name, &status, AT_SYMLINK_NOFOLLOW);
    FileState state = file_state(&status);
    record(scanner, node, &state);
    if (node->folder) {
        node->folder->ignored = standing.ignored;
        node->folder->included = standing.included;
        scan_folder(scanner, node, openat(fd, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
    }
}

static int load_rules(Scanner *scanner, Node *node, int fd) {
    Folder *folder = node->folder;
    AUTO_BUF Buf outer = {0};
    AUTO_BUF Buf own = {0};
    AUTO_READER FileReader file = {0};
    folder->repository = !node->parent || faccessat(fd, ".git", F_OK, AT_SYMLINK_NOFOLLOW) == 0;
    if (folder->repository)
        scanner->options.repository(scanner->options.context, node->key.path, &outer);
    folder->ignored &= !folder->repository;
    ignore_clear(&folder->rules);
    ignore_add(&folder->rules, outer.data);
    const ProposedRules *proposed = scanner->proposed ? map_find(scanner->proposed, node->key.path) : NULL;
    if (proposed) {
        ignore_add(&folder->rules, proposed->text.data);
        return 0;
    }
    /* Like git, this follows no symlink to the rules. */
    if (file_reader_open(&file, fd, ".gitignore", false) < 0)
        return errno == ENOENT ? 0 : -1;
    if (S_ISREG(file.state.mode) && reader_to_buf(&file.reader, SCAN_MAX_RULES, &own) < 0)
        return -1;
    ignore_add(&folder->rules, own.data);
    return 0;
}

/* Takes over fd. The watch comes before the listing, so that nothing falls between them. */
static void scan_folder(Scanner *scanner, Node *node, int fd) {
    DIR *listing = fd < 0 ? NULL : fdopendir(fd);
    if (!listing) {
        if (errno != ENOENT && errno != ENOTDIR && errno != ELOOP)
            note_trouble(scanner, node->key.path);
        fd_close(&fd);
        return;
    }
    int watch = add_watch(scanner, fd, ".", node);
    if (watch != node->folder->watch) {
        drop_watch(scanner, node);
        scanner->blind |= watch >= 0 && is_remote(fd);
    }
    node->folder->watch = watch;
    /* Without its rules a folder stays as it was: ignored files must not slip in. */
    if (load_rules(scanner, node, fd) < 0) {
        AUTO_FREE char *path = tree_join(node->key.path, ".gitignore");
        note_trouble(scanner, path);
        closedir(listing);
        return;
    }
    for (const struct dirent *entry; (errno = 0, entry = readdir(listing));) {
        if (streq(entry->d_name, ".") || streq(entry->d_name, ".."))
            continue;
        AUTO_FREE char *path = tree_join(node->key.path, entry->d_name);
        examine(scanner, node, fd, path);
    }
    if (errno && errno != ENOENT)
        note_trouble(scanner, node->key.path);
    else
        LIST_FOREACH (child, &node->folder->children)
            if (CONTAINER(child, Node, sibling)->pass != scanner->pass)
                remove_node(scanner, CONTAINER(child, Node, sibling));
    closedir(listing);
}

void scanner_touch(Scanner *scanner, const char *path) {
    map_ensure(&scanner->touched, path, sizeof(PathKey));
}

static void take_event(Scanner *scanner, const struct inotify_event *event) {
    Node *node =
        event->wd >= 0 && (size_t)event->wd < scanner->watched_count ? scanner->watched[event->wd] : NULL;
    if (event->mask & (IN_Q_OVERFLOW | IN_UNMOUNT))
        scanner_touch(scanner, "");
    if (scanner->options.event)
        scanner->options.event(scanner->options.context, event->wd, event->len ? event->name : "");
    if (!node)
        return;
    if (!event->len) {
        scanner->links_touched |= node == scanner->root;
    } else {
        bool rules = streq(event->name, ".gitignore") || streq(event->name, ".git");
        AUTO_FREE char *path = tree_join(node->key.path, rules ? "" : event->name);
        scanner_touch(scanner, path);
    }
}

void scanner_drain(Scanner *scanner) {
    _Alignas(struct inotify_event) char events[16 * KIB];
    /* Only what is there now, or a busy writer could keep this going for ever. */
    int left = 0;
    ioctl(scanner->options.events, FIONREAD, &left);
    for (ssize_t n; left > 0 && (n = read(scanner->options.events, events, sizeof(events))) > 0;
         left -= (int)n)
        for (const char *at = events; at < events + n;) {
            const struct inotify_event *event = (const void *)at;
            take_event(scanner, event);
            at += sizeof(*event) + event->len;
        }
}

static Node *parent_of(const Scanner *scanner, const char *path) {
    const char *slash = strrchr(path, '/');
    AUTO_FREE char *folder = xstrndup(path, slash ? (size_t)(slash - path) : 0);
    Node *node = map_find(&scanner->nodes, folder);
    return node && node->folder ? node : NULL;
}

void scanner_update(Scanner *scanner) {
    scanner_drain(scanner);
    if (scanner->links_touched)
        for (const Node *node = NULL; (node = map_next(&scanner->nodes, node));)
            if (node->linked)
                scanner_touch(scanner, node->key.path);
    bool everywhere = scanner->blind || map_find(&scanner->touched, "");
    AUTO_STRV Strv paths = {0};
    for (const PathKey *key = NULL; !everywhere && (key = map_next(&scanner->touched, key));)
        strv_add(&paths, key->path);
    strv_sort(&paths);
    map_clear(&scanner->touched);
    scanner->links_touched = false;
    scanner->pass++;
    tree_forget(scanner->tree);
    if (everywhere)
        scan_folder(scanner, scanner->root, tree_folder(scanner->tree, "", O_RDONLY));
    for (size_t i = 0; i < paths.count; i++) {
        Node *parent = parent_of(scanner, paths.items[i]);
        /* A folder that this pass has reached was scanned whole. */
        int fd =
            parent && parent->pass != scanner->pass ? tree_parent(scanner->tree, paths.items[i], false) : -1;
        if (fd >= 0)
            examine(scanner, parent, fd, paths.items[i]);
    }
}

void scanner_pin(Scanner *scanner, const char *path) {
    AUTO_FREE char *rest = xstrdup(path);
    for (char *end = rest + strlen(rest); end && !(*end = '\0', map_find(&scanner->pins, rest));
         end = strrchr(rest, '/')) {
        map_ensure(&scanner->pins, rest, sizeof(PathKey));
        if (!map_find(&scanner->nodes, rest))
            scanner_touch(scanner, rest);
    }
}

void scanner_unpin_all(Scanner *scanner) {
    map_clear(&scanner->pins);
    scanner_touch(scanner, "");
}

bool scanner_admits(Scanner *scanner, const char *path) {
    const Node *parent = scanner->root;
    Folder standing = *parent->folder;
    for (const char *slash = path; (slash = strchr(slash, '/')); slash++) {
        AUTO_FREE char *folder = xstrndup(path, (size_t)(slash - path));
        const Node *node = map_find(&scanner->nodes, folder);
        if (node && node->folder) {
            parent = node;
            standing = *node->folder;
        } else if (!admits(scanner, parent, folder, true, &standing)) {
            return false;
        }
    }
    return admits(scanner, parent, path, false, &standing);
}

bool scanner_quiet(const Scanner *scanner) {
    int waiting = 1;
    return !scanner->blind && !scanner->touched.count && !scanner->links_touched &&
           ioctl(scanner->options.events, FIONREAD, &waiting) == 0 && !waiting;
}

bool scanner_blind(const Scanner *scanner) {
    return scanner->blind;
}

char *scanner_take_trouble(Scanner *scanner) {
    return TAKE(scanner->trouble);
}

static void plant_root(Scanner *scanner) {
    scanner->root = map_ensure(&scanner->nodes, "", sizeof(Node));
    scanner->root->folder = xalloc(sizeof(Folder));
    scanner_touch(scanner, "");
}

static void clear_nodes(Scanner *scanner) {
    for (Node *node = NULL; (node = map_next(&scanner->nodes, node));)
        free_folder(node);
    map_clear(&scanner->nodes);
    map_clear(&scanner->touched);
    free(scanner->trouble);
}

void scanner_try_rules(const Scanner *scanner, const PathMap *proposed, Strv *exposed) {
    Scanner trial = {.tree = scanner->tree,
                     .options = scanner->options,
                     .excluded = scanner->excluded,
                     .included = scanner->included,
                     .proposed = proposed,
                     .blind = true};
    trial.options.events = -1;
    trial.options.changed = NULL;
    plant_root(&trial);
    scanner_update(&trial);
    for (const Node *node = NULL; (node = map_next(&trial.nodes, node));)
        if (!node->folder && !map_find(&scanner->nodes, node->key.path))
            strv_add(exposed, node->key.path);
    clear_nodes(&trial);
}

Scanner *scanner_new(Tree *tree, const ScanOptions *options) {
    Scanner *scanner = xalloc(sizeof(Scanner));
    *scanner = (Scanner){.tree = tree, .options = *options, .blind = options->events < 0};
    ignore_add(&scanner->excluded, options->excluded);
    ignore_add(&scanner->included, options->included);
    plant_root(scanner);
    return scanner;
}

void scanner_free(Scanner *scanner) {
    if (!scanner)
        return;
    clear_nodes(scanner);
    map_clear(&scanner->pins);
    ignore_clear(&scanner->excluded);
    ignore_clear(&scanner->included);
    free(scanner->watched);
    free(scanner);
}
