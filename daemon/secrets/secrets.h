/* Values that a box can use and never sees. It gets a placeholder; for the secret's hosts alone the daemon
 * ends the box's TLS, swaps the placeholder for the value in request headers, and talks to the verified
 * server. */
#pragma once

#include "daemon/net/net.h"

#include <openssl/ssl.h>

/* store.c */
/* By name: those that were set by command, and a new object of all, in which those hide the config's. */
Json *secrets_stored(Box *box);
Json *secrets_all(Box *box);
/* Checks a secret's hosts, and appends them in their one spelling. */
int secret_check_hosts(Json *hosts, bool being_set, Json *normal, Error **error);
/* Checks the config's secrets, learns their values from the caller, and makes the CA if one is needed. */
int secrets_prepare(Box *box, const Call *call, Error **error);
void secrets_hosts(Box *box, Strv *destinations);
/* Sets each secret's variable to its placeholder. */
void secrets_variables(Box *box, Json *variables);
/* Appends the names of the secrets for a destination. */
void secrets_for(Box *box, const char *host, int port, Strv *names);
bool secrets_cover(Box *box, const char *host, int port);
char *secret_placeholder(const char *name);

/* value.c */
/* Without the byte order mark and the white space that editors and `echo` add. */
char *secret_clean_value(const char *bytes, size_t length, Error **error);
/* May wait. The error never holds any of the value. */
char *secret_value(Box *box, const char *name, Error **error);

/* authority.c */
/* The certificate of the box's CA as PEM, or NULL if it never had a secret. */
const char *secrets_authority(Box *box);
int authority_ensure(Box *box, Error **error);
/* A session that presents a certificate for host to the box, and one that accepts only the real host. */
SSL *authority_serve(Box *box, const char *host, Error **error);
SSL *authority_verify(Box *box, const char *host, Error **error);

/* intercept.c */
/* Serves a connection whose box speaks TLS on fd. */
int secrets_intercept(Flow *flow, int fd, Error **error);
