/* The host's half of a workspace, and which sides differ from the base. */
#include "daemon/workspace/workspace.h"

#include "daemon/workspace/repo.h"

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

static void open_source(Workspace *workspace, void (*changed)(void *, const char *, const FileState *)) {
    const Setup *setup = &workspace->setup;
    /* A missing folder fails only what needs it: the box's work can be listed and rescued without. */
    tree_open(&workspace->tree, setup->folder);
    AUTO_FREE char *excluded = strf("%s\n%s", setup->excluded, repo_visit(workspace, "")->hidden);
    workspace->fills = false;
    const ScanOptions options = {.excluded = excluded,
                                 .included = setup->included,
                                 .events = workspace->events,
                                 .changed = changed,
                                 .repository = on_repository,
                                 .event = on_event,
                                 .context = workspace};
    workspace->scanner = scanner_new(&workspace->tree, &options);
    workspace->root_rules = xstrdup(repo_visit(workspace, "")->rules);
    repos_pin(workspace);
}

int workspace_open(Workspace *workspace, Error **error) {
    const Setup *setup = &workspace->setup;
    if (store_open(&workspace->store, setup->store, !setup->throwaway, error) < 0)
        return -1;
    for (Entry *entry = NULL; (entry = map_next(&workspace->store.entries, entry));)
        entry_classify(workspace, entry);
    if (setup->live)
        workspace->events = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    workspace->fills = !json_get(workspace->store.notes, "repos");
    open_source(workspace, on_changed);
    return 0;
}

void workspace_survey(Workspace *workspace) {
    open_source(workspace, NULL);
    scanner_update(workspace->scanner);
}

static void setup_clear(Setup *setup) {
    free(setup->folder);
    free(setup->root);
    free(setup->store);
    free(setup->box_name);
    free(setup->backups);
    free(setup->excluded);
    free(setup->included);
    *setup = (Setup){0};
}

void workspace_free(Workspace *workspace) {
    offers_close(workspace, false);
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

bool host_quiet(const Workspace *workspace) {
    return !list_first(&workspace->host_differs) && !workspace->repos_stirred &&
           scanner_quiet(workspace->scanner) && tree_is_at(&workspace->tree, workspace->setup.folder);
}

int host_refresh(Workspace *workspace, bool thorough, Error **error) {
    /* A throw-away box gets the project as it was when first looked at. */
    if (workspace->setup.throwaway && workspace->scanned && !thorough)
        return 0;
    bool moved = !tree_is_at(&workspace->tree, workspace->setup.folder);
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
