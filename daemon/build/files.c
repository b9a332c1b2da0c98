#include "daemon/build/files.h"

#include "daemon/base/paths.h"
#include "proto/file.h"

static void tidy_typed(Buf *content) {
    if (str_after(buf_text(content), "\xef\xbb\xbf"))
        buf_consume(content, 3);
    size_t kept = 0;
    for (size_t i = 0; i < content->length; i++)
        if (content->data[i] != '\r' || content->data[i + 1] != '\n')
            content->data[kept++] = content->data[i] == '\r' ? '\n' : content->data[i];
    if (kept < content->length)
        content->data[content->length = kept] = '\0';
}

int file_read_typed(const char *path, size_t limit, Buf *content, Error **error) {
    if (file_read(path, limit, content, error) < 0)
        return -1;
    if (memchr(buf_text(content), '\0', content->length))
        return error_set(error, "%s holds NUL bytes; save it as UTF-8 text", path);
    tidy_typed(content);
    return 0;
}

/* The index of the first file that does not sort before path. */
static size_t position(const ConfigFiles *files, const char *path) {
    size_t low = 0, high = files->count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (strcmp(files->items[middle].path, path) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

const ConfigFile *files_find(const ConfigFiles *files, const char *path) {
    size_t i = position(files, path);
    return i < files->count && streq(files->items[i].path, path) ? &files->items[i] : NULL;
}

static ConfigFile *ensure(ConfigFiles *files, const char *path) {
    size_t i = position(files, path);
    if (!files_find(files, path)) {
        files->items = xrealloc(files->items, (files->count + 1) * sizeof(ConfigFile));
        memmove(&files->items[i + 1], &files->items[i], (files->count++ - i) * sizeof(ConfigFile));
        files->items[i] = (ConfigFile){.path = xstrdup(path)};
    }
    return &files->items[i];
}

ConfigFile *files_put_bytes(ConfigFiles *files, const char *path, const char *bytes, size_t length) {
    ConfigFile *file = ensure(files, path);
    buf_clear(&file->content);
    buf_add(&file->content, bytes, length);
    return file;
}

void files_put(ConfigFiles *files, const char *path, const char *text) {
    files_put_bytes(files, path, text, strlen(text));
}

void files_clear(ConfigFiles *files) {
    for (size_t i = 0; i < files->count; i++) {
        free(files->items[i].path);
        buf_clear(&files->items[i].content);
    }
    free(files->items);
    *files = (ConfigFiles){0};
}

char *files_hash(const ConfigFiles *files) {
    AUTO_BUF Buf summary = {0};
    for (size_t i = 0; i < files->count; i++) {
        const ConfigFile *file = &files->items[i];
        AUTO_FREE char *hash = sha256_hex(buf_text(&file->content), file->content.length);
        buf_printf(&summary, "%s %d %zu %s\n", hash, file->executable, strlen(file->path), file->path);
    }
    return sha256_hex(buf_text(&summary), summary.length);
}

Json *files_folders(const ConfigFiles *files) {
    AUTO_STRV Strv folders = {0};
    strv_add(&folders, ".");
    for (size_t i = 0; i < files->count; i++) {
        AUTO_FREE char *folder = path_parent(files->items[i].path);
        if (str_ends(files->items[i].path, ".nix") && !strv_has(&folders, folder))
            strv_add(&folders, folder);
    }
    return json_from_strings((const char *const *)folders.items);
}

int files_write(const ConfigFiles *files, const char *root, Error **error) {
    for (size_t i = 0; i < files->count; i++) {
        const ConfigFile *file = &files->items[i];
        AUTO_FREE char *path = strf("%s/%s", root, file->path);
        AUTO_FREE char *folder = path_parent(path);
        if (dir_make(folder, 0700, error) < 0 || file_write(path, file->content.data, file->content.length,
                                                            file->executable ? 0700 : 0600, error) < 0)
            return -1;
    }
    return 0;
}
