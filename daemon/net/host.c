/* The host's own settings: the client's variables, and the certificates that it trusts. */
#include "daemon/net/net.h"

#include "daemon/rpc/environment.h"
#include "proto/file.h"

#define PEM_BEGIN "-----BEGIN CERTIFICATE-----"
#define PEM_END "-----END CERTIFICATE-----"

static const char *const bundle_variables[] = {"SSL_CERT_FILE", "NIX_SSL_CERT_FILE", "CURL_CA_BUNDLE", NULL};

void host_learn(Net *net, const Call *call, const Strv *names) {
    if (!call || !names->count)
        return;
    AUTO_JSON Json *all = call_environment(call);
    for (size_t i = 0; i < names->count; i++)
        json_share(net->host_variables, all, names->items[i]);
}

void host_learn_settings(Net *net, const Call *call) {
    AUTO_STRV Strv names = {0};
    strv_add(&names, "https_proxy", "HTTPS_PROXY", "http_proxy", "HTTP_PROXY", "no_proxy", "NO_PROXY",
             "NODE_EXTRA_CA_CERTS");
    strv_add_array(&names, bundle_variables);
    mirrors_variable_names(&names);
    net->met_client |= call != NULL;
    /* Only `up` forgets: any client may wake a box, and some have hardly any variables. */
    for (size_t i = 0; call && streq(call->method->name, "up") && i < names.count; i++)
        json_object_object_del(net->host_variables, names.items[i]);
    host_learn(net, call, &names);
}

const char *host_variable(const Net *net, const char *name) {
    const char *value = json_str(net->host_variables, name);
    value = value ? value : getenv(name);
    return value && *value ? value : NULL;
}

const char *host_either_case(const Net *net, const char *lower, const char *upper) {
    const char *first = json_str(net->host_variables, lower), *second = json_str(net->host_variables, upper);
    if (!first && !second) {
        first = getenv(lower);
        second = getenv(upper);
    }
    return first && *first ? first : second && *second ? second : NULL;
}

const char *host_system_bundle(void) {
    static const char *const known[] = {"/etc/ssl/certs/ca-certificates.crt",
                                        "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
                                        "/etc/ssl/cert.pem"};
    for (size_t i = 0; i < COUNT(known); i++)
        if (file_exists(known[i]))
            return known[i];
    return NULL;
}

static const char *bundle_path(const Net *net) {
    for (const char *const *name = bundle_variables; *name; name++)
        if (host_variable(net, *name))
            return host_variable(net, *name);
    return host_system_bundle();
}

bool host_has_own_bundle(const Net *net) {
    const char *system = host_system_bundle(), *extra = host_variable(net, "NODE_EXTRA_CA_CERTS");
    return (bundle_path(net) && !streq(bundle_path(net), system)) || (extra && !streq(extra, system));
}

static int add_certificates(const char *path, Buf *pem, Error **error) {
    AUTO_BUF Buf text = {0};
    if (file_read(path, 8 * MIB, &text, error) < 0)
        return error_prefix(error, "cannot use the host's CA bundle");
    for (const char *at = buf_text(&text), *end;
         (at = strstr(at, PEM_BEGIN)) && (end = strstr(at, PEM_END));) {
        for (; at < end; at += strspn(at, "\r\n")) {
            size_t length = strcspn(at, "\r\n");
            buf_add(pem, at, length);
            buf_add(pem, "\n", 1);
            at += length;
        }
        buf_printf(pem, PEM_END "\n");
    }
    return 0;
}

int host_certificates(const Net *net, Buf *pem, Error **error) {
    const char *bundle = bundle_path(net), *extra = host_variable(net, "NODE_EXTRA_CA_CERTS");
    /* Node itself goes on without a file that is missing. */
    if (extra && !streq(extra, bundle))
        add_certificates(extra, pem, NULL);
    return bundle ? add_certificates(bundle, pem, error) : 0;
}
