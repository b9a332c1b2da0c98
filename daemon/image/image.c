#include "daemon/image/image.h"

#include "daemon/base/paths.h"
#include "daemon/base/process.h"
#include "proto/file.h"
#include "proto/text.h"

#include <ctype.h>

enum { MAX_NAMES = 2000, MAX_NAME = 214, MAX_LIST = 100 * KIB, KEY_LENGTH = 32 };

#define ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

const char *debian_release(Json *debian) {
    const char *release = json_str(debian, "release");
    return release ? release : "bookworm";
}

/* A name must stay one word for the shell, and be no option, path or pattern for apt or npm. */
static bool name_fits(const char *name, const char *punctuation) {
    if (!name || strlen(name) > MAX_NAME || !(isalnum((unsigned char)*name) || *name == '@'))
        return false;
    for (; *name; name++)
        if (!strchr(ALPHANUMERIC, *name) && !strchr(punctuation, *name))
            return false;
    return true;
}

static int add_list(Json *list, const char *tool, const char *punctuation, Strv *argv, Error **error) {
    AUTO_STRV Strv names = {0};
    if (json_count(list) > MAX_NAMES)
        return error_set(error, "the config names more than the limit of %d %s packages", MAX_NAMES, tool);
    JSON_FOREACH (item, list) {
        if (!name_fits(json_str(item, NULL), punctuation))
            return error_set(error, "%.300s is not the name of an %s package", json_text(item), tool);
        strv_add(&names, json_str(item, NULL));
    }
    AUTO_FREE char *joined = strv_join(&names, " ");
    if (strlen(joined) > MAX_LIST)
        return error_set(error, "the names of the %s packages pass the limit of %d bytes", tool, MAX_LIST);
    strv_add(argv, joined);
    return 0;
}

int debian_add_names(Json *debian, Strv *argv, Error **error) {
    if (add_list(json_get(debian, "packages"), "apt", "+-.:=~", argv, error) < 0)
        return -1;
    return add_list(json_get(debian, "npm"), "npm", "-._@/^~", argv, error);
}

/* The builder marks the start of each phase with "== ". */
static void show_line(void *progress, const char *line) {
    const char *step = str_after(line, "== ");
    if (step)
        progress_step(progress, "%s", step);
    else
        progress_log(progress, "%s", line);
}

/* Returns what it printed, without the last line feed. */
static char *run_builder(const Strv *arguments, const Progress *progress, Error **error) {
    AUTO_STRV Strv argv = {0};
    strv_add(&argv, "bash");
    strv_take(&argv, strf("%s/image/build-image", paths.data));
    strv_add_array(&argv, (const char *const *)arguments->items);
    AUTO_BUF Buf printed = {0}, errors = {0};
    int status = command_run(&(Command){.argv = (const char *const *)argv.items,
                                        .cwd = "/",
                                        .output = &printed,
                                        .errors = &errors,
                                        .on_line = show_line,
                                        .context = (void *)progress},
                             error);
    const char *text = status == 0 ? buf_text(&printed) : text_tail(buf_text(&errors), 12);
    AUTO_FREE char *said = xstrndup(text, strlen(text) - str_ends(text, "\n"));
    if (status > 0)
        error_format(error, NULL, 0, "%s", *said ? said : "build-image failed without a message");
    return status == 0 ? TAKE(said) : NULL;
}

static int read_image(const char *folder, DebianImage *image, Error **error) {
    AUTO_FREE char *key_path = strf("%s/key", folder), *mirrors_path = strf("%s/mirrors", folder);
    AUTO_BUF Buf key = {0}, mirrors = {0};
    if (file_read(key_path, KIB, &key, error) < 0 || file_read(mirrors_path, 64 * KIB, &mirrors, error) < 0)
        return -1;
    if (strspn(buf_text(&key), "0123456789abcdef") != KEY_LENGTH)
        return error_set(error, "the cached image %s is damaged; remove that folder", folder);
    *image = (DebianImage){.key = xstrndup(key.data, KEY_LENGTH),
                           .kernel = strf("%s/kernel", folder),
                           .initrd = strf("%s/initrd", folder),
                           .root = strf("%s/root.qcow2", folder)};
    for (char *rest = mirrors.data, *line; (line = strsep(&rest, "\n"));)
        if (*line)
            strv_add(&image->mirrors, line);
    /* With AppArmor among the security modules, Docker starts no container unless AppArmor's tools are there.
     */
    strv_add(&image->cmdline, "quiet", "lsm=landlock,yama,bpf", "cryptomgr.notests", "8250.nr_uarts=1");
    return 0;
}

int debian_image_get(Json *debian, const Progress *progress, DebianImage *image, Error **error) {
    const char *release = debian_release(debian);
    if (!streq(release, "bookworm") && !streq(release, "trixie"))
        return error_set(error, "the Debian release must be bookworm or trixie, not \"%.100s\"", release);
    AUTO_STRV Strv arguments = {0};
    strv_add(&arguments, paths.cache, release);
    if (debian_add_names(debian, &arguments, error) < 0)
        return -1;

    AUTO_FREE char *folder = run_builder(&arguments, progress, error);
    if (!folder)
        return error_prefix(error, "cannot build the Debian image");
    return read_image(folder, image, error);
}

int debian_image_prune(const Strv *keys, uint64_t *freed, Error **error) {
    AUTO_STRV Strv arguments = {0};
    strv_add(&arguments, "--prune", paths.cache);
    for (size_t i = 0; i < keys->count; i++)
        strv_add(&arguments, keys->items[i]);
    AUTO_FREE char *bytes = run_builder(&arguments, NULL, error);
    if (!bytes)
        return error_prefix(error, "cannot remove unused Debian images");
    *freed += strtoull(bytes, NULL, 10);
    return 0;
}

int debian_image_check(Error **error) {
    AUTO_STRV Strv arguments = {0};
    strv_add(&arguments, "--check");
    AUTO_FREE char *printed = run_builder(&arguments, NULL, error);
    return printed ? 0 : -1;
}

void debian_image_clear(DebianImage *image) {
    free(image->key);
    free(image->kernel);
    free(image->initrd);
    free(image->root);
    strv_clear(&image->cmdline);
    strv_clear(&image->mirrors);
    *image = (DebianImage){0};
}
