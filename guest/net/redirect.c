/* Speaks netlink itself, because starting `ip` and `nft` would take longer than a whole sandbox does, and a
 * guest need not have them. In their words:
 *
 *   address add 198.18.0.1/32 dev lo;  route add default dev lo src 198.18.0.1
 *   local:      nat output         oif lo  fib daddr type unicast  tcp  redirect to :61080
 *   containers: nat prerouting     iif != lo  fib daddr oif lo     tcp  redirect to :61080
 *   rest:       filter postrouting oif lo  fib daddr type unicast       drop
 *
 * So whatever the box has a route for, such as Docker's bridges, is left alone. */
#include "guest/net/net.h"

#include <arpa/inet.h>
#include <errno.h>
#include <net/if.h>

#include <linux/netfilter.h>
#include <linux/netfilter/nf_tables.h>
#include <linux/netfilter/nfnetlink.h>
#include <linux/rtnetlink.h>

#define TABLE "agentbox"
enum { LOOPBACK = 1, BEFORE_OTHER_NAT = -101 };

typedef struct Batch {
    Buf bytes;
    size_t message; /* where the last one starts */
    unsigned answers;
} Batch;

static void append(Batch *batch, const void *bytes, size_t length) {
    buf_add(&batch->bytes, bytes, length);
    buf_add(&batch->bytes, "\0\0\0", NLMSG_ALIGN(length) - length);
    uint32_t total = (uint32_t)(batch->bytes.length - batch->message);
    memcpy(batch->bytes.data + batch->message, &total, sizeof(total));
}

static void message(Batch *batch, uint16_t type, uint16_t flags, const void *header, size_t length) {
    batch->message = batch->bytes.length;
    batch->answers += (flags & NLM_F_ACK) != 0;
    append(batch, &(struct nlmsghdr){.nlmsg_type = type, .nlmsg_flags = NLM_F_REQUEST | flags}, NLMSG_HDRLEN);
    append(batch, header, length);
}

static void put(Batch *batch, uint16_t type, const void *bytes, size_t length) {
    append(batch, &(struct nlattr){(uint16_t)(NLA_HDRLEN + length), type}, NLA_HDRLEN);
    append(batch, bytes, length);
}

static void put_text(Batch *batch, uint16_t type, const char *text) {
    put(batch, type, text, strlen(text) + 1);
}

static void put_number(Batch *batch, uint16_t type, uint32_t number) {
    put(batch, type, &(uint32_t){htonl(number)}, sizeof(number));
}

static size_t nest(Batch *batch, uint16_t type) {
    put(batch, type | NLA_F_NESTED, "", 0);
    return batch->bytes.length - NLA_HDRLEN;
}

static void unnest(Batch *batch, size_t start) {
    memcpy(batch->bytes.data + start, &(uint16_t){(uint16_t)(batch->bytes.length - start)}, sizeof(uint16_t));
}

#define NESTED(batch, type)                                                                                  \
    for (size_t type##_at = nest((batch), (type)); type##_at; unnest((batch), type##_at), type##_at = 0)

/* Sends the batch and frees it. What exists already was made by an earlier helper. */
static int submit(Batch *batch, int protocol) {
    AUTO_BUF Buf bytes = batch->bytes;
    AUTO_CLOSE int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, protocol);
    if (fd < 0 || send(fd, bytes.data, bytes.length, 0) < 0)
        return -1;
    for (unsigned i = 0; i < batch->answers; i++) {
        struct {
            struct nlmsghdr header;
            struct nlmsgerr body;
        } answer;
        if (recv(fd, &answer, sizeof(answer), MSG_DONTWAIT) < 0)
            return -1;
        errno = -answer.body.error;
        if (errno && errno != EEXIST)
            return -1;
    }
    return 0;
}

static int add_route(void) {
    enum { MAKE = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL };
    Batch batch = {0};
    in_addr_t own = inet_addr(NET_ADDRESS);
    struct ifinfomsg link = {.ifi_index = LOOPBACK, .ifi_flags = IFF_UP, .ifi_change = IFF_UP};
    message(&batch, RTM_NEWLINK, NLM_F_ACK, &link, sizeof(link));
    struct ifaddrmsg address = {.ifa_family = AF_INET, .ifa_prefixlen = 32, .ifa_index = LOOPBACK};
    message(&batch, RTM_NEWADDR, MAKE, &address, sizeof(address));
    put(&batch, IFA_LOCAL, &own, sizeof(own));
    struct rtmsg route = {.rtm_family = AF_INET,
                          .rtm_table = RT_TABLE_MAIN,
                          .rtm_protocol = RTPROT_STATIC,
                          .rtm_scope = RT_SCOPE_LINK,
                          .rtm_type = RTN_UNICAST};
    message(&batch, RTM_NEWROUTE, MAKE, &route, sizeof(route));
    put(&batch, RTA_OIF, &(uint32_t){LOOPBACK}, sizeof(uint32_t));
    put(&batch, RTA_PREFSRC, &own, sizeof(own));
    return submit(&batch, NETLINK_ROUTE);
}

static void nft_mark(Batch *batch, uint16_t type) {
    message(batch, type, 0, &(struct nfgenmsg){.res_id = htons(NFNL_SUBSYS_NFTABLES)},
            sizeof(struct nfgenmsg));
}

/* Tables, chains and rules all name their table in attribute 1. */
static void nft_new(Batch *batch, uint16_t type, uint16_t flags) {
    message(batch, NFNL_SUBSYS_NFTABLES << 8 | type, NLM_F_ACK | NLM_F_CREATE | flags,
            &(struct nfgenmsg){.nfgen_family = NFPROTO_IPV4}, sizeof(struct nfgenmsg));
    put_text(batch, NFTA_TABLE_NAME, TABLE);
}

/* One step of a rule: its numeric attributes, and at most one that holds a value or the verdict "drop". */
typedef struct Step {
    const char *name;
    uint32_t numbers[3][2];
    uint16_t data_attribute;
    const void *value;
    size_t length;
} Step;

#define META(key)                                                                                            \
    {                                                                                                        \
        "meta", {                                                                                            \
            {NFTA_META_DREG, NFT_REG_1}, {                                                                   \
                NFTA_META_KEY, (key)                                                                         \
            }                                                                                                \
        }                                                                                                    \
    }
#define FIB(result)                                                                                          \
    {                                                                                                        \
        "fib", {                                                                                             \
            {NFTA_FIB_DREG, NFT_REG_1}, {NFTA_FIB_RESULT, (result)}, {                                       \
                NFTA_FIB_FLAGS, NFTA_FIB_F_DADDR                                                             \
            }                                                                                                \
        }                                                                                                    \
    }
#define COMPARE(how, Type, with)                                                                             \
    { "cmp", {{NFTA_CMP_SREG, NFT_REG_1}, {NFTA_CMP_OP, (how)}}, NFTA_CMP_DATA, &(Type){with}, sizeof(Type) }

static void add_step(Batch *batch, const Step *step) {
    put_text(batch, NFTA_EXPR_NAME, step->name);
    NESTED (batch, NFTA_EXPR_DATA) {
        for (size_t i = 0; i < COUNT(step->numbers) && step->numbers[i][0]; i++)
            put_number(batch, (uint16_t)step->numbers[i][0], step->numbers[i][1]);
        if (!step->data_attribute)
            continue;
        size_t data = nest(batch, step->data_attribute);
        if (step->value)
            put(batch, NFTA_DATA_VALUE, step->value, step->length);
        else
            NESTED (batch, NFTA_DATA_VERDICT)
                put_number(batch, NFTA_VERDICT_CODE, NF_DROP);
        unnest(batch, data);
    }
}

/* A chain of one rule, whose steps are those of match and then of action; each list ends with {0}. */
static void add_chain(Batch *batch, const char *name, const char *type, uint32_t hook, const Step *match,
                      const Step *action) {
    nft_new(batch, NFT_MSG_NEWCHAIN, 0);
    put_text(batch, NFTA_CHAIN_NAME, name);
    put_text(batch, NFTA_CHAIN_TYPE, type);
    NESTED (batch, NFTA_CHAIN_HOOK) {
        put_number(batch, NFTA_HOOK_HOOKNUM, hook);
        put_number(batch, NFTA_HOOK_PRIORITY, (uint32_t)BEFORE_OTHER_NAT);
    }
    nft_new(batch, NFT_MSG_NEWRULE, NLM_F_APPEND);
    put_text(batch, NFTA_RULE_CHAIN, name);
    NESTED (batch, NFTA_RULE_EXPRESSIONS)
        while (match->name || action->name)
            NESTED (batch, NFTA_LIST_ELEM)
                add_step(batch, match->name ? match++ : action++);
}

static int add_rules(void) {
    const Step leaving[] = {META(NFT_META_OIF),
                            COMPARE(NFT_CMP_EQ, uint32_t, LOOPBACK),
                            FIB(NFT_FIB_RESULT_ADDRTYPE),
                            COMPARE(NFT_CMP_EQ, uint32_t, RTN_UNICAST),
                            {0}};
    const Step passing[] = {META(NFT_META_IIF),
                            COMPARE(NFT_CMP_NEQ, uint32_t, LOOPBACK),
                            FIB(NFT_FIB_RESULT_OIF),
                            COMPARE(NFT_CMP_EQ, uint32_t, LOOPBACK),
                            {0}};
    uint16_t port = htons(NET_RELAY_PORT);
    const Step redirect[] = {
        META(NFT_META_L4PROTO),
        COMPARE(NFT_CMP_EQ, uint8_t, IPPROTO_TCP),
        {"immediate", {{NFTA_IMMEDIATE_DREG, NFT_REG_1}}, NFTA_IMMEDIATE_DATA, &port, sizeof(port)},
        {"redir", {{NFTA_REDIR_REG_PROTO_MIN, NFT_REG_1}}},
        {0}};
    const Step drop[] = {{"immediate", {{NFTA_IMMEDIATE_DREG, NFT_REG_VERDICT}}, NFTA_IMMEDIATE_DATA}, {0}};

    Batch batch = {0};
    nft_mark(&batch, NFNL_MSG_BATCH_BEGIN);
    nft_new(&batch, NFT_MSG_NEWTABLE, NLM_F_EXCL);
    add_chain(&batch, "local", "nat", NF_INET_LOCAL_OUT, leaving, redirect);
    add_chain(&batch, "containers", "nat", NF_INET_PRE_ROUTING, passing, redirect);
    /* Without this, lo itself would answer a ping to any address. */
    add_chain(&batch, "rest", "filter", NF_INET_POST_ROUTING, leaving, drop);
    nft_mark(&batch, NFNL_MSG_BATCH_END);
    return submit(&batch, NETLINK_NETFILTER);
}

int redirect_install(Error **error) {
    if (add_route() < 0)
        return error_errno(error, "cannot give the box its address and route");
    if (add_rules() < 0)
        return error_errno(error, "cannot redirect the box's connections, which needs the kernel modules "
                                  "nf_tables, nft_chain_nat, nft_redir and nft_fib_ipv4");
    return 0;
}
