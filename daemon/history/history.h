#pragma once

#include "daemon/box/box.h"

/* Records that a method, such as "fs.write", changed a file in the box. */
void history_add_change(Box *box, const char *method, const char *path);
