/* A restore fills a new folder and names it in the record, so an interrupted one changes nothing. */
#include "daemon/bwrap/storage.h"

#include "daemon/base/io.h"
#include "daemon/base/trash.h"
#include "daemon/bwrap/launch.h"
#include "proto/file.h"
#include "proto/sandbox.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#define FILES "files"

enum { COPY_TRIES = 3 };

static const char *const parts[] = {"home", "project"};

static const char *current_name(Box *box) {
    const char *name = json_str(box_disk(box), FILES);
    return name ? name : FILES;
}

char *storage_path(Box *box, const char *name) {
    return strf("%s/%s/%s", box->folder, current_name(box), name);
}

static int make_own(const char *path, Error **error) {
    if (dir_make(path, 0700, error) < 0)
        return -1;
    if (geteuid() == 0 && lchown(path, SANDBOX_SPARE_ID, SANDBOX_SPARE_ID) < 0)
        return error_errno(error, "cannot give %s to uid %d, which root's boxes run as", path,
                           SANDBOX_SPARE_ID);
    return 0;
}

int storage_prepare(Box *box, Error **error) {
    for (size_t i = 0; i < COUNT(parts); i++) {
        AUTO_FREE char *path = storage_path(box, parts[i]);
        if (make_own(path, error) < 0)
            return -1;
    }
    AUTO_STRV Strv names = {0};
    dir_list(box->folder, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *path = box_path(box, names.items[i]);
        if (str_after(names.items[i], FILES) && !streq(names.items[i], current_name(box)) &&
            trash_put(path, error) < 0)
            return -1;
    }
    return 0;
}

typedef struct Copy {
    const char *from, *to;
    Layout layout;
} Copy;

static int plan_copy_work(void *argument, Error **error) {
    Copy *copy = argument;
    Layout *layout = &copy->layout;
    layout_add_system(layout, NULL);
    layout_add_programs(layout, getenv("PATH"));
    AUTO_FREE char *path = strv_join(&layout->path, ":");
    /* Over the box's own files only, some of which it may have made unreadable. */
    strv_add(&layout->options, "--setenv", "PATH", path, "--cap-add", "CAP_DAC_OVERRIDE");
    for (size_t i = 0; i < COUNT(parts); i++) {
        AUTO_FREE char *source = strf("%s/%s", copy->from, parts[i]);
        AUTO_FREE char *target = strf("%s/%s", copy->to, parts[i]);
        AUTO_FREE char *from = strf("/from/%s", parts[i]);
        AUTO_FREE char *to = strf("/to/%s", parts[i]);
        if (make_own(target, error) < 0)
            return -1;
        layout_bind(layout, source, from, ACCESS_READ);
        layout_bind(layout, target, to, ACCESS_OWN);
    }
    return 0;
}

static int flush_work(void *path, Error **error) {
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 || syncfs(fd) < 0 ? error_errno(error, "cannot flush %s to disk", (char *)path) : 0;
}

/* cp runs in a sandbox, because a running box could swap a folder for a link to ~/.ssh under its feet. */
static int copy_once(const char *from, const char *to, Error **error) {
    Copy copy = {.from = from, .to = to};
    layout_init(&copy.layout, "/to");
    AUTO_LAUNCH Launch launch = {LAUNCH_INIT, .layout = &copy.layout,
                                 .command = ARGV("cp", "-a", "--reflink=auto", "/from/.", "/to")};
    bool done = task_offload(plan_copy_work, &copy, error) == 0 && launch_start(&launch, error) == 0 &&
                launch_proceed(&launch, NULL, error) == 0 && task_offload(flush_work, (void *)to, error) == 0;
    layout_clear(&copy.layout);
    return done ? 0 : -1;
}

static int copy_files(const char *from, const char *to, Error **error) {
    for (int tries = 1;; tries++) {
        AUTO_ERROR Error *failure = NULL;
        if (copy_once(from, to, &failure) == 0)
            return 0;
        io_remove(to, NULL);
        /* A running box removes files while they are copied. */
        if (tries == COPY_TRIES || !strstr(failure->message, "No such file")) {
            error_move(error, &failure);
            return error_prefix(error, "cannot copy the box's files");
        }
    }
}

int storage_capture(Box *box, UNUSED Json *disk, const char *folder, Error **error) {
    AUTO_FREE char *from = box_path(box, current_name(box));
    AUTO_FREE char *to = strf("%s/" FILES, folder);
    return copy_files(from, to, error);
}

int storage_derive(Box *box, Json *disk, const char *folder, Error **error) {
    AUTO_FREE char *tag = random_hex(4);
    AUTO_FREE char *name = strf(FILES "-%s", tag);
    AUTO_FREE char *from = strf("%s/" FILES, folder);
    AUTO_FREE char *to = box_path(box, name);
    bool once = json_flag(disk, "once");
    if (once && rename(from, to) < 0)
        return error_errno(error, "cannot create %s", to);
    if (!once && copy_files(from, to, error) < 0)
        return -1;
    json_set_str(disk, FILES, name);
    return 0;
}
