#include "proto/error.h"

#include <errno.h>

void error_format(Error **error, const char *kind, int number, const char *format, ...) {
    int saved = errno;
    if (!error || *error)
        return;
    va_list arguments;
    va_start(arguments, format);
    AUTO_FREE char *text = vstrf(format, arguments);
    va_end(arguments);

    *error = xalloc(sizeof(Error));
    (*error)->kind = kind;
    (*error)->number = number < 0 ? saved : number;
    errno = (*error)->number;
    (*error)->message = number ? strf("%s: %m", text) : TAKE(text);
    errno = saved;
}

void error_add_context(Error **error, const char *format, ...) {
    if (!error || !*error)
        return;
    va_list arguments;
    va_start(arguments, format);
    AUTO_FREE char *context = vstrf(format, arguments);
    va_end(arguments);
    AUTO_FREE char *cause = (*error)->message;
    (*error)->message = strf("%s: %s", context, cause);
}

void error_clear(Error **error) {
    if (*error)
        free((*error)->message);
    free(*error);
    *error = NULL;
}

int error_move(Error **error, Error **from) {
    if (error && !*error)
        *error = TAKE(*from);
    error_clear(from);
    return -1;
}
