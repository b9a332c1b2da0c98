/* The process that keeps the project's copy for the daemon, and the alarm that says when it has changed.
 *
 * The process reads its inotify queue only when asked, and the helper's main loop holds the same queue. An
 * event is queued before the command that caused it ends, so the alarm reaches the daemon ahead of that
 * command's result: a command that changes nothing costs no message at all. */
#include "guest/workspace/serve.h"

#include "guest/guest.h"
#include "proto/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { EVENTS_FD = 3, PREDECESSOR_MS = 10000 };

#define GIT_FOLDERS "/run/current-system/sw/bin:/usr/local/bin:/usr/bin:/bin"

static int events = -1;
static Watch *events_watch;
static Channel *alarm_channel;

typedef struct Session {
    Server server;
    Json *request;
} Session;

static void on_changed(void *context, const char *path, const FileState *state) {
    Session *session = context;
    sync_send(&session->server.wire, (SyncHeader){.type = SYNC_CHANGE, .state = *state}, path);
}

static void on_repository(void *context, const char *folder, Buf *rules) {
    Session *session = context;
    const char *outer = json_str(session->request, "ignored");
    AUTO_FREE char *path = strf("%s/%s/.git/info/exclude", session->server.root, folder);
    buf_printf(rules, "%s\n", outer && !*folder ? outer : "");
    file_read(path, MIB, rules, NULL);
    sync_send(&session->server.wire, (SyncHeader){.type = SYNC_REPOSITORY}, folder);
}

static int make_root(const char *path, const Account *account) {
    if (file_exists(path))
        return 0;
    AUTO_FREE char *parent = path_parent(path);
    return make_root(parent, account) < 0 || mkdir(path, 0755) < 0 ? -1
                                                                   : chown(path, account->uid, account->gid);
}

static bool is_empty(const char *folder) {
    AUTO_STRV Strv names = {0};
    return dir_list(folder, &names, NULL) == 0 && !names.count;
}

/* The copy follows a changed project.destPath. rename() replaces only an empty folder. */
static void move_earlier_copy(const char *earlier, const char *root, const Account *account) {
    AUTO_FREE char *parent = path_parent(root);
    if (earlier && !streq(earlier, root) && !path_below(account->home, earlier) &&
        make_root(parent, account) == 0)
        rename(earlier, root);
}

/* The process of a session that was cut may still be writing what it had received. Each holds a lock until it
 * exits, of a kind that no program in the box can be waiting for on a folder. */
static void await_predecessor(const Tree *tree) {
    int root = tree_folder(tree, "", O_RDONLY);
    for (int64_t deadline = now_ms() + PREDECESSOR_MS; now_ms() < deadline; usleep(2000)) {
        struct flock held = {.l_type = F_WRLCK};
        if (fcntl(root, F_OFD_GETLK, &held) < 0 || held.l_type == F_UNLCK)
            break;
    }
    fcntl(root, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK});
}

static int enter(Session *session, Error **error) {
    Server *server = &session->server;
    AUTO_ACCOUNT Account account = {0};
    if (!server->root)
        return error_set(error, "the request names no folder");
    if (account_find(json_str(session->request, "user"), &account, error) < 0)
        return -1;
    move_earlier_copy(json_str(session->request, "earlier"), server->root, &account);
    if (make_root(server->root, &account) < 0)
        return error_errno(error, "cannot create %s in the box", server->root);
    if (account_enter(&account, error) < 0)
        return -1;
    if (tree_open(&server->tree, server->root) < 0)
        return error_errno(error, "cannot open %s in the box", server->root);
    await_predecessor(&server->tree);
    const char *path = json_str(session->request, "env.PATH");
    AUTO_FREE char *search = strf("%s:" GIT_FOLDERS, path ? path : "/bin");
    setenv("PATH", search, 1);
    setenv("HOME", account.home, 1);
    return 0;
}

/* Its first message says whether it could start, whether the folder is empty, and which boot this is.
 */
__attribute__((noreturn)) static void session_main(Json *request, int in, int out) {
    dup2(in, STDIN_FILENO);
    dup2(out, STDOUT_FILENO);
    dup2(events, EVENTS_FD);
    closefrom(events < 0 ? EVENTS_FD : EVENTS_FD + 1);
    fcntl(EVENTS_FD, F_SETFD, FD_CLOEXEC);
    Session session = {.request = request};
    Server *server = &session.server;
    *server = (Server){wire_new(STDIN_FILENO, STDOUT_FILENO, -1), TREE_INIT, json_str(request, "root")};
    Error *error = NULL;
    Buf boot = {0};
    file_read("/proc/sys/kernel/random/boot_id", KIB, &boot, NULL);
    int status = enter(&session, &error);
    sync_send(&server->wire,
              (SyncHeader){.type = SYNC_RESULT,
                           .number = status < 0,
                           .flags = status == 0 && is_empty(server->root) ? SYNC_GONE : 0},
              error ? error->message : buf_text(&boot));
    if (wire_flush(&server->wire) < 0 || status < 0)
        _exit(1);
    const ScanOptions options = {.excluded = json_str(request, "excluded"),
                                 .included = json_str(request, "included"),
                                 .events = events < 0 ? -1 : EVENTS_FD,
                                 .changed = on_changed,
                                 .repository = on_repository,
                                 .context = &session};
    server->scanner = scanner_new(&server->tree, &options);
    serve_batches(server);
    _exit(0);
}

static void ring(UNUSED void *context) {
    AUTO_JSON Json *result = json_object_new_object();
    if (alarm_channel)
        channel_finish(TAKE(alarm_channel), result);
    /* Until the next alarm is set, events need not wake the main loop. */
    mux_unwatch(TAKE(events_watch));
}

static int session_open(UNUSED Mux *mux, Channel *channel, Json *request, Error **error) {
    ring(NULL);
    fd_close(&events);
    if (json_flag(request, "watch"))
        events = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    int in[2] = {-1, -1}, out[2] = {-1, -1};
    pid_t pid = pipe2(in, O_CLOEXEC) < 0 || pipe2(out, O_CLOEXEC) < 0 ? -1 : fork();
    if (pid == 0)
        session_main(request, in[0], out[1]);
    fd_close(&in[0]);
    fd_close(&out[1]);
    if (pid < 0) {
        fd_close(&in[1]);
        fd_close(&out[0]);
        return error_errno(error, "cannot start a process in the box");
    }
    fcntl(in[1], F_SETPIPE_SZ, MUX_WINDOW);
    channel_set_sink(channel, 0, in[1]);
    channel_set_source(channel, 0, out[0]);
    return 0;
}

GUEST_OP(workspace_op) = {.name = "workspace", .open = session_open};

static void on_alarm_end(UNUSED void *context, UNUSED Json *result) {
    alarm_channel = NULL;
}

/* Ends as soon as there are events to read. */
static int alarm_open(Mux *mux, Channel *channel, UNUSED Json *request, UNUSED Error **error) {
    static const ChannelHandlers handlers = {.end = on_alarm_end};
    ring(NULL);
    alarm_channel = channel;
    channel_set_handlers(channel, &handlers, NULL);
    int waiting = 1;
    if (events >= 0 && ioctl(events, FIONREAD, &waiting) == 0 && !waiting)
        events_watch = mux_watch(mux, events, ring, NULL);
    else
        ring(NULL);
    return 0;
}

GUEST_OP(workspace_alarm_op) = {.name = "workspace-alarm", .open = alarm_open};

static int flush_run(Json *request, UNUSED Json *result, Error **error) {
    const char *root = json_str(request, "root");
    AUTO_CLOSE int fd = open(root ? root : "/", O_RDONLY | O_CLOEXEC);
    return fd < 0 || syncfs(fd) < 0 ? error_errno(error, "cannot flush the box's disk") : 0;
}

GUEST_OP(workspace_flush_op) = {.name = "workspace-flush", .run = flush_run};
