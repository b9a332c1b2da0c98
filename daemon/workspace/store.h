/* The last synchronised state: for each path, the version that both sides last shared, with its content.
 *
 * It is a log of numbered packs, none of which ever changes, so a snapshot can link them and a crash can only
 * lose the newest. Losing any is safe: with an older base, or none, a difference is merged or reported, never
 * overwritten.
 *
 *   pack = content* (Record path)* notes-as-JSON Trailer */
#pragma once

#include "proto/json.h"
#include "proto/tree-map.h"
#include "proto/tree.h"

#include <openssl/evp.h>

/* Larger files are compared by hash, and never merged. */
#define STORE_MAX_CONTENT (32 * MIB)
#define PACK_SCRATCH UINT32_MAX

typedef struct Version {
    unsigned char id[32]; /* SHA-256 of the content */
    uint64_t size, offset;
    uint32_t mode; /* 0: there is no file */
    uint32_t pack; /* 0: the content was not kept */
} Version;

typedef struct Record {
    Version base;
    /* A side is known to hold the base while its file is in this state. Zero if it is known not to. */
    FileState host_synced, box_synced;
    uint32_t serial; /* of the pack that first held this record */
    uint32_t path_length;
} Record;

typedef struct Entry {
    PathKey key;
    Record record;
    FileState host, box; /* as the scanners last saw it */
    List host_differs, box_differs, unsaved;
    bool pinned, announced, conflicted;
} Entry;

/* A file that is only appended to. */
typedef struct Spool {
    int fd;
    uint64_t size;
    Buf buffered;
    int broken; /* an errno, once any write has failed */
} Spool;

typedef struct Store {
    char *prefix;
    bool durable;
    PathMap entries;
    List unsaved;
    Json *notes; /* whatever else belongs to the state; call store_notes_changed() after a change */
    bool notes_unsaved;
    uint32_t serial, last_change; /* the newest pack, and the newest with a change to the box */
    unsigned packs, large_packs;  /* the latter: how many the last folding left */
    Spool next, scratch;
    uint32_t open_pack;
    int open_fd;
    EVP_MD *sha256;
    EVP_MD_CTX *hash;
} Store;

/* The packs are PREFIX-NUMBER. */
int store_open(Store *store, const char *prefix, bool durable, Error **error);
void store_close(Store *store);
bool store_exists(const char *prefix);

void store_record(Store *store, Entry *entry, const Record *record);
void store_notes_changed(Store *store);
/* Writes what has changed as a new pack, and ends the life of all scratch content. */
int store_commit(Store *store, Error **error);
/* Commits so that it survives a power cut, and folds small and stale packs into one. */
int store_settle(Store *store, Error **error);

typedef enum Keep { KEEP_HASH, KEEP_SCRATCH, KEEP_BASE } Keep;

/* Passes content through, and makes a Version of it, which is whole once the end has been read. */
typedef struct Keeper {
    Reader reader;
    Reader *source;
    Store *store;
    Spool *spool;
    Version *version;
} Keeper;

Keeper store_keeper(Store *store, Keep keep, Reader *source, const FileState *state, Version *version);
/* Reads all of source in that way. */
int store_keep(Store *store, Keep keep, Reader *source, const FileState *state, Version *version);
/* The reader lasts until the store's next call. */
int store_read(Store *store, const Version *version, FileReader *file);
/* Fails unless the content is there and has its hash. */
int store_load(Store *store, const Version *version, Buf *content);

bool version_same_content(const Version *a, const Version *b);
bool version_equal(const Version *a, const Version *b);
/* Neither file nor symlink: nothing that could be lost. */
bool version_hollow(const Version *version);
