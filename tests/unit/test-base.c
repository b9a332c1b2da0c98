/* Text, paths, tasks and child processes. */
#include "tests/unit/unit.h"

#include "daemon/base/base64.h"
#include "daemon/base/process.h"
#include "daemon/rpc/rpc.h"
#include "proto/file.h"
#include "proto/text.h"

#include <errno.h>
#include <signal.h>
#include <uv.h>

TABLE_DECLARE(rpc_methods, Method);

static void assert_text(char *actual, const char *expected) {
    assert_string_equal(actual, expected);
    free(actual);
}

TEST(guest_text_cannot_drive_a_terminal) {
    assert_text(text_safe("a\033[2J\r\n\x7f\xc2\x9b\x9b é☃"), "a\\x1b[2J\\x0d\\x0a\\x7f\\xc2\\x9b\\x9b é☃");
    assert_text(text_safe_lines("a\n\tb\r"), "a\n\tb\\x0d");
    assert_text(text_shell_word("it's $x"), "'it'\\''s $x'");
}

TEST(an_excerpt_is_valid_wherever_it_is_cut) {
    Excerpt excerpt = {.limit = 8};
    AUTO_BUF Buf text = {0};
    for (int i = 0; i < 10; i++)
        excerpt_add(&excerpt, "☃", 3);
    excerpt_render(&excerpt, &text);
    excerpt_clear(&excerpt);
    assert_string_equal(text.data, "☃\uFFFD\n[... 22 bytes cut ...]\n\uFFFD☃");
    buf_clear(&text);
    text_add_utf8(&text, "\xed\xa0\x80\xc0\xaf", 5); /* a surrogate, and an overlong slash */
    assert_string_equal(text.data, "\uFFFD\uFFFD\uFFFD\uFFFD\uFFFD");
}

TEST(paths_compare_by_component) {
    assert_string_equal(path_below("/a/b/c", "/a"), "b/c");
    assert_string_equal(path_below("/a", "/a"), "");
    assert_string_equal(path_below("/a", "/"), "a");
    assert_null(path_below("/ab", "/a"));
    assert_string_equal(text_tail("1\n2\n3\n", 2), "2\n3\n");
}

TEST(base64_refuses_what_it_would_drop) {
    AUTO_BUF Buf bytes = {0};
    assert_int_equal(base64_decode("aGVs\nbG8=", &bytes), 0);
    assert_string_equal(bytes.data, "hello");
    assert_int_equal(base64_decode("aGVs-bG8=", &bytes), -1);
    assert_int_equal(base64_decode("aG!s", &bytes), -1);
}

TEST(no_two_methods_share_a_name) {
    AUTO_STRV Strv names = {0};
    TABLE_FOREACH (method, rpc_methods) {
        assert_false(strv_has(&names, (*method)->name));
        strv_add(&names, (*method)->name);
    }
    assert_true(strv_has(&names, "exec"));
}

/* Tasks only record what they see: cmocka's failures jump, which must not happen on another stack. */
static struct {
    int cancelled_errno, shielded, piped, timed_out, failed;
    Buf output;
    Error *failure;
} seen;

static void sleeper(UNUSED void *argument) {
    task_shield();
    seen.shielded = task_sleep(5);
    task_unshield();
    seen.cancelled_errno =
        command_run(&(Command){.argv = ARGV("sleep", "600")}, NULL) < 0 && task_sleep(-1) ? errno : 0;
}

static void first_task(UNUSED void *argument) {
    TaskGroup group = {0};
    task_spawn(&group, sleeper, NULL);
    task_group_cancel(&group);
    task_group_join(&group);

    AUTO_BUF Buf input = {0};
    memset(buf_reserve(&input, MIB), 'x', MIB);
    buf_commit(&input, MIB);
    seen.piped = command_run(&(Command){.argv = ARGV("cat"), .input = &input, .output = &seen.output}, NULL);
    seen.timed_out = command_run(&(Command){.argv = ARGV("sleep", "600"), .timeout_ms = 20}, NULL);
    seen.failed = command_check(
        &(Command){.argv = ARGV("sh", "-c", "echo $WHY >&2; exit 3"), .env = ARGV("WHY=so")}, &seen.failure);
}

TEST(tasks_run_commands_and_leave_the_loop_clean) {
    task_main(first_task, NULL);
    assert_int_equal(uv_loop_close(uv_default_loop()), 0);
    assert_int_equal(seen.shielded, 0);
    assert_int_equal(seen.cancelled_errno, ECANCELED);
    assert_int_equal(seen.piped, 0);
    assert_int_equal(seen.output.length, MIB);
    assert_int_equal(seen.timed_out, -1);
    assert_int_equal(seen.failed, -1);
    assert_string_equal(seen.failure->message, "sh failed with status 3:\nso");
}

int main(void) {
    signal(SIGPIPE, SIG_IGN);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(guest_text_cannot_drive_a_terminal),
        cmocka_unit_test(an_excerpt_is_valid_wherever_it_is_cut),
        cmocka_unit_test(paths_compare_by_component),
        cmocka_unit_test(base64_refuses_what_it_would_drop),
        cmocka_unit_test(no_two_methods_share_a_name),
        cmocka_unit_test(tasks_run_commands_and_leave_the_loop_clean),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
