/* Host to box. Each file is first sent on condition that the box still holds the base, which takes one round
 * trip. Only where that fails is the box's version fetched and merged. */
#include "daemon/workspace/workspace.h"

#include "daemon/workspace/repo.h"

#include <errno.h>

enum { ROUNDS = 4 };

static const FileState none;

static void settle(Workspace *workspace, Item *item, const FileState *box) {
    entry_settle(workspace, item->entry, &item->host, &item->host_state, box);
}

static void skip_unreadable(Workspace *workspace, Item *item) {
    workspace_notice(workspace, "not copied to the box: %s: %m", item->entry->key.path);
    list_remove(&item->entry->host_differs);
}

/* The box acts on a file only at the end of its body, and by then its hash is known and can be noted. */
typedef struct Sending {
    Reader reader;
    Reader *content;
    Workspace *workspace;
    const Item *item;
} Sending;

static int offer(Workspace *workspace, const Item *item) {
    const Version *sent = item->outcome == OUTCOME_MERGED ? &item->merged : &item->host;
    return offers_add(workspace, item->entry->key.path, sent, &item->host);
}

static ssize_t sending_next(Reader *reader, const char **bytes) {
    const Sending *sending = CONTAINER(reader, Sending, reader);
    ssize_t n = sending->content->next(sending->content, bytes);
    return n == 0 ? offer(sending->workspace, sending->item) : n;
}

/* Reads the host's file as it is sent, unless what goes is a merge. Sets item->failure if that went wrong. */
static void send_item(Workspace *workspace, Item *item, bool forced, bool first) {
    const char *path = item->entry->key.path;
    SyncHeader put = {.type = SYNC_PUT, .flags = forced ? SYNC_CLEARS : 0, .state = item->box_state};
    AUTO_READER FileReader file = {0};
    Keeper keeper;
    Reader *content = NULL;
    int status = 0;
    if (item->outcome == OUTCOME_MERGED) {
        status = store_read(&workspace->store, &item->merged, &file);
        put.number = item->merged.mode;
        content = &file.reader;
    } else if (S_ISDIR(item->entry->host.mode) || !item->entry->host.mode) {
        item->host_state = item->entry->host;
        item->host = (Version){.mode = put.number = item->entry->host.mode};
        /* What the box has built inside a removed folder stays, forced or not. */
        put.flags = 0;
        status = offer(workspace, item);
    } else if ((status = tree_read(&workspace->tree, path, &file)) == 0) {
        item->host_state = file.state;
        item->host_state.unsure = file_state_racy(&file.state);
        keeper = store_keeper(&workspace->store, KEEP_BASE, &file.reader, &file.state, &item->host);
        content = &keeper.reader;
        put.number = file.state.mode;
        /* Later files are as new as their arrival, so that `make` sees them as newer than what it has built.
         */
        put.mtime = first ? file.mtime : 0;
    }
    item->failure = status < 0 ? errno : 0;
    item->sent = status == 0;
    if (!item->sent)
        return;
    put.size = file.left;
    sync_send(&workspace->wire, put, path);
    Sending sending = {{sending_next}, content, workspace, item};
    if (sync_send_body(&workspace->wire, content ? &sending.reader : NULL) < 0)
        item->failure = errno;
}

static void take_result(Workspace *workspace, Request *request, Item *item, const SyncHeader *result,
                        Items *again) {
    Entry *entry = item->entry;
    const char *path = entry->key.path;
    errno = item->failure ? item->failure : (int)result->number;
    if (errno == 0 && item->outcome == OUTCOME_MERGED) {
        strv_add(&request->merged, path);
        settle(workspace, item, &none);
    } else if (errno == 0 || (errno == ENOTEMPTY && !item->host.mode && item->fetched)) {
        request_note(request, path, &(Version){.mode = item->box_state.mode}, &item->host);
        FileState state = result->state;
        state.unsure = false;
        settle(workspace, item, &state);
    } else if (item->failure == ENOENT && workspace->setup.throwaway) {
        list_remove(&entry->host_differs);
    } else if (errno == ESTALE || errno == ENOENT || (item->failure && errno == ENOTDIR)) {
        items_add(again, entry);
    } else if (item->failure == EACCES || item->failure == EPERM) {
        skip_unreadable(workspace, item);
    } else if ((errno == ENOTEMPTY || errno == ENOTDIR) && !item->fetched) {
        /* What is in the way may itself be among those that need a closer look. */
        items_add(again, entry);
    } else if (errno == ENOTEMPTY || errno == ENOTDIR) {
        request_conflict(workspace, request, path);
    } else {
        strv_take(&request->failures, strf("cannot copy %s to the box: %m", path));
    }
}

/* Removals go first, deepest first, so that a file can take the place of a folder. */
static int send_items(Workspace *workspace, Request *request, Items *items, Items *again, Error **error) {
    if (!items->count)
        return 0;
    bool first = !json_get(workspace->store.notes, "copied");
    AUTO_FREE Item **order = xalloc(items->count * sizeof(Item *));
    AUTO_FREE SyncHeader *results = xalloc(items->count * sizeof(SyncHeader));
    size_t count = 0;
    for (size_t i = items->count; i-- > 0;)
        if (!items->items[i].entry->host.mode)
            order[count++] = &items->items[i];
    ITEMS_FOREACH (item, items)
        if (item->entry->host.mode)
            order[count++] = item;
    for (size_t i = 0; i < count; i++)
        send_item(workspace, order[i], request->force, first);
    /* A first copy is scanned once, at its end: the arrival of .git makes the box look at everything again.
     */
    peer_ask(workspace, workspace->setup.throwaway || first ? 0 : SYNC_SCAN);
    for (size_t i = 0; i < count; i++)
        if (order[i]->sent && !peer_answer(workspace, SYNC_RESULT, &results[i], error))
            return -1;
    /* Successes first: the scan's pins depend on them, as the naming of conflicts depends on the scan. */
    for (size_t i = 0; i < count; i++)
        if (!results[i].number)
            take_result(workspace, request, order[i], &results[i], again);
    if (peer_finish(workspace, error) < 0)
        return -1;
    for (size_t i = 0; i < count; i++) {
        if (results[i].number)
            take_result(workspace, request, order[i], &results[i], again);
        order[i]->entry->announced |= order[i]->outcome == OUTCOME_MERGED;
    }
    return 0;
}

/* A file whose mtime is as it was has most likely not changed; a touched one is sent, for `make` to see. */
static bool is_unchanged(Workspace *workspace, Item *item) {
    const Entry *entry = item->entry;
    const Record *record = &entry->record;
    if (!entry->host.mode || entry->host.mode != record->base.mode ||
        entry->host.mark != record->host_synced.mark || entry->host.size != record->base.size ||
        host_read(workspace, item, KEEP_HASH) < 0 || !version_equal(&item->host, &record->base))
        return false;
    item->host = record->base;
    settle(workspace, item, &record->box_synced);
    return true;
}

static int push_hopefully(Workspace *workspace, Request *request, Items *again, Error **error) {
    AUTO_ITEMS Items items = {0};
    LIST_FOREACH (node, &workspace->host_differs) {
        Entry *entry = CONTAINER(node, Entry, host_differs);
        if (!request_covers(request, entry->key.path) || is_unchanged(workspace, &(Item){.entry = entry}))
            continue;
        if (entry->box_differs.next)
            items_add(again, entry);
        else
            items_add(&items, entry)->box_state = entry->record.base.mode ? entry->record.box_synced : none;
    }
    items_sort(&items);
    return send_items(workspace, request, &items, again, error);
}

static void decide(Workspace *workspace, Request *request, Item *item, Items *sends) {
    Entry *entry = item->entry;
    const char *path = entry->key.path;
    if (item->failure && item->failure != EBUSY) {
        errno = item->failure;
        strv_take(&request->failures, strf("cannot read %s in the box: %m", path));
        return;
    }
    /* Only what the scanner admits is read: an ignored file must not reach the box by way of a merge. */
    if (entry->host.mode && host_read(workspace, item, KEEP_BASE) < 0) {
        skip_unreadable(workspace, item);
        return;
    }
    FileState on_host = {0};
    item->outcome = item->failure ? OUTCOME_CONFLICT
                                  : merge_versions(&workspace->store, &entry->record.base, &item->host,
                                                   &item->box, &item->merged);
    bool same = version_equal(&item->host, &item->box);
    if (request->force && !same && (request->paths.count || item->outcome == OUTCOME_CONFLICT))
        item->outcome = OUTCOME_TAKE;
    else if (item->outcome == OUTCOME_CONFLICT && !entry->host.mode &&
             tree_stat(&workspace->tree, path, &on_host) == 0 && on_host.mode)
        item->outcome = OUTCOME_ARRIVED; /* it is ignored now, and each side keeps its own */
    else if (item->outcome == OUTCOME_CONFLICT && !item->failure && !item->box.mode &&
             path_is_barred(workspace, path))
        item->outcome = OUTCOME_TAKE; /* the box's deletion could never be pulled */
    if (item->outcome == OUTCOME_CONFLICT)
        request_conflict(workspace, request, path);
    else if (item->outcome == OUTCOME_TAKE || item->outcome == OUTCOME_MERGED)
        *items_add(sends, entry) = *item;
    else
        settle(workspace, item, same ? &item->box_state : &none);
}

static int push_carefully(Workspace *workspace, Request *request, Items *items, Items *again, Error **error) {
    AUTO_ITEMS Items sends = {0};
    items_sort(items);
    if (host_refresh(workspace, false, error) < 0 || peer_fetch(workspace, items, KEEP_SCRATCH, error) < 0)
        return -1;
    ITEMS_FOREACH (item, items)
        decide(workspace, request, item, &sends);
    return send_items(workspace, request, &sends, again, error);
}

static int push_files(Workspace *workspace, Request *request, Error **error) {
    AUTO_ITEMS Items items = {0};
    if (request->force && peer_scan(workspace, true, error) < 0)
        return -1;
    /* Forced paths lose the box's changes even where the host has none. */
    bool resets = request->force && request->paths.count;
    LIST_FOREACH (node, &workspace->box_differs) {
        if (!resets)
            break;
        Entry *entry = CONTAINER(node, Entry, box_differs);
        if (request_covers(request, entry->key.path))
            items_add(&items, entry);
    }
    if (push_hopefully(workspace, request, &items, error) < 0)
        return -1;
    for (int round = 0; items.count && round < ROUNDS; round++) {
        AUTO_ITEMS Items batch = items;
        items = (Items){0};
        if (push_carefully(workspace, request, &batch, &items, error) < 0)
            return -1;
    }
    ITEMS_FOREACH (item, &items)
        strv_take(&request->failures,
                  strf("cannot copy %s to the box: it keeps changing", item->entry->key.path));
    return 0;
}

int workspace_push(Workspace *workspace, Request *request, Error **error) {
    if (host_refresh(workspace, request->thorough, error) < 0 || push_files(workspace, request, error) < 0 ||
        (request_covers(request, "") && repos_push(workspace, error) < 0))
        return -1;
    bool first = !json_get(workspace->store.notes, "copied");
    if (first && !workspace->setup.throwaway && peer_scan(workspace, false, error) < 0)
        return -1;
    workspace->owes_push = false;
    if (first && !request->failures.count && request_covers(request, "")) {
        json_set_bool(workspace->store.notes, "copied", true);
        store_notes_changed(&workspace->store);
    }
    return 0;
}
