#include "daemon/build/nix.h"

#include "daemon/base/paths.h"
#include "daemon/base/process.h"
#include "daemon/build/build.h"
#include "daemon/build/log.h"
#include "proto/file.h"
#include "proto/socket.h"

#include <ctype.h>
#include <sys/utsname.h>
#include <unistd.h>

#define FEATURES "--extra-experimental-features", "nix-command flakes"

enum { MAX_LINKS = 16, PROBE_MS = 8000, VERSION_MS = 30000 };

static char *private_root(void) {
    return strf("%s/nix", paths.state);
}

void nix_init(Nix *nix, const Progress *progress) {
    AUTO_CLOSE int service = -1;
    bool shared = access("/nix/var/nix/db", W_OK) == 0 ||
                  (service = socket_connect("/nix/var/nix/daemon-socket/socket", NULL)) >= 0;
    *nix = (Nix){.root = shared ? xstrdup("") : private_root(), .progress = progress};
}

void nix_clear(Nix *nix) {
    free(TAKE(nix->root));
}

static char *store_url(const char *root) {
    AUTO_BUF Buf url = {0};
    buf_printf(&url, "local?root=");
    for (const unsigned char *c = (const unsigned char *)root; *c; c++)
        buf_printf(&url, isalnum(*c) || strchr("/._-", *c) ? "%c" : "%%%02X", *c);
    return xstrdup(url.data);
}

int nix_run(const Nix *nix, const char *const *arguments, Buf *output, Error **error) {
    AUTO_STRV Strv argv = {0};
    /* A flake's own nixConfig could turn off Nix's sandbox or add a cache, beyond what its options show. */
    strv_add(&argv, "nix", FEATURES, "--log-format", "internal-json", "--option", "accept-flake-config",
             "false", "--option", "eval-cache", "false");
    if (*nix->root) {
        AUTO_FREE char *url = store_url(nix->root);
        strv_add(&argv, "--store", url, "--option", "build-users-group", "");
    }
    strv_add_array(&argv, arguments);

    AUTO_NIX_LOG NixLog log = {.progress = nix->progress, .builds = json_object_new_object()};
    AUTO_BUF Buf ignored = {0};
    const Command command = {.argv = (const char *const *)argv.items,
                             .output = output ? output : &ignored,
                             .on_line = nix_log_line,
                             .context = &log};
    int status = command_run(&command, error);
    return status > 0 ? nix_log_failure(&log, status, error) : status;
}

char *nix_real_path(const Nix *nix, const char *path, Error **error) {
    AUTO_FREE char *real = strf("%s%s", nix->root, path);
    for (int hops = 0; hops < MAX_LINKS; hops++) {
        AUTO_FREE char *target = link_read(real);
        if (!target)
            break;
        AUTO_FREE char *link = TAKE(real);
        AUTO_FREE char *base = *target == '/' ? xstrdup(nix->root) : path_parent(link);
        real = strf("%s%s%s", base, *target == '/' ? "" : "/", target);
    }
    if (file_exists(real))
        return TAKE(real);
    error_errno(error, "the build lacks %s", path);
    return NULL;
}

char *nix_system(void) {
    struct utsname host;
    uname(&host);
    return strf("%s-linux", host.machine);
}

bool nix_is_at_least(const char *banner, const char *version) {
    /* "nix (Nix) 2.26.3", or with another maker's name and version in the brackets. */
    const char *space = strrchr(banner, ' ');
    return space && strverscmp(space + 1, version) >= 0;
}

static int check_version(Error **error) {
    AUTO_BUF Buf printed = {0};
    const Command command = {.argv = ARGV("nix", "--version"), .output = &printed, .timeout_ms = VERSION_MS};
    if (command_check(&command, error) < 0)
        return -1;
    AUTO_FREE char *banner = xstrndup(buf_text(&printed), strcspn(buf_text(&printed), "\n"));
    if (nix_is_at_least(banner, NIX_FOR_NIXOS))
        return 0;
    return error_set(error, "nixpkgs needs Nix " NIX_FOR_NIXOS " or newer, and this is %s", banner);
}

int nix_check_nixos(Error **error) {
    AUTO_BUF Buf printed = {0};
    const Command show = {.argv = ARGV("nix", FEATURES, "show-config", "--json"), .output = &printed};
    if (check_version(error) < 0 || command_check(&show, error) < 0)
        return -1;
    AUTO_JSON Json *settings = json_parse(printed.data, printed.length, NULL);
    AUTO_STRV Strv caches = {0};
    json_strv(settings, "substituters.value", &caches);
    for (size_t i = 0; i < caches.count; i++) {
        const Command ping = {.argv = ARGV("nix", FEATURES, "store", "ping", "--store", caches.items[i],
                                           "--option", "download-attempts", "1"),
                              .timeout_ms = PROBE_MS};
        if (command_run(&ping, NULL) == 0)
            return 0;
    }
    return error_set(error,
                     "none of Nix's binary caches answers, so NixOS would have to be compiled from source");
}

int config_collect_garbage(const Progress *progress, Error **error) {
    AUTO_NIX Nix nix = {.root = private_root(), .progress = progress};
    return file_exists(nix.root) ? nix_run(&nix, ARGV("store", "gc"), NULL, error) : 0;
}
