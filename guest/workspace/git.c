/* Runs the box's git for the daemon. */
#include "guest/workspace/serve.h"

#include "proto/file.h"
#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct PipeReader {
    Reader reader;
    int fd;
    char buffer[TREE_CHUNK];
} PipeReader;

static ssize_t pipe_next(Reader *reader, const char **bytes) {
    PipeReader *output = CONTAINER(reader, PipeReader, reader);
    *bytes = output->buffer;
    return fd_read_full(output->fd, output->buffer, sizeof(output->buffer));
}

__attribute__((noreturn)) static void become_git(const Server *server, const char *folder, const Buf *body,
                                                 int output, int errors) {
    /* Naming the repository keeps git from finding one further up. */
    Strv arguments = {0};
    strv_add(&arguments, "git", "--git-dir=.git", "-c", "core.hooksPath=/dev/null", "-c",
             "core.fsmonitor=false");
    const char *at = buf_text(body), *end = at + body->length;
    for (; at < end && *at; at += strlen(at) + 1)
        strv_add(&arguments, at);
    at += at < end;
    int input = memfd_create("input", 0);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (fd_write_all(input, at, (size_t)(end - at)) < 0 || lseek(input, 0, SEEK_SET) < 0 ||
        dup2(input, STDIN_FILENO) < 0 || dup2(output, STDOUT_FILENO) < 0 || dup2(errors, STDERR_FILENO) < 0 ||
        fchdir(tree_folder(&server->tree, folder, O_PATH)) < 0)
        _exit(126);
    execvp("git", arguments.items);
    _exit(127);
}

void serve_git(Server *server, const char *folder, const Buf *body) {
    int ends[2] = {-1, -1}, status = 0;
    AUTO_CLOSE int errors = memfd_create("errors", MFD_CLOEXEC);
    pid_t pid = errors < 0 || pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
    if (pid == 0)
        become_git(server, folder, body, ends[1], errors);
    AUTO_BUF Buf said = {0};
    if (pid < 0)
        buf_printf(&said, "cannot start git: %m");
    fd_close(&ends[1]);
    PipeReader output = {.reader = {pipe_next}, .fd = ends[0]};
    sync_send(&server->wire, (SyncHeader){.type = SYNC_DATA}, "");
    sync_send_body(&server->wire, pid < 0 ? NULL : &output.reader);
    fd_close(&ends[0]);
    /* Not 126 or 127, which the daemon takes to mean that there is no repository to ask. */
    SyncHeader result = {.type = SYNC_RESULT, .number = 128};
    if (pid > 0 && waitpid(pid, &status, 0) == pid && WIFEXITED(status))
        result.number = (uint32_t)WEXITSTATUS(status);
    lseek(errors, 0, SEEK_SET);
    fd_read_all(errors, 64 * KIB, &said, NULL);
    sync_send(&server->wire, result, text_tail(buf_text(&said), 4));
}
