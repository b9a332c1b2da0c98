/* The store learns of a push only when the box has answered. Were it cut short, the files that did arrive
 * would pass for the box's own edits, and a pull would bring them back over newer ones. So each is noted here
 * before the box can have it, and the next session looks for them.
 *
 *   journal = (Offer path)* */
#include "daemon/workspace/workspace.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

typedef struct Offer {
    Version sent, host; /* they differ for a merge */
    uint64_t path_length;
} Offer;

typedef struct Offered {
    PathKey key;
    Buf offers; /* a path may be sent more than once in a push */
} Offered;

static char *journal_path(const Workspace *workspace) {
    return strf("%s.offers", workspace->setup.store);
}

int offers_add(Workspace *workspace, const char *path, const Version *sent, const Version *host) {
    if (workspace->setup.throwaway)
        return 0;
    if (!workspace->offering) {
        AUTO_FREE char *journal = journal_path(workspace);
        AUTO_FREE char *folder = path_parent(journal);
        dir_make(folder, 0700, NULL);
        if ((workspace->offers = open(journal, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)) < 0)
            return -1;
        workspace->offering = true;
    }
    const Offer offer = {.sent = *sent, .host = *host, .path_length = strlen(path)};
    AUTO_BUF Buf record = {0};
    buf_add(&record, &offer, sizeof(offer));
    buf_add(&record, path, offer.path_length);
    return fd_write_all(workspace->offers, record.data, record.length);
}

void offers_close(Workspace *workspace, bool recorded) {
    if (!workspace->offering)
        return;
    AUTO_FREE char *journal = journal_path(workspace);
    if (recorded)
        unlink(journal);
    fd_close(&workspace->offers);
    workspace->offering = false;
}

static void read_offers(Workspace *workspace, const Buf *journal, PathMap *offered, Items *items) {
    Offer offer;
    for (size_t at = 0; journal->length - at > sizeof(offer); at += offer.path_length) {
        memcpy(&offer, journal->data + at, sizeof(offer));
        at += sizeof(offer);
        if (offer.path_length > journal->length - at)
            break;
        AUTO_FREE char *path = xstrndup(journal->data + at, offer.path_length);
        Entry *entry = map_find(&workspace->store.entries, path);
        if (!entry || !entry->box_differs.next)
            continue;
        buf_add(&((Offered *)map_ensure(offered, path, sizeof(Offered)))->offers, &offer, sizeof(offer));
        items_add(items, entry);
    }
    items_sort(items);
}

static void settle_if_offered(Workspace *workspace, Item *item, const Buf *offers) {
    static const FileState none;
    Offer offer;
    item->box.mode = item->box.mode ? item->box_state.mode : 0;
    for (size_t at = 0; !item->failure && at < offers->length; at += sizeof(offer)) {
        memcpy(&offer, offers->data + at, sizeof(offer));
        if (!version_equal(&offer.sent, &item->box))
            continue;
        /* The host's content that went into a merge was never stored; the next push reads it again. */
        bool merged = !version_equal(&offer.sent, &offer.host);
        offer.host.pack = 0;
        entry_settle(workspace, item->entry, merged ? &offer.host : &item->box, &none,
                     merged ? &none : &item->box_state);
    }
}

int offers_recover(Workspace *workspace, Error **error) {
    AUTO_FREE char *path = journal_path(workspace);
    AUTO_BUF Buf journal = {0};
    AUTO_MAP PathMap offered = {0};
    AUTO_ITEMS Items items = {0};
    if (!file_exists(path))
        return 0;
    if (file_read(path, SIZE_MAX, &journal, error) < 0)
        return -1;
    read_offers(workspace, &journal, &offered, &items);
    int status = peer_fetch(workspace, &items, KEEP_BASE, error);
    ITEMS_FOREACH (item, &items) {
        Offered *found = map_find(&offered, item->entry->key.path);
        if (status == 0)
            settle_if_offered(workspace, item, &found->offers);
        buf_clear(&found->offers);
    }
    workspace->owes_push = true;
    if (status < 0 || store_commit(&workspace->store, error) < 0)
        return -1;
    return unlink(path) < 0 ? error_errno(error, "cannot remove %s", path) : 0;
}
