/* The box may list keys and ask for signatures. It may not add or remove keys, lock the agent, or make it
 * load a library, as the agent's protocol would otherwise let it. */
#include "daemon/ssh/exec-agent.h"

#include "proto/socket.h"

#include <arpa/inet.h>
#include <poll.h>
#include <unistd.h>

enum { MAX_CHANNELS = 32, MAX_MESSAGE = 256 * KIB, HEADER = 4 };
enum { AGENT_FAILURE = 5, AGENT_LIST = 11, AGENT_SIGN = 13 };

typedef struct Lent {
    List node;
    ssh_channel channel;
    struct ssh_channel_callbacks_struct callbacks;
    int agent;
    Buf requests;
    bool broken, closed;
} Lent;

static int on_data(UNUSED ssh_session session, UNUSED ssh_channel channel, void *bytes, uint32_t length,
                   UNUSED int is_stderr, void *context) {
    Lent *lent = context;
    lent->broken |= lent->requests.length + length > 2 * MAX_MESSAGE;
    if (!lent->broken)
        buf_add(&lent->requests, bytes, length);
    return (int)length;
}

static void on_close(UNUSED ssh_session session, UNUSED ssh_channel channel, void *context) {
    ((Lent *)context)->closed = true;
}

ssh_channel agent_loan_accept(ssh_session session, void *context) {
    AgentLoan *loan = context;
    ssh_channel channel = loan->count < MAX_CHANNELS ? ssh_channel_new(session) : NULL;
    if (!channel)
        return NULL;
    Lent *lent = xalloc(sizeof(Lent));
    *lent = (Lent){
        .channel = channel,
        .callbacks = {.userdata = lent, .channel_data_function = on_data, .channel_close_function = on_close},
        .agent = -1};
    ssh_callbacks_init(&lent->callbacks);
    ssh_set_channel_callbacks(channel, &lent->callbacks);
    list_append(&loan->channels, &lent->node);
    loan->count++;
    return channel;
}

/* The size of the first message with its header, or 0 until all of it is there. */
static size_t complete(const Buf *messages) {
    uint32_t length = 0;
    if (messages->length >= HEADER)
        memcpy(&length, messages->data, HEADER);
    size_t size = HEADER + (size_t)ntohl(length);
    return messages->length >= size ? size : 0;
}

/* The agent may wait for the user to touch a key. */
static bool ask_agent(const AgentLoan *loan, Lent *lent, size_t size, Buf *answer) {
    if (lent->agent < 0)
        lent->agent = socket_connect(loan->socket, NULL);
    if (lent->agent < 0 || socket_send(lent->agent, lent->requests.data, size, NULL, 0) < 0)
        return false;
    while (!complete(answer)) {
        struct pollfd fds[] = {{lent->agent, POLLIN}, {loan->abandoned, POLLRDHUP}};
        ssize_t n = poll(fds, COUNT(fds), -1) < 0 || fds[1].revents || answer->length > MAX_MESSAGE
                        ? -1
                        : read(lent->agent, buf_reserve(answer, 16 * KIB), 16 * KIB);
        if (n <= 0)
            return false;
        buf_commit(answer, (size_t)n);
    }
    return true;
}

static void answer_requests(const AgentLoan *loan, Lent *lent) {
    for (size_t size; !lent->broken && (size = complete(&lent->requests));) {
        AUTO_BUF Buf answer = {0};
        int type = size > HEADER ? lent->requests.data[HEADER] : 0;
        if (type == AGENT_LIST || type == AGENT_SIGN)
            lent->broken = !ask_agent(loan, lent, size, &answer);
        else
            buf_add(&answer, (char[]){0, 0, 0, 1, AGENT_FAILURE}, HEADER + 1);
        buf_consume(&lent->requests, size);
        if (!lent->broken &&
            ssh_channel_write(lent->channel, answer.data, (uint32_t)answer.length) != (int)answer.length)
            lent->broken = true;
    }
}

static void lent_free(Lent *lent) {
    list_remove(&lent->node);
    fd_close(&lent->agent);
    buf_clear(&lent->requests);
    free(lent);
}

void agent_loan_serve(AgentLoan *loan) {
    LIST_FOREACH (node, &loan->channels) {
        Lent *lent = CONTAINER(node, Lent, node);
        answer_requests(loan, lent);
        if ((lent->broken || ssh_channel_is_eof(lent->channel)) && ssh_channel_is_open(lent->channel))
            ssh_channel_close(lent->channel);
        /* libssh would buffer without bound for a channel that has lost its callbacks, so it stays counted.
         */
        if (!lent->closed)
            continue;
        ssh_remove_channel_callbacks(lent->channel, &lent->callbacks);
        ssh_channel_free(lent->channel);
        lent_free(lent);
        loan->count--;
    }
}

bool agent_loan_waiting(const AgentLoan *loan) {
    LIST_FOREACH (node, &loan->channels)
        if (!CONTAINER(node, Lent, node)->broken && complete(&CONTAINER(node, Lent, node)->requests))
            return true;
    return false;
}

void agent_loan_clear(AgentLoan *loan) {
    LIST_FOREACH (node, &loan->channels)
        lent_free(CONTAINER(node, Lent, node));
}
