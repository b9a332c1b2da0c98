/* With no arguments the helper finds its virtio port. guest/sandbox/ has the two options that start a
 * bubblewrap box. */
#include "guest/guest.h"

#include "config.h"
#include "guest/sandbox/sandbox.h"
#include "proto/file.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

TABLE_DECLARE(guest_ops, GuestOp);

#define PORT_NAME "org.agentbox.0\n"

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

/* Opens the device in a folder of sysfs whose attribute has that text. */
static int open_device(const char *folder, const char *attribute, const char *text, int flags) {
    AUTO_STRV Strv names = {0};
    dir_list(folder, &names, NULL);
    for (size_t i = 0; i < names.count; i++) {
        AUTO_FREE char *label = strf("%s/%s/%s", folder, names.items[i], attribute);
        AUTO_FREE char *device = strf("/dev/%s", names.items[i]);
        AUTO_BUF Buf value = {0};
        if (file_read(label, 4 * KIB, &value, NULL) == 0 && streq(buf_text(&value), text))
            return open(device, flags | O_CLOEXEC);
    }
    return -1;
}

static int open_port(void) {
    return open_device("/sys/class/virtio-ports", "name", PORT_NAME, O_RDWR | O_NONBLOCK);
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
    } else {
        /* The kernel learns the port's name from the host a moment after the driver loads. */
        int port = open_port();
        for (int tries = 0; port < 0 && tries < 3000; tries++, port = open_port())
            usleep(10000);
        if (port < 0)
            return error_set(error, "found no free virtio port named " PORT_NAME);
        mux_set_bulk_disk(mux, open_device("/sys/block", "serial", "bulk", O_RDONLY | O_DIRECT));
        mux_attach(mux, port);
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
