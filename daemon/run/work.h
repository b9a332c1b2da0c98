/* What a command did to a throw-away box's copy of the project is saved, however the box ends. */
#pragma once

#include "daemon/box/box.h"

/* From now on the running box's changes count. target is the host folder that they are meant for. */
int work_begin(Box *box, const char *target, Error **error);
/* Saves them, if they count, and destroys the box; one whose work cannot be saved is kept. Cancellation does
 * not cut this short. call may be NULL; otherwise it is told what was saved. */
int work_finish(Box *box, Call *call, Error **error);
