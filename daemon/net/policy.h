/* What a box may reach. A refusal is an error of one of these kinds: "unlisted" (a rule would open it),
 * "host" (networking.hostPorts would) or "refused". */
#pragma once

#include "daemon/net/rule.h"

typedef enum Mode { MODE_ALLOWLIST, MODE_NONE, MODE_OPEN } Mode;

/* The first rule that matches decides. */
typedef struct Policy {
    Mode mode;
    Rule *rules;
    size_t count;
    uint8_t host_ports[65536 / 8];
} Policy;

int policy_add(Policy *policy, const char *destination, bool deny, Error **error);
void policy_add_host_port(Policy *policy, int port);
bool policy_has_host_port(const Policy *policy, int port);
bool policy_allows_every_name(const Policy *policy);
void policy_free(Policy **policy);

/* Whether it is one of the names by which a box means the host's loopback. */
bool host_is_alias(const char *host);
/* Judges a destination as the box named it, before anything is looked up. port may be PORT_ANY. */
int policy_check(const Policy *policy, const char *host, int port, Error **error);
/* Judges an address of a destination that passed policy_check(). */
int policy_check_address(const Policy *policy, const char *host, int port, const Address *address,
                         Error **error);
/* The same for a name that only a proxy can look up. */
int policy_check_unresolved(const Policy *policy, const char *name, int port, Error **error);
