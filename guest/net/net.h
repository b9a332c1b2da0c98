/* The box's side of its network. There is no network card: the helper gives every name an address of its own
 * making, nftables redirects connections to the helper, and the daemon hears the name. None of this is
 * trusted; the policy is the daemon's. */
#pragma once

#include "proto/error.h"

/* The box's own address and its name server. */
#define NET_ADDRESS "198.18.0.1"
/* Above the ports that the kernel hands out, where few servers listen. */
#define NET_RELAY_PORT 61080
#define NET_NAME_SIZE 256

/* All that needs CAP_NET_ADMIN and CAP_NET_BIND_SERVICE. Only the first call does anything. */
int net_prepare(Error **error);

/* Raises lo, and routes and redirects all other addresses to the relay's port. May be repeated. */
int redirect_install(Error **error);

/* The name that was given this address (in host order), if any. */
bool names_find(uint32_t address, char name[NET_NAME_SIZE]);
/* Answers the queries that wait on a non-blocking UDP socket. */
void names_serve(int fd);
