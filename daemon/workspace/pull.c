/* Box to host: the only place where a box's word changes the project. */
#include "daemon/workspace/workspace.h"

#include "daemon/workspace/repo.h"
#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { FEW_FILES = 16 };

static const FileState none;

static void decide(Workspace *workspace, Request *request, Item *item) {
    const Entry *entry = item->entry;
    Keep keep = entry->host.size <= STORE_MAX_CONTENT ? KEEP_SCRATCH : KEEP_HASH;
    if (host_read(workspace, item, keep) < 0) {
        item->failure = errno;
        return;
    }
    item->outcome =
        merge_versions(&workspace->store, &entry->record.base, &item->box, &item->host, &item->merged);
    /* The project's folder need not hold the files of a clone. */
    bool absent = workspace->setup.cloned && !item->host.mode;
    if (item->outcome == OUTCOME_CONFLICT && (request->force || absent))
        item->outcome = OUTCOME_TAKE;
    if (request->force && ((request->paths.count && item->outcome == OUTCOME_MERGED) ||
                           (S_ISDIR(item->box.mode) && !version_hollow(&item->host))))
        item->outcome = OUTCOME_TAKE;
    /* The box has deleted a file that the host ignores by now, and so keeps. */
    if (!item->box.mode && !entry->host.mode && !workspace->setup.cloned)
        item->outcome = OUTCOME_ARRIVED;
}

/* Makes way for a forced file by removing what the box was given of the folder, and nothing that it never
 * saw. */
static void empty_folder(Workspace *workspace, Request *request, const char *folder) {
    AUTO_ITEMS Items inside = {0};
    for (Entry *entry = NULL; (entry = map_next(&workspace->store.entries, entry));)
        if (entry->host.mode && path_below(entry->key.path, folder) && !streq(entry->key.path, folder) &&
            !path_is_barred(workspace, entry->key.path))
            items_add(&inside, entry);
    items_sort(&inside);
    FileState result;
    for (size_t i = inside.count; i-- > 0;)
        if (backup_file(workspace, request, inside.items[i].entry->key.path) == 0)
            tree_apply(&workspace->tree, inside.items[i].entry->key.path, &(TreeChange){0}, &result);
}

static void write_item(Workspace *workspace, Request *request, Item *item, Strv *written) {
    const char *path = item->entry->key.path;
    if (!item_writes(item))
        return;
    const Version *version = item->outcome == OUTCOME_MERGED ? &item->merged : &item->box;
    if (request->force && S_ISDIR(item->host.mode) && !version_hollow(version))
        empty_folder(workspace, request, path);
    if (!version_hollow(&item->host) && backup_file(workspace, request, path) < 0) {
        strv_take(&request->failures,
                  strf("cannot pull %s, since no copy of the host's version can be kept in %s: %m", path,
                       workspace->setup.backups));
        item->outcome = OUTCOME_HELD;
        return;
    }
    AUTO_READER FileReader file = {0};
    TreeChange change = {.mode = version->mode, .size = version->size, .content = &file.reader};
    change.expected = &item->host_state;
    /* The box cannot open a file to other users of the host. */
    if (!S_ISLNK(change.mode))
        change.mode &= ~022U | (S_ISREG(item->host.mode) ? item->host.mode : 0);
    FileState result;
    if (store_read(&workspace->store, version, &file) < 0 ||
        tree_apply(&workspace->tree, path, &change, &result) < 0) {
        if (errno == ENOTEMPTY && !version->mode)
            item->outcome = OUTCOME_ARRIVED;
        else if (errno == ESTALE || errno == ENOTDIR || (errno == ENOTEMPTY && !request->force))
            item->outcome = OUTCOME_CONFLICT;
        else
            item->failure = errno;
        return;
    }
    if (item->outcome == OUTCOME_MERGED)
        strv_add(&request->merged, path);
    else
        request_note(request, path, &item->host, version);
    strv_add(written, path);
    item->host = *version;
    item->host.mode = change.mode;
    item->host_state = result;
}

/* Were the record to outlive the files in a power cut, the next push would take the box's work back. */
static int flush_written(Workspace *workspace, const Strv *written, Error **error) {
    for (size_t i = 0; i < written->count && !workspace->setup.throwaway; i++) {
        AUTO_FREE char *parent = path_parent(written->items[i]);
        AUTO_CLOSE int folder = tree_folder(&workspace->tree, parent, O_RDONLY);
        AUTO_READER FileReader file = {0};
        if (folder < 0)
            continue;
        if (written->count > FEW_FILES)
            return syncfs(folder) < 0 ? error_errno(error, "cannot flush the pulled files to disk") : 0;
        if (file_reader_open(&file, folder, path_name(written->items[i]), false) == 0 &&
            S_ISREG(file.state.mode) && fsync(file.fd) < 0)
            return error_errno(error, "cannot flush %s to disk", written->items[i]);
        fsync(folder);
    }
    return 0;
}

static int settle_item(Workspace *workspace, Request *request, Item *item, Error **error) {
    const char *path = item->entry->key.path;
    AUTO_READER FileReader file = {0};
    Version base = item->box;
    if (item->outcome == OUTCOME_HELD)
        return 0;
    errno = item->failure;
    if (item->failure) {
        strv_take(&request->failures, strf("cannot pull %s: %m", path));
    } else if (item->outcome == OUTCOME_CONFLICT) {
        request_conflict(workspace, request, path);
    } else if (store_read(&workspace->store, &item->box, &file) < 0 ||
               store_keep(&workspace->store, KEEP_BASE, &file.reader, &item->box_state, &base) < 0) {
        return error_errno(error, "cannot record %s as pulled", path);
    } else {
        base.mode = item->box.mode;
        entry_settle(workspace, item->entry, &base,
                     version_equal(&item->host, &base) ? &item->host_state : &none, &item->box_state);
    }
    return 0;
}

/* A folder is no change of the box's, yet it may be the box's side of a conflict with a file. */
static void add_forced_folders(Workspace *workspace, const Request *request, Items *items) {
    LIST_FOREACH (node, &workspace->host_differs) {
        Entry *entry = CONTAINER(node, Entry, host_differs);
        const char *path = entry->key.path;
        if (!S_ISDIR(entry->box.mode) || !entry->host.mode || S_ISDIR(entry->host.mode) ||
            !version_hollow(&entry->record.base) ||
            !(strv_has(&request->paths, path) || (entry->conflicted && request_covers(request, path))))
            continue;
        Item *item = items_add(items, entry);
        item->box.mode = entry->box.mode;
        item->box_state = entry->box;
    }
    items_sort(items);
}

static void note_sensitive(const Workspace *workspace, Request *request, const Items *items) {
    AUTO_STRV Strv hooks = {0};
    repos_hooks(workspace, &hooks);
    ITEMS_FOREACH (item, items) {
        const char *path = item->entry->key.path;
        bool runs = path_is_sensitive(path);
        for (size_t i = 0; i < hooks.count; i++)
            runs |= path_below(path, hooks.items[i]) != NULL;
        if (runs && item_writes(item) && !version_hollow(&item->host))
            strv_add(&request->sensitive, path);
    }
}

static int pull_files(Workspace *workspace, Request *request, bool *rules_changed, Error **error) {
    AUTO_ITEMS Items changes = {0};
    AUTO_ITEMS Items items = {0};
    AUTO_STRV Strv written = {0};
    if (peer_changes(workspace, request, KEEP_SCRATCH, &changes, error) < 0 ||
        host_refresh(workspace, false, error) < 0)
        return -1;
    if (request->force)
        add_forced_folders(workspace, request, &changes);
    ITEMS_FOREACH (item, &changes)
        if (admit_change(workspace, request, item))
            decide(workspace, request, memcpy(items_add(&items, NULL), item, sizeof(*item)));
    admit_rules(workspace, request, &items);
    for (size_t i = items.count; i-- > 0;)
        if (!items.items[i].box.mode)
            write_item(workspace, request, &items.items[i], &written);
    ITEMS_FOREACH (item, &items)
        if (item->box.mode)
            write_item(workspace, request, item, &written);
    note_sensitive(workspace, request, &items);
    if (flush_written(workspace, &written, error) < 0)
        return -1;
    ITEMS_FOREACH (item, &items)
        if (settle_item(workspace, request, item, error) < 0)
            return -1;
    for (size_t i = 0; i < written.count; i++)
        *rules_changed |= streq(path_name(written.items[i]), ".gitignore");
    return 0;
}

int workspace_pull(Workspace *workspace, Request *request, Error **error) {
    bool rules_changed = false;
    if (pull_files(workspace, request, &rules_changed, error) < 0)
        return -1;
    if (rules_changed && request->ignored.count) {
        request_forget_problems(request);
        if (pull_files(workspace, request, &rules_changed, error) < 0)
            return -1;
    }
    /* The files' record must not depend on how the refs fare. */
    if (store_commit(&workspace->store, error) < 0)
        return -1;
    return request_covers(request, "") ? repos_pull(workspace, request, error) : 0;
}
