/* Name lookups. getaddrinfo() cannot be cancelled, so each runs in a task of its own that nothing has to wait
 * for. Its answer is shared by all who ask in the next seconds. */
#include "daemon/net/net.h"

#include <netdb.h>

enum { KEEP_MS = 5000, MAX_KEPT = 256, MAX_PENDING_PER_BOX = 16 };

typedef struct Query {
    List node;
    char *host;
    Net *payer;
    Address addresses[MAX_ADDRESSES];
    int count, status;
    int64_t done_ms; /* 0 while it runs */
    unsigned users;
    WaitQueue done;
} Query;

static List queries;
static size_t query_count;

static int query_work(void *argument, UNUSED Error **error) {
    Query *query = argument;
    struct addrinfo *found = NULL;
    query->status = getaddrinfo(query->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    for (struct addrinfo *at = found; at && query->count < MAX_ADDRESSES; at = at->ai_next)
        query->count += address_from_socket(at->ai_addr, &query->addresses[query->count]);
    if (found)
        freeaddrinfo(found);
    return 0;
}

static void query_task(void *argument) {
    Query *query = argument;
    task_offload(query_work, query, NULL);
    query->done_ms = now_ms();
    query->users--;
    query->payer->lookups--;
    waitq_wake(&query->done);
    waitq_wake(&query->payer->lookup_ended);
    box_unref(&(Box *){query->payer->box});
}

static Query *query_find(const char *host) {
    LIST_FOREACH (node, &queries) {
        Query *query = CONTAINER(node, Query, node);
        bool stale = query->done_ms && (!query->count || now_ms() - query->done_ms > KEEP_MS);
        if (!stale && streq(query->host, host))
            return query;
        if (!query->users && (stale || query_count > MAX_KEPT)) {
            list_remove(node);
            query_count--;
            free(query->host);
            free(query);
        }
    }
    return NULL;
}

static Query *query_start(Net *net, const char *host) {
    Query *query = xalloc(sizeof(Query));
    *query = (Query){.host = xstrdup(host), .payer = net, .status = EAI_AGAIN, .users = 1};
    list_append(&queries, &query->node);
    query_count++;
    net->lookups++;
    box_ref(net->box);
    task_spawn(NULL, query_task, query);
    return query;
}

int resolve(Net *net, const char *host, Address addresses[MAX_ADDRESSES], Error **error) {
    if (address_parse(host, addresses))
        return 1;
    if (host_is_alias(host)) {
        address_parse("127.0.0.1", &addresses[0]);
        addresses[1] = in6addr_loopback;
        return 2;
    }
    Query *query;
    while (!(query = query_find(host)) && net->lookups >= MAX_PENDING_PER_BOX)
        if (waitq_wait(&net->lookup_ended, -1) < 0)
            return error_kind(error, "cancelled", "cancelled");
    query = query ? query : query_start(net, host);
    query->users++;
    while (!query->done_ms && waitq_wait(&query->done, -1) == 0)
        ;
    query->users--;
    if (!query->done_ms)
        return error_kind(error, "cancelled", "cancelled");
    if (!query->count)
        return error_kind(error, "unknown", "the host cannot look the name up: %s",
                          gai_strerror(query->status));
    memcpy(addresses, query->addresses, sizeof(query->addresses));
    return query->count;
}
