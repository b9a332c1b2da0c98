/* The lists that pushes, pulls and diffs work through and fill. */
#include "daemon/workspace/workspace.h"

#include "proto/file.h"
#include "proto/text.h"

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
    strv_clear(&request->exposing);
}

void request_clear(Request *request) {
    Strv *lists[] = {&request->paths,  &request->added,     &request->modified, &request->deleted,
                     &request->merged, &request->sensitive, &request->refs};
    for (size_t i = 0; i < COUNT(lists); i++)
        strv_clear(lists[i]);
    request_forget_problems(request);
    free(TAKE(request->backup));
}

bool item_writes(const Item *item) {
    return !item->failure && (item->outcome == OUTCOME_TAKE || item->outcome == OUTCOME_MERGED);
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
