/* Starting a job. Two processes stay with it, in a session of their own: the recorder, which writes its log
 * and its outcome, and below that the supervisor that every command has. */
#include "guest/jobs.h"

#include "proto/file.h"
#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

enum { MAX_RUNNING = 64, ENDED_KEPT = 32, COMMAND_SHOWN = 200, CHUNK = 64 * KIB, EXIT_OWN_FAILURE = 125 };

typedef struct Recorder {
    const char *folder;
    Json *record;
    int lock, output, outcome, log;
    uint64_t length;
} Recorder;

static int save(const Recorder *recorder, Error **error) {
    AUTO_FREE char *path = strf("%s/job.json", recorder->folder);
    const char *text = json_text(recorder->record);
    return file_write(path, text, strlen(text), 0600, error);
}

static void next_segment(Recorder *recorder) {
    unsigned long long segment = recorder->length / JOB_SEGMENT;
    AUTO_FREE char *stale = strf("%s/log.%llu", recorder->folder, segment - 2);
    AUTO_FREE char *path = strf("%s/log.%llu", recorder->folder, segment);
    unlink(stale);
    fd_close(&recorder->log);
    recorder->log = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

/* Moves at most `most` bytes to the log. A full disk loses output, and never holds the job up. */
static ssize_t record_output(Recorder *recorder, size_t most) {
    static char chunk[CHUNK];
    size_t used = recorder->length % JOB_SEGMENT;
    ssize_t n = read(recorder->output, chunk, SMALLER(SMALLER(most, CHUNK), JOB_SEGMENT - used));
    if (n <= 0)
        return n;
    if (used == 0 || recorder->log < 0)
        next_segment(recorder);
    ssize_t written = write(recorder->log, chunk, (size_t)n);
    recorder->length += (size_t)LARGER(written, 0);
    return n;
}

static void record_outcome(Recorder *recorder) {
    AUTO_BUF Buf text = {0};
    fd_read_all(recorder->outcome, 4 * KIB, &text, NULL);
    fd_close(&recorder->outcome);
    int left = 0;
    ioctl(recorder->output, FIONREAD, &left);
    for (ssize_t n; left > 0 && (n = record_output(recorder, (size_t)left)) > 0;)
        left -= (int)n;
    AUTO_JSON Json *outcome = json_parse(buf_text(&text), text.length, NULL);
    if (outcome)
        json_merge(recorder->record, outcome);
    json_set_int(recorder->record, "endedMs", unix_ms());
    save(recorder, NULL);
    fd_close(&recorder->lock);
}

/* Goes on after the command has ended, for as long as something that it left behind holds its output. */
static void record(Recorder *recorder) {
    while (recorder->output >= 0 || recorder->outcome >= 0) {
        struct pollfd waits[] = {{recorder->output, POLLIN, 0}, {recorder->outcome, POLLIN, 0}};
        poll(waits, COUNT(waits), -1);
        if (waits[1].revents)
            record_outcome(recorder);
        else if (waits[0].revents && record_output(recorder, CHUNK) <= 0)
            fd_close(&recorder->output);
    }
}

__attribute__((noreturn)) static void supervisor_main(Json *request, int output, int outcome) {
    dup2(output, STDOUT_FILENO);
    dup2(output, STDERR_FILENO);
    dup3(outcome, STDERR_FILENO + 1, O_CLOEXEC);
    closefrom(STDERR_FILENO + 2);
    Json *result = json_object_new_object();
    Error *error = NULL;
    if (supervise(request, result, &error) < 0) {
        dprintf(STDERR_FILENO, "agentbox: %s\n", error->message);
        json_set_int(result, "exitCode", EXIT_OWN_FAILURE);
    }
    const char *text = json_text(result);
    _exit(fd_write_all(STDERR_FILENO + 1, text, strlen(text)) < 0);
}

/* The supervisor is never reaped before the lock is let go, so while it is held "pid" names no other process.
 */
static int recorder_start(Recorder *recorder, Json *request, Error **error) {
    int output[2], outcome[2];
    if (pipe2(output, O_CLOEXEC) < 0 || pipe2(outcome, O_CLOEXEC) < 0)
        return error_errno(error, "cannot make a pipe");
    pid_t pid = fork();
    if (pid < 0)
        return error_errno(error, "cannot start a process in the box");
    if (pid == 0)
        supervisor_main(request, output[1], outcome[1]);
    close(output[1]);
    close(outcome[1]);
    recorder->output = output[0];
    recorder->outcome = outcome[0];
    json_set_int(recorder->record, "pid", pid);
    if (save(recorder, error) == 0)
        return 0;
    kill(pid, SIGTERM);
    return -1;
}

/* Writes to report why the job did not start, or nothing. */
__attribute__((noreturn)) static void recorder_main(Recorder *recorder, Json *request, int report) {
    setsid();
    int nothing = open("/dev/null", O_RDWR | O_CLOEXEC);
    /* The fourth is the pipe of the operation's result. */
    for (int fd = 0; fd <= STDERR_FILENO + 1; fd++)
        dup2(nothing, fd);
    Error *error = NULL;
    if (recorder_start(recorder, request, &error) < 0)
        _exit(fd_write_all(report, error->message, strlen(error->message)) < 0);
    close(report);
    record(recorder);
    _exit(0);
}

static char *shortened(const char *text) {
    AUTO_BUF Buf valid = {0};
    text_add_utf8(&valid, text, SMALLER(strlen(text), COMMAND_SHOWN));
    return strf("%s%s", buf_text(&valid), strlen(text) > COMMAND_SHOWN ? "..." : "");
}

static Json *new_record(Json *request) {
    AUTO_STRV Strv words = {0};
    JSON_FOREACH (word, json_get(request, "argv"))
        strv_take(&words, text_shell_word(json_object_get_string(word)));
    AUTO_FREE char *line = strv_join(&words, " ");
    AUTO_FREE char *command = shortened(json_str(request, "command") ? json_str(request, "command") : line);
    Json *record = JSON_OBJECT("command", command);
    json_set_int(record, "version", JOB_FORMAT);
    json_share(record, request, "user");
    json_set_int(record, "startedMs", unix_ms());
    return record;
}

/* Forgets the oldest of the jobs that have ended, and returns the next number. */
static int64_t make_room(const char *all, Error **error) {
    AUTO_STRV Strv names = {0};
    jobs_names(&names);
    unsigned running = 0, ended = 0;
    for (size_t i = names.count; i-- > 0;) {
        AUTO_FREE char *folder = strf("%s/%s", all, names.items[i]);
        if (job_running(folder))
            running++;
        else if (++ended > ENDED_KEPT)
            tree_remove(folder, NULL);
    }
    if (running >= MAX_RUNNING)
        return error_set(error, "the box already runs the limit of %d jobs; end one with `agentbox kill`",
                         MAX_RUNNING);
    return names.count ? strtoll(names.items[names.count - 1], NULL, 10) + 1 : 1;
}

/* Makes a job's folder and returns its held lock. */
static int claim(char **folder, Error **error) {
    AUTO_FREE char *all = jobs_folder();
    if (dir_make(all, 0755, error) < 0)
        return -1;
    AUTO_CLOSE int turn = open(all, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (turn < 0 || flock(turn, LOCK_EX) < 0)
        return error_errno(error, "cannot lock %s", all);
    int64_t number = make_room(all, error);
    if (number < 0)
        return -1;
    *folder = strf("%s/%lld", all, (long long)number);
    AUTO_FREE char *path = strf("%s/lock", *folder);
    AUTO_CLOSE int lock = mkdir(*folder, 0700) < 0 ? -1 : open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    return lock < 0 || flock(lock, LOCK_EX) < 0 ? error_errno(error, "cannot create %s", path)
                                                : fd_take(&lock);
}

static int start_run(Json *request, Json *result, Error **error) {
    const char *cwd = json_str(request, "cwd");
    AUTO_CLOSE int place = open(cwd ? cwd : "/", O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (place < 0)
        return error_errno(error, "cannot enter %s in the box", cwd);
    fd_close(&place);
    /* A kill that comes before the supervisor is ready must wait for it. */
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    AUTO_FREE char *folder = NULL;
    AUTO_CLOSE int lock = claim(&folder, error);
    if (lock < 0)
        return -1;
    AUTO_JSON Json *record = new_record(request);
    int report[2];
    pid_t pid = pipe2(report, O_CLOEXEC) < 0 ? -1 : fork();
    if (pid < 0)
        return error_errno(error, "cannot start a process in the box");
    if (pid == 0)
        recorder_main(&(Recorder){.folder = folder, .record = record, .lock = lock, .log = -1}, request,
                      report[1]);
    close(report[1]);
    AUTO_BUF Buf cause = {0};
    if (fd_read_all(report[0], 64 * KIB, &cause, error) < 0 || cause.length) {
        tree_remove(folder, NULL);
        return error_set(error, "%s", buf_text(&cause));
    }
    json_set_str(result, "job", path_name(folder));
    return 0;
}

GUEST_OP(start_op) = {.name = "job-start", .run = start_run, .keeps_root = true};
