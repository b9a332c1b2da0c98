/* The Debian guest's image, made once for each package set by the scripts in debian/. All of this is for
 * tasks. */
#pragma once

#include "daemon/base/progress.h"
#include "proto/json.h"

/* Files in the cache that never change; whoever needs them for long takes a link or a copy. The kernel's
 * modules lie on the root disk, so a box keeps all three for life. */
typedef struct DebianImage {
    char *key; /* hex; the same key means the very same bytes */
    char *kernel, *initrd, *root;
    Strv cmdline; /* the words that this image needs */
    Strv mirrors; /* the addresses in its apt sources */
} DebianImage;

/* Finds or builds the image for a manifest's `debian` object. */
int debian_image_get(Json *debian, const Progress *progress, DebianImage *image, Error **error);
void debian_image_clear(DebianImage *image);
/* Removes the cached images whose key starts with none of keys, and the bases that no image is left of. Adds
 * the bytes to *freed. Does nothing while an image is being built. */
int debian_image_prune(const Strv *keys, uint64_t *freed, Error **error);
/* Fails, with the fix, if this host or user cannot build images. */
int debian_image_check(Error **error);

const char *debian_release(Json *debian);
/* Appends the two arguments that the scripts take: the apt names and the npm names. */
int debian_add_names(Json *debian, Strv *argv, Error **error);
