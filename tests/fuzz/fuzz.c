#include "tests/fuzz/fuzz.h"

#include "daemon/base/paths.h"
#include "daemon/box/private.h"
#include "proto/file.h"

#include <ctype.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

TABLE_DECLARE(fuzz_targets, FuzzTarget);

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static const FuzzTarget *target;

void fuzz_fail(const char *file, int line, const char *condition) {
    fprintf(stderr, "%s:%d: does not hold: %s\n", file, line, condition);
    abort();
}

size_t fuzz_unescape(char *input, size_t length) {
    size_t used = 0;
    for (const char *at = input; at < input + length; at++) {
        bool escaped = *at == '%' && isxdigit((unsigned char)at[1]) && isxdigit((unsigned char)at[2]);
        input[used++] = escaped ? (char)strtol((char[]){at[1], at[2], '\0'}, NULL, 16) : *at;
        at += escaped ? 2 : 0;
    }
    input[used] = '\0';
    return used;
}

char *fuzz_part(char **rest, const char *end, char separator, size_t *length) {
    char *part = *rest, *mark = part ? memchr(part, separator, (size_t)(end - part)) : NULL;
    *length = part ? (size_t)((mark ? mark : end) - part) : 0;
    *rest = mark ? mark + 1 : NULL;
    if (mark)
        *mark = '\0';
    return part;
}

void fuzz_drain(int fd, Buf *content) {
    char bytes[16 * KIB];
    for (ssize_t n; (n = read(fd, bytes, sizeof(bytes))) > 0;)
        buf_add(content, bytes, (size_t)n);
}

void fuzz_make_project(void) {
    CHECK(dir_make(PROJECT "/.agentbox", 0700, NULL) == 0);
    CHECK(file_write(PROJECT "/.agentbox/flake.nix", "{ }", 3, 0600, NULL) == 0);
}

void fuzz_reset_daemon(void) {
    task_cancel_others();
    boxes_unload();
    CHECK(tree_remove(paths.state, NULL) == 0 && dir_make(paths.state, 0700, NULL) == 0);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    for (int i = 1; i < *argc; i++)
        TABLE_FOREACH (row, fuzz_targets)
            if (streq(str_after((*argv)[i], "--target="), (*row)->name))
                target = *row;
    /* An input can name any path or port, and the code under test acts on it. */
    if (!target || !streq(getenv("HOME"), SCRATCH)) {
        fputs("Run this through scripts/fuzz, which confines it.\n", stderr);
        exit(2);
    }
    signal(SIGPIPE, SIG_IGN);
    AUTO_ERROR Error *error = NULL;
    if (paths_init(&error) < 0)
        fuzz_fail(__FILE__, __LINE__, error->message);
    return 0;
}

static void run_task(void *argument) {
    Buf *input = argument;
    target->run(input->data, input->length);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    /* Of the exact size, so that a read past the end is seen. */
    AUTO_FREE char *copy = xalloc(size + 1);
    memcpy(copy, data, size);
    task_main(run_task, &(Buf){.data = copy, .length = size});
    return 0;
}
