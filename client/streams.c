/* Joins a command in a box to our streams, signals and terminal.
 *
 * The daemon gets one socket for each stream, and a thread copies each. Handing over our own descriptors
 * would save a copy, but the daemon must make them non-blocking, which every other process that shares them
 * would feel. */
#include "client/cli.h"
#include "client/connection.h"
#include "client/display.h"
#include "proto/file.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <termios.h>
#include <unistd.h>

enum { CHUNK = 256 * KIB, IMPATIENT_SIGNALS = 3, IMPATIENT_MS = 2000 };

typedef struct Pump {
    int from, to;
    int failure; /* errno of a write that lost output */
    pthread_t thread;
    bool running;
    char chunk[CHUNK];
} Pump;

/* Static, because the thread that reads stdin may outlive everything else. */
static Pump pumps[3];
static struct {
    Streams streams;
    bool started, raw, interrupted;
    struct termios saved;
} session;

static int wait_for(int fd, short events) {
    return poll(&(struct pollfd){.fd = fd, .events = events}, 1, -1);
}

/* Whoever started us may have left a stream non-blocking. */
static int write_patiently(int fd, const char *bytes, size_t length) {
    for (size_t done = 0; done < length;) {
        ssize_t n = write(fd, bytes + done, length - done);
        if (n < 0 && (errno != EAGAIN || wait_for(fd, POLLOUT) < 0))
            return -1;
        done += (size_t)LARGER(n, 0);
    }
    return 0;
}

static void *pump_thread(void *argument) {
    Pump *pump = argument;
    bool input = pump == &pumps[0];
    char last = '\n';
    for (;;) {
        ssize_t n = read(pump->from, pump->chunk, sizeof(pump->chunk));
        /* A background job may not read its terminal, but may be brought to the foreground later. */
        if (n < 0 && ((errno == EAGAIN && wait_for(pump->from, POLLIN) > 0) ||
                      (errno == EIO && input && tcgetpgrp(pump->from) > 0 && usleep(200000) == 0)))
            continue;
        if (n <= 0)
            break;
        last = pump->chunk[n - 1];
        if (write_patiently(pump->to, pump->chunk, (size_t)n) < 0) {
            pump->failure = errno == EPIPE || input ? 0 : errno;
            break;
        }
    }
    /* A terminal has no end of input but this character, which counts only at the start of a line. */
    if (input && session.streams == STREAMS_TERMINAL)
        write_patiently(pump->to, "\004\004", last == '\n' ? 1 : 2);
    /* For an output, this is how the command learns that its reader has gone. */
    close(input ? pump->to : pump->from);
    return NULL;
}

static void on_notification(const char *method, UNUSED Json *params) {
    if (!streq(method, "started") || session.started)
        return;
    session.started = true;
    display_hold(true);
    if (session.streams == STREAMS_TERMINAL && tcgetattr(STDIN_FILENO, &session.saved) == 0) {
        struct termios raw = session.saved;
        cfmakeraw(&raw);
        session.raw = tcsetattr(STDIN_FILENO, TCSADRAIN, &raw) == 0;
    }
    for (size_t i = 0; i < (session.streams == STREAMS_INPUT_ONLY ? 1 : COUNT(pumps)); i++)
        pumps[i].running = pthread_create(&pumps[i].thread, NULL, pump_thread, &pumps[i]) == 0;
    if (pumps[0].running)
        pthread_detach(pumps[0].thread);
}

static Json *window_size(void) {
    struct winsize size = {0};
    if (ioctl(STDIN_FILENO, TIOCGWINSZ, &size) < 0)
        ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    Json *object = json_object_new_object();
    json_set_int(object, "rows", size.ws_row ? size.ws_row : 24);
    json_set_int(object, "columns", size.ws_col ? size.ws_col : 80);
    return object;
}

static int send_request(Daemon *daemon, const char *method, Json *params, Error **error) {
    size_t count = session.streams == STREAMS_INPUT_ONLY ? 1 : COUNT(pumps);
    int theirs[COUNT(pumps)] = {-1, -1, -1}, status = 0;
    for (size_t i = 0; i < count && status == 0; i++) {
        int pair[2] = {-1, -1};
        if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
            status = error_errno(error, "cannot make a socket pair");
        setsockopt(pair[i != 0], SOL_SOCKET, SO_SNDBUF, &(int){2 * CHUNK}, sizeof(int));
        pumps[i].from = i ? pair[0] : STDIN_FILENO;
        pumps[i].to = i ? (int)i : pair[0];
        theirs[i] = pair[1];
    }
    if (session.streams == STREAMS_TERMINAL) {
        json_set(params, "terminal", window_size());
        if (!json_get(params, "env.TERM"))
            json_set_str(json_ensure_object(params, "env"), "TERM",
                         getenv("TERM") ? getenv("TERM") : "xterm");
    }
    json_set_bool(params, "progress", true);
    if (status == 0)
        status = daemon_request(daemon, method, params, theirs, count, error);
    for (size_t i = 0; i < count; i++)
        fd_close(&theirs[i]);
    return status;
}

/* Passes a signal on. Returns its number if we should end instead: before the command runs, or when the user
 * insists. */
static int relay_signal(Daemon *daemon, int signals) {
    static int64_t since;
    static unsigned count;
    struct signalfd_siginfo info;
    if (read(signals, &info, sizeof(info)) != sizeof(info))
        return 0;
    int number = (int)info.ssi_signo;
    session.interrupted |= number == SIGINT && info.ssi_code == SI_KERNEL;
    if (number == SIGINT || number == SIGTERM) {
        count = now_ms() - since < IMPATIENT_MS ? count + 1 : 1;
        since = now_ms();
    }
    if (number != SIGWINCH && (!session.started || count >= IMPATIENT_SIGNALS))
        return number;
    AUTO_JSON Json *control = number == SIGWINCH ? window_size() : json_object_new_object();
    json_set_int(control, "id", daemon->last_id);
    if (number != SIGWINCH)
        json_set_int(control, "signal", number);
    daemon_notify(daemon, "control", control, NULL);
    return 0;
}

/* Returns 0 with the result, the number of a signal that ends us, or -1. */
static int await_result(Daemon *daemon, int signals, Json **result, Error **error) {
    for (;;) {
        struct pollfd watched[] = {{.fd = daemon->fd, .events = POLLIN}, {.fd = signals, .events = POLLIN}};
        poll(watched, COUNT(watched), display_tick());
        int status = !watched[0].revents              ? 0
                     : daemon_fill(daemon, error) < 0 ? -1
                                                      : daemon_response(daemon, result, error);
        if (status)
            return SMALLER(status, 0);
        if (watched[1].revents && (status = relay_signal(daemon, signals)))
            return status;
    }
}

static void choose_signals(sigset_t *relayed) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH};
    sigemptyset(relayed);
    for (size_t i = 0; i < COUNT(numbers); i++) {
        struct sigaction action;
        /* Under nohup, a hang-up must stay ignored. */
        if (sigaction(numbers[i], NULL, &action) == 0 &&
            (action.sa_handler != SIG_IGN || numbers[i] != SIGHUP))
            sigaddset(relayed, numbers[i]);
    }
}

/* A shell ends its script at Ctrl-C only if the program that it waits for dies of that signal. */
static void die_of_interrupt(void) {
    sigset_t interrupt;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    fflush(NULL);
    sigprocmask(SIG_UNBLOCK, &interrupt, NULL);
    raise(SIGINT);
}

int cli_exec(const char *method, Json *params, Streams streams, Json **result, Error **error) {
    AUTO_DAEMON Daemon daemon = {.fd = -1, .on_notification = on_notification};
    AUTO_JSON Json *answer = NULL;
    session.streams = streams;
    if (daemon_connect(&daemon, true, error) < 0)
        return -1;
    sigset_t relayed;
    choose_signals(&relayed);
    sigprocmask(SIG_BLOCK, &relayed, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGTTIN, SIG_IGN);
    AUTO_CLOSE int signals = signalfd(-1, &relayed, SFD_CLOEXEC);
    int status = send_request(&daemon, method, params, error) < 0
                     ? -1
                     : await_result(&daemon, signals, &answer, error);

    /* The daemon has closed its ends by now, but our readers may be slow. Without a terminal to restore, a
     * signal may end that wait. */
    if (!session.raw && status <= 0)
        sigprocmask(SIG_UNBLOCK, &relayed, NULL);
    for (size_t i = 1; i < COUNT(pumps) && status <= 0; i++)
        if (pumps[i].running && pthread_join(pumps[i].thread, NULL) == 0 && pumps[i].failure) {
            errno = pumps[i].failure;
            status = error_errno(error, "cannot write the command's output");
        }
    if (session.raw)
        tcsetattr(STDIN_FILENO, TCSADRAIN, &session.saved);
    display_hold(false);
    if (status < 0)
        return -1;
    status = status ? 128 + status : (int)json_int(answer, "exitCode", 0);
    if (status == 128 + SIGINT && session.interrupted)
        atexit(die_of_interrupt);
    if (json_flag(answer, "timedOut") && streams != STREAMS_INPUT_ONLY)
        display_notice("the command ran out of time, and was ended");
    if (result)
        *result = TAKE(answer);
    return status;
}
