/* `exec --ssh`: a command in a real login, through libssh on a worker. The task keeps the time and passes
 * signals on through a socket; when it closes that, the worker ends the command. */
#include "daemon/box/exec.h"

#include "daemon/base/io.h"
#include "daemon/ssh/exec-agent.h"
#include "daemon/ssh/ssh.h"
#include "proto/text.h"

#include <errno.h>
#include <fcntl.h>
#include <libssh/server.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

enum { CHUNK = 32 * KIB, MAX_COMMAND = 100 * KIB, EXIT_TIMED_OUT = 124, KILL_MS = 3000 };

typedef struct Control {
    int signal, rows, columns;
} Control;

typedef struct Login {
    SshTarget target;
    char *command, *terminal; /* the terminal's type, or NULL for none */
    Control size;
    AgentLoan agent;
    int controls;
    int fds[3];        /* -1 where absent or finished */
    Buf input;         /* goes before fds[0] */
    Excerpt *excerpts; /* in place of fds[1] and fds[2] */
    bool input_ended, reader_gone, closed;
    int exit_code;
    Error *error;
} Login;

static void add_word(Buf *line, const char *word) {
    AUTO_FREE char *quoted = text_shell_word(word);
    buf_printf(line, " %s", quoted);
}

/* sshd takes one line for the user's shell, which hands all but the simplest words on to sh. */
static char *command_line(Json *request, bool root) {
    AUTO_BUF Buf script = {0}, line = {0};
    buf_printf(&script, "cd");
    add_word(&script, json_str(request, "cwd"));
    buf_printf(&script, " || exit 125; ");
    json_object_object_foreach (json_ensure_object(request, "env"), name, value) {
        AUTO_FREE char *assignment = strf("%s=%s", name, json_object_get_string(value));
        buf_printf(&script, "export");
        add_word(&script, assignment);
        buf_printf(&script, "; ");
    }
    buf_printf(&script, "exec %s%s\"$@\"", root ? "sudo -nEH -- " : "",
               json_get(request, "argv") ? "" : "\"$SHELL\" ");
    AUTO_STRV Strv words = {0};
    strv_add(&words, "/bin/sh", "-lc", script.data, "agentbox");
    json_strv(request, "argv", &words);
    if (json_str(request, "command"))
        strv_add(&words, "-c", json_str(request, "command"));
    buf_printf(&line, "exec");
    for (size_t i = 0; i < words.count; i++)
        add_word(&line, words.items[i]);
    return xstrdup(line.data);
}

/* Waiting here for a slow reader is what keeps libssh from buffering. */
static int on_data(UNUSED ssh_session session, UNUSED ssh_channel channel, void *bytes, uint32_t length,
                   int is_stderr, void *context) {
    Login *login = context;
    int *fd = &login->fds[is_stderr ? 2 : 1];
    if (login->excerpts)
        excerpt_add(&login->excerpts[is_stderr != 0], bytes, length);
    for (size_t done = 0; *fd >= 0 && done < length;) {
        ssize_t n = write(*fd, (char *)bytes + done, length - done);
        struct pollfd fds[] = {{*fd, POLLOUT}, {login->controls, POLLRDHUP}};
        done += (size_t)LARGER(n, 0);
        if (n < 0 && (errno != EAGAIN || poll(fds, COUNT(fds), -1) < 0 || fds[1].revents)) {
            fd_close(fd);
            login->reader_gone = true;
        }
    }
    return (int)length;
}

static void on_status(UNUSED ssh_session session, UNUSED ssh_channel channel, int status, void *login) {
    ((Login *)login)->exit_code = status & 0xff;
}

static void on_signal(UNUSED ssh_session session, UNUSED ssh_channel channel, const char *name,
                      UNUSED int core, UNUSED const char *message, UNUSED const char *language,
                      void *context) {
    Login *login = context;
    login->exit_code = 255;
    for (int number = 1; number < NSIG; number++)
        if (streq(sigabbrev_np(number), name))
            login->exit_code = 128 + number;
}

static void on_close(UNUSED ssh_session session, UNUSED ssh_channel channel, void *login) {
    ((Login *)login)->closed = true;
}

/* Else libssh keeps every request that a hostile server cares to send. */
static int refuse_request(UNUSED ssh_session session, UNUSED ssh_message message, UNUSED void *context) {
    return 1;
}

static void send_input(Login *login, ssh_channel channel, bool readable) {
    ssize_t n = readable ? read(login->fds[0], buf_reserve(&login->input, CHUNK), CHUNK) : -1;
    if (n > 0)
        buf_commit(&login->input, (size_t)n);
    else if (readable && (n == 0 || errno != EAGAIN))
        fd_close(&login->fds[0]);
    uint32_t room = (uint32_t)SMALLER(login->input.length, ssh_channel_window_size(channel));
    int sent = room ? ssh_channel_write(channel, login->input.data, room) : 0;
    buf_consume(&login->input, (size_t)LARGER(sent, 0));
    if (login->fds[0] < 0 && !login->input.length && !login->input_ended && !login->terminal)
        login->input_ended = ssh_channel_send_eof(channel) != SSH_ERROR;
}

/* Returns false once the task has given the command up. */
static bool obey(Login *login, ssh_channel channel) {
    Control control;
    ssize_t n;
    while ((n = read(login->controls, &control, sizeof(control))) == sizeof(control)) {
        if (sigabbrev_np(control.signal) && control.signal)
            ssh_channel_request_send_signal(channel, sigabbrev_np(control.signal));
        if (control.rows && login->terminal)
            ssh_channel_change_pty_size(channel, control.columns, control.rows);
    }
    /* OpenSSH does not deliver SIGPIPE. */
    if (n == 0 || login->reader_gone)
        ssh_channel_request_send_signal(channel, "KILL");
    return n != 0 && !login->reader_gone;
}

static void converse(Login *login, ssh_session session, ssh_channel channel, ssh_event event) {
    int64_t deadline = -1;
    ssh_set_blocking(session, 0);
    for (bool readable = false; !login->closed && ssh_is_connected(session) && time_left(deadline);) {
        if (deadline < 0 && !obey(login, channel))
            deadline = deadline_in(KILL_MS);
        /* Nothing more is queued for a server that has stopped reading. */
        if (!(ssh_get_status(session) & SSH_WRITE_PENDING)) {
            send_input(login, channel, readable);
            agent_loan_serve(&login->agent);
        }
        bool pending = ssh_get_status(session) & SSH_WRITE_PENDING;
        /* Sending lets libssh read too, so work may have come in meanwhile. */
        bool busy =
            login->closed || (!pending && (agent_loan_waiting(&login->agent) ||
                                           (login->input.length && ssh_channel_window_size(channel))));
        struct pollfd fds[] = {{ssh_get_fd(session), pending ? POLLIN | POLLOUT : POLLIN},
                               {deadline < 0 ? login->controls : -1, POLLIN},
                               {pending || login->input.length ? -1 : login->fds[0], POLLIN}};
        poll(fds, COUNT(fds), busy ? 0 : time_left(deadline));
        readable = fds[2].revents;
        if (ssh_event_dopoll(event, 0) == SSH_ERROR)
            break;
    }
}

static bool start_command(Login *login, ssh_channel channel) {
    return ssh_channel_open_session(channel) == SSH_OK &&
           (!login->agent.socket || ssh_channel_request_auth_agent(channel) == SSH_OK) &&
           (!login->terminal || ssh_channel_request_pty_size(channel, login->terminal, login->size.columns,
                                                             login->size.rows) == SSH_OK) &&
           ssh_channel_request_exec(channel, login->command) == SSH_OK;
}

static int login_work(void *argument, Error **error) {
    Login *login = argument;
    ssh_session session = ssh_open(&login->target, true, error);
    if (!session)
        return -1;
    struct ssh_callbacks_struct callbacks = {.userdata = &login->agent,
                                             .channel_open_request_auth_agent_function =
                                                 login->agent.socket ? agent_loan_accept : NULL};
    struct ssh_channel_callbacks_struct streams = {.userdata = login,
                                                   .channel_data_function = on_data,
                                                   .channel_exit_status_function = on_status,
                                                   .channel_exit_signal_function = on_signal,
                                                   .channel_close_function = on_close};
    ssh_callbacks_init(&callbacks);
    ssh_callbacks_init(&streams);
    ssh_set_callbacks(session, &callbacks);
    ssh_set_message_callback(session, refuse_request, NULL);
    ssh_channel channel = ssh_channel_new(session);
    ssh_event event = ssh_event_new();
    if (channel && event && ssh_set_channel_callbacks(channel, &streams) == SSH_OK &&
        start_command(login, channel) && ssh_event_add_session(event, session) == SSH_OK) {
        converse(login, session, channel, event);
        ssh_event_remove_session(event, session);
    }
    if (login->reader_gone)
        login->exit_code = 128 + SIGPIPE;
    if (login->exit_code < 0)
        error_set(error, "the SSH session ended without an exit status: %s", ssh_get_error(session));
    ssh_event_free(event);
    ssh_disconnect(session);
    ssh_free(session);
    agent_loan_clear(&login->agent);
    return login->exit_code < 0 ? -1 : 0;
}

static void login_task(void *argument) {
    task_offload(login_work, argument, &((Login *)argument)->error);
}

static void login_clear(Login *login) {
    ssh_target_clear(&login->target);
    free(login->command);
    free(login->terminal);
    fd_close(&login->controls);
    for (size_t i = 0; i < COUNT(login->fds); i++)
        fd_close(&login->fds[i]);
    buf_clear(&login->input);
    error_clear(&login->error);
}

static Control control_of(Json *params) {
    return (Control){(int)json_int(params, "signal", 0), (int)json_int(params, "rows", 0),
                     (int)json_int(params, "columns", 0)};
}

static void on_control(void *fd, Json *params) {
    Control control = control_of(params);
    send(*(int *)fd, &control, sizeof(control), MSG_NOSIGNAL);
}

static int prepare(Box *box, Exec *exec, Login *login, Error **error) {
    Call *call = exec->call;
    login->command = command_line(exec->request, json_flag(call->params, "root"));
    if (strlen(login->command) > MAX_COMMAND)
        return error_kind(error, "limit", "over SSH, a command and its variables may have %d KiB",
                          MAX_COMMAND / 1024);
    Json *terminal = json_get_object(exec->request, "terminal");
    login->terminal = terminal ? xstrdup(json_str(exec->request, "env.TERM") ?: "xterm") : NULL;
    login->size = control_of(terminal);
    login->agent.socket = json_str(call->params, "agentSocket");
    if (login->agent.socket) {
        AUTO_CLOSE int probe = socket_connect(login->agent.socket, error);
        if (probe < 0)
            return error_prefix(error, "cannot lend the ssh-agent");
    }
    for (size_t i = 0; i < call->fd_count; i++)
        fcntl(login->fds[i] = fd_take(&call->fds[i]), F_SETFL, O_NONBLOCK);
    if (!call->fd_count && exec_given_input(call, &login->input, error) < 0)
        return -1;
    return ssh_target(box, &login->target, error);
}

static int ssh_run(Box *box, Exec *exec, Error **error) {
    Call *call = exec->call;
    __attribute__((cleanup(login_clear)))
    Login login = {.controls = -1, .fds = {-1, -1, -1}, .exit_code = -1};
    int pair[2];
    if (prepare(box, exec, &login, error) < 0 || io_socketpair(pair, error) < 0)
        return -1;
    AUTO_CLOSE int controls = pair[0];
    login.controls = login.agent.abandoned = pair[1];
    Excerpt excerpts[2] = {{.limit = exec_output_limit(call)}, {.limit = exec_output_limit(call)}};
    login.excerpts = call->fd_count == 3 ? NULL : excerpts;

    TaskGroup worker = {0};
    task_spawn(&worker, login_task, &login);
    call->on_control = on_control;
    call->control_context = &controls;
    bool timed_out =
        waitq_wait(&worker.emptied, (int)json_int(exec->request, "timeoutMs", -1)) < 0 && errno == ETIMEDOUT;
    call->on_control = NULL;
    shutdown(controls, SHUT_WR);
    task_group_join(&worker);
    if (login.excerpts)
        exec_report_output(call, excerpts);
    if (login.error && !timed_out)
        return error_move(error, &login.error);
    exec->exit_code = timed_out ? EXIT_TIMED_OUT : login.exit_code;
    json_set_int(call->result, "exitCode", exec->exit_code);
    json_set_bool(call->result, "timedOut", timed_out);
    return 0;
}

EXEC_MODE(ssh_mode) = {"ssh", ssh_run};
