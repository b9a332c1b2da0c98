/* With no arguments the helper finds its virtio port. guest/sandbox/ has the two options that start a
 * bubblewrap box. */
#include "guest/guest.h"

#include "config.h"
#include "guest/sandbox/sandbox.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

TABLE_DECLARE(guest_ops, GuestOp);

static Mux *mux;
static int listener = -1, signals = -1;

static int start_op(Channel *channel, Json *request, Error **error) {
    const char *name = json_str(request, "op");
    TABLE_FOREACH (op, guest_ops)
        if (streq((*op)->name, name))
            return (*op)->open ? (*op)->open(mux, channel, request, error)
                               : child_start(mux, channel, *op, request, error);
    return error_set(error, "the helper in this box is too old for \"%s\"; `agentbox restart` renews it",
                     name);
}

static void on_open(UNUSED void *context, Channel *channel, Json *request) {
    AUTO_ERROR Error *error = NULL;
    if (start_op(channel, request, &error) == 0)
        return;
    AUTO_JSON Json *result = JSON_OBJECT("error", error->message);
    channel_finish(channel, result);
}

static void on_signal(UNUSED void *context) {
    struct signalfd_siginfo received[4];
    while (read(signals, received, sizeof(received)) == sizeof(received))
        ;
    child_reap_all();
}

/* A new daemon replaces the old one. */
static void on_connection(UNUSED void *context) {
    for (int fd; (fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;)
        mux_attach(mux, fd);
}

static int serve(Error **error) {
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    signals = signalfd(-1, &blocked, SFD_CLOEXEC);
    /* Children inherit these blocked, so that none arrives before they are ready for it. */
    sigaddset(&blocked, SIGNAL_RELAY);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    signal(SIGPIPE, SIG_IGN);
    umask(022);
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});

    static const MuxHandlers handlers = {.open = on_open};
    mux = mux_new(listener < 0 ? MUX_HELPER_PORT : MUX_HELPER, &handlers, NULL, error);
    if (!mux)
        return -1;
    mux_watch(mux, signals, on_signal, NULL);
    if (listener >= 0) {
        fcntl(listener, F_SETFD, FD_CLOEXEC);
        mux_watch(mux, listener, on_connection, NULL);
    } else if (devices_attach(mux, error) < 0) {
        return -1;
    }
    for (;;)
        mux_run(mux, -1);
}

int main(int argc, char **argv) {
    if (streq(argv[1], "--version"))
        return puts("agentbox-guest " VERSION) < 0;
    if (streq(argv[1], "--print-environment")) {
        /* The leading NUL parts the variables from whatever the login scripts printed. */
        putchar('\0');
        for (char **entry = environ; *entry; entry++)
            fwrite(*entry, 1, strlen(*entry) + 1, stdout);
        return 0;
    }
    AUTO_ERROR Error *error = NULL;
    if (argc > 2 && streq(argv[1], "--stage")) {
        sandbox_stage(argv + 2, &error);
    } else if (argc == 2 && streq(argv[1], "--sandbox")) {
        listener = SANDBOX_FD_LISTENER;
        if (sandbox_enter(&error) == 0)
            serve(&error);
    } else if (argc == 1) {
        serve(&error);
    } else {
        fputs("agentbox-guest runs inside a box, where agentboxd starts it.\n", stderr);
        return 2;
    }
    fprintf(stderr, "agentbox-guest: %s\n", error->message);
    return 1;
}
