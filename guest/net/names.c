/* The box's name server. It asks nobody: a name's address is its slot in a hash table, within 198.19.0.0/16.
 * The table is a sparse file in the box's memory, so it outlives the helper and travels with snapshots. */
#include "guest/net/net.h"

#include "guest/guest.h"

#include <arpa/inet.h>
#include <arpa/nameser.h>
#include <ctype.h>
#include <fcntl.h>
#include <unistd.h>

#define FIRST_ADDRESS 0xc6130000U
enum { SLOTS = 1 << 16, PROBES = 8, TTL_SECONDS = 60 };

static int table(void) {
    static int fd = -1;
    if (fd < 0)
        fd = open(GUEST_RUN_DIR "/names", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    return fd;
}

bool names_find(uint32_t address, char name[NET_NAME_SIZE]) {
    uint32_t slot = address - FIRST_ADDRESS;
    if (slot >= SLOTS || pread(table(), name, NET_NAME_SIZE, (off_t)slot * NET_NAME_SIZE) != NET_NAME_SIZE)
        return false;
    name[NET_NAME_SIZE - 1] = '\0';
    return name[0];
}

/* name is padded with NULs. Where all of its slots are taken, it replaces the last one's name. */
static uint32_t address_for(const char name[NET_NAME_SIZE]) {
    char own[NET_NAME_SIZE] = "";
    gethostname(own, sizeof(own));
    if (streq(name, "localhost") || str_ends(name, ".localhost") || strcasecmp(name, own) == 0)
        return INADDR_LOOPBACK;
    uint32_t hash = 2166136261U, slot = 0;
    for (const char *at = name; *at; at++)
        hash = (hash ^ (unsigned char)*at) * 16777619U;
    for (uint32_t i = 0; i < PROBES; i++) {
        /* Some programs balk at addresses that end in 0 or 255. */
        uint32_t index = (hash + i) % (256 * 254);
        slot = index / 254 * 256 + index % 254 + 1;
        char present[NET_NAME_SIZE];
        if (!names_find(FIRST_ADDRESS + slot, present))
            break;
        if (streq(present, name))
            return FIRST_ADDRESS + slot;
    }
    ssize_t written = pwrite(table(), name, NET_NAME_SIZE, (off_t)slot * NET_NAME_SIZE);
    return written == NET_NAME_SIZE ? FIRST_ADDRESS + slot : 0;
}

/* Returns where the question ends, or 0 if the packet has none. */
static size_t read_question(const uint8_t *packet, size_t length, char name[NET_NAME_SIZE]) {
    size_t at = NS_HFIXEDSZ, used = 0;
    while (at < length && packet[at]) {
        size_t label = packet[at++];
        if (label > NS_MAXLABEL || at + label > length || used + label + 2 > NET_NAME_SIZE)
            return 0;
        if (used)
            name[used++] = '.';
        while (label--)
            name[used++] = (char)tolower(packet[at++]);
    }
    return at + 1 + NS_QFIXEDSZ <= length ? at + 1 + NS_QFIXEDSZ : 0;
}

/* Turns a query into its answer, in place, and returns the new length; 0 for no answer. */
static size_t answer(uint8_t packet[NS_PACKETSZ], size_t length) {
    char name[NET_NAME_SIZE] = {0};
    HEADER query;
    memcpy(&query, packet, sizeof(query));
    if (length < NS_HFIXEDSZ || query.qr)
        return 0;
    HEADER reply = {.id = query.id, .qr = 1, .opcode = query.opcode, .aa = 1, .rd = query.rd, .ra = 1};
    size_t end = query.qdcount == htons(1) && !query.opcode ? read_question(packet, length, name) : 0;
    reply.qdcount = htons(end != 0);
    if (!end) {
        reply.rcode = ns_r_formerr;
        end = NS_HFIXEDSZ;
    } else if (!name[0] || str_ends(name, ".arpa") != str_ends(name, ".home.arpa")) {
        reply.rcode = ns_r_nxdomain;
    } else if (packet[end - 4] == 0 && packet[end - 3] == ns_t_a) {
        static const uint8_t record[] = {0xc0, NS_HFIXEDSZ, 0, ns_t_a,      0, ns_c_in,
                                         0,    0,           0, TTL_SECONDS, 0, 4};
        uint32_t address = htonl(address_for(name));
        memcpy(packet + end, record, sizeof(record));
        memcpy(packet + end + sizeof(record), &address, sizeof(address));
        reply.rcode = address ? ns_r_noerror : ns_r_servfail;
        reply.ancount = htons(address != 0);
        end += address ? sizeof(record) + sizeof(address) : 0;
    }
    memcpy(packet, &reply, sizeof(reply));
    return end;
}

void names_serve(int fd) {
    for (;;) {
        uint8_t packet[NS_PACKETSZ] = {0};
        struct sockaddr_in peer;
        socklen_t size = sizeof(peer);
        ssize_t n = recvfrom(fd, packet, sizeof(packet), 0, (struct sockaddr *)&peer, &size);
        if (n < 0)
            return;
        size_t length = answer(packet, (size_t)n);
        if (length)
            sendto(fd, packet, length, 0, (struct sockaddr *)&peer, size);
    }
}
