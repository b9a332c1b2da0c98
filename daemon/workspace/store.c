#include "daemon/workspace/store.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

enum { FORMAT = 1, FEW_PACKS = 16, MANY_PACKS = 512 };

#define MAGIC "abx-sync"

typedef struct Trailer {
    uint64_t records_offset, records_length, notes_length;
    unsigned char id[32]; /* of records and notes */
    uint32_t complete;    /* it has every record, so earlier packs matter only for their content */
    uint32_t format;
    char magic[8];
} Trailer;

_Static_assert(sizeof(Record) == 128 && sizeof(Trailer) == 72, "these are stored as they lie in memory");

bool version_hollow(const Version *version) {
    return !version->mode || S_ISDIR(version->mode);
}

bool version_same_content(const Version *a, const Version *b) {
    return (a->mode & S_IFMT) == (b->mode & S_IFMT) &&
           (version_hollow(a) || memcmp(a->id, b->id, sizeof(a->id)) == 0);
}

bool version_equal(const Version *a, const Version *b) {
    return a->mode == b->mode && version_same_content(a, b);
}

static char *pack_path(const Store *store, uint32_t pack) {
    return strf("%s-%010u", store->prefix, pack);
}

/* Appends the numbers of the packs, as text, in ascending order. */
static int list_packs(const char *prefix, Strv *numbers, Error **error) {
    AUTO_FREE char *folder = path_parent(prefix);
    AUTO_STRV Strv names = {0};
    if (dir_list(folder, &names, error) < 0)
        return -1;
    for (size_t i = 0; i < names.count; i++) {
        const char *number = str_after(str_after(names.items[i], path_name(prefix)), "-");
        if (number && strlen(number) == 10 && strspn(number, "0123456789") == 10)
            strv_add(numbers, number);
    }
    return 0;
}

bool store_exists(const char *prefix) {
    AUTO_STRV Strv numbers = {0};
    return list_packs(prefix, &numbers, NULL) < 0 || numbers.count;
}

static int spool_flush(Store *store, Spool *spool) {
    if (spool->fd < 0) {
        AUTO_FREE char *folder = path_parent(store->prefix);
        AUTO_FREE char *path = strf("%s.%s", store->prefix, spool == &store->next ? "new" : "scratch");
        /* One that a crash left may be linked into a snapshot by now, so it is not reused. */
        for (int tries = 0; spool->fd < 0 && tries < 2; tries++) {
            if (tries && dir_make(folder, 0700, NULL) == 0)
                unlink(path);
            spool->fd = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        }
        if (spool->fd < 0)
            return -1;
        if (spool == &store->scratch)
            unlink(path);
    }
    int status = fd_write_all(spool->fd, spool->buffered.data, spool->buffered.length);
    spool->broken = spool->broken ? spool->broken : status < 0 ? errno : 0;
    buf_consume(&spool->buffered, spool->buffered.length);
    errno = spool->broken;
    return spool->broken ? -1 : 0;
}

static int spool_add(Store *store, Spool *spool, const void *bytes, size_t length) {
    buf_add(&spool->buffered, bytes, length);
    spool->size += length;
    if (spool->buffered.length < 256 * KIB)
        return 0;
    if (spool->fd >= 0 && disk_running_out(spool->fd, spool->buffered.length))
        spool->broken = ENOSPC;
    return spool_flush(store, spool);
}

static void spool_clear(Spool *spool) {
    fd_close(&spool->fd);
    buf_clear(&spool->buffered);
    *spool = (Spool){.fd = -1};
}

static ssize_t keeper_next(Reader *reader, const char **bytes) {
    Keeper *keeper = CONTAINER(reader, Keeper, reader);
    ssize_t n = keeper->source->next(keeper->source, bytes);
    if (n == 0)
        EVP_DigestFinal_ex(keeper->store->hash, keeper->version->id, NULL);
    if (n <= 0)
        return n;
    EVP_DigestUpdate(keeper->store->hash, *bytes, (size_t)n);
    keeper->version->size += (size_t)n;
    return keeper->spool && spool_add(keeper->store, keeper->spool, *bytes, (size_t)n) < 0 ? -1 : n;
}

Keeper store_keeper(Store *store, Keep keep, Reader *source, const FileState *state, Version *version) {
    Spool *spool = keep == KEEP_SCRATCH                                    ? &store->scratch
                   : keep == KEEP_BASE && state->size <= STORE_MAX_CONTENT ? &store->next
                                                                           : NULL;
    *version = (Version){.mode = state->mode};
    if (spool && !version_hollow(version)) {
        version->pack = spool == &store->next ? store->serial + 1 : PACK_SCRATCH;
        version->offset = spool->size;
    }
    EVP_DigestInit_ex(store->hash, store->sha256, NULL);
    return (Keeper){
        .reader = {keeper_next}, .source = source, .store = store, .spool = spool, .version = version};
}

int store_keep(Store *store, Keep keep, Reader *source, const FileState *state, Version *version) {
    Keeper keeper = store_keeper(store, keep, source, state, version);
    const char *bytes;
    ssize_t n;
    while ((n = keeper_next(&keeper.reader, &bytes)) > 0)
        ;
    return (int)n;
}

int store_read(Store *store, const Version *version, FileReader *file) {
    *file = file_reader_range(-1, 0, 0);
    if (!version->size || version_hollow(version))
        return 0;
    Spool *spool = version->pack == PACK_SCRATCH        ? &store->scratch
                   : version->pack == store->serial + 1 ? &store->next
                                                        : NULL;
    if (spool && spool_flush(store, spool) < 0)
        return -1;
    if (!spool && (store->open_pack != version->pack || store->open_fd < 0)) {
        AUTO_FREE char *path = pack_path(store, version->pack);
        fd_close(&store->open_fd);
        store->open_pack = version->pack;
        if ((store->open_fd = open(path, O_RDONLY | O_CLOEXEC)) < 0)
            return -1;
    }
    *file = file_reader_range(spool ? spool->fd : store->open_fd, version->offset, version->size);
    return 0;
}

int store_load(Store *store, const Version *version, Buf *content) {
    AUTO_READER FileReader file = {0};
    Version found;
    if (store_read(store, version, &file) < 0)
        return -1;
    Keeper keeper = store_keeper(store, KEEP_HASH, &file.reader, &(FileState){.mode = version->mode}, &found);
    if (reader_to_buf(&keeper.reader, SIZE_MAX, content) < 0)
        return -1;
    errno = EBADMSG;
    return version_same_content(&found, version) ? 0 : -1;
}

static void take_records(Store *store, const char *at, const char *end) {
    for (Record record; (size_t)(end - at) > sizeof(record); at += record.path_length) {
        memcpy(&record, at, sizeof(record));
        at += sizeof(record);
        if (record.path_length > (size_t)(end - at))
            return;
        AUTO_FREE char *path = xstrndup(at, record.path_length);
        Entry *entry = map_ensure(&store->entries, path, sizeof(Entry));
        entry->record = record;
        store->last_change = LARGER(store->last_change, record.serial);
    }
}

/* A pack that a power cut left incomplete is passed over. */
static int load_pack(Store *store, uint32_t pack, Error **error) {
    AUTO_FREE char *path = pack_path(store, pack);
    AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_errno(error, "cannot read %s", path);
    Trailer trailer;
    off_t end = lseek(fd, -(off_t)sizeof(trailer), SEEK_END);
    if (end < 0 || fd_read_full(fd, &trailer, sizeof(trailer)) != sizeof(trailer) ||
        memcmp(trailer.magic, MAGIC, sizeof(trailer.magic)) != 0)
        return 0;
    if (trailer.format > FORMAT)
        return error_set(error, "%s was written by a newer agentbox; upgrade this one", path);
    Version index = {.mode = S_IFREG, .pack = pack, .offset = trailer.records_offset};
    index.size = trailer.records_length + trailer.notes_length;
    memcpy(index.id, trailer.id, sizeof(index.id));
    AUTO_BUF Buf text = {0};
    if (store_load(store, &index, &text) < 0 || trailer.records_length > text.length)
        return 0;
    if (trailer.complete)
        map_clear(&store->entries);
    const char *records_end = buf_text(&text) + trailer.records_length;
    take_records(store, buf_text(&text), records_end);
    Json *notes = trailer.notes_length ? json_parse(records_end, trailer.notes_length, NULL) : NULL;
    if (notes) {
        json_object_put(store->notes);
        store->notes = notes;
    }
    return 0;
}

int store_open(Store *store, const char *prefix, bool durable, Error **error) {
    *store = (Store){.prefix = xstrdup(prefix), .durable = durable, .notes = json_object_new_object()};
    store->next.fd = store->scratch.fd = store->open_fd = -1;
    store->hash = EVP_MD_CTX_new();
    store->sha256 = EVP_MD_fetch(NULL, "SHA256", NULL);
    if (!store->hash || !store->sha256)
        return error_set(error, "OpenSSL offers no SHA-256");
    AUTO_STRV Strv numbers = {0};
    if (list_packs(prefix, &numbers, error) < 0)
        return -1;
    store->packs = (unsigned)numbers.count;
    for (size_t i = 0; i < numbers.count; i++) {
        store->serial = (uint32_t)strtoul(numbers.items[i], NULL, 10);
        if (load_pack(store, store->serial, error) < 0)
            return -1;
    }
    return 0;
}

static void drop_unsaved(Store *store) {
    AUTO_FREE char *path = strf("%s.new", store->prefix);
    if (store->next.fd >= 0)
        unlink(path);
    spool_clear(&store->next);
    spool_clear(&store->scratch);
    fd_close(&store->open_fd);
}

void store_close(Store *store) {
    if (!store->prefix)
        return;
    drop_unsaved(store);
    map_clear(&store->entries);
    json_object_put(store->notes);
    EVP_MD_CTX_free(store->hash);
    EVP_MD_free(store->sha256);
    free(store->prefix);
    *store = (Store){0};
}

void store_record(Store *store, Entry *entry, const Record *record) {
    entry->record = *record;
    entry->record.serial = store->last_change = store->serial + 1;
    list_remove(&entry->unsaved);
    list_append(&store->unsaved, &entry->unsaved);
}

void store_notes_changed(Store *store) {
    store->notes_unsaved = true;
}

static void add_record(Buf *index, Entry *entry) {
    entry->record.path_length = (uint32_t)strlen(entry->key.path);
    buf_add(index, &entry->record, sizeof(Record));
    buf_add(index, entry->key.path, entry->record.path_length);
}

static int write_pack(Store *store, bool complete, Error **error) {
    AUTO_BUF Buf index = {0};
    LIST_FOREACH (node, &store->unsaved) {
        if (!complete)
            add_record(&index, CONTAINER(node, Entry, unsaved));
        list_remove(node);
    }
    for (Entry *entry = NULL; complete && (entry = map_next(&store->entries, entry));)
        if (entry->record.base.mode)
            add_record(&index, entry);
    Trailer trailer = {
        .records_offset = store->next.size, .records_length = index.length, .complete = complete};
    if (complete || store->notes_unsaved)
        buf_printf(&index, "%s", json_text(store->notes));
    trailer.notes_length = index.length - trailer.records_length;
    trailer.format = FORMAT;
    memcpy(trailer.magic, MAGIC, sizeof(trailer.magic));
    EVP_Digest(buf_text(&index), index.length, trailer.id, NULL, store->sha256, NULL);
    buf_add(&index, &trailer, sizeof(trailer));

    AUTO_FREE char *temporary = strf("%s.new", store->prefix);
    AUTO_FREE char *path = pack_path(store, store->serial + 1);
    if (spool_add(store, &store->next, index.data, index.length) < 0 ||
        spool_flush(store, &store->next) < 0 || rename(temporary, path) < 0)
        return error_errno(error, "cannot write %s", path);
    spool_clear(&store->next);
    store->serial++;
    store->packs++;
    store->notes_unsaved = false;
    return 0;
}

static int commit(Store *store, Error **error) {
    int status = list_first(&store->unsaved) || store->notes_unsaved ? write_pack(store, false, error) : 0;
    drop_unsaved(store);
    return status;
}

int store_commit(Store *store, Error **error) {
    return store->packs > MANY_PACKS + store->large_packs ? store_settle(store, error) : commit(store, error);
}

typedef struct PackUse {
    PathKey key;
    uint64_t live;
    bool stays;
} PackUse;

static PackUse *use_of(PathMap *uses, uint32_t pack) {
    AUTO_FREE char *number = strf("%010u", pack);
    return map_ensure(uses, number, sizeof(PackUse));
}

/* Large packs that are mostly in use stay as they are, so the cost follows the edits and not the project. */
static int move_content(Store *store, PathMap *uses, Error **error) {
    for (const Entry *entry = NULL; (entry = map_next(&store->entries, entry));)
        use_of(uses, entry->record.base.pack)->live += entry->record.base.size + sizeof(Record);
    for (PackUse *use = NULL; (use = map_next(uses, use));) {
        AUTO_FREE char *path = strf("%s-%s", store->prefix, use->key.path);
        struct stat status;
        use->stays = stat(path, &status) < 0 || (use->live > MIB && 2 * use->live > (uint64_t)status.st_size);
    }
    for (Entry *entry = NULL; (entry = map_next(&store->entries, entry));) {
        Version *base = &entry->record.base;
        AUTO_BUF Buf content = {0};
        if (use_of(uses, base->pack)->stays)
            continue;
        base->pack = store_load(store, base, &content) < 0 ? 0 : store->serial + 1;
        base->offset = store->next.size;
        if (spool_add(store, &store->next, content.data, content.length) < 0)
            return error_errno(error, "cannot write %s.new", store->prefix);
    }
    return 0;
}

int store_settle(Store *store, Error **error) {
    if (commit(store, error) < 0)
        return -1;
    AUTO_MAP PathMap uses = {0};
    bool folds = store->packs > FEW_PACKS + store->large_packs;
    AUTO_STRV Strv numbers = {0};
    if ((folds && (move_content(store, &uses, error) < 0 || write_pack(store, true, error) < 0)) ||
        list_packs(store->prefix, &numbers, error) < 0)
        return -1;
    AUTO_STRV Strv stale = {0};
    for (size_t i = 0; i < numbers.count; i++) {
        AUTO_FREE char *path = strf("%s-%s", store->prefix, numbers.items[i]);
        const PackUse *use = map_find(&uses, numbers.items[i]);
        if (folds && i + 1 < numbers.count && !(use && use->stays))
            strv_take(&stale, TAKE(path));
        else if (store->durable && file_sync(path, error) < 0)
            return -1;
    }
    AUTO_FREE char *folder = path_parent(store->prefix);
    if (store->durable && numbers.count && file_sync(folder, error) < 0)
        return -1;
    for (size_t i = 0; i < stale.count; i++)
        unlink(stale.items[i]);
    store->packs = (unsigned)(numbers.count - stale.count);
    store->large_packs = folds ? store->packs : store->large_packs;
    drop_unsaved(store);
    return 0;
}
