/* What a bubblewrap box sees, built up as bwrap's options. All of this blocks. */
#pragma once

#include "proto/json.h"

typedef enum Access {
    ACCESS_READ,    /* read-only, with the host's permissions */
    ACCESS_OWN,     /* the box's own storage */
    ACCESS_SHARED,  /* a folder of the user's, read-only */
    ACCESS_WRITTEN, /* a folder of the user's, writable */
    ACCESS_DEVICE,
} Access;

typedef struct Layout {
    Strv options;
    Json *staged;    /* for the helper's `--stage`; NULL unless we are root */
    Strv files;      /* the texts of the files that bwrap copies in */
    Json *variables; /* that its /etc/profile sets */
    Strv path;       /* the folders of the host's PATH that the box has */

    const char *home;  /* the box's */
    Strv own, storage; /* the box's own folders, and where each is on the host */
    Strv private;      /* host folders that must not be seen */
    char *host_home;   /* the one among them whose programs may be */
    Strv system, shown, links;
} Layout;

#define AUTO_LAYOUT __attribute__((cleanup(layout_clear)))

/* Only this one is for the loop thread: it notes which folders are private. */
void layout_init(Layout *layout, const char *home);
void layout_clear(Layout *layout);

/* The host's system folders, without /etc; store is what the box sees as /nix/store, NULL for the host's. */
void layout_add_system(Layout *layout, const char *store);
void layout_bind(Layout *layout, const char *host, const char *dest, Access access);
void layout_add_file(Layout *layout, const char *dest, const char *text);

/* Gives the box each link on the way to a host path, and returns the real path, or NULL if there is none. */
char *layout_follow(Layout *layout, const char *path);
/* Whether the box has this real path of the host. */
bool layout_shows(const Layout *layout, const char *path);
/* The same for a file, if the box's user may also read it. */
bool layout_lets_read(const Layout *layout, const char *path);
/* Whether a real path holds a private folder, or lies in one other than the home. */
bool layout_is_private(const Layout *layout, const char *path);
/* Shows a host path read-only in the same place, unless it is missing or private. */
void layout_show(Layout *layout, const char *path);

/* programs.c: the programs on a PATH of the host, with what they need and no more. */
void layout_add_programs(Layout *layout, const char *path);
/* etc.c: the box's /etc, with its account and its login script. Call it after the programs. */
void layout_add_etc(Layout *layout, Json *manifest);
/* devices.c: the devices that an array of paths and patterns names. */
int layout_add_devices(Layout *layout, Json *patterns, Error **error);
