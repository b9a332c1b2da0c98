/* A box's certificate authority, and OpenSSL's two contexts for it. The key lies in box_section("secrets"),
 * which a fork inherits and a restored snapshot keeps, so programs that have loaded the certificate go on
 * working. */
#include "daemon/secrets/secrets.h"

#include <openssl/err.h>
#include <openssl/x509v3.h>

enum { DAY = 24 * 60 * 60, AUTHORITY_DAYS = 30 * 365, LEAF_DAYS = 30 };

typedef struct Leaf {
    char *host;
    X509 *certificate;
    time_t made;
} Leaf;

typedef struct Contexts {
    SSL_CTX *server, *client;
    X509 *authority;
    EVP_PKEY *authority_key, *leaf_key;
    Leaf leaves[16];
    unsigned next_leaf;
    TaskLock client_lock;
} Contexts;

static const BoxService authority_service;
static const unsigned char http_1_1[] = "\x08http/1.1";

static Contexts *contexts_of(Box *box) {
    void **slot = box_slot(box, &authority_service);
    return *slot ? *slot : (*slot = xalloc(sizeof(Contexts)));
}

static void authority_release(Box *box) {
    AUTO_FREE Contexts *contexts = TAKE(*box_slot(box, &authority_service));
    if (!contexts)
        return;
    SSL_CTX_free(contexts->server);
    SSL_CTX_free(contexts->client);
    X509_free(contexts->authority);
    EVP_PKEY_free(contexts->authority_key);
    EVP_PKEY_free(contexts->leaf_key);
    for (size_t i = 0; i < COUNT(contexts->leaves); i++) {
        free(contexts->leaves[i].host);
        X509_free(contexts->leaves[i].certificate);
    }
}

/* The host's bundle may have changed. */
static void forget_bundle(Box *box) {
    Contexts *contexts = *box_slot(box, &authority_service);
    if (contexts)
        SSL_CTX_free(TAKE(contexts->client));
}

static int authority_up(Box *box, UNUSED Error **error) {
    forget_bundle(box);
    return 0;
}

BOX_SERVICE(authority_service) = {
    .order = ORDER_NETWORK + 3, .up = authority_up, .reset = forget_bundle, .release = authority_release};

static int openssl_error(Error **error, const char *what) {
    const char *reason = ERR_reason_error_string(ERR_get_error());
    return error_set(error, "cannot %s: %s", what, reason ? reason : "OpenSSL failed");
}

/* Without an issuer it signs itself. extensions is name, value, name, value, ... */
static X509 *issue(const char *title, EVP_PKEY *key, X509 *issuer, EVP_PKEY *signer,
                   const char *const *extensions) {
    X509 *made = X509_new();
    uint64_t serial;
    random_fill(&serial, sizeof(serial));
    bool good = made && key && X509_set_version(made, X509_VERSION_3) &&
                ASN1_INTEGER_set_uint64(X509_get_serialNumber(made), serial >> 1 | 1) &&
                X509_time_adj_ex(X509_getm_notBefore(made), -1, 0, NULL) &&
                X509_time_adj_ex(X509_getm_notAfter(made), issuer ? LEAF_DAYS : AUTHORITY_DAYS, 0, NULL) &&
                X509_NAME_add_entry_by_txt(X509_get_subject_name(made), "CN", MBSTRING_ASC,
                                           (const unsigned char *)title, -1, -1, 0) &&
                X509_set_issuer_name(made, X509_get_subject_name(issuer ? issuer : made)) &&
                X509_set_pubkey(made, key);
    X509V3_CTX context = {0};
    X509V3_set_ctx(&context, issuer ? issuer : made, made, NULL, NULL, 0);
    for (; good && *extensions; extensions += 2) {
        X509_EXTENSION *extension = X509V3_EXT_nconf(NULL, &context, extensions[0], extensions[1]);
        good = extension && X509_add_ext(made, extension, -1);
        X509_EXTENSION_free(extension);
    }
    if (good && X509_sign(made, signer, EVP_sha256()))
        return made;
    X509_free(made);
    return NULL;
}

static void store_pem(Json *object, const char *key, BIO *memory) {
    char *bytes;
    long length = BIO_get_mem_data(memory, &bytes);
    json_set(object, key, json_object_new_string_len(bytes, (int)length));
    BIO_reset(memory);
}

const char *secrets_authority(Box *box) {
    return json_str(box_section(box, "secrets"), "authority.certificate");
}

int authority_ensure(Box *box, Error **error) {
    if (secrets_authority(box))
        return 0;
    AUTO_FREE char *mark = random_hex(6), *title = strf("agentbox %s", mark);
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate =
        issue(title, key, NULL, key,
              (const char *[]){"basicConstraints", "critical,CA:TRUE,pathlen:0", "keyUsage",
                               "critical,keyCertSign,cRLSign", "subjectKeyIdentifier", "hash", NULL});
    AUTO_JSON Json *authority = json_object_new_object();
    BIO *memory = BIO_new(BIO_s_mem());
    if (certificate && PEM_write_bio_PrivateKey(memory, key, NULL, NULL, 0, NULL, NULL)) {
        store_pem(authority, "key", memory);
        if (PEM_write_bio_X509(memory, certificate))
            store_pem(authority, "certificate", memory);
    }
    BIO_free(memory);
    X509_free(certificate);
    EVP_PKEY_free(key);
    if (!json_get(authority, "certificate"))
        return openssl_error(error, "make the box's certificate authority");
    json_set(box_section(box, "secrets"), "authority", TAKE(authority));
    return box_save(box, error);
}

static int choose_protocol(UNUSED SSL *tls, const unsigned char **chosen, unsigned char *length,
                           const unsigned char *offered, unsigned offered_length, UNUSED void *argument) {
    int status = SSL_select_next_proto((unsigned char **)chosen, length, http_1_1, sizeof(http_1_1) - 1,
                                       offered, offered_length);
    return status == OPENSSL_NPN_NEGOTIATED ? SSL_TLSEXT_ERR_OK : SSL_TLSEXT_ERR_ALERT_FATAL;
}

static SSL_CTX *context_new(const SSL_METHOD *method) {
    SSL_CTX *context = SSL_CTX_new(method);
    if (!context)
        return NULL;
    SSL_CTX_set_min_proto_version(context, TLS1_2_VERSION);
    SSL_CTX_set_options(context, SSL_OP_NO_RENEGOTIATION | SSL_OP_NO_TICKET);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_num_tickets(context, 0);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, 64 * KIB);
    return context;
}

static bool load_server(Box *box, Contexts *contexts) {
    if (contexts->server)
        return true;
    Json *stored = json_get(box_section(box, "secrets"), "authority");
    AUTO_FREE char *both = strf("%s%s", json_str(stored, "key") ?: "", json_str(stored, "certificate") ?: "");
    BIO *memory = BIO_new_mem_buf(both, -1);
    bool good = PEM_read_bio_PrivateKey(memory, &contexts->authority_key, NULL, NULL) &&
                PEM_read_bio_X509(memory, &contexts->authority, NULL, NULL) &&
                (contexts->server = context_new(TLS_server_method()));
    BIO_free(memory);
    if (good) {
        contexts->leaf_key = EVP_EC_gen("P-256");
        SSL_CTX_set_alpn_select_cb(contexts->server, choose_protocol, NULL);
    }
    return good;
}

static X509 *leaf_for(Contexts *contexts, const char *host) {
    for (Leaf *leaf = contexts->leaves; leaf < contexts->leaves + COUNT(contexts->leaves); leaf++)
        if (streq(leaf->host, host) && labs(time(NULL) - leaf->made) < DAY)
            return leaf->certificate;
    /* host is in normal form, so it holds nothing that OpenSSL's syntax would act on. */
    AUTO_FREE char *names = strf("%s:%s", address_parse(host, &(Address){0}) ? "IP" : "DNS", host);
    X509 *made = issue("agentbox", contexts->leaf_key, contexts->authority, contexts->authority_key,
                       (const char *[]){"subjectAltName", names, "basicConstraints", "critical,CA:FALSE",
                                        "keyUsage", "critical,digitalSignature", "extendedKeyUsage",
                                        "serverAuth", "authorityKeyIdentifier", "keyid", NULL});
    if (!made)
        return NULL;
    Leaf *leaf = &contexts->leaves[contexts->next_leaf++ % COUNT(contexts->leaves)];
    free(leaf->host);
    X509_free(leaf->certificate);
    *leaf = (Leaf){xstrdup(host), made, time(NULL)};
    return made;
}

SSL *authority_serve(Box *box, const char *host, Error **error) {
    Contexts *contexts = contexts_of(box);
    X509 *leaf = load_server(box, contexts) ? leaf_for(contexts, host) : NULL;
    SSL *tls = leaf ? SSL_new(contexts->server) : NULL;
    if (tls && SSL_use_cert_and_key(tls, leaf, contexts->leaf_key, NULL, 1)) {
        SSL_set_accept_state(tls);
        return tls;
    }
    SSL_free(tls);
    openssl_error(error, "make a certificate for the box");
    return NULL;
}

typedef struct ClientJob {
    Buf pem;
    SSL_CTX *context;
} ClientJob;

/* On a worker: OpenSSL 3 takes a tenth of a second over a system's bundle. */
static int load_client_work(void *argument, Error **error) {
    ClientJob *job = argument;
    if (!(job->context = context_new(TLS_client_method())))
        return openssl_error(error, "set up TLS");
    SSL_CTX_set_verify(job->context, SSL_VERIFY_PEER, NULL);
    SSL_CTX_set_alpn_protos(job->context, http_1_1, sizeof(http_1_1) - 1);
    BIO *memory = BIO_new_mem_buf(buf_text(&job->pem), -1);
    while (memory && BIO_pending(memory) > 0) {
        X509 *certificate = PEM_read_bio_X509(memory, NULL, NULL, NULL);
        if (certificate)
            X509_STORE_add_cert(SSL_CTX_get_cert_store(job->context), certificate);
        X509_free(certificate);
    }
    BIO_free(memory);
    return 0;
}

static int load_client(Box *box, Contexts *contexts, Error **error) {
    if (task_lock(&contexts->client_lock, error) < 0)
        return -1;
    ClientJob job = {0};
    if (!contexts->client && host_certificates(net_of(box), &job.pem, error) == 0 &&
        task_offload(load_client_work, &job, error) == 0)
        contexts->client = job.context;
    buf_clear(&job.pem);
    task_unlock(&contexts->client_lock);
    return contexts->client ? 0 : -1;
}

SSL *authority_verify(Box *box, const char *host, Error **error) {
    Contexts *contexts = contexts_of(box);
    if (load_client(box, contexts, error) < 0)
        return NULL;
    SSL *tls = SSL_new(contexts->client);
    /* SSL_set1_host() takes an address too, which SNI does not. */
    if (tls && SSL_set1_host(tls, host) &&
        (address_parse(host, &(Address){0}) || SSL_set_tlsext_host_name(tls, host))) {
        SSL_set_hostflags(tls, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
        SSL_set_connect_state(tls);
        return tls;
    }
    SSL_free(tls);
    openssl_error(error, "set up TLS");
    return NULL;
}
