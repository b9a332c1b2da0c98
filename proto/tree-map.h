/* A hash table of paths. Its items begin with a PathKey, and each is one allocation with its path. */
#pragma once

#include "proto/util.h"

typedef struct PathKey {
    struct PathKey *next;
    const char *path;
    uint64_t hash;
} PathKey;

typedef struct PathMap {
    PathKey **buckets;
    size_t count, capacity;
    uint64_t seed; /* random, since a guest chooses some of the paths */
} PathMap;

void *map_find(const PathMap *map, const char *path);
/* The item for path; a new one is `size` zeroed bytes. */
void *map_ensure(PathMap *map, const char *path, size_t size);
/* Frees the item. */
void map_remove(PathMap *map, void *item);
/* Iterates from NULL to NULL, in no particular order. */
void *map_next(const PathMap *map, const void *item);
void map_clear(PathMap *map);
#define AUTO_MAP __attribute__((cleanup(map_clear)))
