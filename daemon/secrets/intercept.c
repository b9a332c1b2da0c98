/* The TLS of a connection to a host that has secrets. A value goes only into a session whose certificate was
 * verified for the very name that the secret lists. We follow no redirect, and the box, which does, has only
 * the placeholder. */
#include "daemon/secrets/secrets.h"

#include "daemon/secrets/rewrite.h"

#include <openssl/err.h>

enum { CHUNK = 64 * KIB, HANDSHAKE_MS = 30000 };

typedef struct Session {
    Flow *flow;
    SSL *box, *server;
    Rewriter rewriter;
} Session;

static void session_clear(Session *session) {
    SSL_free(session->box);
    SSL_free(session->server);
    rewriter_clear(&session->rewriter);
}

/* Whether a call that returned status is to be repeated, having waited for its socket. */
static bool again(SSL *tls, int status, int timeout_ms) {
    int need = SSL_get_error(tls, status);
    if (need != SSL_ERROR_WANT_READ && need != SSL_ERROR_WANT_WRITE)
        return false;
    bool ready =
        task_wait_fd(SSL_get_fd(tls), need == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT, timeout_ms) == 0;
    /* All tasks share one thread's queue of errors. */
    ERR_clear_error();
    return ready;
}

static int shake_hands(SSL *tls, int fd, const char *peer, Error **error) {
    int64_t deadline = deadline_in(HANDSHAKE_MS);
    int status = SSL_set_fd(tls, fd);
    ERR_clear_error();
    while (status && (status = SSL_do_handshake(tls)) <= 0 && again(tls, status, time_left(deadline)))
        status = 1;
    if (status == 1)
        return 0;
    if (task_cancelled())
        return error_kind(error, "cancelled", "cancelled");
    if (SSL_get_verify_result(tls) != X509_V_OK)
        return error_set(error, "the server's certificate is not valid (%s)",
                         X509_verify_cert_error_string(SSL_get_verify_result(tls)));
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());
    return error_set(error, "the TLS handshake with %s failed (%s)", peer, reason ? reason : "no answer");
}

/* Waits for some bytes, then takes all that have come. Returns 0 at the end. */
static size_t receive(SSL *tls, char *bytes) {
    int n;
    ERR_clear_error();
    while ((n = SSL_read(tls, bytes, CHUNK)) <= 0)
        if (!again(tls, n, -1))
            return 0;
    size_t total = (size_t)n;
    while (total < CHUNK && SSL_has_pending(tls) &&
           (n = SSL_read(tls, bytes + total, (int)(CHUNK - total))) > 0)
        total += (size_t)n;
    return total;
}

static bool send_all(SSL *tls, Buf *out) {
    ERR_clear_error();
    for (int n; out->length && (n = SSL_write(tls, out->data, (int)out->length)) <= 0;)
        if (!again(tls, n, -1))
            return false;
    buf_consume(out, out->length);
    return true;
}

/* Returns 1 if the receiver stopped first. */
static int pump(SSL *from, HttpFilter *filter, SSL *to, Error **error) {
    AUTO_FREE char *bytes = xrealloc(NULL, CHUNK);
    for (size_t n, rounds = 1; (n = receive(from, bytes)); rounds++) {
        if (http_filter_feed(filter, bytes, n, error) < 0)
            return -1;
        /* A stream that never pauses must not keep the loop to itself. */
        if (!send_all(to, &filter->out) || (rounds % 8 == 0 && task_wait_fd(SSL_get_fd(to), POLLOUT, -1) < 0))
            return 1;
    }
    /* This ends a body that has no stated length. A message that was cut short stays so, for its reader to
     * see. */
    http_filter_feed(filter, "", 0, NULL);
    send_all(to, &filter->out);
    if (SSL_get_shutdown(from) & SSL_RECEIVED_SHUTDOWN)
        for (int n; (n = SSL_shutdown(to)) < 0 && again(to, n, HANDSHAKE_MS);)
            ;
    shutdown(SSL_get_fd(to), SHUT_WR);
    return 0;
}

static void respond_task(void *argument) {
    Session *session = argument;
    AUTO_ERROR Error *error = NULL;
    if (pump(session->server, &session->rewriter.responses, session->box, &error) < 0)
        flow_cut(session->flow, &error);
}

int secrets_intercept(Flow *flow, int fd, Error **error) {
    __attribute__((cleanup(session_clear))) Session session = {.flow = flow};
    Box *box = flow->net->box;
    if (!(session.box = authority_serve(box, flow->host, error)) ||
        !(session.server = authority_verify(box, flow->host, error)) ||
        shake_hands(session.server, flow->upstream, "the server", error) < 0 ||
        shake_hands(session.box, fd, "the program in the box", error) < 0)
        return -1;
    const char *greeted = SSL_get_servername(session.box, TLSEXT_NAMETYPE_host_name);
    AUTO_FREE char *name = greeted ? host_normal(greeted) : NULL;
    if (greeted && !streq(name, flow->host))
        return error_kind(error, "refused", "its TLS greeting names another host (%s)", name ? name : "?");

    rewriter_start(&session.rewriter, flow);
    TaskGroup responder = {0};
    task_spawn(&responder, respond_task, &session);
    int status = pump(session.box, &session.rewriter.requests, session.server, error);
    /* Unblocks a box that is still sending to a server that has stopped reading. */
    shutdown(fd, SHUT_RD);
    while (status >= 0 && task_group_busy(&responder) && waitq_wait(&responder.emptied, -1) == 0)
        ;
    task_group_cancel(&responder);
    task_group_join(&responder);
    return SMALLER(status, 0);
}
