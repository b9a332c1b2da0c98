/* Operations on the guest's system as a whole. */
#include "guest/guest.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/random.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { SANDBOX_GRACE_MS = 5000 };

static int raise_loopback(Error **error) {
    struct ifreq interface = {.ifr_name = "lo"};
    AUTO_CLOSE int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    interface.ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING;
    return fd < 0 || ioctl(fd, SIOCSIFFLAGS, &interface) < 0 ? error_errno(error, "cannot bring up lo") : 0;
}

/* Copies of one saved memory would otherwise draw the same random numbers. */
static int reseed(const char *seed, Error **error) {
    AUTO_CLOSE int fd = open("/dev/urandom", O_WRONLY | O_CLOEXEC);
    if (fd < 0 || fd_write_all(fd, seed, strlen(seed)) < 0 ||
        ioctl(fd, RNDADDTOENTCNT, &(int){(int)strlen(seed) * 4}) < 0 || ioctl(fd, RNDRESEEDCRNG) < 0)
        return error_errno(error, "cannot reseed the random number generator");
    return 0;
}

/* In place, because systemd may have mounted the file. A guest that keeps it read-only goes without. */
static void write_machine_id(const char *id) {
    AUTO_CLOSE int fd = open("/etc/machine-id", O_WRONLY | O_CREAT | O_NONBLOCK | O_CLOEXEC, 0444);
    if (fd >= 0)
        dprintf(fd, "%s\n", id);
}

/* {"timeMs", "seed", "hostname", "machineId"}, each optional. In the main loop, so that the clock is set
 * without delay. */
static int machine_open(UNUSED Mux *mux, Channel *channel, Json *request, Error **error) {
    const char *hostname = json_str(request, "hostname"), *seed = json_str(request, "seed");
    int64_t time = json_int(request, "timeMs", 0);
    if (time && clock_settime(CLOCK_REALTIME, &(struct timespec){time / 1000, time % 1000 * 1000000}) < 0)
        return error_errno(error, "cannot set the clock");
    if (hostname && sethostname(hostname, strlen(hostname)) < 0)
        return error_errno(error, "cannot set the hostname");
    if (json_str(request, "machineId"))
        write_machine_id(json_str(request, "machineId"));
    if ((seed && reseed(seed, error) < 0) || raise_loopback(error) < 0)
        return -1;
    AUTO_JSON Json *result = json_object_new_object();
    channel_finish(channel, result);
    return 0;
}

GUEST_OP(machine_op) = {.name = "machine", .open = machine_open};

/* {"files": [{"path", "text", "mode"}]}; a file without text is removed. */
static int files_run(Json *request, UNUSED Json *result, Error **error) {
    Json *files = json_get(request, "files");
    JSON_FOREACH (file, files) {
        const char *path = json_str(file, "path"), *text = json_str(file, "text"),
                   *mode = json_str(file, "mode");
        if (!path)
            return error_set(error, "a file has no path");
        AUTO_FREE char *folder = path_parent(path);
        if (!text)
            unlink(path);
        else if (dir_make(folder, 0755, error) < 0 ||
                 file_write(path, text, strlen(text), mode ? (mode_t)strtoul(mode, NULL, 8) : 0644, error) <
                     0)
            return -1;
    }
    return 0;
}

GUEST_OP(files_op) = {.name = "system.files", .run = files_run};

static int sync_run(UNUSED Json *request, UNUSED Json *result, UNUSED Error **error) {
    sync();
    return 0;
}

GUEST_OP(sync_op) = {.name = "flush", .run = sync_run};

/* There the helper is init, and whatever outlasts it is killed. */
__attribute__((noreturn)) static void end_sandbox(void) {
    kill(-1, SIGTERM);
    kill(-1, SIGCONT);
    int64_t deadline = now_ms() + SANDBOX_GRACE_MS;
    for (pid_t pid; (pid = waitpid(-1, NULL, WNOHANG)) >= 0 && now_ms() < deadline;)
        if (!pid)
            usleep(500);
    _exit(0);
}

/* In the main loop, so that it works when no process can be started. */
static int poweroff_open(UNUSED Mux *mux, Channel *channel, UNUSED Json *request, Error **error) {
    if (getpid() == 1)
        end_sandbox();
    if (kill(1, SIGRTMIN + 4) < 0)
        return error_errno(error, "cannot ask init to power off");
    AUTO_JSON Json *result = json_object_new_object();
    channel_finish(channel, result);
    return 0;
}

GUEST_OP(poweroff_op) = {.name = "poweroff", .open = poweroff_open};

static int connect_to(const struct sockaddr *address, socklen_t length) {
    AUTO_CLOSE int fd = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    /* On loopback the handshake is over when connect() returns, and a second call tells how it went. */
    if (fd < 0 || (connect(fd, address, length) < 0 && errno != EINPROGRESS) ||
        (connect(fd, address, length) < 0 && errno != EALREADY && errno != EISCONN))
        return -1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return fd_take(&fd);
}

/* {"port"}: joins the channel to a server on the guest's loopback. */
static int connect_open(UNUSED Mux *mux, Channel *channel, Json *request, Error **error) {
    uint16_t port = (uint16_t)json_int(request, "port", 0);
    struct sockaddr_in four = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {0}};
    struct sockaddr_in6 six = {
        .sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_addr = in6addr_loopback};
    int fd = connect_to((struct sockaddr *)&four, sizeof(four));
    if (fd < 0 && (fd = connect_to((struct sockaddr *)&six, sizeof(six))) < 0)
        return error_set(error, "nothing listens on port %u in the box", port);
    channel_splice(channel, fd);
    return 0;
}

GUEST_OP(connect_op) = {.name = "connect", .open = connect_open};
