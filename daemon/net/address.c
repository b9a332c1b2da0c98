#include "daemon/net/address.h"

#include <arpa/inet.h>
#include <ifaddrs.h>

typedef struct Block {
    Address network;
    unsigned prefix;
    Reach reach;
} Block;

#define FOUR(a, b, c, d, bits) {.s6_addr = {[10] = 0xff, 0xff, (a), (b), (c), (d)}}, 96 + (bits)
#define SIX(bits, ...) {.s6_addr = {__VA_ARGS__}}, (bits)

/* The first match counts. */
static const Block blocks[] = {
    {FOUR(127, 0, 0, 0, 8), REACH_HOST},
    {FOUR(0, 0, 0, 0, 8), REACH_NEVER},
    {FOUR(169, 254, 0, 0, 16), REACH_NEVER},
    {FOUR(224, 0, 0, 0, 3), REACH_NEVER},
    /* Clouds' metadata services that are not link-local. */
    {FOUR(100, 100, 100, 200, 32), REACH_NEVER},
    {FOUR(168, 63, 129, 16, 32), REACH_NEVER},
    {FOUR(192, 0, 0, 192, 32), REACH_NEVER},
    {SIX(32, 0xfd, 0x00, 0x0e, 0xc2), REACH_NEVER},
    {SIX(64, 0xfd, 0x20, 0x00, 0xce), REACH_NEVER},
    {SIX(64, 0xfd, 0x00, 0x00, 0xc1), REACH_NEVER},
    {SIX(64, 0xfd, 0x00, 0xa9, 0xfe, 0xa9, 0xfe), REACH_NEVER},
    {FOUR(10, 0, 0, 0, 8), REACH_PRIVATE},
    {FOUR(100, 64, 0, 0, 10), REACH_PRIVATE},
    {FOUR(172, 16, 0, 0, 12), REACH_PRIVATE},
    {FOUR(192, 0, 0, 0, 24), REACH_PRIVATE},
    {FOUR(192, 168, 0, 0, 16), REACH_PRIVATE},
    {FOUR(198, 18, 0, 0, 15), REACH_PRIVATE},
    {FOUR(0, 0, 0, 0, 0), REACH_PUBLIC},
    {SIX(128, [15] = 1), REACH_HOST},
    {SIX(7, 0xfc), REACH_PRIVATE},
    {SIX(10, 0xfe, 0xc0), REACH_PRIVATE},
    {SIX(48, 0x00, 0x64, 0xff, 0x9b, 0x00, 0x01), REACH_PRIVATE},
    /* 6to4 and Teredo lead to an IPv4 address that could be any. */
    {SIX(16, 0x20, 0x02), REACH_PRIVATE},
    {SIX(32, 0x20, 0x01), REACH_PRIVATE},
    {SIX(3, 0x20), REACH_PUBLIC},
    {SIX(0, 0), REACH_NEVER},
};

static Address mapped(const void *four) {
    Address address = {.s6_addr = {[10] = 0xff, 0xff}};
    memcpy(&address.s6_addr[12], four, 4);
    return address;
}

bool address_parse(const char *text, Address *address) {
    struct in_addr four;
    if (inet_pton(AF_INET, text, &four) != 1)
        return inet_pton(AF_INET6, text, address) == 1;
    *address = mapped(&four);
    return true;
}

char *address_text(const Address *address) {
    char text[INET6_ADDRSTRLEN];
    bool four = IN6_IS_ADDR_V4MAPPED(address);
    return xstrdup(
        inet_ntop(four ? AF_INET : AF_INET6, &address->s6_addr[four ? 12 : 0], text, sizeof(text)));
}

bool address_from_socket(const struct sockaddr *from, Address *address) {
    const SocketAddress *either = (const void *)from;
    if (!from || (from->sa_family != AF_INET && from->sa_family != AF_INET6))
        return false;
    *address = from->sa_family == AF_INET ? mapped(&either->four.sin_addr) : either->six.sin6_addr;
    return true;
}

socklen_t address_to_socket(const Address *address, int port, SocketAddress *to) {
    if (!IN6_IS_ADDR_V4MAPPED(address)) {
        to->six = (struct sockaddr_in6){AF_INET6, htons((uint16_t)port), .sin6_addr = *address};
        return sizeof(to->six);
    }
    to->four = (struct sockaddr_in){AF_INET, htons((uint16_t)port), {address->s6_addr32[3]}};
    return sizeof(to->four);
}

bool address_within(const Address *address, const Address *network, unsigned prefix) {
    unsigned bytes = prefix / 8, bits = prefix % 8;
    return memcmp(address, network, bytes) == 0 &&
           (!bits || (address->s6_addr[bytes] ^ network->s6_addr[bytes]) >> (8 - bits) == 0);
}

static const Block *block_of(const Address *address) {
    const Block *block = blocks;
    while (!address_within(address, &block->network, block->prefix))
        block++;
    return block;
}

/* When the interfaces cannot be listed, any address may be ours. */
static bool is_own(const Address *address) {
    static struct ifaddrs *interfaces;
    static int64_t listed_ms;
    if (!interfaces || now_ms() - listed_ms > 100) {
        if (interfaces)
            freeifaddrs(TAKE(interfaces));
        if (getifaddrs(&interfaces) < 0)
            return true;
        listed_ms = now_ms();
    }
    Address own;
    for (const struct ifaddrs *interface = interfaces; interface; interface = interface->ifa_next)
        if (address_from_socket(interface->ifa_addr, &own) && address_within(address, &own, 128))
            return true;
    return false;
}

Reach address_reach(const Address *address) {
    static const Address nat64 = {.s6_addr = {0x00, 0x64, 0xff, 0x9b}};
    Address plain = address_within(address, &nat64, 96) ? mapped(&address->s6_addr[12]) : *address;
    Reach reach = block_of(&plain)->reach;
    return reach < REACH_HOST && is_own(&plain) ? REACH_HOST : reach;
}

bool address_range_private(const Address *network, unsigned prefix) {
    const Block *block = block_of(network);
    return block->reach == REACH_PRIVATE && prefix >= block->prefix;
}
