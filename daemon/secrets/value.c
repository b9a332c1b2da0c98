/* Getting a secret's value. Those of the config are read from the host each time, and never stored. */
#include "daemon/secrets/secrets.h"

#include "daemon/base/paths.h"
#include "daemon/box/system.h"
#include "daemon/bwrap/layout.h"
#include "proto/file.h"

#include <ctype.h>
#include <sys/stat.h>

enum { MAX_VALUE = 8 * KIB };

char *secret_clean_value(const char *bytes, size_t length, Error **error) {
    const char *end = bytes + length;
    bytes += length >= 3 && memcmp(bytes, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    while (bytes < end && isspace((unsigned char)*bytes))
        bytes++;
    while (bytes < end && isspace((unsigned char)end[-1]))
        end--;
    const char *at = bytes;
    while (at < end && !iscntrl((unsigned char)*at))
        at++;
    if (bytes == end)
        error_set(error, "the value is empty");
    else if (end - bytes > MAX_VALUE)
        error_kind(error, "limit", "the value is longer than the limit of %d bytes", MAX_VALUE);
    else if (at < end)
        error_set(error, "the value must be one line of UTF-8 text, since it goes into an HTTP header");
    else
        return xstrndup(bytes, (size_t)(end - bytes));
    return NULL;
}

typedef struct FileSource {
    char *path;
    Strv shown;      /* host paths that the box gets to see */
    Layout *sandbox; /* NULL for a VM */
    Buf content;
} FileSource;

static int read_source(void *argument, Error **error) {
    FileSource *source = argument;
    AUTO_FREE char *real = realpath(source->path, NULL);
    struct stat status;
    if (!real || stat(real, &status) < 0)
        return error_errno(error, "cannot read %s", source->path);
    if (!S_ISREG(status.st_mode))
        return error_set(error, "%s is not a plain file", source->path);
    for (size_t i = 0; i < source->shown.count; i++) {
        AUTO_FREE char *shown = realpath(source->shown.items[i], NULL);
        if (shown && (path_below(real, shown) || path_below(source->path, shown)))
            return error_set(error, "%s lies in %s, which the box can read; move it out", source->path,
                             shown);
    }
    if (source->sandbox) {
        layout_add_system(source->sandbox, NULL);
        if (layout_lets_read(source->sandbox, real))
            return error_set(error, "%s lies in a system folder, which a sandbox can read; move it out",
                             source->path);
    }
    return file_read(real, 2 * MAX_VALUE, &source->content, error);
}

static char *host_path(const char *base, const char *typed) {
    const char *in_home = streq(typed, "~") ? "" : str_after(typed, "~/");
    return *typed == '/' ? xstrdup(typed) : strf("%s/%s", in_home ? paths.home : base, in_home ?: typed);
}

static char *file_value(Box *box, const char *file, Error **error) {
    AUTO_FREE char *path = host_path(paths.home, file);
    AUTO_STRV Strv shown = {0};
    strv_add(&shown, box->project);
    strv_take(&shown, host_path(box->project, json_str(box_setting(box, "project.source"), "path") ?: "."));
    JSON_FOREACH (mount, box_setting(box, "mounts"))
        strv_take(&shown, host_path(box->project, json_str(mount, "hostPath") ?: "."));
    JSON_FOREACH (share, box_setting(box, "hostShares"))
        strv_take(&shown, host_path(paths.home, json_str(share, "hostPath") ?: box->project));
    AUTO_FREE char *home = xstrdup(json_str(box_setting(box, "user"), "home"));
    AUTO_LAYOUT Layout layout = {0};
    FileSource source = {path, shown, box_is_vm(box) ? NULL : &layout};
    if (source.sandbox)
        layout_init(&layout, home);
    int status = task_offload(read_source, &source, error);
    AUTO_BUF Buf content = source.content;
    return status < 0 ? NULL : secret_clean_value(buf_text(&content), content.length, error);
}

char *secret_value(Box *box, const char *name, Error **error) {
    AUTO_JSON Json *all = secrets_all(box);
    Json *secret = json_get(all, name);
    const char *variable = json_str(secret, "env"), *file = json_str(secret, "file");
    const char *text = variable ? host_variable(net_of(box), variable) : json_str(secret, "value");
    char *value = file   ? file_value(box, file, error)
                  : text ? secret_clean_value(text, strlen(text), error)
                         : NULL;
    if (!value && variable)
        error_set(error, "$%s is not set on the host", variable);
    else if (!value)
        error_set(error, "it was removed");
    if (!value)
        error_prefix(error, "the secret %s has no value", name);
    return value;
}
