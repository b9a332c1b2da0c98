/* The start of a session with the helper: making the store fit the copy that is found in the box. */
#include "daemon/workspace/repo.h"

/* A box that lost power may have lost its latest writes, and a pull must not take the older files for its
 * edits. An edit would have left a later ctime than the write did. */
static void recover_lost_writes(Workspace *workspace) {
    int64_t flushed = json_int(workspace->store.notes, "flushed", 0);
    LIST_FOREACH (node, &workspace->box_differs) {
        Entry *entry = CONTAINER(node, Entry, box_differs);
        const Record *record = &entry->record;
        if (record->serial <= flushed || !record->box_synced.mode || S_ISDIR(entry->box.mode) ||
            entry->box.ctime > record->box_synced.ctime)
            continue;
        entry_settle(workspace, entry, &(Version){.mode = entry->box.mode}, &(FileState){0}, &entry->box);
        workspace->owes_push = true;
    }
    Json *repos = json_ensure_object(workspace->store.notes, "repos");
    json_object_object_foreach (repos, folder, repo) {
        if (folder && json_int(repo, "serial", 0) > flushed)
            json_set(repos, folder, json_object_new_object());
    }
}

static void start_afresh(Workspace *workspace) {
    Store *store = &workspace->store;
    Json *notes = JSON_OBJECT("root", workspace->setup.root);
    json_share(notes, store->notes, "left");
    for (Entry *entry = NULL; (entry = map_next(&store->entries, entry));)
        if (entry->record.base.mode)
            entry_settle(workspace, entry, &(Version){0}, &(FileState){0}, &(FileState){0});
    json_object_put(store->notes);
    store->notes = notes;
    store_notes_changed(store);
    stage_begin_early(workspace, map_find(&workspace->repos, ""));
}

/* The helper moves the copy to a new root if it can, and a renamed user's moves with the home folder. Where
 * neither happened, the note "left" keeps `destroy` from forgetting it. */
static int follow_moved_root(Workspace *workspace, bool empty, Error **error) {
    Json *notes = workspace->store.notes;
    const char *before = json_str(notes, "root");
    FileState earlier;
    if (!before || streq(before, workspace->setup.root))
        return 0;
    if (peer_stat(workspace, before, &earlier, error) < 0)
        return -1;
    if (!earlier.mode && !empty) {
        json_set_str(notes, "root", workspace->setup.root);
    } else if (json_get(notes, "copied")) {
        workspace_notice(workspace,
                         "the earlier copy of the project could not be moved from %s; to pull its work, set "
                         "project.destPath back",
                         before);
        json_set_str(notes, "left", before);
    }
    store_notes_changed(&workspace->store);
    return 0;
}

int peer_greet(Workspace *workspace, Error **error) {
    Store *store = &workspace->store;
    SyncHeader hello;
    AUTO_FREE char *text = xstrdup(peer_answer(workspace, SYNC_RESULT, &hello, error));
    if (!text)
        return -1;
    if (hello.number)
        return error_set(error, "%s", text);
    if (follow_moved_root(workspace, hello.flags & SYNC_GONE, error) < 0)
        return -1;
    if ((hello.flags & SYNC_GONE) || !streq(json_str(store->notes, "root"), workspace->setup.root))
        start_afresh(workspace);
    if (peer_scan(workspace, false, error) < 0)
        return -1;
    if (!streq(json_str(store->notes, "boot"), text)) {
        recover_lost_writes(workspace);
        json_set_str(store->notes, "boot", text);
        store_notes_changed(store);
    }
    if (offers_recover(workspace, error) < 0)
        return -1;
    LIST_FOREACH (node, &workspace->box_differs)
        CONTAINER(node, Entry, box_differs)->announced = true;
    workspace->has_news = false;
    return 0;
}
