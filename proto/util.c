#include "proto/util.h"

#include <errno.h>
#include <stdio.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

void fd_close(int *fd) {
    int saved = errno;
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
    errno = saved;
}

int fd_take(int *fd) {
    int taken = *fd;
    *fd = -1;
    return taken;
}

static void *allocated(void *pointer) {
    if (!pointer) {
        fputs("agentbox: out of memory\n", stderr);
        abort();
    }
    return pointer;
}

void *xalloc(size_t size) {
    return allocated(calloc(1, LARGER(size, 1)));
}

void *xrealloc(void *pointer, size_t size) {
    return allocated(realloc(pointer, LARGER(size, 1)));
}

char *xstrdup(const char *text) {
    return text ? allocated(strdup(text)) : NULL;
}

char *xstrndup(const char *text, size_t length) {
    return allocated(strndup(text, length));
}

char *vstrf(const char *format, va_list arguments) {
    char *text;
    return allocated(vasprintf(&text, format, arguments) < 0 ? NULL : text);
}

char *strf(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text = vstrf(format, arguments);
    va_end(arguments);
    return text;
}

bool streq(const char *a, const char *b) {
    return a && b && strcmp(a, b) == 0;
}

const char *str_after(const char *text, const char *prefix) {
    size_t length = strlen(prefix);
    return text && strncmp(text, prefix, length) == 0 ? text + length : NULL;
}

bool str_ends(const char *text, const char *suffix) {
    size_t length = strlen(text), tail = strlen(suffix);
    return length >= tail && streq(text + length - tail, suffix);
}

char *hex_encode(const void *bytes, size_t length) {
    char *text = xalloc(2 * length + 1);
    for (size_t i = 0; i < length; i++) {
        unsigned byte = ((const unsigned char *)bytes)[i];
        text[2 * i] = "0123456789abcdef"[byte >> 4];
        text[2 * i + 1] = "0123456789abcdef"[byte & 15];
    }
    return text;
}

void random_fill(void *bytes, size_t length) {
    if (getentropy(bytes, length) < 0)
        abort();
}

char *random_hex(size_t bytes) {
    AUTO_FREE void *raw = xalloc(bytes);
    random_fill(raw, bytes);
    return hex_encode(raw, bytes);
}

static int64_t clock_ms(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

int64_t now_ms(void) {
    return clock_ms(CLOCK_MONOTONIC);
}

int64_t unix_ms(void) {
    return clock_ms(CLOCK_REALTIME);
}

void strv_take(Strv *list, char *item) {
    /* Doubles whenever the count reaches a power of two, so that no capacity need be stored. */
    if ((list->count & (list->count - 1)) == 0)
        list->items = xrealloc(list->items, (2 * list->count + 2) * sizeof(char *));
    list->items[list->count++] = item;
    list->items[list->count] = NULL;
}

void strv_add_array(Strv *list, const char *const *items) {
    for (; items && *items; items++)
        strv_take(list, xstrdup(*items));
}

bool strv_has(const Strv *list, const char *item) {
    for (size_t i = 0; i < list->count; i++)
        if (streq(list->items[i], item))
            return true;
    return false;
}

static int compare_items(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

void strv_sort(Strv *list) {
    if (list->count)
        qsort(list->items, list->count, sizeof(char *), compare_items);
}

char *strv_join(const Strv *list, const char *separator) {
    AUTO_BUF Buf joined = {0};
    for (size_t i = 0; i < list->count; i++)
        buf_printf(&joined, "%s%s", i ? separator : "", list->items[i]);
    return xstrdup(buf_text(&joined));
}

void strv_clear(Strv *list) {
    for (size_t i = 0; i < list->count; i++)
        free(list->items[i]);
    free(list->items);
    *list = (Strv){0};
}

char *buf_reserve(Buf *buf, size_t size) {
    size_t head = buf->base ? (size_t)(buf->data - buf->base) : 0, needed = buf->length + size + 1;
    if (head + needed > buf->capacity) {
        if (head)
            memmove(buf->base, buf->data, buf->length);
        /* Spare room as large as the content keeps the moves above rare. */
        if (needed + buf->length > buf->capacity) {
            buf->capacity = LARGER(needed + buf->length, 64);
            buf->base = xrealloc(buf->base, buf->capacity);
        }
        buf->data = buf->base;
        buf->data[buf->length] = '\0';
    }
    return buf->data + buf->length;
}

void buf_commit(Buf *buf, size_t size) {
    buf->length += size;
    buf->data[buf->length] = '\0';
}

void buf_add(Buf *buf, const void *bytes, size_t size) {
    char *end = buf_reserve(buf, size);
    if (size)
        memcpy(end, bytes, size);
    buf_commit(buf, size);
}

void buf_printf(Buf *buf, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    AUTO_FREE char *text = vstrf(format, arguments);
    va_end(arguments);
    buf_add(buf, text, strlen(text));
}

void buf_consume(Buf *buf, size_t size) {
    if (!size)
        return;
    buf->length -= size;
    buf->data = buf->length ? buf->data + size : buf->base;
    buf->data[buf->length] = '\0';
}

const char *buf_text(const Buf *buf) {
    return buf->length ? buf->data : "";
}

void buf_clear(Buf *buf) {
    free(buf->base);
    *buf = (Buf){0};
}

void list_append(List *head, List *node) {
    if (!head->next)
        head->next = head->previous = head;
    *node = (List){.next = head, .previous = head->previous};
    head->previous->next = node;
    head->previous = node;
}

void list_remove(List *node) {
    if (!node->next)
        return;
    node->next->previous = node->previous;
    node->previous->next = node->next;
    *node = (List){0};
}

List *list_next(const List *head, const List *node) {
    return node->next == head ? NULL : node->next;
}

List *list_first(const List *head) {
    return list_next(head, head);
}
