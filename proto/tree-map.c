#include "proto/tree-map.h"

static uint64_t hash_of(const PathMap *map, const char *path) {
    uint64_t hash = map->seed;
    for (const unsigned char *at = (const unsigned char *)path; *at; at++) {
        hash = (hash ^ *at) * 0x9e3779b97f4a7c15U;
        hash ^= hash >> 29;
    }
    return hash;
}

static PathKey **bucket_of(const PathMap *map, uint64_t hash) {
    return &map->buckets[hash & (map->capacity - 1)];
}

static PathKey *find(const PathMap *map, const char *path, uint64_t hash) {
    PathKey *key = *bucket_of(map, hash);
    while (key && (key->hash != hash || strcmp(key->path, path) != 0))
        key = key->next;
    return key;
}

void *map_find(const PathMap *map, const char *path) {
    return map->count ? find(map, path, hash_of(map, path)) : NULL;
}

static void insert(PathMap *map, PathKey *key) {
    key->next = *bucket_of(map, key->hash);
    *bucket_of(map, key->hash) = key;
}

static void grow(PathMap *map) {
    PathMap old = *map;
    if (!map->capacity)
        random_fill(&map->seed, sizeof(map->seed));
    map->capacity = LARGER(4 * map->capacity, 64);
    map->buckets = xalloc(map->capacity * sizeof(PathKey *));
    for (size_t i = 0; i < old.capacity; i++)
        for (PathKey *key = old.buckets[i], *next; key; key = next) {
            next = key->next;
            insert(map, key);
        }
    free(old.buckets);
}

void *map_ensure(PathMap *map, const char *path, size_t size) {
    if (map->count == map->capacity)
        grow(map);
    uint64_t hash = hash_of(map, path);
    PathKey *key = find(map, path, hash);
    if (key)
        return key;
    size_t length = strlen(path) + 1;
    key = xalloc(size + length);
    *key = (PathKey){.path = memcpy((char *)key + size, path, length), .hash = hash};
    insert(map, key);
    map->count++;
    return key;
}

void map_remove(PathMap *map, void *item) {
    PathKey *key = item, **link = bucket_of(map, key->hash);
    while (*link != key)
        link = &(*link)->next;
    *link = key->next;
    map->count--;
    free(key);
}

void *map_next(const PathMap *map, const void *item) {
    const PathKey *key = item;
    if (key && key->next)
        return key->next;
    for (size_t i = key ? (key->hash & (map->capacity - 1)) + 1 : 0; i < map->capacity; i++)
        if (map->buckets[i])
            return map->buckets[i];
    return NULL;
}

void map_clear(PathMap *map) {
    for (PathKey *key = map_next(map, NULL), *next; key; key = next) {
        next = map_next(map, key);
        free(key);
    }
    free(map->buckets);
    *map = (PathMap){0};
}
