/* `service install` and `service uninstall`: the daemon as a systemd user service. */
#include "client/cli.h"
#include "client/connection.h"
#include "client/display.h"
#include "proto/file.h"
#include "proto/socket.h"
#include "systemd/units.h"

#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define SERVICE "agentboxd.service"
#define SOCKET "agentboxd.socket"
#define MARK "# Written by `agentbox service install`. Change it with `systemctl --user edit`.\n"
#define PLACEHOLDER "@agentboxd@"

/* A service starts with systemd's environment, in which it would find other tools, or none, and other boxes.
 */
static const char *const inherited[] = {
    "PATH",
    "XDG_STATE_HOME",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "NIX_CONFIG",
    "NIX_CONF_DIR",
    "NIX_REMOTE",
    "SSL_CERT_FILE",
    "NIX_SSL_CERT_FILE",
    "RUSTUP_HOME",
    "AGENTBOX_LIBVIRT_URI",
    "AGENTBOX_VIRTIOFSD",
    "http_proxy",
    "https_proxy",
    "HTTPS_PROXY",
    "no_proxy",
    "NO_PROXY",
};

#define SYSTEMCTL(error, ...)                                                                                \
    systemctl((const char *const[]){"systemctl", "--user", __VA_ARGS__, NULL}, (error))

static int systemctl(const char *const *argv, Error **error) {
    int ends[2], status = 0;
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(error, "cannot run systemctl");
    AUTO_CLOSE int reader = ends[0];
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
    pid_t pid;
    int failure = posix_spawnp(&pid, argv[0], &actions, NULL, (char *const *)argv, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if ((errno = failure))
        return error_errno(error, "cannot run systemctl");
    AUTO_BUF Buf said = {0};
    fd_read_all(reader, MIB, &said, NULL);
    fd_close(&reader);
    if (waitpid(pid, &status, 0) == pid && status == 0)
        return 0;
    return error_set(error, "systemctl --user %s: %.*s", argv[2],
                     (int)said.length - str_ends(buf_text(&said), "\n"), buf_text(&said));
}

/* One word of a unit file, in which no quote, line end or specifier has its meaning. */
static void add_quoted(Buf *unit, const char *text) {
    buf_add(unit, "\"", 1);
    for (const unsigned char *at = (const unsigned char *)text; *at; at++)
        if (*at < ' ' || *at > '~' || *at == '"' || *at == '\\')
            buf_printf(unit, "\\x%02x", *at);
        else
            buf_printf(unit, *at == '%' ? "%%%c" : "%c", *at);
    buf_add(unit, "\"", 1);
}

/* Prefers the name that it has on PATH, such as a link in a Nix profile, which an upgrade keeps valid. */
static char *lasting_program(void) {
    AUTO_FREE char *ours = daemon_program();
    AUTO_FREE char *listed = program_find("agentboxd");
    AUTO_FREE char *target = listed && *listed == '/' ? realpath(listed, NULL) : NULL;
    return streq(target, ours) ? TAKE(listed) : TAKE(ours);
}

static int compose_service(Buf *unit, Error **error) {
    AUTO_FREE char *program = lasting_program();
    if (!program)
        return error_set(error, "cannot find agentboxd beside agentbox or on PATH");
    static const char template[] = MARK SERVICE_UNIT;
    const char *gap = strstr(template, PLACEHOLDER);
    buf_add(unit, template, (size_t)(gap - template));
    add_quoted(unit, program);
    for (size_t i = 0; i < COUNT(inherited); i++) {
        const char *value = getenv(inherited[i]);
        if (!value)
            continue;
        AUTO_FREE char *assignment = strf("%s=%s", inherited[i], value);
        buf_printf(unit, "\nEnvironment=");
        add_quoted(unit, assignment);
    }
    buf_printf(unit, "%s", gap + strlen(PLACEHOLDER));
    return 0;
}

typedef struct Units {
    char *folder, *service, *socket;
    bool present;
    int turn;
} Units;

static void units_clear(Units *units) {
    free(units->folder);
    free(units->service);
    free(units->socket);
    fd_close(&units->turn);
}

#define AUTO_UNITS __attribute__((cleanup(units_clear)))

static int check_ours(Units *units, const char *path, Error **error) {
    struct stat status;
    AUTO_BUF Buf text = {0};
    if (lstat(path, &status) < 0)
        return 0;
    units->present = true;
    if (S_ISREG(status.st_mode) && file_read(path, MIB, &text, NULL) == 0 && str_after(buf_text(&text), MARK))
        return 0;
    return error_set(error, "%s was not written by agentbox, and is left alone; remove it first", path);
}

static int units_find(Units *units, Error **error) {
    const char *config = getenv("XDG_CONFIG_HOME"), *home = getenv("HOME");
    bool chosen = config && *config == '/';
    if (!chosen && (!home || *home != '/'))
        return error_set(error, "HOME is not set");
    units->folder = chosen ? strf("%s/systemd/user", config) : strf("%s/.config/systemd/user", home);
    units->service = strf("%s/" SERVICE, units->folder);
    units->socket = strf("%s/" SOCKET, units->folder);
    return check_ours(units, units->service, error) < 0 ? -1 : check_ours(units, units->socket, error);
}

/* The lock is the one under which clients start a daemon, so none slips in before systemd has the socket. */
static int take_socket_over(Cli *cli, Units *units, Error **error) {
    AUTO_FREE char *path = socket_daemon_path();
    AUTO_FREE char *folder = path_parent(path);
    if (dir_make_private(folder, error) < 0)
        return -1;
    units->turn = open(folder, O_RDONLY | O_CLOEXEC);
    if (units->turn < 0 || flock(units->turn, LOCK_EX) < 0)
        return error_errno(error, "cannot lock %s", folder);
    if (SYSTEMCTL(error, "stop", SOCKET, SERVICE) < 0)
        return -1;
    const CliCommand **command = cli_commands();
    while (!streq((*command)->name, "daemon stop"))
        command++;
    return (*command)->run(cli, error);
}

static int remove_units(const Units *units, Error **error) {
    /* A unit that systemd cannot load is no reason to keep its file. */
    SYSTEMCTL(NULL, "stop", SOCKET, SERVICE);
    SYSTEMCTL(NULL, "disable", "--no-reload", SOCKET, SERVICE);
    SYSTEMCTL(NULL, "reset-failed", SOCKET, SERVICE);
    if (tree_remove(units->service, error) < 0 || tree_remove(units->socket, error) < 0)
        return -1;
    SYSTEMCTL(NULL, "daemon-reload");
    return 0;
}

static int install_run(Cli *cli, Error **error) {
    static const char socket_unit[] = MARK SOCKET_UNIT;
    AUTO_UNITS Units units = {.turn = -1};
    AUTO_BUF Buf service = {0};
    const char *elsewhere = getenv("AGENTBOX_SOCKET");
    if (elsewhere && *elsewhere)
        return error_set(error,
                         "AGENTBOX_SOCKET is set, but the service listens on the usual socket; unset it");
    if (units_find(&units, error) < 0 || compose_service(&service, error) < 0)
        return -1;
    if (SYSTEMCTL(error, "show", "--property=Version") < 0)
        return error_prefix(error, "no systemd user manager answers (agentbox works without the service)");
    /* Private, because a proxy's address or NIX_CONFIG may hold a password. */
    if (dir_make(units.folder, 0700, error) < 0 ||
        file_store(units.service, service.data, service.length, 0600, error) < 0 ||
        file_store(units.socket, socket_unit, strlen(socket_unit), 0600, error) < 0 ||
        SYSTEMCTL(error, "enable", SOCKET, SERVICE) < 0 || take_socket_over(cli, &units, error) < 0 ||
        SYSTEMCTL(error, "start", SOCKET, SERVICE) < 0) {
        /* A socket whose service cannot start would fail every command. */
        remove_units(&units, NULL);
        return error_prefix(error, "the service is not installed");
    }
    display_notice("%s is running, and starts when you log in", SERVICE);
    return 0;
}

CLI_COMMAND(service_install_command) = {
    .name = "service install",
    .summary = "Run the daemon as a systemd user service, which saves the boxes at shutdown",
    .details =
        "It takes over from a running daemon; boxes keep running. The service gets your present PATH, XDG\n"
        "folders, and Nix and proxy variables: run this again after changing them.",
    .example = "agentbox service install",
    .run = install_run,
};

static int uninstall_run(UNUSED Cli *cli, Error **error) {
    AUTO_UNITS Units units = {.turn = -1};
    if (units_find(&units, error) < 0 || (units.present && remove_units(&units, error) < 0))
        return -1;
    display_notice("%s", units.present ? "the service is removed; the next command starts the daemon itself"
                                       : "`agentbox service install` has installed nothing");
    return 0;
}

CLI_COMMAND(service_uninstall_command) = {
    .name = "service uninstall",
    .summary = "Stop and remove the systemd user service; boxes keep running",
    .example = "agentbox service uninstall",
    .run = uninstall_run,
};
