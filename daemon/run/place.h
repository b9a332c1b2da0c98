/* The project of a call that names a folder with no config. */
#pragma once

#include "daemon/rpc/rpc.h"

typedef struct Place {
    const char *given;  /* NULL if the call names none */
    char *folder;       /* its real path */
    char *root;         /* of the project; an empty folder if it lies in none */
    const char *inside; /* the folder's path below root; NULL if it lies in no project */
} Place;

#define AUTO_PLACE __attribute__((cleanup(place_clear)))

int place_find(Place *place, Call *call, Error **error);
void place_clear(Place *place);
