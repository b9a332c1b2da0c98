/* What became of a box's connections: a log of one JSON object a line. */
#include "daemon/net/net.h"

#include "daemon/base/io.h"

#include <time.h>

enum { LOG_LIMIT = MIB, DEFAULT_ENTRIES = 100 };

static Json *describe(const Flow *flow) {
    const char *outcome = !flow->error                                ? "allowed"
                          : streq(mishap_kind(flow->error), "failed") ? "failed"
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

void log_flow(const Flow *flow) {
    AUTO_JSON Json *entry = describe(flow);
    AUTO_FREE char *line = strf("%s\n", json_text(entry)), *path = box_path(flow->net->box, "net.log");
    io_log_append(path, LOG_LIMIT, line, strlen(line));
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
