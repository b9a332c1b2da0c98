/* Detached jobs. Each is a numbered folder, so that neither the helper nor the daemon has to remember any:
 *
 *   job.json   {"version", "command", "user", "startedMs", "pid"}; then "endedMs", "exitCode", "timedOut"
 *   lock       held by the job's recorder until job.json says how it ended
 *   log.N      bytes N * JOB_SEGMENT and on of its output; only the last two are kept */
#pragma once

#include "guest/guest.h"

#define JOB_FORMAT 1
#define JOB_SEGMENT (4 * MIB)

char *jobs_folder(void);
/* Appends the jobs' names, oldest first. */
void jobs_names(Strv *names);
bool job_running(const char *folder);
