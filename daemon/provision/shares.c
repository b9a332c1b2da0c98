/* hostShares: files and folders of the host's home, copied into the box's at each boot. */
#include "daemon/base/paths.h"
#include "daemon/box/exec.h"
#include "daemon/workspace/transfer.h"

#include <errno.h>
#include <sys/stat.h>

/* For a worker, so it shares nothing with the manifest. */
typedef struct Modes {
    char *name; /* of the share itself */
    bool is_folder;
    mode_t folder;
    Strv overrides;
} Modes;

static mode_t parse_mode(const char *text) {
    return (mode_t)strtoul(text, NULL, 8) & 0777;
}

static bool choose_mode(void *context, const char *path, mode_t *mode) {
    const Modes *modes = context;
    /* What comes from the Nix store is read-only, and tools expect to update their settings. */
    mode_t chosen = !*path && modes->is_folder ? modes->folder : (*mode & 0777) | S_IWUSR;
    for (size_t i = 0; i < modes->overrides.count; i++) {
        const char *override = modes->overrides.items[i], *colon = strrchr(override, ':');
        AUTO_FREE char *typed = colon ? xstrndup(override, (size_t)(colon - override)) : NULL;
        AUTO_FREE char *name = typed ? path_tidy("/", typed) : NULL;
        if (name && streq(name + 1, *path || modes->is_folder ? path : modes->name))
            chosen = parse_mode(colon + 1);
    }
    *mode = (*mode & S_IFMT) | chosen;
    return true;
}

typedef struct Look {
    const char *path;
    mode_t type;
} Look;

static int look_work(void *argument, Error **error) {
    Look *look = argument;
    struct stat status = {0};
    if (stat(look->path, &status) < 0 && errno != ENOENT && errno != ENOTDIR)
        return error_errno(error, "cannot read it");
    look->type = status.st_mode & S_IFMT;
    return 0;
}

static int copy_share(Box *box, Json *share, Error **error) {
    const char *named = json_str(share, "hostPath"), *dest = json_str(share, "dest"),
               *mode = json_str(share, "mode");
    AUTO_FREE char *host = path_tidy(paths.home, named);
    AUTO_FREE char *place = path_tidy(box_home(box), dest ? dest : named);
    Look look = {.path = host};
    if (task_offload(look_work, &look, error) < 0)
        return -1;
    if (!look.type) {
        progress_log(&box->progress, "Not sharing %s, which is absent", host);
        return 0;
    }
    if (!S_ISDIR(look.type) && !S_ISREG(look.type))
        return error_set(error, "it is neither a file nor a folder");
    Modes modes = {.name = strrchr(place, '/') + 1,
                   .is_folder = S_ISDIR(look.type),
                   .folder = mode ? parse_mode(mode) : 0700};
    json_strv(share, "fileOverrides", &modes.overrides);
    Transfer transfer = {
        .host = host, .box = place, .follow = true, .filter = choose_mode, .context = &modes};
    int status = transfer_upload(box, &transfer, error);
    strv_clear(&modes.overrides);
    return status;
}

static int shares_attach(Box *box, Arrival arrival, Error **error) {
    AUTO_JSON Json *shares =
        arrival == ARRIVED_BOOTED ? json_object_get(box_setting(box, "hostShares")) : NULL;
    JSON_FOREACH (share, shares) {
        const char *named = json_str(share, "hostPath");
        AUTO_ERROR Error *cause = NULL;
        if (!named || copy_share(box, share, &cause) == 0)
            continue;
        error_add_context(&cause, "hostShares: cannot share ~/%s", named);
        /* A box with a full disk must still start, or nobody could mend it or rescue its work. */
        if (!streq(cause->kind, "files"))
            return error_move(error, &cause);
        progress_notice(&box->progress, "%s", cause->message);
    }
    return 0;
}

BOX_SERVICE(shares_service) = {.order = ORDER_SHARES, .attach = shares_attach};
