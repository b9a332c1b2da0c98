/* Memory, strings and lists. Allocation aborts on failure: every size that a peer controls is bounded first.
 */
#pragma once

#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define PRINTF(format_index, first) __attribute__((format(printf, format_index, first)))
#define UNUSED __attribute__((unused))
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define CONTAINER(pointer, Type, member) ((Type *)(void *)((char *)(pointer)-offsetof(Type, member)))
#define KIB ((size_t)1024)
#define MIB (1024 * KIB)

/* Moves a pointer out of a variable that would otherwise be cleaned up. */
#define TAKE(variable)                                                                                       \
    __extension__({                                                                                          \
        __typeof__(variable) taken_ = (variable);                                                            \
        (variable) = NULL;                                                                                   \
        taken_;                                                                                              \
    })

#define AUTO_FREE __attribute__((cleanup(free_indirect)))
#define AUTO_CLOSE __attribute__((cleanup(fd_close)))
#define AUTO_STRV __attribute__((cleanup(strv_clear)))
#define AUTO_BUF __attribute__((cleanup(buf_clear)))

static inline void free_indirect(void *pointer) {
    free(*(void **)pointer);
}

/* Closes *fd unless it is negative, sets it to -1, and keeps errno. */
void fd_close(int *fd);
int fd_take(int *fd);

void *xalloc(size_t size); /* zeroed */
void *xrealloc(void *pointer, size_t size);
char *xstrdup(const char *text); /* NULL stays NULL */
char *xstrndup(const char *text, size_t length);
char *strf(const char *format, ...) PRINTF(1, 2);
char *vstrf(const char *format, va_list arguments) PRINTF(1, 0);

/* False when either is NULL. */
bool streq(const char *a, const char *b);
/* What follows prefix in text, or NULL. */
const char *str_after(const char *text, const char *prefix);
bool str_ends(const char *text, const char *suffix);
char *hex_encode(const void *bytes, size_t length);
void random_fill(void *bytes, size_t length);
char *random_hex(size_t bytes);
int64_t now_ms(void); /* monotonic */
int64_t unix_ms(void);

/* A growing list of owned strings; items is NULL-terminated once anything was added. */
typedef struct Strv {
    char **items;
    size_t count;
} Strv;

void strv_take(Strv *list, char *item);
void strv_add_array(Strv *list, const char *const *items);
#define strv_add(list, ...) strv_add_array((list), (const char *const[]){__VA_ARGS__, NULL})
bool strv_has(const Strv *list, const char *item);
void strv_sort(Strv *list);
char *strv_join(const Strv *list, const char *separator);
void strv_clear(Strv *list);

/* A byte queue. data[0..length) is the content, followed by a NUL once anything was added. */
typedef struct Buf {
    char *data;
    size_t length;
    char *base;
    size_t capacity;
} Buf;

/* Room for size more bytes at the end; buf_commit() says how many were filled. */
char *buf_reserve(Buf *buf, size_t size);
void buf_commit(Buf *buf, size_t size);
void buf_add(Buf *buf, const void *bytes, size_t size);
void buf_printf(Buf *buf, const char *format, ...) PRINTF(2, 3);
void buf_consume(Buf *buf, size_t size);
const char *buf_text(const Buf *buf); /* never NULL */
void buf_clear(Buf *buf);

/* An intrusive ring. A zeroed List is an empty head, or a node that is in no list. */
typedef struct List {
    struct List *next, *previous;
} List;

void list_append(List *head, List *node);
void list_remove(List *node);
List *list_first(const List *head);
List *list_next(const List *head, const List *node);

/* The body may remove the current node, but no other. */
#define LIST_FOREACH(node, head)                                                                             \
    for (List * (node) = list_first(head), *node##_next;                                                     \
         (node) && (node##_next = list_next((head), (node)), true); (node) = node##_next)

/* A table whose rows stand beside the code that they describe; the linker gathers them. */
#define TABLE_ROW(table, Type, id)                                                                           \
    static const Type id;                                                                                    \
    __attribute__((used, section(#table))) static const Type *const id##_row = &(id);                        \
    static const Type id
#define TABLE_DECLARE(table, Type)                                                                           \
    extern const Type *const table##_begin[] __asm__("__start_" #table) __attribute__((weak));               \
    extern const Type *const table##_end[] __asm__("__stop_" #table) __attribute__((weak))
/* row points at a pointer to each row, in no particular order. */
#define TABLE_FOREACH(row, table)                                                                            \
    for (__typeof__ (&table##_begin[0])(row) = table##_begin; (uintptr_t)(row) < (uintptr_t)table##_end;     \
         (row)++)
