/* From the folder that a call names to its project and box. */
#include "daemon/box/private.h"

#include "daemon/build/build.h"
#include "proto/file.h"

typedef struct Search {
    const char *start;
    Strv known; /* a project whose config is gone still has its boxes */
    char *real, *root;
} Search;

static int search_work(void *argument, Error **error) {
    Search *search = argument;
    search->real =
        strv_has(&search->known, search->start) ? xstrdup(search->start) : realpath(search->start, NULL);
    if (!search->real)
        return error_errno(error, "cannot use the folder %s", search->start);
    AUTO_FREE char *folder = xstrdup(search->real);
    while (!strv_has(&search->known, folder) && !config_present(folder)) {
        if (streq(folder, "/"))
            return error_kind(error, "no-project", "%s is in no agentbox project; `agentbox init` makes one",
                              search->real);
        AUTO_FREE char *child = folder;
        folder = path_parent(child);
    }
    search->root = TAKE(folder);
    return 0;
}

char *project_find(const char *folder, char **inside, Error **error) {
    if (*folder != '/') {
        error_set(error, "the project's folder must be an absolute path, not \"%s\"", folder);
        return NULL;
    }
    Search search = {.start = folder};
    for (Box *box = box_next(NULL); box; box = box_next(box))
        if (box->stored && !box_throwaway(box))
            strv_add(&search.known, box->project);
    /* The root of a known project needs no look at the disk. */
    int status = strv_has(&search.known, folder) ? search_work(&search, error)
                                                 : task_offload(search_work, &search, error);
    if (status == 0 && inside)
        *inside = xstrdup(path_below(search.real, search.root));
    strv_clear(&search.known);
    free(search.real);
    return search.root;
}

static void give_back(Call *call) {
    Box *box = TAKE(call->borrowed);
    box_unref(&box);
}

void box_lend(Box *box, Call *call) {
    box_ref(box);
    give_back(call);
    call->borrowed = box;
    call->release = give_back;
}

Box *box_for_call(Call *call, Lookup lookup, char **inside, Error **error) {
    const char *named = json_str(call->params, "box"), *name = named ? named : "default";
    const char *folder = json_str(call->params, "project");
    /* A throw-away box has no config, so it is found by its exact folder alone. */
    Box *box = box_find(folder, name);
    AUTO_FREE char *project =
        box && box_throwaway(box) ? xstrdup(folder) : project_find(folder, inside, error);
    if (!project)
        return NULL;
    if (inside && !*inside)
        *inside = xstrdup("");
    box = box_find(project, name);
    if (!box && lookup != BOX_OR_NEW && (lookup == BOX_EXISTING || !streq(name, "default"))) {
        error_kind(error, "no-box", "%s has no box \"%.100s\"; `agentbox up%s%.100s` makes it", project, name,
                   named ? " --box " : "", named ? named : "");
        return NULL;
    }
    AUTO_BOX Box *held = box ? box_ref(box) : box_new(project, name, false, error);
    if (held)
        box_lend(held, call);
    return held ? call->borrowed : NULL;
}
