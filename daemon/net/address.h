/* IP addresses, and whose they are. */
#pragma once

#include "proto/util.h"

#include <netinet/in.h>

/* IPv4 is held in its mapped form, so that an address has one spelling. */
typedef struct in6_addr Address;

typedef enum Reach {
    REACH_PUBLIC,
    REACH_PRIVATE,
    REACH_HOST,  /* loopback, or an address of this machine */
    REACH_NEVER, /* link-local (where clouds keep credentials), multicast, reserved */
} Reach;

typedef union SocketAddress {
    struct sockaddr any;
    struct sockaddr_in four;
    struct sockaddr_in6 six;
} SocketAddress;

bool address_parse(const char *text, Address *address);
char *address_text(const Address *address);
bool address_from_socket(const struct sockaddr *from, Address *address);
socklen_t address_to_socket(const Address *address, int port, SocketAddress *to);
/* prefix counts bits of all 128. */
bool address_within(const Address *address, const Address *network, unsigned prefix);
Reach address_reach(const Address *address);
/* Whether a whole range lies in one private block. */
bool address_range_private(const Address *network, unsigned prefix);
