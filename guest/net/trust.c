/* Makes the box trust the certificate authorities that the daemon sends: the host's, and the box's own. */
#include "guest/net/net.h"

#include "guest/guest.h"
#include "proto/file.h"

#include <unistd.h>

#define FIRST_LINE "# begin of agentbox's certificates\n"
#define LAST_LINE "# end of agentbox's certificates\n"
#define PEM_END "-----END CERTIFICATE-----\n"

/* The system's bundle without what was added to it before. */
static void read_stock(const char *path, Buf *stock) {
    AUTO_BUF Buf whole = {0};
    file_read(path, 16 * MIB, &whole, NULL);
    const char *text = buf_text(&whole), *first = strstr(text, FIRST_LINE);
    const char *last = first ? strstr(first, LAST_LINE) : NULL;
    buf_add(stock, text, last ? (size_t)(first - text) : whole.length);
    buf_printf(stock, "%s", last ? last + strlen(LAST_LINE) : "");
    if (stock->length && stock->data[stock->length - 1] != '\n')
        buf_add(stock, "\n", 1);
}

static void add_missing(const char *wanted, const Buf *stock, Buf *extra) {
    const char *expected = stock->data;
    for (const char *end; (end = strstr(wanted, PEM_END)); wanted = end) {
        end += strlen(PEM_END);
        size_t length = (size_t)(end - wanted);
        /* Most bundles are in the same order, which spares the search. */
        const char *found = strncmp(expected, wanted, length) == 0
                                ? expected
                                : memmem(stock->data, stock->length, wanted, length);
        if (found)
            expected = found + length;
        else
            buf_add(extra, wanted, length);
    }
}

/* {"bundle", "extra"}, with PEM on stdin: adds to the bundle what it lacks, and puts only that in extra. */
static int trust_run(Json *request, UNUSED Json *result, Error **error) {
    const char *bundle_path = json_str(request, "bundle"), *extra_path = json_str(request, "extra");
    AUTO_BUF Buf wanted = {0}, bundle = {0}, extra = {0};
    if (!bundle_path || !extra_path)
        return error_set(error, "the request names no bundle");
    if (fd_read_all(STDIN_FILENO, 16 * MIB, &wanted, error) < 0)
        return -1;
    read_stock(bundle_path, &bundle);
    buf_printf(&extra, FIRST_LINE);
    add_missing(buf_text(&wanted), &bundle, &extra);
    buf_printf(&extra, LAST_LINE);
    buf_add(&bundle, extra.data, extra.length);
    AUTO_FREE char *folder = path_parent(extra_path);
    if (dir_make(folder, 0755, error) < 0 ||
        file_write(extra_path, extra.data, extra.length, 0644, error) < 0)
        return -1;
    return file_write(bundle_path, bundle.data, bundle.length, 0644, error);
}

GUEST_OP(trust_op) = {.name = "trust", .run = trust_run};
