/* A lock is a graph: "nodes" by name, each with "inputs" that name a node, or hold a path that they follow.
 */
#include "daemon/build/lock.h"

enum { MAX_DEPTH = 64 };

/* Node names may hold dots, which json_get() would take for a path. */
static Json *member(Json *object, const char *key) {
    return key ? json_object_object_get(json_get_object(object, NULL), key) : NULL;
}

static Json *node_named(Json *lock, Json *name) {
    return member(json_get(lock, "nodes"), json_str(name, NULL));
}

static Json *root_node(Json *lock) {
    return node_named(lock, json_get(lock, "root"));
}

static void keep_reachable(Json *lock, Json *name, Json *kept, unsigned depth) {
    Json *node = node_named(lock, name), *inputs = json_get_object(node, "inputs");
    if (!node || member(kept, json_str(name, NULL)) || depth > MAX_DEPTH)
        return;
    json_set(kept, json_str(name, NULL), json_object_get(node));
    if (!inputs)
        return;
    json_object_object_foreach (inputs, input, target) {
        (void)input;
        keep_reachable(lock, target, kept, depth + 1);
    }
}

Json *lock_without_library(Json *lock) {
    Json *copy = json_copy(lock), *inputs = json_get_object(root_node(copy), "inputs");
    if (!inputs)
        return copy;
    json_object_object_del(inputs, "agentbox");
    if (json_object_object_length(inputs) == 0)
        json_object_object_del(root_node(copy), "inputs");
    AUTO_JSON Json *kept = json_object_new_object();
    keep_reachable(copy, json_get(copy, "root"), kept, 0);
    Json *nodes = json_get(copy, "nodes");
    json_object_object_foreach (nodes, name, node) {
        (void)node;
        if (!member(kept, name))
            json_object_object_del(nodes, name);
    }
    return copy;
}

static bool same_node(Json *lock_a, Json *a, Json *lock_b, Json *b, unsigned depth) {
    if (!a || !b || depth > MAX_DEPTH || !json_object_equal(member(a, "locked"), member(b, "locked")) ||
        !json_object_equal(member(a, "original"), member(b, "original")))
        return false;
    Json *inputs = json_get_object(a, "inputs"), *others = json_get_object(b, "inputs");
    if (!inputs || !others || json_object_object_length(inputs) != json_object_object_length(others))
        return inputs == others;
    json_object_object_foreach (inputs, input, target) {
        Json *other = member(others, input);
        if (json_str(target, NULL)
                ? !same_node(lock_a, node_named(lock_a, target), lock_b, node_named(lock_b, other), depth + 1)
                : !json_object_equal(target, other))
            return false;
    }
    return true;
}

bool lock_same(Json *a, Json *b) {
    return same_node(a, root_node(a), b, root_node(b), 0);
}

/* An input names a node, or follows a path of inputs from the root. */
static Json *input_node(Json *lock, Json *node, const char *name, unsigned *steps) {
    Json *target = member(json_get(node, "inputs"), name);
    if (!json_count(target) || ++*steps > MAX_DEPTH)
        return node_named(lock, target);
    node = root_node(lock);
    JSON_FOREACH (step, target)
        node = input_node(lock, node, json_str(step, NULL), steps);
    return node;
}

/* Nix keeps a node whose "original" still matches, so this needs no URL for each kind of input, and no fetch.
 */
void lock_take_nixpkgs(Json *lock, Json *from) {
    Json *ours = input_node(lock, root_node(lock), "nixpkgs", &(unsigned){0});
    Json *theirs = input_node(from, root_node(from), "nixpkgs", &(unsigned){0});
    if (ours && theirs)
        json_share(ours, theirs, "locked");
}
