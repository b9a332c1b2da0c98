#include "daemon/mounts/virtiofsd.h"

#include "daemon/base/io.h"
#include "daemon/base/paths.h"
#include "daemon/base/process.h"
#include "daemon/mounts/mounts.h"
#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

enum { START_MS = 10000 };

/* Holds it back until it is in its own scope, which children that it already had would not follow. */
#define GATE "read -r _ && exec \"$@\""
#define READY_LINE "Waiting for vhost-user socket connection"

typedef struct Servers {
    Process items[MAX_BINDS];
    size_t count;
} Servers;

static void servers_release(Box *box);

BOX_SERVICE(servers_service) = {.order = ORDER_MOUNTS, .release = servers_release};

/* They belong to the VM, which may outlive us. */
static void servers_release(Box *box) {
    AUTO_FREE Servers *servers = TAKE(*box_slot(box, &servers_service));
    for (size_t i = 0; servers && i < servers->count; i++)
        fd_close(&servers->items[i].fd);
}

static char *socket_path(const Box *box, size_t index) {
    return strf("%s/%s.fs%zu", paths.run, box->id, index);
}

void virtiofsd_end_all(Box *box) {
    AUTO_FREE Servers *servers = TAKE(*box_slot(box, &servers_service));
    for (size_t i = 0; servers && i < servers->count; i++)
        process_end(&servers->items[i]);
    for (size_t i = 0; i < json_count(json_get(box_section(box, MOUNTS_SECTION), "list")); i++) {
        AUTO_FREE char *path = socket_path(box, i);
        unlink(path);
    }
}

/* QEMU's old C program of the same name needs root, and Rust's gained these options in 1.13. */
static bool is_fit(const char *program) {
    AUTO_BUF Buf help = {0};
    const Command command = {.argv = ARGV(program, "--help"), .output = &help, .timeout_ms = START_MS};
    return program && access(program, X_OK) == 0 && command_run(&command, NULL) == 0 &&
           strstr(buf_text(&help), "--readonly") && strstr(buf_text(&help), "--translate-uid");
}

char *virtiofsd_find(void) {
    AUTO_FREE char *on_path = program_find("virtiofsd");
    const char *chosen = getenv("AGENTBOX_VIRTIOFSD");
    if (chosen && *chosen)
        return streq(chosen, "none") ? NULL : xstrdup(chosen);
    const char *const places[] = {on_path, "/usr/libexec/virtiofsd", "/usr/lib/virtiofsd"};
    for (size_t i = 0; i < COUNT(places); i++)
        if (is_fit(places[i]))
            return xstrdup(places[i]);
    return NULL;
}

/* Its later messages are dropped, since the guest could cause any number of them. */
static int await_ready(int messages, const Bind *bind, Error **error) {
    AUTO_BUF Buf text = {0};
    ssize_t n = 1;
    while (!strstr(buf_text(&text), READY_LINE) && text.length < 64 * KIB &&
           (n = io_read(messages, buf_reserve(&text, 4 * KIB), 4 * KIB, START_MS)) > 0)
        buf_commit(&text, (size_t)n);
    if (n > 0 || (n < 0 && errno == ETIMEDOUT))
        return 0;
    return error_set(error, "virtiofsd cannot serve %s (with AGENTBOX_VIRTIOFSD=none the daemon uses 9p): %s",
                     bind->host, buf_text(&text));
}

char *virtiofsd_start(Box *box, const char *program, const char *plan, const Bind *bind, Error **error) {
    void **slot = box_slot(box, &servers_service);
    if (!*slot)
        *slot = xalloc(sizeof(Servers));
    Servers *servers = *slot;
    AUTO_FREE char *path = socket_path(box, servers->count);
    AUTO_CLOSE int listener = socket_listen(path, error);
    int pair[2];
    if (listener < 0 || io_socketpair(pair, error) < 0)
        return NULL;
    AUTO_CLOSE int messages = pair[0];
    fcntl(listener, F_SETFL, 0);
    fcntl(pair[1], F_SETFL, 0);

    AUTO_FREE char *confine = confine_program();
    AUTO_FREE char *everyone = strf("squash-guest:0:%d:4294967295", GUEST_USER_ID);
    const Command command = {.argv = ARGV("/bin/sh", "-c", GATE, "sh", confine, plan, program, "--fd", "3",
                                          "--shared-dir", bind->host, "--cache", "auto",
                                          "--inode-file-handles=never", "--no-announce-submounts",
                                          "--translate-uid", everyone, "--translate-gid", everyone,
                                          bind->writable ? NULL : "--readonly"),
                             .env = ARGV("RUST_LOG"),
                             .fds = (const int[]){pair[1], -1, pair[1], listener},
                             .fd_count = 4,
                             .outlives_daemon = true};
    int status = process_spawn(&command, &servers->items[servers->count], error);
    close(pair[1]);
    if (status < 0)
        return NULL;
    confine_outlive_daemon(box, servers->items[servers->count++].pid);
    io_write_all(messages, "\n", 1, START_MS);
    return await_ready(messages, bind, error) < 0 ? NULL : TAKE(path);
}
