/* sandbox.devices: device nodes alone, so that naming a folder cannot bring in /dev/shm or a socket. */
#include "daemon/bwrap/layout.h"

#include "proto/file.h"

#include <glob.h>
#include <sys/stat.h>

enum { MAX_DEVICES = 256, MAX_DEPTH = 3 };

static void find_devices(const char *path, unsigned depth, Strv *devices) {
    struct stat status;
    if (devices->count > MAX_DEVICES || stat(path, &status) < 0)
        return;
    if ((S_ISCHR(status.st_mode) || S_ISBLK(status.st_mode)) && !strv_has(devices, path))
        strv_add(devices, path);
    AUTO_STRV Strv names = {0};
    if (S_ISDIR(status.st_mode) && depth < MAX_DEPTH)
        dir_list(path, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *entry = strf("%s/%s", path, names.items[i]);
        find_devices(entry, depth + 1, devices);
    }
}

/* Every box has its own; the host's would be the user's terminals, or the daemon's files. */
static bool is_built_in(const char *path) {
    static const char *const own[] = {"/dev/pts",   "/dev/ptmx",   "/dev/tty",    "/dev/console", "/dev/fd",
                                      "/dev/stdin", "/dev/stdout", "/dev/stderr", "/dev/shm"};
    for (size_t i = 0; i < COUNT(own); i++)
        if (path_below(path, own[i]))
            return true;
    return false;
}

int layout_add_devices(Layout *layout, Json *patterns, Error **error) {
    AUTO_STRV Strv added = {0};
    JSON_FOREACH (item, patterns) {
        const char *pattern = json_str(item, NULL);
        if (!pattern || !str_after(pattern, "/dev/") || strstr(pattern, "/..") || is_built_in(pattern))
            return error_set(error, "sandbox.devices cannot pass in %s", json_text(item));
        AUTO_STRV Strv devices = {0};
        glob_t found = {0};
        glob(pattern, 0, NULL, &found);
        for (size_t i = 0; i < found.gl_pathc; i++)
            if (!is_built_in(found.gl_pathv[i]))
                find_devices(found.gl_pathv[i], 0, &devices);
        globfree(&found);
        if (!devices.count)
            return error_set(error, "sandbox.devices names %s, but this host has no such device", pattern);
        if (added.count + devices.count > MAX_DEVICES)
            return error_set(error, "sandbox.devices names more than %d devices", MAX_DEVICES);
        for (size_t i = 0; i < devices.count; i++)
            if (!strv_has(&added, devices.items[i])) {
                strv_add(&added, devices.items[i]);
                layout_bind(layout, devices.items[i], devices.items[i], ACCESS_DEVICE);
            }
    }
    /* Drivers find their hardware in /sys. Without devices, it is enough to count the processors. */
    const char *facts = added.count ? "/sys" : "/sys/devices/system/cpu";
    strv_add(&layout->options, "--ro-bind-try", facts, facts);
    return 0;
}
