/* Listing, reading and ending jobs. */
#include "guest/jobs.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/file.h>
#include <sys/inotify.h>
#include <unistd.h>

enum { CHUNK = 64 * KIB, RECHECK_MS = 1000, KILL_WAIT_MS = 30000 };

char *jobs_folder(void) {
    AUTO_ACCOUNT Account account = {0};
    if (getuid() == 0 || account_find(NULL, &account, NULL) < 0)
        return xstrdup("/var/lib/agentbox/jobs");
    return strf("%s/.local/state/agentbox/jobs", account.home);
}

static bool is_number(const char *name) {
    return name && *name && strlen(name) < 16 && !name[strspn(name, "0123456789")];
}

static int compare_numbers(const void *a, const void *b) {
    return strverscmp(*(char *const *)a, *(char *const *)b);
}

void jobs_names(Strv *names) {
    AUTO_FREE char *folder = jobs_folder();
    AUTO_STRV Strv all = {0};
    dir_list(folder, &all, NULL);
    for (size_t i = 0; i < all.count; i++)
        if (is_number(all.items[i]))
            strv_add(names, all.items[i]);
    if (names->count)
        qsort(names->items, names->count, sizeof(char *), compare_numbers);
}

/* The folder of the request's "job". */
static char *job_find(Json *request, Error **error) {
    const char *name = json_str(request, "job");
    AUTO_FREE char *all = jobs_folder();
    AUTO_FREE char *folder = is_number(name) ? strf("%s/%s", all, name) : NULL;
    if (folder && file_exists(folder))
        return TAKE(folder);
    error_format(error, NULL, 0, "the box has no job \"%s\"; `agentbox ps` lists them", name ? name : "");
    return NULL;
}

bool job_running(const char *folder) {
    AUTO_FREE char *path = strf("%s/lock", folder);
    AUTO_CLOSE int lock = open(path, O_RDONLY | O_CLOEXEC);
    return lock >= 0 && flock(lock, LOCK_SH | LOCK_NB) < 0;
}

/* Its record, with "job" and "state": "running", "exited", or "lost" if it ended unseen. */
static Json *job_describe(const char *folder) {
    /* In this order, because the outcome is written before the lock is let go. */
    bool running = job_running(folder);
    AUTO_FREE char *path = strf("%s/job.json", folder);
    AUTO_JSON Json *record = json_load(path, NULL);
    Json *job = JSON_OBJECT("job", path_name(folder), "state",
                            json_get(record, "exitCode") ? "exited"
                            : running                    ? "running"
                                                         : "lost");
    if (json_get_object(record, NULL))
        json_merge(job, record);
    return job;
}

static int list_run(UNUSED Json *request, Json *result, UNUSED Error **error) {
    AUTO_FREE char *all = jobs_folder();
    AUTO_STRV Strv names = {0};
    jobs_names(&names);
    Json *jobs = json_ensure_array(result, "jobs");
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *folder = strf("%s/%s", all, names.items[i]);
        json_append(jobs, job_describe(folder));
    }
    return 0;
}

GUEST_OP(list_op) = {.name = "job-list", .run = list_run};

static int watch_folder(const char *folder) {
    int changes = inotify_init1(IN_CLOEXEC | IN_NONBLOCK);
    inotify_add_watch(changes, folder, IN_MODIFY | IN_CREATE | IN_MOVED_TO | IN_CLOSE_WRITE);
    return changes;
}

/* The time-out covers a box that has run out of watches, and a lock that goes just after its last event. */
static void await_change(int changes) {
    char events[4 * KIB];
    if (poll(&(struct pollfd){.fd = changes, .events = POLLIN}, 1, RECHECK_MS) > 0)
        while (read(changes, events, sizeof(events)) > 0)
            ;
}

static bool has_ended(const char *folder) {
    AUTO_JSON Json *job = job_describe(folder);
    return !streq(json_str(job, "state"), "running");
}

/* {"job", "signal"}. Without a signal it ends the job's whole tree, and waits for that. */
static int kill_run(Json *request, Json *result, Error **error) {
    AUTO_FREE char *folder = job_find(request, error);
    if (!folder)
        return -1;
    AUTO_JSON Json *job = job_describe(folder);
    pid_t pid = (pid_t)json_int(job, "pid", 0);
    int number = (int)json_int(request, "signal", 0);
    if (streq(json_str(job, "state"), "running") && pid > 0) {
        AUTO_CLOSE int changes = number ? -1 : watch_folder(folder);
        if (sigqueue(pid, number ? SIGNAL_RELAY : SIGTERM, (union sigval){.sival_int = number}) < 0 &&
            errno != ESRCH)
            return error_errno(error, "cannot signal job %s", path_name(folder));
        for (int64_t deadline = now_ms() + KILL_WAIT_MS; !number && !has_ended(folder); await_change(changes))
            if (now_ms() > deadline)
                return error_set(error, "job %s does not end; `agentbox restart` ends everything",
                                 path_name(folder));
    }
    json_set(result, "job", job_describe(folder));
    return 0;
}

GUEST_OP(kill_op) = {.name = "job-kill", .run = kill_run};

/* The numbers of the oldest and newest segment; false if there is none. */
static bool find_segments(const char *folder, uint64_t *first, uint64_t *last) {
    AUTO_STRV Strv names = {0};
    dir_list(folder, &names, NULL);
    *first = UINT64_MAX;
    *last = 0;
    for (size_t i = 0; i < names.count; i++) {
        const char *number = str_after(names.items[i], "log.");
        uint64_t segment = is_number(number) ? strtoull(number, NULL, 10) : UINT64_MAX;
        *first = SMALLER(*first, segment);
        *last = segment == UINT64_MAX ? *last : LARGER(*last, segment);
    }
    return *first != UINT64_MAX;
}

typedef struct Reading {
    uint64_t offset, dropped;
} Reading;

/* Writes out what the log holds now, from the offset on. */
static int send_log(const char *folder, Reading *reading) {
    static char chunk[CHUNK];
    uint64_t first, last;
    if (!find_segments(folder, &first, &last))
        return 0;
    for (uint64_t segment = LARGER(first, reading->offset / JOB_SEGMENT); segment <= last; segment++) {
        AUTO_FREE char *path = strf("%s/log.%llu", folder, (unsigned long long)segment);
        AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
        uint64_t start = segment * JOB_SEGMENT;
        if (fd >= 0 && reading->offset < start) {
            reading->dropped += start - reading->offset;
            reading->offset = start;
        }
        for (ssize_t n; fd >= 0 && (n = pread(fd, chunk, CHUNK, (off_t)(reading->offset - start))) > 0;) {
            if (fd_write_all(STDOUT_FILENO, chunk, (size_t)n) < 0)
                return -1;
            reading->offset += (size_t)n;
        }
    }
    return 0;
}

/* {"job", "follow"} */
static int logs_run(Json *request, Json *result, Error **error) {
    AUTO_FREE char *folder = job_find(request, error);
    if (!folder)
        return -1;
    bool follow = json_flag(request, "follow");
    AUTO_CLOSE int changes = follow ? watch_folder(folder) : -1;
    Reading reading = {0};
    for (bool last = false; !last;) {
        last = !follow || has_ended(folder);
        if (send_log(folder, &reading) < 0)
            break;
        if (!last)
            await_change(changes);
    }
    json_set(result, "job", job_describe(folder));
    json_set_int(result, "droppedBytes", (int64_t)reading.dropped);
    return 0;
}

GUEST_OP(logs_op) = {.name = "job-logs", .run = logs_run};
