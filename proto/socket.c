#include "proto/socket.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

typedef union Control {
    struct cmsghdr header;
    char space[CMSG_SPACE(SOCKET_MAX_FDS * sizeof(int))];
} Control;

char *socket_user_folder(void) {
    AUTO_FREE char *runtime = geteuid() == 0 ? xstrdup("/run") : strf("/run/user/%u", geteuid());
    return access(runtime, W_OK) == 0 ? strf("%s/agentbox", runtime) : strf("/tmp/agentbox-%u", geteuid());
}

char *socket_daemon_path(void) {
    const char *chosen = getenv("AGENTBOX_SOCKET"), *runtime = getenv("XDG_RUNTIME_DIR");
    if (chosen && *chosen)
        return xstrdup(chosen);
    /* su and sudo may pass on another user's runtime folder. */
    if (runtime && *runtime == '/' && (access(runtime, W_OK) == 0 || errno == ENOENT))
        return strf("%s/agentbox/agentboxd.sock", runtime);
    AUTO_FREE char *folder = socket_user_folder();
    return strf("%s/agentboxd.sock", folder);
}

/* sun_path holds 107 bytes, so a longer path is reached through a descriptor of its folder. */
static int make_address(const char *path, struct sockaddr_un *address, int *folder) {
    AUTO_FREE char *alias = NULL;
    if (strlen(path) >= sizeof(address->sun_path)) {
        AUTO_FREE char *parent = path_parent(path);
        *folder = open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
        if (*folder < 0)
            return -1;
        path = alias = strf("/proc/self/fd/%d/%s", *folder, path_name(path));
    }
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof(address->sun_path)) {
        errno = ENAMETOOLONG;
        return -1;
    }
    memcpy(address->sun_path, path, strlen(path));
    return 0;
}

int socket_connect(const char *path, Error **error) {
    struct sockaddr_un address;
    AUTO_CLOSE int folder = -1;
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0 || make_address(path, &address, &folder) < 0 ||
        connect(fd, (struct sockaddr *)&address, sizeof(address)) < 0)
        return error_errno(error, "cannot connect to %s", path);
    return fd_take(&fd);
}

int socket_listen(const char *path, Error **error) {
    struct sockaddr_un address;
    AUTO_CLOSE int folder = -1;
    AUTO_CLOSE int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    unlink(path);
    if (fd < 0 || make_address(path, &address, &folder) < 0 ||
        bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0 || listen(fd, SOMAXCONN) < 0)
        return error_errno(error, "cannot listen on %s", path);
    return fd_take(&fd);
}

bool socket_peer_is_us(int fd) {
    struct ucred peer;
    socklen_t length = sizeof(peer);
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid();
}

int socket_send(int fd, const char *bytes, size_t length, const int *fds, size_t fd_count) {
    Control control = {.space = {0}};
    struct iovec data = {(void *)bytes, length};
    struct msghdr message = {.msg_iov = &data, .msg_iovlen = 1};
    if (fd_count) {
        control.header = (struct cmsghdr){CMSG_LEN(fd_count * sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
        memcpy(control.space + CMSG_LEN(0), fds, fd_count * sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
    }
    while (data.iov_len) {
        ssize_t n = sendmsg(fd, &message, MSG_NOSIGNAL);
        if (n < 0 && errno == EINTR)
            continue;
        if (n < 0)
            return -1;
        data = (struct iovec){(char *)data.iov_base + n, data.iov_len - (size_t)n};
        message.msg_controllen = 0;
    }
    return 0;
}

ssize_t socket_receive(int fd, void *bytes, size_t length, int *fds, size_t *fd_count) {
    Control control;
    struct iovec data = {bytes, length};
    struct msghdr message = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = &control, .msg_controllen = sizeof(control)};
    ssize_t n = recvmsg(fd, &message, MSG_CMSG_CLOEXEC);
    struct cmsghdr *header = n < 0 ? NULL : CMSG_FIRSTHDR(&message);
    if (!header || header->cmsg_type != SCM_RIGHTS)
        return n;
    for (size_t at = CMSG_LEN(0); at + sizeof(int) <= header->cmsg_len; at += sizeof(int)) {
        int received;
        memcpy(&received, control.space + at, sizeof(int));
        if (*fd_count < SOCKET_MAX_FDS)
            fds[(*fd_count)++] = received;
        else
            close(received);
    }
    return n;
}
