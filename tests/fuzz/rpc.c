/* The input is what a client sends to the real server, whose methods run for real but find no programs. */
#include "tests/fuzz/fuzz.h"

#include "daemon/base/io.h"
#include "daemon/rpc/rpc.h"
#include "proto/file.h"

#include <sys/socket.h>
#include <unistd.h>

/* Some calls last until their client leaves. */
enum { PATIENCE_MS = 20 };

static void serve_task(void *fd) {
    rpc_serve_connection(*(int *)fd);
}

static void check_answers(Buf *answers) {
    char *rest = answers->data;
    size_t length;
    for (char *line; (line = fuzz_part(&rest, answers->data + answers->length, '\n', &length)) && rest;) {
        AUTO_JSON Json *answer = json_parse(line, length, NULL);
        CHECK(streq(json_str(answer, "jsonrpc"), "2.0"));
        CHECK(json_get(answer, "result") || json_str(answer, "error.message") || json_str(answer, "method"));
    }
}

static void run(char *input, size_t length) {
    fuzz_make_project();
    int pair[2];
    CHECK(io_socketpair(pair, NULL) == 0);
    TaskGroup server = {0};
    task_spawn(&server, serve_task, &pair[1]);
    io_write_all(pair[0], input, length, PATIENCE_MS);
    shutdown(pair[0], SHUT_WR);
    AUTO_BUF Buf answers = {0};
    buf_add(&answers, "", 0);
    for (ssize_t n; (n = io_read(pair[0], buf_reserve(&answers, 4 * KIB), 4 * KIB, PATIENCE_MS)) > 0;)
        buf_commit(&answers, (size_t)n);
    close(pair[0]);
    task_group_join(&server);
    check_answers(&answers);
    fuzz_reset_daemon();
    CHECK(tree_remove(PROJECT, NULL) == 0);
}

FUZZ_TARGET(rpc_target) = {"rpc", run};
