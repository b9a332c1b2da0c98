/* An error that gains context as it rises. A function that fails returns -1 (or NULL) and sets its last
 * argument, which may be NULL to ignore the cause. Whoever handles the error reports it, once. */
#pragma once

#include "proto/util.h"

typedef struct Error {
    char *message;
    int number;       /* errno, or 0 */
    const char *kind; /* a static word that programs may test, or NULL */
} Error;

#define AUTO_ERROR __attribute__((cleanup(error_clear)))

void error_format(Error **error, const char *kind, int number, const char *format, ...) PRINTF(4, 5);
void error_add_context(Error **error, const char *format, ...) PRINTF(2, 3);
void error_clear(Error **error);

static inline int error_failed(void) {
    return -1;
}

/* Each of these is -1, so that `return error_set(...)` fails a function. The first error set wins. */
#define error_set(error, ...) (error_format((error), NULL, 0, __VA_ARGS__), error_failed())
#define error_kind(error, kind, ...) (error_format((error), (kind), 0, __VA_ARGS__), error_failed())
/* Appends ": " and the text for errno. */
#define error_errno(error, ...) (error_format((error), NULL, -1, __VA_ARGS__), error_failed())
/* Puts the text and ": " before the message that is already there. */
#define error_prefix(error, ...) (error_add_context((error), __VA_ARGS__), error_failed())

/* Hands *from on to the caller's error. */
int error_move(Error **error, Error **from);
