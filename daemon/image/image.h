/* The Debian guest's image, made once for each package set. */
#pragma once

#include "daemon/base/progress.h"
#include "proto/json.h"

/* Files in the cache that never change; whoever needs them for long takes a link or a copy. */
typedef struct DebianImage {
    char *key; /* hex; the same key means the very same bytes */
    char *kernel, *initrd, *root;
    Strv cmdline; /* the words that this image needs */
} DebianImage;

/* Finds or builds the image for a manifest's `debian` object. For tasks. */
int debian_image_get(Json *debian, const Progress *progress, DebianImage *image, Error **error);
void debian_image_clear(DebianImage *image);
