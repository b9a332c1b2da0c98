/* The command `mcp`: a Model Context Protocol server on stdin and stdout.
 *
 * It speaks both kinds of revision: those that begin with "initialize", and those in which each request
 * carries its version. Neither needs any state here, so every request is judged alone. */
#include "client/cli.h"
#include "client/display.h"
#include "client/mcp/call.h"
#include "config.h"

#include <errno.h>
#include <unistd.h>

#define META(name) "io.modelcontextprotocol/" name

enum { INTERNAL_ERROR = -32603, UNSUPPORTED_VERSION = -32022 };
enum { MAX_CALLS = 64, LINGER_MS = 1500, LIST_TTL_MS = 3600000, CHUNK = 64 * KIB };

/* Newest first. All but the first have the handshake. */
static const char *const versions[] = {"2026-07-28", "2025-11-25", "2025-06-18",
                                       "2025-03-26", "2024-11-05", NULL};

static const char instructions[] = "These tools work inside this project's agentbox sandbox, on its own copy "
                                   "of the project. The user's edits "
                                   "arrive before each call. Yours reach the host only when the user runs "
                                   "`agentbox pull`, unless the project is "
                                   "mounted; diff shows them. The network is an allow-list: if a host is "
                                   "refused or the config needs approval, tell "
                                   "the user, since no tool can change that.";

typedef struct Server {
    Json *box;
    LineReader reader;
    bool skipping;    /* the rest of a line that is too long */
    int64_t leave_ms; /* set once the input has ended */
    List calls;
    size_t call_count;
    Buf out;
} Server;

/* Takes over message. */
static void send_message(Server *server, Json *message) {
    jsonrpc_write(&server->out, message);
    json_object_put(message);
}

/* These keys hold dots, which json_get() would take for a path. */
static Json *meta_field(Json *request, const char *key) {
    return json_object_object_get(json_get_object(request, "params._meta"), key);
}

static Json *server_info(void) {
    return JSON_OBJECT("name", "agentbox", "version", VERSION);
}

static void send_result(Server *server, Json *request, Json *result) {
    if (meta_field(request, META("protocolVersion"))) {
        json_set_str(result, "resultType", "complete");
        json_set(json_ensure_object(result, "_meta"), META("serverInfo"), server_info());
    }
    send_message(server, jsonrpc_result(json_get(request, "id"), result));
}

static Json *error_message(Json *request, int code, const char *text) {
    AUTO_FREE char *safe = text_safe(text);
    return jsonrpc_error(json_get(request, "id"), code, &(Error){.message = safe});
}

static void send_error(Server *server, Json *request, int code, const char *text) {
    send_message(server, error_message(request, code, text));
}

static void introduce(Json *result) {
    json_ensure_object(json_ensure_object(result, "capabilities"), "tools");
    json_set_str(result, "instructions", instructions);
}

static void allow_caching(Json *result) {
    json_set_int(result, "ttlMs", LIST_TTL_MS);
    json_set_str(result, "cacheScope", "private");
}

static void on_initialize(Json *request, Json *result) {
    const char *chosen = versions[1];
    for (const char *const *version = versions + 1; *version; version++)
        chosen = streq(*version, json_str(request, "params.protocolVersion")) ? *version : chosen;
    json_set_str(result, "protocolVersion", chosen);
    json_set(result, "serverInfo", server_info());
    introduce(result);
}

static void on_discover(UNUSED Json *request, Json *result) {
    json_set(result, "supportedVersions", json_from_strings(versions));
    introduce(result);
    allow_caching(result);
}

static void on_list(Json *request, Json *result) {
    json_set(result, "tools", tools_describe());
    if (meta_field(request, META("protocolVersion")))
        allow_caching(result);
}

static void on_ping(UNUSED Json *request, UNUSED Json *result) {
}

static void drop_call(Server *server, ToolCall *call) {
    call_free(call);
    server->call_count--;
}

static void settle_call(Server *server, ToolCall *call) {
    if (!call->result)
        return;
    send_result(server, call->request, call->result);
    drop_call(server, call);
}

static void start_call(Server *server, Json *request) {
    const char *name = json_str(request, "params.name");
    const Tool *tool = tool_find(name);
    AUTO_FREE char *unknown = tool ? NULL : strf("there is no tool \"%.100s\"", name ? name : "");
    if (!tool) {
        send_error(server, request, JSONRPC_INVALID_PARAMS, unknown);
    } else if (json_get(request, "params.arguments") && !json_get_object(request, "params.arguments")) {
        send_error(server, request, JSONRPC_INVALID_PARAMS, "the arguments must be an object");
    } else if (server->call_count >= MAX_CALLS) {
        send_error(server, request, INTERNAL_ERROR, "the limit is 64 tool calls at once");
    } else {
        ToolCall *call = call_start(request, tool, server->box);
        list_append(&server->calls, &call->node);
        server->call_count++;
        settle_call(server, call);
    }
}

static void cancel_call(Server *server, Json *id) {
    LIST_FOREACH (node, &server->calls)
        if (json_object_equal(json_get(CONTAINER(node, ToolCall, node)->request, "id"), id))
            drop_call(server, CONTAINER(node, ToolCall, node));
}

static bool accepts_version(Server *server, Json *request) {
    Json *version = meta_field(request, META("protocolVersion"));
    bool known = !version;
    for (const char *const *ours = versions; *ours; ours++)
        known |= streq(*ours, json_str(version, NULL));
    if (!known) {
        Json *message = error_message(request, UNSUPPORTED_VERSION, "Unsupported protocol version");
        Json *data = json_ensure_object(json_get(message, "error"), "data");
        json_set(data, "supported", json_from_strings(versions));
        json_set(data, "requested", json_object_get(version));
        send_message(server, message);
        return false;
    }
    if (!version || meta_field(request, META("clientCapabilities")))
        return true;
    send_error(server, request, JSONRPC_INVALID_PARAMS, "_meta lacks " META("clientCapabilities"));
    return false;
}

static void serve_request(Server *server, Json *request, const char *name) {
    static const struct {
        const char *name;
        void (*answer)(Json *request, Json *result);
    } methods[] = {{"initialize", on_initialize},
                   {"server/discover", on_discover},
                   {"tools/list", on_list},
                   {"ping", on_ping}};
    for (size_t i = 0; i < COUNT(methods); i++)
        if (streq(methods[i].name, name)) {
            AUTO_JSON Json *result = json_object_new_object();
            methods[i].answer(request, result);
            send_result(server, request, result);
            return;
        }
    if (streq(name, "tools/call"))
        start_call(server, request);
    else
        send_error(server, request, JSONRPC_NO_METHOD, "Method not found");
}

static void on_message(Server *server, Json *message) {
    const char *name = json_str(message, "method");
    if (!name || !streq(json_str(message, "jsonrpc"), "2.0"))
        send_error(server, message, JSONRPC_INVALID_REQUEST,
                   "a message is one object with \"jsonrpc\": \"2.0\" and a \"method\"");
    else if (streq(name, "notifications/cancelled"))
        cancel_call(server, json_get(message, "params.requestId"));
    else if (json_get(message, "id") && accepts_version(server, message))
        serve_request(server, message, name);
}

static void read_input(Server *server) {
    Buf *input = &server->reader.input;
    ssize_t n = read(STDIN_FILENO, buf_reserve(input, CHUNK), CHUNK);
    if (n < 0 && (errno == EINTR || errno == EAGAIN))
        return;
    buf_commit(input, (size_t)LARGER(n, 0));
    if (n <= 0) {
        buf_add(input, "\n", 1);
        server->leave_ms = now_ms() + LINGER_MS;
    }
    if (server->skipping) {
        const char *feed = memchr(input->data, '\n', input->length);
        buf_consume(input, feed ? (size_t)(feed - input->data) : input->length);
        server->skipping = !feed;
    }
    for (;;) {
        AUTO_JSON Json *message = NULL;
        AUTO_ERROR Error *error = NULL;
        if (!jsonrpc_read(&server->reader, &message, &error))
            break;
        message ? on_message(server, message) : send_error(server, NULL, JSONRPC_PARSE_ERROR, error->message);
    }
    if (input->length > JSONRPC_MAX_LINE) {
        send_error(server, NULL, JSONRPC_INVALID_REQUEST, "a message is longer than the limit of 32 MiB");
        buf_clear(input);
        server->reader.scanned = 0;
        server->skipping = true;
    }
}

static void report_progress(Server *server, int *wait_ms) {
    LIST_FOREACH (node, &server->calls) {
        AUTO_JSON Json *params = call_progress(CONTAINER(node, ToolCall, node), wait_ms);
        if (params)
            send_message(server, jsonrpc_request(NULL, "notifications/progress", params));
    }
}

static int flush(Server *server) {
    while (server->out.length) {
        ssize_t n = write(STDOUT_FILENO, server->out.data, server->out.length);
        if (n < 0 && errno == EAGAIN)
            poll(&(struct pollfd){STDOUT_FILENO, POLLOUT}, 1, -1);
        else if (n < 0 && errno != EINTR)
            return -1;
        buf_consume(&server->out, (size_t)LARGER(n, 0));
    }
    return 0;
}

/* Returns false once the client has left. Calls get a moment to finish after the input ends, for use in a
 * pipe. */
static bool serve_turn(Server *server) {
    int wait_ms = server->leave_ms ? (int)LARGER(server->leave_ms - now_ms(), 0) : -1;
    bool over = server->leave_ms && (!wait_ms || !server->call_count);
    report_progress(server, &wait_ms);
    if (flush(server) < 0 || over)
        return false;
    struct pollfd fds[1 + MAX_CALLS * CALL_FDS], *next = fds + 1;
    fds[0] = (struct pollfd){server->leave_ms ? -1 : STDIN_FILENO, POLLIN};
    LIST_FOREACH (node, &server->calls) {
        call_watch(CONTAINER(node, ToolCall, node), next);
        next += CALL_FDS;
    }
    if (poll(fds, (nfds_t)(next - fds), wait_ms) < 0)
        return errno == EINTR;
    next = fds + 1;
    LIST_FOREACH (node, &server->calls) {
        call_advance(CONTAINER(node, ToolCall, node), next);
        settle_call(server, CONTAINER(node, ToolCall, node));
        next += CALL_FDS;
    }
    if (fds[0].revents)
        read_input(server);
    return true;
}

static int mcp_run(Cli *cli, UNUSED Error **error) {
    Server server = {.box = cli_params(cli)};
    if (isatty(STDIN_FILENO))
        display_notice(
            "This is an MCP server for an agent to start; see `agentbox mcp --help`. Ctrl-D ends it.");
    while (serve_turn(&server))
        ;
    LIST_FOREACH (node, &server.calls)
        drop_call(&server, CONTAINER(node, ToolCall, node));
    json_clear(&server.box);
    buf_clear(&server.reader.input);
    buf_clear(&server.out);
    return 0;
}

CLI_COMMAND(mcp_command) = {
    .name = "mcp",
    .summary = "Serve the box to an agent as MCP tools, on stdin and stdout",
    .details =
        "The tools run commands, work on files and take snapshots inside the box. None of them approves a\n"
        "config, opens the network or writes to the host: review with `agentbox diff`, then `agentbox pull`.",
    .example = "claude mcp add agentbox -- agentbox mcp -C \"$PWD\"",
    .run = mcp_run,
};
