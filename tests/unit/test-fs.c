/* The file server's messages, as a hostile guest might send them. */
#include "proto/fs.h"

#include <setjmp.h>

#include <cmocka.h>

static int take(const char *text) {
    AUTO_BUF Buf input = {0};
    AUTO_BUF Buf content = {0};
    AUTO_JSON Json *header = NULL;
    buf_printf(&input, "%s", text);
    return fs_message_take(&input, &header, &content, NULL);
}

static void test_a_message_is_taken_only_when_whole(UNUSED void **state) {
    AUTO_JSON Json *sent = JSON_OBJECT("path", "a\nb");
    AUTO_JSON Json *header = NULL;
    AUTO_BUF Buf bytes = {0};
    AUTO_BUF Buf wire = {0};
    AUTO_BUF Buf input = {0};
    AUTO_BUF Buf content = {0};
    buf_add(&bytes, "\n\0x", 3);
    fs_message_add(&wire, sent, &bytes);
    for (size_t i = 0; i < wire.length; i++) {
        buf_add(&input, wire.data + i, 1);
        assert_int_equal(fs_message_take(&input, &header, &content, NULL), i + 1 == wire.length);
    }
    assert_string_equal(json_str(header, "path"), "a\nb");
    assert_int_equal(content.length, 3);
    assert_memory_equal(content.data, "\n\0x", 3);
}

static void test_bad_headers_are_refused(UNUSED void **state) {
    static const char *const headers[] = {"\n",
                                          "[]\n",
                                          "{}\n",
                                          "{\"length\":-1}\n",
                                          "{\"length\":\"1\"}\n",
                                          "{\"length\":16777217}\n",
                                          "{\"length\":99999999999999999999}\n"};
    for (size_t i = 0; i < COUNT(headers); i++)
        assert_int_equal(take(headers[i]), -1);
    AUTO_FREE char *endless = strf("%*s", (int)FS_MAX_HEADER, "");
    assert_int_equal(take(endless), -1);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_a_message_is_taken_only_when_whole),
                                       cmocka_unit_test(test_bad_headers_are_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
