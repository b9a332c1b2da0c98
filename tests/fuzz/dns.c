/* One datagram for the box's name server. The C library's parser must accept what comes back. */
#include "tests/fuzz/fuzz.h"

#include "daemon/base/io.h"
#include "guest/net/net.h"

#include <arpa/inet.h>
#include <arpa/nameser.h>

static void check_address(ns_msg *answer) {
    ns_rr record;
    /* The library gives up on some names that the server does not mind. */
    if (ns_parserr(answer, ns_s_an, 0, &record) < 0)
        return;
    CHECK(ns_rr_type(record) == ns_t_a && ns_rr_rdlen(record) == 4);
    uint32_t address = (uint32_t)ns_get32(ns_rr_rdata(record));
    char name[NET_NAME_SIZE];
    CHECK(address == INADDR_LOOPBACK || names_find(address, name));
    CHECK(address == INADDR_LOOPBACK || strchr(record.name, '\\') || strcasecmp(name, record.name) == 0);
}

static void run(char *input, size_t length) {
    int pair[2];
    CHECK(socketpair(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK, 0, pair) == 0);
    AUTO_CLOSE int client = pair[0], server = pair[1];
    send(client, input, fuzz_unescape(input, length), 0);
    names_serve(server);
    uint8_t packet[2 * NS_PACKETSZ];
    ssize_t n = recv(client, packet, sizeof(packet), 0);
    if (n < 0)
        return;
    ns_msg answer;
    CHECK(n <= NS_PACKETSZ && ns_initparse(packet, (int)n, &answer) == 0);
    CHECK(memcmp(packet, input, 2) == 0 && ns_msg_getflag(answer, ns_f_qr));
    if (ns_msg_count(answer, ns_s_an))
        check_address(&answer);
}

FUZZ_TARGET(dns_target) = {"dns", run};
