#include "daemon/base/paths.h"

#include "config.h"
#include "proto/file.h"
#include "proto/socket.h"

#include <openssl/sha.h>
#include <pwd.h>
#include <unistd.h>

Paths paths;

char *sha256_hex(const void *bytes, size_t length) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    return hex_encode(SHA256(bytes, length, digest), sizeof(digest));
}

static char *xdg_folder(const char *variable, const char *fallback) {
    const char *base = getenv(variable);
    return base && *base == '/' ? strf("%s/agentbox", base) : strf("%s/%s/agentbox", paths.home, fallback);
}

/* Relative to the program, so that an installed tree can be moved. */
static int find_own_files(Error **error) {
    AUTO_FREE char *program = realpath("/proc/self/exe", NULL);
    if (!program)
        return error_errno(error, "cannot find agentboxd's own path");
    AUTO_FREE char *folder = path_parent(program);
    AUTO_FREE char *prefix = path_parent(folder);
    AUTO_FREE char *marker = strf("%s/build.ninja", folder);
    bool installed = !file_exists(marker);
    paths.data = strf("%s/%s", installed ? prefix : folder, installed ? DATA_DIR : "data");
    paths.guest =
        installed ? strf("%s/%s/agentbox-guest", prefix, LIBEXEC_DIR) : strf("%s/agentbox-guest", folder);
    return 0;
}

int paths_init(Error **error) {
    const char *home = getenv("HOME");
    const struct passwd *account = home && *home == '/' ? NULL : getpwuid(geteuid());
    paths.home = xstrdup(account ? account->pw_dir : home);
    if (!paths.home)
        return error_set(error, "HOME is not set");
    paths.cache = xdg_folder("XDG_CACHE_HOME", ".cache");
    AUTO_FREE char *state = xdg_folder("XDG_STATE_HOME", ".local/state");
    if (dir_make(state, 0700, error) < 0)
        return -1;
    paths.state = realpath(state, NULL);
    if (!paths.state)
        return error_errno(error, "cannot use the state folder %s", state);

    paths.owner = sha256_hex(paths.state, strlen(paths.state));
    paths.owner[8] = '\0';
    AUTO_FREE char *sockets = socket_user_folder();
    paths.run = strf("%s/%s", sockets, paths.owner);
    if (dir_make_private(sockets, error) < 0 || dir_make_private(paths.run, error) < 0)
        return -1;
    return find_own_files(error);
}
