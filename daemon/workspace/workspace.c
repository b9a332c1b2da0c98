/* The host's half of a workspace, and the bookkeeping that pushes and pulls share. */
#include "daemon/workspace/workspace.h"

#include "daemon/workspace/repo.h"
#include "proto/file.h"
#include "proto/text.h"

#include <errno.h>
#include <sys/inotify.h>

void workspace_notice(Workspace *workspace, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    AUTO_FREE char *text = vstrf(format, arguments);
    va_end(arguments);
    if (workspace->notices.count < 20 && !strv_has(&workspace->notices, text))
        strv_take(&workspace->notices, TAKE(text));
}

static void set_member(List *list, List *node, bool member) {
    list_remove(node);
    if (member)
        list_append(list, node);
}

static bool may_differ(const Version *base, const FileState *synced, const FileState *now) {
    return base->mode ? !now->mode || synced->unsure || !file_state_equal(now, synced) : now->mode != 0;
}

void entry_classify(Workspace *workspace, Entry *entry) {
    const Record *record = &entry->record;
    set_member(&workspace->host_differs, &entry->host_differs,
               may_differ(&record->base, &record->host_synced, &entry->host));
    set_member(&workspace->box_differs, &entry->box_differs,
               may_differ(&record->base, &record->box_synced, &entry->box));
}

void entry_settle(Workspace *workspace, Entry *entry, const Version *base, const FileState *host,
                  const FileState *box) {
    store_record(&workspace->store, entry,
                 &(Record){.base = *base, .host_synced = *host, .box_synced = *box});
    entry->conflicted = false;
    entry_classify(workspace, entry);
    /* An unsure state waits for the scanner's next word, which is sure to come if the file changes. */
    if (host->unsure && file_state_equal(host, &entry->host))
        list_remove(&entry->host_differs);
}

static void on_changed(void *context, const char *path, const FileState *state) {
    Workspace *workspace = context;
    Entry *entry = map_ensure(&workspace->store.entries, path, sizeof(Entry));
    entry->host = *state;
    entry_classify(workspace, entry);
}

static void on_repository(void *context, const char *folder, Buf *rules) {
    buf_printf(rules, "%s", repo_visit(context, folder)->rules);
}

static void on_event(void *context, int watch, const char *name) {
    repos_take_event(context, watch, name);
}

int workspace_open(Workspace *workspace, Error **error) {
    const Setup *setup = &workspace->setup;
    if (store_open(&workspace->store, setup->store, !setup->throwaway, error) < 0)
        return -1;
    for (Entry *entry = NULL; (entry = map_next(&workspace->store.entries, entry));)
        entry_classify(workspace, entry);
    if (setup->live)
        workspace->events = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    /* A missing folder fails only what needs it: the box's work can be listed and rescued without. */
    tree_open(&workspace->tree, setup->folder);
    workspace->fills = !json_get(workspace->store.notes, "repos") && !setup->cloned && !setup->without_git;
    AUTO_FREE char *excluded = strf("%s\n%s", setup->excluded, repo_visit(workspace, "")->hidden);
    workspace->fills = false;
    const ScanOptions options = {.excluded = excluded,
                                 .included = setup->included,
                                 .events = workspace->events,
                                 .changed = on_changed,
                                 .repository = on_repository,
                                 .event = on_event,
                                 .context = workspace};
    workspace->scanner = scanner_new(&workspace->tree, &options);
    workspace->root_rules = xstrdup(repo_visit(workspace, "")->rules);
    repos_pin(workspace);
    return 0;
}

void setup_clear(Setup *setup) {
    free(setup->folder);
    free(setup->root);
    free(setup->store);
    free(setup->box_name);
    free(setup->excluded);
    free(setup->included);
    *setup = (Setup){0};
}

void workspace_free(Workspace *workspace) {
    scanner_free(workspace->scanner);
    repos_clear(workspace);
    fd_close(&workspace->events);
    tree_close(&workspace->tree);
    store_close(&workspace->store);
    fd_close(&workspace->wire.in);
    wire_clear(&workspace->wire);
    map_clear(&workspace->box_repos);
    strv_clear(&workspace->notices);
    setup_clear(&workspace->setup);
    free(workspace->box_trouble);
    free(workspace->root_rules);
    free(workspace);
}

static bool folder_in_place(const Workspace *workspace) {
    struct stat held, named;
    return fstat(workspace->tree.root, &held) == 0 && stat(workspace->setup.folder, &named) == 0 &&
           held.st_ino == named.st_ino && held.st_dev == named.st_dev;
}

bool host_quiet(const Workspace *workspace) {
    return !list_first(&workspace->host_differs) && !workspace->repos_stirred &&
           scanner_quiet(workspace->scanner) && folder_in_place(workspace);
}

int host_refresh(Workspace *workspace, bool thorough, Error **error) {
    /* A throw-away box gets the project as it was when first looked at. */
    if (workspace->setup.throwaway && workspace->scanned && !thorough)
        return 0;
    bool moved = !folder_in_place(workspace);
    if (moved && tree_open(&workspace->tree, workspace->setup.folder) < 0)
        return error_errno(error, "cannot open the project's source, %s", workspace->setup.folder);
    scanner_drain(workspace->scanner);
    if (moved || thorough || (scanner_blind(workspace->scanner) && workspace->scanned)) {
        scanner_touch(workspace->scanner, "");
        repos_take_event(workspace, -1, "");
    }
    repos_reload(workspace);
    scanner_update(workspace->scanner);
    workspace->scanned = true;
    AUTO_FREE char *trouble = scanner_take_trouble(workspace->scanner);
    if (trouble)
        workspace_notice(workspace, "not copied to the box: %s", trouble);
    return 0;
}

int host_read(Workspace *workspace, Item *item, Keep keep) {
    AUTO_READER FileReader file = {0};
    item->host = (Version){0};
    item->host_state = (FileState){0};
    if (tree_read(&workspace->tree, item->entry->key.path, &file) < 0)
        return errno == ENOENT || errno == ENOTDIR ? 0 : -1;
    item->host_state = file.state;
    item->host_state.unsure = file_state_racy(&file.state);
    return store_keep(&workspace->store, keep, &file.reader, &file.state, &item->host);
}

bool request_covers(const Request *request, const char *path) {
    for (size_t i = 0; i < request->paths.count; i++)
        if (!*request->paths.items[i] || path_below(path, request->paths.items[i]))
            return true;
    return !request->paths.count;
}

void request_note(Request *request, const char *path, const Version *before, const Version *after) {
    if (!version_hollow(after))
        strv_add(version_hollow(before) ? &request->added : &request->modified, path);
    else if (!version_hollow(before))
        strv_add(&request->deleted, path);
}

void request_conflict(Workspace *workspace, Request *request, const char *path) {
    size_t length = strlen(path);
    for (const char *slash = path; (slash = strchr(slash, '/')) && !path[length]; slash++) {
        AUTO_FREE char *folder = xstrndup(path, (size_t)(slash - path));
        const Entry *entry = map_find(&workspace->store.entries, folder);
        if (entry && ((entry->host.mode && !S_ISDIR(entry->host.mode)) ||
                      (entry->box.mode && !S_ISDIR(entry->box.mode))))
            length = (size_t)(slash - path);
    }
    AUTO_FREE char *named = xstrndup(path, length);
    ((Entry *)map_find(&workspace->store.entries, named))->conflicted = true;
    if (!path[length] || !strv_has(&request->conflicts, named))
        strv_take(&request->conflicts, TAKE(named));
}

char *paths_summary(Strv *paths) {
    AUTO_BUF Buf text = {0};
    size_t shown = paths->count > 6 ? 5 : paths->count;
    strv_sort(paths);
    for (size_t i = 0; i < shown; i++) {
        AUTO_FREE char *safe = text_safe(paths->items[i]);
        buf_printf(&text, "%s%s", i ? ", " : "", safe);
    }
    if (shown < paths->count)
        buf_printf(&text, " and %zu more", paths->count - shown);
    return xstrdup(buf_text(&text));
}

void request_changed(const Request *request, Strv *changed) {
    const Strv *lists[] = {&request->added, &request->modified, &request->deleted, &request->merged};
    for (size_t i = 0; i < COUNT(lists); i++)
        strv_add_array(changed, (const char *const *)lists[i]->items);
}

void request_forget_problems(Request *request) {
    strv_clear(&request->conflicts);
    strv_clear(&request->failures);
    strv_clear(&request->refused);
    strv_clear(&request->ignored);
    strv_clear(&request->links);
}

void request_clear(Request *request) {
    Strv *lists[] = {&request->paths,   &request->added,     &request->modified, &request->deleted,
                     &request->merged,  &request->conflicts, &request->failures, &request->refused,
                     &request->ignored, &request->sensitive, &request->refs,     &request->links};
    for (size_t i = 0; i < COUNT(lists); i++)
        strv_clear(lists[i]);
}

Item *items_add(Items *items, Entry *entry) {
    if ((items->count & (items->count - 1)) == 0)
        items->items = xrealloc(items->items, (2 * items->count + 1) * sizeof(Item));
    items->items[items->count] = (Item){.entry = entry};
    return &items->items[items->count++];
}

static int compare_items(const void *a, const void *b) {
    return strcmp(((const Item *)a)->entry->key.path, ((const Item *)b)->entry->key.path);
}

void items_sort(Items *items) {
    if (!items->count)
        return;
    qsort(items->items, items->count, sizeof(Item), compare_items);
    size_t kept = 1;
    for (size_t i = 1; i < items->count; i++)
        if (items->items[i].entry != items->items[kept - 1].entry)
            items->items[kept++] = items->items[i];
    items->count = kept;
}

void items_clear(Items *items) {
    free(items->items);
    *items = (Items){0};
}
