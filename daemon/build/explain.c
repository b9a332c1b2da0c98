#include "daemon/build/explain.h"

#include "proto/file.h"

#define STORE "/nix/store/"
#define SOURCE "-source/"

enum { STORE_HASH_LENGTH = 32 };

static bool stored_equals(const char *store_root, const char *source, const char *name,
                          const ConfigFile *file) {
    AUTO_FREE char *path = strf("%s%s%s", store_root, source, name);
    AUTO_BUF Buf stored = {0};
    return file && file_read(path, file->content.length, &stored, NULL) == 0 &&
           streq(buf_text(&stored), buf_text(&file->content));
}

/* If text starts with the store's image of one of the project's flakes, gives that flake's prefix in the
 * project and the length of the store's. Every flake's image is called "source", so its flake.nix tells them
 * apart. */
static const char *match_source(const char *text, const ConfigFiles *files, const char *store_root,
                                size_t *length) {
    const char *start = *store_root && str_after(text, store_root) ? text + strlen(store_root) : text;
    const char *hash = str_after(start, STORE);
    if (!hash || strnlen(hash, STORE_HASH_LENGTH) < STORE_HASH_LENGTH ||
        !str_after(hash + STORE_HASH_LENGTH, SOURCE))
        return NULL;
    const char *end = hash + STORE_HASH_LENGTH + strlen(SOURCE);
    AUTO_FREE char *source = xstrndup(start, (size_t)(end - start));
    *length = (size_t)(end - text);
    if (stored_equals(store_root, source, "flake.nix", files_find(files, CONFIG_FLAKE)))
        return CONFIG_FOLDER "/";
    return stored_equals(store_root, source, "flake.nix", files_find(files, "flake.nix")) ? "" : NULL;
}

static void add_without_foreign_steps(Buf *result, const char *text, const char *project) {
    while (*text) {
        const char *end = strstr(text, "\n\n");
        AUTO_FREE char *part = xstrndup(text, end ? (size_t)(end + 2 - text) : strlen(text));
        const char *words = part + strspn(part, " \n");
        bool step = str_after(words, "…") || str_after(words, "(stack trace truncated");
        if (!step || strstr(part, project))
            buf_printf(result, "%s", part);
        text += strlen(part);
    }
}

char *explain_nix_error(const char *message, const char *project, const ConfigFiles *files, const char *copy,
                        const char *store_root) {
    AUTO_BUF Buf named = {0};
    bool missing = false;
    for (const char *text = message; *text;) {
        size_t length = 0;
        const char *prefix = match_source(text, files, store_root, &length);
        if (prefix) {
            buf_printf(&named, "%s/%s", project, prefix);
            missing |= !*prefix && (strstr(text, "does not exist") || strstr(text, "No such file"));
        } else if (str_after(text, copy)) {
            buf_printf(&named, "%s", project);
            length = strlen(copy);
        } else {
            buf_add(&named, text, length = 1);
        }
        text += length;
    }

    AUTO_BUF Buf result = {0};
    const char *trace = str_after(buf_text(&named), "error:\n");
    add_without_foreign_steps(&result, trace ? trace : buf_text(&named), project);
    if (missing && !strstr(message, "The option"))
        buf_printf(&result,
                   "\nA root flake sees only *.nix files; name any others in " CONFIG_FOLDER "/include.");
    return xstrdup(buf_text(&result) + strspn(buf_text(&result), " "));
}
