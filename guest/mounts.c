/* Host folders in a box. Each operation takes {"dest", "type", "tag", "writable"}, or a list of those. */
#include "guest/guest.h"

#include "proto/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <mntent.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

/* Without a cache host edits show at once; "mmap" is the least that lets databases and linkers map files. */
#define OPTIONS_9P "trans=virtio,version=9p2000.L,msize=512000,cache=mmap"

static unsigned long flags_of(Json *item) {
    return MS_NOSUID | MS_NODEV | (json_flag(item, "writable") ? 0 : MS_RDONLY);
}

static bool is_mounted(Json *item) {
    AUTO_FREE char *place = realpath(json_str(item, "dest"), NULL);
    const char *tag = json_str(item, "tag");
    FILE *table = setmntent("/proc/self/mounts", "re");
    bool found = false;
    for (const struct mntent *row; table && (row = getmntent(table));)
        if (streq(row->mnt_dir, place))
            found = !tag || streq(row->mnt_fsname, tag);
    if (table)
        endmntent(table);
    return found;
}

/* New folders get their parent's owner, so that those in the user's home are the user's. */
static int make_mount_point(const char *path, Error **error) {
    if (file_exists(path))
        return 0;
    AUTO_FREE char *parent = path_parent(path);
    struct stat status;
    if (make_mount_point(parent, error) < 0)
        return -1;
    if (stat(parent, &status) < 0 || mkdir(path, 0755) < 0 || chown(path, status.st_uid, status.st_gid) < 0)
        return error_errno(error, "cannot create %s", path);
    return 0;
}

static int mount_run(Json *request, UNUSED Json *result, Error **error) {
    JSON_FOREACH (item, json_get(request, "list")) {
        const char *dest = json_str(item, "dest"), *type = json_str(item, "type");
        if (is_mounted(item))
            continue;
        if (make_mount_point(dest, error) < 0)
            return -1;
        if (mount(json_str(item, "tag"), dest, type, flags_of(item), streq(type, "9p") ? OPTIONS_9P : NULL) <
            0)
            return error_errno(error, "cannot mount %s at %s over %s", json_str(item, "hostPath"), dest,
                               type);
    }
    return 0;
}

GUEST_OP(mount_op) = {.name = "mount", .run = mount_run};

/* virtiofs trusts names and sizes for a second. Remounting drops those that are not in use. */
static int refresh_run(Json *request, UNUSED Json *result, UNUSED Error **error) {
    JSON_FOREACH (item, json_get(request, "list")) {
        struct statx status;
        if (!is_mounted(item))
            continue;
        mount(NULL, json_str(item, "dest"), NULL, MS_REMOUNT | flags_of(item), NULL);
        statx(AT_FDCWD, json_str(item, "dest"), AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &status);
    }
    return 0;
}

GUEST_OP(refresh_op) = {.name = "mount-refresh", .run = refresh_run};

/* Whether the user can list "dest", and write there if it is "writable". With "type", it must be a mount;
 * with "holds", it must have that file. */
static int probe_run(Json *request, UNUSED Json *result, Error **error) {
    const char *dest = json_str(request, "dest");
    if (json_str(request, "type") && !is_mounted(request))
        return error_set(error, "nothing is mounted at %s", dest);
    DIR *listing = opendir(dest);
    if (!listing)
        return error_errno(error, "cannot list %s", dest);
    closedir(listing);
    AUTO_FREE char *held =
        json_str(request, "holds") ? strf("%s/%s", dest, json_str(request, "holds")) : NULL;
    if (held && !file_exists(held))
        return error_set(error, "%s is missing", held);
    if (json_flag(request, "writable") && access(dest, W_OK) < 0)
        return error_errno(error, "cannot write to %s", dest);
    return 0;
}

GUEST_OP(probe_op) = {.name = "folder-probe", .run = probe_run};
