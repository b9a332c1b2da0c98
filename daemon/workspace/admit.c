/* Which of a box's changes a pull may carry out. The request says why each of the others was left out. */
#include "daemon/workspace/workspace.h"

#include "daemon/workspace/repo.h"
#include "proto/file.h"

bool path_is_barred(const Workspace *workspace, const char *path) {
    const char *inside = *path == '/' ? path_below(path, workspace->setup.folder) : path;
    return (inside && tree_path_protected(inside)) || repos_guard(workspace, path);
}

static bool is_insisted_on(const Request *request, const Item *item) {
    return request->force && strv_has(&request->paths, item->entry->key.path);
}

static bool leads_outside(Workspace *workspace, const Item *item) {
    AUTO_BUF Buf target = {0};
    return S_ISLNK(item->box.mode) &&
           (item->box.size > TREE_MAX_PATH || store_load(&workspace->store, &item->box, &target) < 0 ||
            link_leaves_tree(item->entry->key.path, buf_text(&target)));
}

bool admit_change(Workspace *workspace, Request *request, const Item *item) {
    const Entry *entry = item->entry;
    bool barred = path_is_barred(workspace, entry->key.path);
    /* Whatever the user later copied into or out of that name would be somewhere else. */
    if (!barred && !is_insisted_on(request, item) && leads_outside(workspace, item)) {
        strv_add(&request->links, entry->key.path);
        return false;
    }
    /* An ignored file would be a change that `git status` does not show. */
    if (!barred &&
        (entry->host.mode || !item->box.mode || scanner_admits(workspace->scanner, entry->key.path)))
        return true;
    if (!version_hollow(&item->box) || !version_hollow(&entry->record.base))
        strv_add(barred ? &request->refused : &request->ignored, entry->key.path);
    return false;
}

/* The folder whose rules this item would change, or NULL. */
static char *ruled_folder(const Request *request, const Item *item) {
    const char *path = item->entry->key.path, *name = path_name(path);
    if (!streq(name, ".gitignore") || !item_writes(item) || is_insisted_on(request, item))
        return NULL;
    return xstrndup(path, name == path ? 0 : (size_t)(name - path) - 1);
}

static void find_exposed(Workspace *workspace, const Request *request, Items *items, Strv *exposed) {
    AUTO_MAP PathMap proposed = {0};
    ITEMS_FOREACH (item, items) {
        AUTO_FREE char *folder = ruled_folder(request, item);
        const Version *version = item->outcome == OUTCOME_MERGED ? &item->merged : &item->box;
        ProposedRules *rules = folder ? map_ensure(&proposed, folder, sizeof(ProposedRules)) : NULL;
        if (rules && S_ISREG(version->mode) && version->size <= SCAN_MAX_RULES)
            store_load(&workspace->store, version, &rules->text);
    }
    if (proposed.count)
        scanner_try_rules(workspace->scanner, &proposed, exposed);
    for (ProposedRules *rules = NULL; (rules = map_next(&proposed, rules));)
        buf_clear(&rules->text);
}

static bool hold_back(Workspace *workspace, Request *request, Item *item, const Strv *exposed) {
    AUTO_FREE char *folder = ruled_folder(request, item);
    AUTO_STRV Strv below = {0};
    for (size_t i = 0; folder && i < exposed->count; i++)
        if (!*folder || path_below(exposed->items[i], folder))
            strv_add(&below, exposed->items[i]);
    if (!below.count)
        return false;
    AUTO_FREE char *names = paths_summary(&below);
    workspace_notice(workspace, "the box's change to %s would let in %s", item->entry->key.path, names);
    strv_add(&request->exposing, item->entry->key.path);
    item->outcome = OUTCOME_HELD;
    return true;
}

void admit_rules(Workspace *workspace, Request *request, Items *items) {
    /* One that is held back may have been all that covered for another, so the rest are tried again. */
    for (bool held = !workspace->setup.cloned; held;) {
        AUTO_STRV Strv exposed = {0};
        find_exposed(workspace, request, items, &exposed);
        held = false;
        ITEMS_FOREACH (item, items)
            held |= hold_back(workspace, request, item, &exposed);
    }
}
