/* A short memory of the connections that went wrong, and what to tell the user of them. */
#include "daemon/net/net.h"

#include "proto/text.h"

enum { MAX_EXPLAINED = 8 };

const char *mishap_kind(const Error *cause) {
    const char *kind = cause->kind;
    return streq(kind, "unlisted") || streq(kind, "host") || streq(kind, "refused") ? kind : "failed";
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
    *slot = (Mishap){xstrdup(flow->host), xstrdup(flow->error->message), flow->port, mishap_kind(flow->error),
                     now_ms()};
}

void mishap_note(Flow *flow, Error **cause) {
    if (flow->error || !*cause || streq((*cause)->kind, "cancelled"))
        return;
    flow->error = TAKE(*cause);
    remember(flow);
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

void mishaps_explain(Box *box, Exec *exec) {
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
