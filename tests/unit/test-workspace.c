/* Ignore rules against git's own answers, the scanner without events, and a helper that lies. */
#include "daemon/base/paths.h"
#include "daemon/workspace/git.h"
#include "daemon/workspace/transfer.h"
#include "daemon/workspace/workspace.h"
#include "proto/file.h"
#include "tests/unit/unit.h"

#include <sys/socket.h>
#include <unistd.h>

static char *scratch, *project;

static int set_up(UNUSED void **state) {
    AUTO_FREE char *made = xstrdup("/tmp/agentbox-unit-XXXXXX");
    scratch = realpath(mkdtemp(made), NULL);
    project = tree_join(scratch, "project");
    paths.home = scratch;
    setenv("HOME", scratch, 1);
    unsetenv("XDG_CONFIG_HOME");
    return dir_make(project, 0755, NULL);
}

static int tear_down(UNUSED void **state) {
    int status = tree_remove(scratch, NULL);
    free(scratch);
    free(project);
    return status;
}

static void put(const char *name, const char *text) {
    AUTO_FREE char *path = tree_join(project, name);
    AUTO_FREE char *parent = path_parent(path);
    assert_int_equal(dir_make(parent, 0755, NULL), 0);
    assert_int_equal(file_write(path, text, strlen(text), 0644, NULL), 0);
}

static void assert_holds(const char *folder, const char *expected) {
    AUTO_STRV Strv names = {0};
    dir_list(folder, &names, NULL);
    AUTO_FREE char *found = strv_join(&names, " ");
    assert_string_equal(found, expected);
}

static void on_changed(void *files, const char *path, const FileState *state) {
    if (S_ISREG(state->mode))
        map_ensure(files, path, sizeof(PathKey));
    else if (map_find(files, path))
        map_remove(files, map_find(files, path));
}

static void on_repository(UNUSED void *context, UNUSED const char *folder, UNUSED Buf *rules) {
}

static unsigned pick(size_t count) {
    static uint32_t seed = 1;
    seed = seed * 1664525 + 1013904223;
    return (unsigned)((seed >> 16) % count);
}

static void put_random_rules(const char *name) {
    static const char *const parts[] = {"a",      "b",    "*",    "**",   "*.c", "?",
                                        "[a-b]*", "[!a]", "a\\ ", "\\#x", "x.c", "a*b"};
    static const char *const starts[] = {"", "", "", "/", "!", "!/", "#"}, *const ends[] = {"", "", "/", " ",
                                                                                            "\r"};
    AUTO_BUF Buf rules = {0};
    for (unsigned lines = 1 + pick(4); lines--;) {
        buf_printf(&rules, "%s", starts[pick(COUNT(starts))]);
        for (unsigned count = 1 + pick(3); count--;)
            buf_printf(&rules, "%s%s", parts[pick(COUNT(parts))], count ? "/" : "");
        buf_printf(&rules, "%s\n", ends[pick(COUNT(ends))]);
    }
    put(name, rules.data);
}

/* With no inotify descriptor, which is also how a scanner works once the watches have run out. */
TEST(scanner_ignores_what_git_ignores) {
    static const char *const folders[] = {"", "a", "b", "a/a", "a/b", "a/b/a", "b/ab"};
    static const char *const files[] = {"x.c", "#x", "a ", "c", "aab"};
    for (size_t i = 0; i < COUNT(folders) * COUNT(files); i++) {
        AUTO_FREE char *path = tree_join(folders[i % COUNT(folders)], files[i / COUNT(folders)]);
        put(path, "");
    }
    AUTO_BUF Buf listed = {0};
    const Git git = {.folder = project, .output = &listed};
    assert_int_equal(git_run(&git, ARGV("init", "-q"), NULL), 0);
    AUTO_TREE Tree tree = TREE_INIT;
    PathMap seen = {0};
    tree_open(&tree, project);
    Scanner *scanner = scanner_new(
        &tree,
        &(ScanOptions){.events = -1, .changed = on_changed, .repository = on_repository, .context = &seen});
    for (int round = 0; round < 300; round++) {
        put_random_rules(".gitignore");
        put_random_rules("a/.gitignore");
        scanner_update(scanner);
        assert_false(scanner_quiet(scanner));
        assert_int_equal(git_run(&git, ARGV("ls-files", "-z", "--others", "--exclude-standard"), NULL), 0);
        size_t count = 0;
        for (size_t at = 0; at < listed.length; at += strlen(listed.data + at) + 1, count++)
            assert_non_null(map_find(&seen, listed.data + at));
        assert_int_equal(seen.count, count);
    }
    scanner_free(scanner);
    map_clear(&seen);
}

TEST(rules_of_an_outer_folder_keep_their_meaning) {
    Ignore outer = {0};
    AUTO_BUF Buf text = {0};
    ignore_add(&outer, "*.o\n/other/x\n/p*/app/dist/\n!**/app/keep.o\n/top\n");
    ignore_rebase(&outer, "pkg/app", &text);
    assert_string_equal(text.data, "*.o\n/dist/\n!/**/app/keep.o\n!/keep.o\n");
    ignore_clear(&outer);
}

TEST(paths_are_judged) {
    for (const char *const *path = ARGV("", "/a", "a/", "a//b", ".", "..", "../x", "a/../b", "a/./b"); *path;
         path++)
        assert_false(tree_path_valid(*path));
    for (const char *const *path = ARGV(".git", "a/.GiT/config", ".git. ", "GIT~1/x", ".g\xe2\x80\x8cit",
                                        "a\\.git\\b", ".git::$INDEX_ALLOCATION", "a/.Agentbox/flake.nix");
         *path; path++)
        assert_true(tree_path_protected(*path));
    for (const char *const *path = ARGV("...", ".github/x", ".gitignore", "a.git", "a/.agentbox2"); *path;
         path++)
        assert_true(tree_path_valid(*path) && !tree_path_protected(*path));
    assert_false(link_leaves_tree("a/b/link", "../../c"));
    assert_true(link_leaves_tree("a/link", "../../c") && link_leaves_tree("link", "a/../../c") &&
                link_leaves_tree("link", "/c") && link_leaves_tree("link", ".git/hooks"));
}

TEST(urls_lose_their_secrets) {
    static const char *const cases[][2] = {
        {"https://token@a.test/r", "https://a.test/r"},
        {"https://me:p@ss@a.test:8443/@scope/r?key=1", "https://a.test:8443/@scope/r"},
        {"https://me:to/ken@a.test/r", "https://a.test/r"},
        {"ssh://git:password@a.test/r", "ssh://git@a.test/r"},
        {"helper::https://token@a.test/r", "helper::https://a.test/r"},
        {"git@a.test:r", "git@a.test:r"},
        {"file:///a#b", "file:///a#b"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        AUTO_FREE char *clean = git_without_secrets(cases[i][0]);
        assert_string_equal(clean, cases[i][1]);
    }
}

static void say_file(Wire *helper, const char *path, uint32_t mode, const char *content) {
    sync_send(helper, (SyncHeader){.type = SYNC_PUT, .number = mode, .size = 8}, path);
    sync_send_bytes(helper, content, strlen(content));
}

/* The daemon's end of a socket on which the helper has said its piece. */
static int having_said(Wire *helper, int *other_end) {
    int pair[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, pair), 0);
    *other_end = helper->out = pair[1];
    wire_flush(helper);
    shutdown(pair[1], SHUT_WR);
    return pair[0];
}

TEST(cp_writes_nothing_outside_its_target) {
    const struct {
        const char *path, *content;
        uint32_t mode;
    } lies[] = {{"./../x", "", S_IFREG},   {"../../x", "", S_IFREG},
                {"./link/x", "", S_IFREG}, {"./link/d/x", "", S_IFREG},
                {"./fifo", "", S_IFIFO},   {"./link", "", 0},
                {".", "..", S_IFLNK},      {"./long", "more than it said", S_IFREG}};
    AUTO_FREE char *target = tree_join(project, "target");
    for (size_t i = 0; i < COUNT(lies); i++) {
        AUTO_WIRE Wire helper = wire_new(-1, -1, -1);
        say_file(&helper, ".", S_IFDIR | 0755, "");
        say_file(&helper, "./link", S_IFLNK | 0777, "..");
        say_file(&helper, lies[i].path, lies[i].mode, lies[i].content);
        sync_send(&helper, (SyncHeader){.type = SYNC_RESULT}, "");
        AUTO_CLOSE int theirs = -1;
        AUTO_CLOSE int fd = having_said(&helper, &theirs);
        AUTO_WIRE Wire wire = wire_new(fd, fd, -1);
        assert_int_equal(transfer_receive(&wire, &(Transfer){.host = target, .box = "/x"}, NULL), -1);
        assert_holds(scratch, "project");
        assert_holds(project, "target");
        assert_holds(target, "link");
    }
}

/* Pulls from a helper that reports one new file. */
static int pull_one(const char *path, uint32_t mode, Request *request) {
    const FileState state = {.mode = mode, .size = 1};
    AUTO_WIRE Wire helper = wire_new(-1, -1, -1);
    sync_send(&helper, (SyncHeader){.type = SYNC_CHANGE, .state = state}, path);
    sync_send(&helper, (SyncHeader){.type = SYNC_END}, "");
    sync_send(&helper, (SyncHeader){.type = SYNC_DATA, .state = state}, "");
    sync_send_bytes(&helper, "x", 1);
    sync_send(&helper, (SyncHeader){.type = SYNC_END}, "");
    AUTO_CLOSE int theirs = -1;
    int fd = having_said(&helper, &theirs);
    AUTO_FREE char *store = tree_join(scratch, "store");
    tree_remove(store, NULL);
    Workspace *workspace = xalloc(sizeof(Workspace));
    *workspace = (Workspace){.tree = TREE_INIT, .events = -1, .wire = wire_new(fd, fd, -1)};
    workspace->setup = (Setup){.folder = xstrdup(project),
                               .backups = tree_join(store, "backups"),
                               .store = tree_join(store, "pack"),
                               .excluded = xstrdup("")};
    assert_int_equal(workspace_open(workspace, NULL), 0);
    int status = workspace_pull(workspace, request, NULL);
    workspace_free(workspace);
    tree_remove(store, NULL);
    return status;
}

TEST(pull_writes_nothing_outside_the_project) {
    AUTO_REQUEST Request request = {.force = true};
    AUTO_FREE char *link = tree_join(project, "link");
    AUTO_FREE char *absolute = tree_join(scratch, "x");
    assert_int_equal(symlink("..", link), 0);
    for (const char *const *path = ARGV("../x", "a/../../x", absolute, ""); *path; path++)
        assert_int_equal(pull_one(*path, S_IFREG | 0644, &request), -1);
    assert_int_equal(pull_one("setuid", S_IFREG | 04755, &request), -1);
    assert_int_equal(pull_one("device", S_IFCHR | 0666, &request), -1);
    for (const char *const *path = ARGV("link/x", ".git/config", "a/.git", ".agentbox/x", "honest"); *path;
         path++)
        assert_int_equal(pull_one(*path, S_IFREG | 0644, &request), 0);
    assert_int_equal(request.conflicts.count, 1);
    assert_int_equal(request.refused.count, 3);
    assert_holds(scratch, "project");
    assert_holds(project, "honest link");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(scanner_ignores_what_git_ignores, set_up, tear_down),
        cmocka_unit_test(rules_of_an_outer_folder_keep_their_meaning),
        cmocka_unit_test(paths_are_judged),
        cmocka_unit_test(urls_lose_their_secrets),
        cmocka_unit_test_setup_teardown(cp_writes_nothing_outside_its_target, set_up, tear_down),
        cmocka_unit_test_setup_teardown(pull_writes_nothing_outside_the_project, set_up, tear_down),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
