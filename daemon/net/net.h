/* A box's network. The helper opens a channel for each connection, and says whom it is for. That word is
 * never trusted further than this: the daemon judges the name, looks it up itself, judges each address, and
 * connects to one that passed. A box that lies about the name only reaches the host that it named. */
#pragma once

#include "daemon/box/exec.h"
#include "daemon/net/policy.h"

/* A connection that went wrong, kept for the command during which it did. */
typedef struct Mishap {
    char *host, *reason;
    int port;
    const char *kind; /* a kind of policy.h, or "failed" */
    int64_t when_ms;
} Mishap;

typedef struct Net {
    Box *box;
    Policy *policy;
    bool policy_lacks_tools; /* a preset has yet to ask its tool */
    TaskLock policy_lock, guest_lock;
    Json *host_variables; /* the few that matter, from the latest client that had them */
    bool met_client;
    Json *box_variables; /* for every command */
    char *guest_stamp;   /* of the files that the box has from us */
    List flows;
    unsigned flow_count, lookups;
    WaitQueue lookup_ended;
    int64_t rate_since;
    unsigned rate_count;
    Mishap mishaps[32];
} Net;

/* One connection from the box. */
typedef struct Flow {
    Net *net;
    List node;
    Remote *remote;
    char *host;
    int port;
    int64_t started_ms;
    Address address; /* once connected, unless a proxy chose it */
    bool direct;
    int upstream;
    bool to_http_proxy; /* upstream takes requests with absolute URLs */
    char *proxy_login;  /* the value for Proxy-Authorization, or NULL */
    TaskGroup tasks;
    Error *error;
} Flow;

/* service.c */
Net *net_of(Box *box);
/* Brings a box, running or not, up to date with a changed set of secrets. */
int net_refresh(Box *box, Error **error);

/* load.c */
const char *net_mode_name(const Box *box);
/* Builds the policy anew from config, rules and secrets, and cuts the connections that it no longer allows.
 */
int net_load_policy(Net *net, Error **error);
/* Makes sure of a policy in which no preset lacks its tool's answer. */
int net_complete_policy(Net *net, Error **error);

/* methods.c */
/* Fails for a destination that no entry of the allow list can open. */
int net_check_allowable(const char *entry, Json *host_ports, Error **error);

/* host.c */
/* Remembers these variables of the call's client, where it has them. call may be NULL. */
void host_learn(Net *net, const Call *call, const Strv *names);
/* The same for the variables that proxies, certificates and mirrors are set by. */
void host_learn_settings(Net *net, const Call *call);
/* The client's value, else the daemon's. NULL if unset or empty. */
const char *host_variable(const Net *net, const char *name);
/* The same for a variable with two spellings. A client that has either overrides both of the daemon's. */
const char *host_either_case(const Net *net, const char *lower, const char *upper);
/* Whether the user has named a CA bundle in place of the system's. */
bool host_has_own_bundle(const Net *net);
const char *host_system_bundle(void);
/* Appends the certificates that the host trusts, as PEM, and nothing else that their files hold. */
int host_certificates(const Net *net, Buf *pem, Error **error);

/* presets.c */
/* Whether it is a plain word, which names a preset and never a host. */
bool preset_like(const char *text);
/* Appends a preset's destinations. Without ask_tools nothing is run, and *lacking may be set instead. */
int preset_expand(Net *net, const char *name, bool ask_tools, Strv *destinations, bool *lacking,
                  Error **error);
/* Only for a box's first boot, when it still holds nothing but its image. */
void presets_ask_new_box(Net *net);

/* mirrors.c */
/* Appends pairs of a key and a URL without credentials, from the host's own settings for a preset's tool.
 * The strongest setting comes first. */
void mirrors_find(const Net *net, const char *preset, Strv *pairs);
void mirrors_variable_names(Strv *names);

/* furnish.c */
/* Gives the box its certificates, mirrors and variables, unless it has them. */
int net_furnish(Net *net, Error **error);
char *net_stamp_path(const Box *box);
/* Adds those of the planned variables that the config does not set, and the secrets' placeholders. */
void net_variables(Box *box, Json *planned, Json *variables);

/* upstream.c */
/* Connects flow->upstream to a destination that passed policy_check(). */
int upstream_open(Flow *flow, Error **error);

/* resolve.c */
enum { MAX_ADDRESSES = 16 };
/* Returns how many addresses a name has, at least one, or -1. */
int resolve(Net *net, const char *host, Address addresses[MAX_ADDRESSES], Error **error);

/* flow.c */
void flow_serve(Box *box, Remote *remote, Json *request);
/* Resets the connection, and takes over the cause. */
void flow_cut(Flow *flow, Error **cause);

/* inspect.c */
/* Copies what the box sends from `fd` to upstream, as long as it names no other host. */
int inspect_relay(Flow *flow, int fd, Error **error);

/* log.c */
void log_flow(const Flow *flow);

/* mishap.c */
/* The kind of a Mishap with this cause. */
const char *mishap_kind(const Error *cause);
/* Takes over the cause, if it is the connection's first and no cancellation. */
void mishap_note(Flow *flow, Error **cause);
/* Tells the caller of a command what went wrong on the network meanwhile. */
void mishaps_explain(Box *box, Exec *exec);
