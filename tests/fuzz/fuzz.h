/* libFuzzer targets. All are in one program, which `--target=NAME` chooses among. */
#pragma once

#include "proto/util.h"

/* A folder in memory, and the home of the code under test. */
#define SCRATCH "/scratch"
#define PROJECT SCRATCH "/project"

typedef struct FuzzTarget {
    const char *name;
    /* Runs as a task. The input is followed by a NUL, and may be changed. */
    void (*run)(char *input, size_t length);
} FuzzTarget;

#define FUZZ_TARGET(id) TABLE_ROW(fuzz_targets, FuzzTarget, id)

_Noreturn void fuzz_fail(const char *file, int line, const char *condition);
#define CHECK(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))

/* Seeds are text, so for binary formats %XX stands for a byte. Decodes in place, and returns the length. */
size_t fuzz_unescape(char *input, size_t length);
/* Cuts the next part off *rest at a separator, which becomes a NUL. Returns NULL after the last. */
char *fuzz_part(char **rest, const char *end, char separator, size_t *length);
/* Appends what can be read from a non-blocking descriptor now. */
void fuzz_drain(int fd, Buf *content);
/* Makes PROJECT, with a config. */
void fuzz_make_project(void);
/* Removes all boxes and what they stored, so that one input does not depend on another. */
void fuzz_reset_daemon(void);
