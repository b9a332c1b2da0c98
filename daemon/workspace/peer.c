/* The box's half of a workspace. Every path and size here is the word of a hostile guest. */
#include "daemon/workspace/workspace.h"

#include <errno.h>

#define MAX_BOX_BYTES (512 * MIB)
#define MAX_NEWS_CHECK (8 * MIB)

enum { MAX_BOX_REPOS = 1000, MAX_REPORTS = 8000000 };

static int lost(Workspace *workspace, int number, Error **error) {
    errno = workspace->wire.failure = workspace->wire.failure ? workspace->wire.failure : number;
    return error_kind(error, errno == ECONNRESET || errno == EPIPE ? "disconnected" : NULL,
                      "lost contact with the box's copy of the project: %m");
}

static void set_trouble(Workspace *workspace, const char *text) {
    if (!workspace->box_trouble)
        workspace->box_trouble = xstrdup(text);
}

void peer_ask(Workspace *workspace, unsigned flags) {
    sync_send(&workspace->wire, (SyncHeader){.type = SYNC_END, .flags = (uint8_t)flags}, "");
    wire_flush(&workspace->wire);
    workspace->asked = flags;
    if (flags & SYNC_RESCAN)
        free(TAKE(workspace->box_trouble));
}

const char *peer_answer(Workspace *workspace, SyncType type, SyncHeader *header, Error **error) {
    const char *path = sync_receive(&workspace->wire, header);
    if (path && header->type == type)
        return path;
    lost(workspace, EPROTO, error);
    return NULL;
}

static bool mode_valid(uint32_t mode) {
    return !(mode & ~(uint32_t)(S_IFMT | 0777)) && (S_ISREG(mode) || S_ISLNK(mode) || S_ISDIR(mode));
}

static void take_change(Workspace *workspace, const char *path, const FileState *state) {
    Entry *entry = map_find(&workspace->store.entries, path);
    if (!entry && state->mode) {
        if ((workspace->box_bytes += sizeof(Entry) + strlen(path)) > MAX_BOX_BYTES) {
            set_trouble(workspace, "it holds too many new files that are not ignored");
            return;
        }
        entry = map_ensure(&workspace->store.entries, path, sizeof(Entry));
    }
    if (!entry)
        return;
    entry->announced &= file_state_equal(&entry->box, state);
    entry->box = *state;
    entry_classify(workspace, entry);
    workspace->has_news |= entry->box_differs.next && !entry->announced;
}

static int take_reports(Workspace *workspace, Error **error) {
    for (int count = 0; count < MAX_REPORTS; count++) {
        SyncHeader header;
        const char *path = sync_receive(&workspace->wire, &header);
        if (!path)
            break;
        if (header.type == SYNC_END) {
            if (*path)
                set_trouble(workspace, path);
            if (workspace->asked & SYNC_SCAN)
                workspace->box_blind = header.flags & SYNC_BLIND;
            /* Without this, a copy that was removed whole would read as the deletion of every file. */
            if (header.flags & SYNC_GONE)
                return error_kind(error, "disconnected", "%s is gone from the box", workspace->setup.root);
            return 0;
        }
        if (header.type == SYNC_RESULT) {
            errno = (int)header.number;
            return error_set(error, "cannot write %s in the box: %m", path);
        }
        if ((*path || header.type != SYNC_REPOSITORY) && !tree_path_valid(path))
            return error_set(error, "the box sent the path \"%.200s\", which is not allowed", path);
        if (header.type == SYNC_CHANGE && (!header.state.mode || mode_valid(header.state.mode)))
            take_change(workspace, path, &header.state);
        else if (header.type != SYNC_REPOSITORY)
            break;
        else if (workspace->box_repos.count < MAX_BOX_REPOS)
            map_ensure(&workspace->box_repos, path, sizeof(PathKey));
    }
    return lost(workspace, EPROTO, error);
}

int peer_finish(Workspace *workspace, Error **error) {
    if (take_reports(workspace, error) < 0)
        return -1;
    if (!(workspace->asked & SYNC_SCAN))
        return 0;
    /* A file that the box does not report may only be ignored there. */
    bool pinned = false;
    LIST_FOREACH (node, &workspace->box_differs) {
        Entry *entry = CONTAINER(node, Entry, box_differs);
        if (entry->box.mode || entry->pinned)
            continue;
        sync_send(&workspace->wire, (SyncHeader){.type = SYNC_PIN}, entry->key.path);
        pinned = entry->pinned = true;
    }
    if (!pinned)
        return 0;
    peer_ask(workspace, SYNC_SCAN);
    return take_reports(workspace, error);
}

int peer_scan(Workspace *workspace, bool thorough, Error **error) {
    peer_ask(workspace, SYNC_SCAN | (thorough ? SYNC_RESCAN : 0));
    return peer_finish(workspace, error);
}

int peer_stat(Workspace *workspace, const char *path, FileState *state, Error **error) {
    SyncHeader answer;
    sync_send(&workspace->wire, (SyncHeader){.type = SYNC_STAT}, path);
    peer_ask(workspace, 0);
    if (!peer_answer(workspace, SYNC_RESULT, &answer, error))
        return -1;
    *state = answer.state;
    return peer_finish(workspace, error);
}

/* The box has no say in who else may write a file. Its umask differs from the host's, so each `git checkout`
 * there would otherwise count as a change. */
static uint32_t counted_mode(const Entry *entry, uint32_t mode) {
    uint32_t base = entry->record.base.mode, readers = mode >> 1;
    return S_ISREG(mode) && S_ISREG(base) && mode != base ? (mode & ~022U) | (base & readers & 022) : mode;
}

int peer_fetch(Workspace *workspace, Items *items, Keep keep, Error **error) {
    if (!items->count)
        return 0;
    ITEMS_FOREACH (item, items)
        sync_send(&workspace->wire, (SyncHeader){.type = SYNC_GET}, item->entry->key.path);
    peer_ask(workspace, 0);
    ITEMS_FOREACH (item, items) {
        SyncHeader data;
        if (!peer_answer(workspace, SYNC_DATA, &data, error))
            return -1;
        item->fetched = true;
        item->box = (Version){0};
        item->box_state = data.number ? (FileState){0} : data.state;
        item->box_state.unsure = false;
        item->failure = data.number == ENOENT || data.number == ENOTDIR ? 0 : (int)data.number;
        if (data.number || !mode_valid(data.state.mode))
            continue;
        workspace->wire.body_left = data.state.size;
        if (store_keep(&workspace->store, keep, &workspace->wire.body, &data.state, &item->box) < 0) {
            if (errno != ESTALE && !workspace->wire.failure)
                return error_errno(error, "cannot take %s from the box", item->entry->key.path);
            item->failure = EBUSY;
        }
        item->box.mode = counted_mode(item->entry, data.state.mode);
    }
    return peer_finish(workspace, error);
}

/* Drops the items whose files were only touched, and remembers that they were. */
static void drop_unchanged(Workspace *workspace, Request *request, Items *items) {
    size_t kept = 0;
    ITEMS_FOREACH (item, items) {
        Entry *entry = item->entry;
        if (item->failure) {
            errno = item->failure;
            strv_take(&request->failures, strf("cannot read %s in the box: %m", entry->key.path));
        } else if (!version_equal(&item->box, &entry->record.base)) {
            items->items[kept++] = *item;
        } else if (item->box.mode) {
            entry_settle(workspace, entry, &entry->record.base, &entry->record.host_synced, &item->box_state);
        }
    }
    items->count = kept;
}

int peer_changes(Workspace *workspace, Request *request, Keep keep, Items *items, Error **error) {
    if (peer_scan(workspace, request->thorough || workspace->box_trouble, error) < 0)
        return -1;
    workspace->has_news = false;
    if (workspace->box_trouble)
        strv_take(&request->failures,
                  strf("part of the box's copy cannot be read: %s", workspace->box_trouble));
    LIST_FOREACH (node, &workspace->box_differs) {
        Entry *entry = CONTAINER(node, Entry, box_differs);
        entry->announced = true;
        /* A folder that the box made comes along with its files, if any of them count. */
        if (request_covers(request, entry->key.path) &&
            !(S_ISDIR(entry->box.mode) && version_hollow(&entry->record.base)))
            items_add(items, entry);
    }
    items_sort(items);
    if (peer_fetch(workspace, items, keep, error) < 0)
        return -1;
    drop_unchanged(workspace, request, items);
    return 0;
}

int peer_news(Workspace *workspace, Request *request, Error **error) {
    if (peer_scan(workspace, false, error) < 0)
        return -1;
    workspace->has_news = false;
    AUTO_ITEMS Items doubtful = {0};
    LIST_FOREACH (node, &workspace->box_differs) {
        Entry *entry = CONTAINER(node, Entry, box_differs);
        const Version *base = &entry->record.base;
        if (entry->announced)
            continue;
        entry->announced = true;
        if (counted_mode(entry, entry->box.mode) == base->mode && entry->box.size == base->size &&
            base->size <= MAX_NEWS_CHECK)
            items_add(&doubtful, entry);
        else
            request_note(request, entry->key.path, base, &(Version){.mode = entry->box.mode});
    }
    if (peer_fetch(workspace, &doubtful, KEEP_HASH, error) < 0)
        return -1;
    drop_unchanged(workspace, request, &doubtful);
    ITEMS_FOREACH (item, &doubtful)
        request_note(request, item->entry->key.path, &item->entry->record.base, &item->box);
    return 0;
}
