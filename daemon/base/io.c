#include "daemon/base/io.h"

#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

ssize_t io_read(int fd, void *bytes, size_t length, int timeout_ms) {
    if (task_share() < 0)
        return -1;
    for (;;) {
        ssize_t n = read(fd, bytes, length);
        if (n >= 0 || errno != EAGAIN || task_wait_fd(fd, POLLIN, timeout_ms) < 0)
            return n;
    }
}

int io_write_all(int fd, const void *bytes, size_t length, int timeout_ms) {
    for (size_t done = 0; done < length;) {
        ssize_t n = write(fd, (const char *)bytes + done, length - done);
        if (n >= 0)
            done += (size_t)n;
        else if (errno != EAGAIN || task_wait_fd(fd, POLLOUT, timeout_ms) < 0)
            return -1;
    }
    return 0;
}

int io_accept(int listener) {
    for (;;) {
        if (task_wait_fd(listener, POLLIN, -1) == 0) {
            int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
            if (fd >= 0)
                return fd;
        }
        /* Out of descriptors: the connection stays queued until some are free. */
        if (errno != EAGAIN && task_sleep(50) < 0)
            return -1;
    }
}

int io_socketpair(int pair[2], Error **error) {
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair) < 0)
        return error_errno(error, "cannot make a socket pair");
    return 0;
}

int io_listen_loopback(int *port, Error **error) {
    struct sockaddr_in address = {AF_INET, htons((uint16_t)*port), {htonl(INADDR_LOOPBACK)}, {0}};
    socklen_t length = sizeof(address);
    AUTO_CLOSE int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0 || setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) < 0 ||
        bind(fd, (struct sockaddr *)&address, length) < 0 || listen(fd, SOMAXCONN) < 0 ||
        getsockname(fd, (struct sockaddr *)&address, &length) < 0)
        return error_errno(error, "cannot listen on 127.0.0.1:%d", *port);
    *port = ntohs(address.sin_port);
    return fd_take(&fd);
}

typedef struct FileJob {
    const char *path;
    const void *bytes;
    size_t length;
} FileJob;

static int store_work(void *argument, Error **error) {
    FileJob *job = argument;
    AUTO_FREE char *folder = path_parent(job->path);
    return dir_make(folder, 0700, error) < 0 ? -1
                                             : file_store(job->path, job->bytes, job->length, 0600, error);
}

int io_store(const char *path, const void *bytes, size_t length, Error **error) {
    return task_offload(store_work, &(FileJob){path, bytes, length}, error);
}

int io_store_json(const char *path, Json *value, Error **error) {
    AUTO_FREE char *text = strf("%s\n", json_pretty(value));
    return io_store(path, text, strlen(text), error);
}

static int remove_work(void *path, Error **error) {
    return tree_remove(path, error);
}

int io_remove(const char *path, Error **error) {
    return task_offload(remove_work, (void *)path, error);
}

static int copy_work(void *argument, Error **error) {
    const char **paths = argument;
    return file_copy(paths[0], paths[1], 0600, error);
}

int io_copy(const char *from, const char *to, Error **error) {
    return task_offload(copy_work, (const char *[]){from, to}, error);
}

void io_log_append(const char *path, size_t limit, const void *bytes, size_t length) {
    AUTO_CLOSE int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (fd >= 0 && fd_write_all(fd, bytes, length) == 0 && lseek(fd, 0, SEEK_CUR) > (off_t)limit) {
        AUTO_FREE char *old = strf("%s.old", path);
        rename(path, old);
    }
}

void io_log_read(const char *path, size_t limit, Buf *content) {
    AUTO_FREE char *old = strf("%s.old", path);
    AUTO_BUF Buf whole = {0};
    file_read(old, SIZE_MAX, &whole, NULL);
    file_read(path, SIZE_MAX, &whole, NULL);
    buf_consume(&whole, whole.length - SMALLER(whole.length, limit));
    buf_add(content, whole.data, whole.length);
}
