/* The operation "fs": answers file requests, one at a time, until its input ends. */
#include "guest/fs/fs.h"
#include "guest/guest.h"
#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

static const struct {
    const char *name;
    int (*run)(FsCall *call, Error **error);
} actions[] = {{"read", fs_read}, {"write", fs_write}, {"edit", fs_edit},
               {"ls", fs_ls},     {"glob", fs_glob},   {"grep", fs_grep}};

bool fs_make_room(FsCall *call) {
    if ((int64_t)call->items++ < json_int(call->request, "limit", 0) &&
        call->output.length < FS_MAX_CONTENT / 2)
        return true;
    json_set_bool(call->result, "truncated", true);
    return false;
}

int64_t fs_modified_ms(const struct stat *status) {
    return (int64_t)status->st_mtim.tv_sec * 1000 + status->st_mtim.tv_nsec / 1000000;
}

static const char *kind_of(const Error *error) {
    static const struct {
        int number;
        const char *kind;
    } kinds[] = {{ENOENT, "not-found"}, {EACCES, "denied"},    {EPERM, "denied"},
                 {EROFS, "denied"},     {EISDIR, "is-folder"}, {ENOTDIR, "not-folder"}};
    for (size_t i = 0; i < COUNT(kinds); i++)
        if (kinds[i].number == error->number)
            return kinds[i].kind;
    return error->kind;
}

static int act(FsCall *call, Error **error) {
    const char *name = json_str(call->request, "action");
    call->path = json_str(call->request, "path");
    for (size_t i = 0; call->path && i < COUNT(actions); i++)
        if (streq(actions[i].name, name))
            return actions[i].run(call, error);
    return error_set(error,
                     "the helper in this box is too old for this request; `agentbox restart` renews it");
}

static int answer(FsCall *call) {
    AUTO_ERROR Error *error = NULL;
    call->result = json_object_new_object();
    if (act(call, &error) < 0) {
        json_set_str(call->result, "error", error->message);
        json_set_str(call->result, "kind", kind_of(error));
        buf_clear(&call->output);
    }
    AUTO_BUF Buf reply = {0};
    fs_message_add(&reply, call->result, &call->output);
    json_clear(&call->request);
    json_clear(&call->result);
    buf_clear(&call->input);
    buf_clear(&call->output);
    return fd_write_all(STDOUT_FILENO, reply.data, reply.length);
}

static int fs_serve(UNUSED Json *request, UNUSED Json *result, Error **error) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    umask(022);
    /* A regular expression can ask for any amount of memory, and the helper is exempt from the OOM killer. */
    setrlimit(RLIMIT_DATA, &(struct rlimit){384 * MIB, 384 * MIB});
    AUTO_BUF Buf input = {0};
    for (;;) {
        FsCall call = {0};
        int taken = fs_message_take(&input, &call.request, &call.input, error);
        if (taken < 0)
            return -1;
        if (taken) {
            buf_clear(&input);
            if (answer(&call) < 0)
                return error_errno(error, "cannot answer");
        }
        ssize_t n = read(STDIN_FILENO, buf_reserve(&input, 64 * KIB), 64 * KIB);
        if (n <= 0)
            return 0;
        buf_commit(&input, (size_t)n);
    }
}

GUEST_OP(fs_op) = {.name = "fs", .run = fs_serve};
