/* What became of a box's connections: a log of one JSON object a line, and a short memory of what went wrong.
 */
#include "daemon/net/net.h"

#include "daemon/base/io.h"
#include "proto/text.h"

#include <time.h>

enum { LOG_LIMIT = MIB, DEFAULT_ENTRIES = 100, MAX_EXPLAINED = 8 };

static const char *kind_of(const Error *error) {
    const char *kind = error->kind;
    return streq(kind, "unlisted") || streq(kind, "host") || streq(kind, "refused") ? kind : "failed";
}

static Json *describe(const Flow *flow) {
    const char *outcome = !flow->error                            ? "allowed"
                          : streq(kind_of(flow->error), "failed") ? "failed"
                                                                  : "refused";
    Json *entry = JSON_OBJECT("host", flow->host, "outcome", outcome);
    int64_t elapsed = now_ms() - flow->started_ms;
    uint64_t to_box = flow->remote->sent, from_box = flow->remote->received;
    if (flow->remote->channel)
        channel_totals(flow->remote->channel, &to_box, &from_box);
    json_set_int(entry, "port", flow->port);
    json_set_int(entry, "time", time(NULL) - elapsed / 1000);
    json_set_int(entry, "durationMs", elapsed);
    json_set_int(entry, "sent", flow->error && flow->upstream < 0 ? 0 : (int64_t)from_box);
    json_set_int(entry, "received", (int64_t)to_box);
    AUTO_FREE char *address = flow->direct ? address_text(&flow->address) : NULL;
    if (address)
        json_set_str(entry, "address", address);
    if (flow->error)
        json_set_str(entry, "reason", flow->error->message);
    return entry;
}

static void remember(const Flow *flow) {
    Mishap *mishaps = flow->net->mishaps, *slot = mishaps;
    for (Mishap *at = mishaps; at < mishaps + COUNT(flow->net->mishaps); at++) {
        bool same = at->port == flow->port && streq(at->host, flow->host);
        if (same || at->when_ms < slot->when_ms)
            slot = at;
        if (same)
            break;
    }
    free(slot->host);
    free(slot->reason);
    *slot = (Mishap){xstrdup(flow->host), xstrdup(flow->error->message), flow->port, kind_of(flow->error),
                     now_ms()};
}

void log_mishap(Flow *flow, Error **cause) {
    if (flow->error || !*cause || streq((*cause)->kind, "cancelled"))
        return;
    flow->error = TAKE(*cause);
    remember(flow);
}

void log_flow(const Flow *flow) {
    AUTO_JSON Json *entry = describe(flow);
    AUTO_FREE char *line = strf("%s\n", json_text(entry)), *path = box_path(flow->net->box, "net.log");
    io_log_append(path, LOG_LIMIT, line, strlen(line));
}

/* The entry for the allow list that would have let it pass. */
static char *remedy(const Mishap *mishap) {
    if (mishap->port != 80 && mishap->port != 443)
        return host_with_port(mishap->host, mishap->port);
    return preset_like(mishap->host) ? strf("%s.", mishap->host) : xstrdup(mishap->host);
}

static void tell(Exec *exec, const Mishap *mishap) {
    AUTO_FREE char *target = host_with_port(mishap->host, mishap->port);
    AUTO_FREE char *advice = streq(mishap->kind, "host")
                                 ? strf("; to open it, add %d to networking.hostPorts", mishap->port)
                                 : NULL;
    progress_notice(&exec->call->progress, "%s %s: %s%s",
                    streq(mishap->kind, "failed") ? "Could not reach" : "Refused", target, mishap->reason,
                    advice ? advice : "");
}

void log_explain(Box *box, Exec *exec) {
    const Net *net = net_of(box);
    AUTO_STRV Strv words = {0};
    size_t count = 0;
    for (const Mishap *mishap = net->mishaps; mishap < net->mishaps + COUNT(net->mishaps); mishap++) {
        if (!mishap->host || mishap->when_ms < exec->started_ms)
            continue;
        if (exec->exit_code > 0 && count++ < MAX_EXPLAINED)
            tell(exec, mishap);
        if (streq(mishap->kind, "failed"))
            continue;
        Json *entry = JSON_OBJECT("host", mishap->host, "reason", mishap->reason);
        json_set_int(entry, "port", mishap->port);
        json_append(json_ensure_array(exec->call->result, "refused"), entry);
        if (!streq(mishap->kind, "unlisted"))
            continue;
        AUTO_FREE char *destination = remedy(mishap), *word = text_shell_word(destination);
        json_set_str(entry, "allow", destination);
        if (!strv_has(&words, word))
            strv_add(&words, word);
    }
    if (count > MAX_EXPLAINED)
        progress_notice(&exec->call->progress, "... and more; see `agentbox net log`");
    if (!count || !words.count)
        return;
    AUTO_FREE char *list = strv_join(&words, box_throwaway(box) ? " --allow " : " ");
    bool named = !streq(box->name, "default");
    if (box_throwaway(box))
        progress_notice(&exec->call->progress, "To open the way, add: --allow %s", list);
    else
        progress_notice(&exec->call->progress, "To open the way, run: agentbox net allow %s%s%s", list,
                        named ? " --box " : "", named ? box->name : "");
}

static int log_run(Call *call, Error **error) {
    int64_t limit = json_int(call->params, "limit", DEFAULT_ENTRIES);
    if (limit < 1)
        return error_set(error, "the limit must be at least 1");
    Box *box = box_for_call(call, BOX_OR_DEFAULT, NULL, error);
    if (!box)
        return -1;
    AUTO_FREE char *path = box_path(box, "net.log");
    AUTO_BUF Buf text = {0};
    io_log_read(path, 2 * LOG_LIMIT, &text);
    bool only_refused = json_flag(call->params, "refused");
    AUTO_JSON Json *newest_first = json_object_new_array();
    for (size_t end = text.length; end && (int64_t)json_count(newest_first) < limit;) {
        const char *before = memrchr(text.data, '\n', end - 1), *line = before ? before + 1 : text.data;
        AUTO_JSON Json *entry = json_parse(line, end - (size_t)(line - text.data), NULL);
        if (json_str(entry, "host") && (!only_refused || streq(json_str(entry, "outcome"), "refused")))
            json_append(newest_first, TAKE(entry));
        end = (size_t)(line - text.data);
    }
    Json *entries = json_ensure_array(call->result, "connections");
    for (size_t i = json_count(newest_first); i--;)
        json_append(entries, json_object_get(json_object_array_get_idx(newest_first, i)));
    if (only_refused)
        return 0;
    LIST_FOREACH (node, &net_of(box)->flows) {
        Json *entry = describe(CONTAINER(node, Flow, node));
        json_set_bool(entry, "open", true);
        json_append(entries, entry);
    }
    return 0;
}

RPC_METHOD(log_method) = {"net.log", BOX_PARAMS "limit:i refused:b", log_run};
