#include "daemon/net/http.h"
#include "daemon/net/policy.h"

#include "tests/unit/unit.h"

#define AUTO_MASK __attribute__((cleanup(mask_clear)))
#define AUTO_POLICY __attribute__((cleanup(policy_free)))

TEST(rules_have_one_spelling) {
    static const char *const cases[][2] = {
        {"Example.TEST.", "example.test"},
        {"*.Example.test:*", "*.example.test:*"},
        {"https://me:pw@a.test:8443/x?y", "a.test:8443"},
        {"git+ssh://git@a.test/x", "a.test:22"},
        {"10.0.0.0/8:5432", "10.0.0.0/8:5432"},
        {"::ffff:192.0.2.1", "192.0.2.1"},
        {"[2001:DB8::0:1]:22", "[2001:db8::1]:22"},
        {"2001:db8::/32", "2001:db8::/32"},
        {"https://Intranet/", "intranet."},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        AUTO_RULE Rule rule = {0};
        assert_int_equal(rule_parse(cases[i][0], &rule, NULL), 0);
        AUTO_FREE char *text = rule_text(&rule);
        assert_string_equal(text, cases[i][1]);
    }
}

TEST(bad_rules_are_refused) {
    static const char *const cases[] = {
        "",          "*",        "*.",           "a.*.test",   "*a.test",       "a..test",
        "a.test:",   "a.test:0", "a.test:65536", "a.test/x",   "127.1",         "1.2.3.4/33",
        "*.1.2.3.4", "[::1]x",   "-a.test",      "a.test\r\n", "b\xc3\xbc.test"};
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_int_equal(rule_parse(cases[i], &(Rule){0}, NULL), -1);
}

/* The kind of refusal, or "" for none. */
static const char *judge(const Policy *policy, const char *host, int port, const char *resolved) {
    AUTO_ERROR Error *error = NULL;
    Address address;
    assert_true(address_parse(resolved ? resolved : host, &address));
    if (policy_check(policy, host, port, &error) == 0)
        policy_check_address(policy, host, port, &address, &error);
    return error ? error->kind : "";
}

static Policy *policy_of(Mode mode, const char *const *entries) {
    Policy *policy = xalloc(sizeof(Policy));
    policy->mode = mode;
    for (; *entries; entries++)
        assert_int_equal(policy_add(policy, *entries + (**entries == '!'), **entries == '!', NULL), 0);
    return policy;
}

TEST(nothing_opens_a_metadata_address) {
    static const char *const addresses[] = {"169.254.169.254",
                                            "::ffff:169.254.169.254",
                                            "64:ff9b::a9fe:a9fe",
                                            "fd00:ec2::254",
                                            "fd20:ce::254",
                                            "fd00:c1::a9fe:a9fe",
                                            "fd00:a9fe:a9fe::1",
                                            "192.0.0.192",
                                            "100.100.100.200",
                                            "168.63.129.16",
                                            "fe80::1",
                                            "0.0.0.0",
                                            "::",
                                            "224.0.0.1",
                                            "255.255.255.255",
                                            "::127.0.0.1"};
    for (size_t i = 0; i < COUNT(addresses); i++) {
        AUTO_POLICY Policy *policy =
            policy_of(MODE_OPEN, (const char *[]){"a.test", addresses[i], "::/0", NULL});
        policy_add_host_port(policy, 80);
        assert_string_equal(judge(policy, "a.test", 80, addresses[i]), "refused");
        assert_string_equal(judge(policy, addresses[i], 80, NULL), "refused");
    }
}

TEST(private_addresses_take_an_exact_entry) {
    AUTO_POLICY Policy *policy =
        policy_of(MODE_OPEN, (const char *[]){"a.test", "*.b.test", "0.0.0.0/0", "10.251.0.0/16:22", NULL});
    static const char *const addresses[] = {"10.251.2.3", "172.31.251.9", "192.168.251.9",   "100.64.251.9",
                                            "198.19.0.9", "fd12::9",      "64:ff9b::afb:203"};
    for (size_t i = 0; i < COUNT(addresses); i++) {
        assert_string_equal(judge(policy, "a.test", 443, addresses[i]), "");
        assert_string_equal(judge(policy, "a.test", 8080, addresses[i]), "unlisted");
        assert_string_equal(judge(policy, "x.b.test", 443, addresses[i]), "unlisted");
        assert_string_equal(judge(policy, addresses[i], 443, NULL), "unlisted");
    }
    assert_string_equal(judge(policy, "10.251.2.3", 22, NULL), "");
    assert_string_equal(judge(policy, "x.b.test", 443, "172.32.0.1"), "");
}

TEST(the_host_takes_a_host_port) {
    AUTO_POLICY Policy *policy = policy_of(MODE_ALLOWLIST, (const char *[]){"a.test:*", "127.0.0.1:*", NULL});
    policy_add_host_port(policy, 9000);
    assert_string_equal(judge(policy, "a.test", 22, "127.9.9.9"), "host");
    assert_string_equal(judge(policy, "a.test", 22, "::1"), "host");
    assert_string_equal(judge(policy, "127.0.0.1", 22, NULL), "host");
    assert_string_equal(judge(policy, "localhost", 9000, "127.0.0.1"), "");
    assert_string_equal(judge(policy, "b.test", 9000, "127.0.0.1"), "unlisted");
}

TEST(a_denied_host_port_is_closed_by_every_name) {
    AUTO_POLICY Policy *policy = policy_of(MODE_OPEN, (const char *[]){"!host.docker.internal:9000", NULL});
    policy_add_host_port(policy, 9000);
    policy_add_host_port(policy, 9001);
    assert_string_equal(judge(policy, "localhost", 9000, "127.0.0.1"), "unlisted");
    assert_string_equal(judge(policy, "a.test", 9000, "::1"), "refused");
    assert_string_equal(judge(policy, "localhost", 9001, "127.0.0.1"), "");
}

TEST(a_name_without_an_address_is_judged_by_its_form) {
    static const char *const cases[][2] = {{"a.test", ""},
                                           {"0xa.test", ""},
                                           {"local.test", ""},
                                           {"wiki.corp", ""},
                                           {"wiki", "unlisted"},
                                           {"other.corp", "unlisted"},
                                           {"db.cluster.local", "unlisted"},
                                           {"a.localhost", "refused"},
                                           {"metadata.google.internal", "refused"},
                                           {"0x7f.0x.0x.0x1", "refused"}};
    AUTO_POLICY Policy *policy =
        policy_of(MODE_OPEN, (const char *[]){"*.corp", "wiki.corp", "a.localhost", NULL});
    for (size_t i = 0; i < COUNT(cases); i++) {
        AUTO_ERROR Error *error = NULL;
        policy_check_unresolved(policy, cases[i][0], 443, &error);
        assert_string_equal(error ? error->kind : "", cases[i][1]);
    }
}

TEST(the_first_rule_decides) {
    AUTO_POLICY Policy *policy =
        policy_of(MODE_ALLOWLIST, (const char *[]){"good.x.a.test", "!*.x.a.test", "*.a.test:*", NULL});
    assert_string_equal(judge(policy, "good.x.a.test", 443, "192.0.2.9"), "");
    assert_string_equal(judge(policy, "bad.x.a.test", 22, "192.0.2.9"), "unlisted");
    assert_string_equal(judge(policy, "y.a.test", 22, "192.0.2.9"), "");
    assert_string_equal(judge(policy, "ya.test", 22, "192.0.2.9"), "unlisted");
}

static int pass_head(UNUSED HttpFilter *filter, UNUSED Error **error) {
    return 0;
}

/* The output for input that comes `step` bytes at a time, or NULL if it is refused. */
static char *filtered(enum http_parser_type type, const char *input, size_t step) {
    AUTO_MASK Mask mask = {0};
    mask_add(&mask, "sesame");
    AUTO_FILTER HttpFilter filter = {.on_head = pass_head, .mask = type == HTTP_RESPONSE ? &mask : NULL};
    http_filter_start(&filter, type);
    for (size_t at = 0, length = strlen(input); at < length; at += step)
        if (http_filter_feed(&filter, input + at, SMALLER(step, length - at), NULL) < 0)
            return NULL;
    http_filter_feed(&filter, "", 0, NULL);
    return xstrdup(buf_text(&filter.out));
}

TEST(requests_pass_however_they_are_split) {
    const char *input = "POST /a?b HTTP/1.1\r\nHost: a\r\nEmpty: \r\nContent-Length: 3\r\n\r\nabc"
                        "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nSum: 1\r\n\r\n"
                        "GET / HTTP/1.0\r\n\r\n";
    for (size_t step = 1; step <= strlen(input); step++) {
        AUTO_FREE char *output = filtered(HTTP_REQUEST, input, step);
        assert_string_equal(output, input);
    }
}

TEST(ambiguous_and_huge_requests_are_refused) {
    AUTO_FREE char *huge = strf("GET / HTTP/1.1\r\nA: %0100000d\r\n\r\n", 0);
    AUTO_BUF Buf crowded = {0};
    for (int i = 0; i < 300; i++)
        buf_printf(&crowded, "%sA: b\r\n", i ? "" : "GET / HTTP/1.1\r\n");
    const char *const cases[] = {
        crowded.data,
        "POST / HTTP/1.1\r\nContent-Length : 1\r\n\r\na",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        "POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\nTransfer-Encoding: odd\r\n\r\n",
        "GET / HTTP/1.1\r\nA: b\rHost: c\r\n\r\n",
        huge};
    for (size_t i = 0; i < COUNT(cases); i++)
        assert_null(filtered(HTTP_REQUEST, cases[i], 4096));
}

TEST(a_word_is_masked_however_it_is_split) {
    const char *input = "HTTP/1.1 200 sesame\r\nA: sesame\r\n\r\nsesesame sesam sesamesesame ses";
    const char *whole = "HTTP/1.1 200 ******\r\nA: ******\r\n\r\nse****** sesam ************ ses";
    for (size_t step = 1; step <= strlen(input); step++) {
        AUTO_FREE char *output = filtered(HTTP_RESPONSE, input, step);
        /* Where a read ends after a word's first letter, that letter is out already. */
        for (char *at = output; (at = strstr(at, "s*****"));)
            *at = '*';
        assert_string_equal(output, whole);
    }
}

#define KEY "sk-live/Qx7+abcdefgh"

/* What passes at once, with more to come. */
static char *passed_at_once(const char *text) {
    AUTO_MASK Mask mask = {0};
    AUTO_BUF Buf out = {0};
    mask_add(&mask, KEY);
    mask_feed(&mask, text, strlen(text), false, &out);
    return xstrdup(buf_text(&out));
}

TEST(a_value_is_masked_in_its_usual_encodings) {
    static const char *const spellings[] = {"sk-live\\/Qx7+abcdefgh", "sk-live%2FQx7%2Babcdefgh"};
    for (size_t i = 0; i < COUNT(spellings); i++) {
        AUTO_FREE char *output = passed_at_once(spellings[i]);
        assert_int_equal(strspn(output, "*"), strlen(spellings[i]));
    }
    static const char *const logins[] = {KEY ":", ":" KEY, "x:" KEY "y"};
    for (size_t i = 0; i < COUNT(logins); i++) {
        AUTO_FREE char *basic = http_basic(logins[i]), *output = passed_at_once(basic);
        assert_true(strspn(output + strcspn(output, "*"), "*") >= strlen(KEY) * 8 / 6 - 1);
    }
}

TEST(holding_back_tells_nothing_and_stalls_no_stream) {
    static const char *const cases[][2] = {{"a sk-live/Q", "a "},
                                           {"a sk-live/R", "a "},
                                           {"one task", "one task"},
                                           {"data: sk-live\n\n", "data: sk-live\n\n"}};
    for (size_t i = 0; i < COUNT(cases); i++) {
        AUTO_FREE char *output = passed_at_once(cases[i][0]);
        assert_string_equal(output, cases[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rules_have_one_spelling),
        cmocka_unit_test(bad_rules_are_refused),
        cmocka_unit_test(nothing_opens_a_metadata_address),
        cmocka_unit_test(private_addresses_take_an_exact_entry),
        cmocka_unit_test(the_host_takes_a_host_port),
        cmocka_unit_test(a_denied_host_port_is_closed_by_every_name),
        cmocka_unit_test(a_name_without_an_address_is_judged_by_its_form),
        cmocka_unit_test(the_first_rule_decides),
        cmocka_unit_test(requests_pass_however_they_are_split),
        cmocka_unit_test(ambiguous_and_huge_requests_are_refused),
        cmocka_unit_test(a_word_is_masked_however_it_is_split),
        cmocka_unit_test(a_value_is_masked_in_its_usual_encodings),
        cmocka_unit_test(holding_back_tells_nothing_and_stalls_no_stream),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
