#include "daemon/build/nix.h"

#include "daemon/base/paths.h"
#include "daemon/base/process.h"
#include "daemon/build/build.h"
#include "proto/file.h"
#include "proto/socket.h"
#include "proto/text.h"

#include <ctype.h>
#include <limits.h>
#include <sys/utsname.h>
#include <unistd.h>

#define FEATURES "--extra-experimental-features", "nix-command flakes"

/* The numbers of Nix's internal-json log. */
enum { LEVEL_ERROR = 0, LEVEL_WARNING = 1, LEVEL_INFO = 3 };
enum { ACTIVITY_DOWNLOAD = 101, ACTIVITY_BUILD = 105, RESULT_BUILD_LOG = 101 };

enum { ERRORS_KEPT = 64 * KIB, LOG_LINES_KEPT = 25, MAX_LINKS = 16, PROBE_MS = 8000 };

typedef struct Log {
    const Progress *progress;
    Buf errors;
    Json *builds; /* by activity id: {"derivation", "tail"} */
} Log;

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

static char *without_colours(const char *text) {
    char *plain = xstrdup(text ? text : ""), *to = plain;
    for (const char *from = plain; *from;) {
        if (from[0] == '\033' && from[1] == '[') {
            from += 2 + strspn(from + 2, "0123456789;");
            from += *from != '\0';
        } else {
            *to++ = *from++;
        }
    }
    *to = '\0';
    return plain;
}

static void log_message(Log *log, int64_t level, const char *text) {
    /* These speak of our own command line and copy of the lock. */
    if (level != LEVEL_ERROR && (strstr(text, " lock file ") || strstr(text, "--override-input")))
        return;
    if ((level == LEVEL_WARNING && !strstr(text, "; retrying in ")) || str_after(text, "trace: ")) {
        progress_notice(log->progress, "Nix: %s", text);
    } else if (level != LEVEL_ERROR) {
        progress_log(log->progress, "%s", text);
    } else if (!str_after(text, "(use '--show-trace'")) {
        buf_printf(&log->errors, "%s%s", log->errors.length ? "\n" : "", text);
        buf_consume(&log->errors, log->errors.length - SMALLER(log->errors.length, ERRORS_KEPT));
    }
}

/* With this log format, Nix leaves a builder's last lines out of its error. */
static void keep_tail(Json *build, const char *line) {
    const char *earlier = json_str(build, "tail");
    AUTO_FREE char *longer = strf("%s  > %.1000s\n", earlier ? earlier : "", line);
    json_set_str(build, "tail", text_tail(longer, LOG_LINES_KEPT));
}

static void add_failed_tails(Log *log) {
    json_object_object_foreach (log->builds, id, build) {
        (void)id;
        const char *derivation = json_str(build, "derivation"), *tail = json_str(build, "tail");
        if (derivation && tail && strstr(buf_text(&log->errors), derivation))
            buf_printf(&log->errors, "\nThe log of %s ends:\n%.*s", derivation, (int)strlen(tail) - 1, tail);
    }
}

static void log_line(void *context, const char *line) {
    Log *log = context;
    const char *encoded = str_after(line, "@nix ");
    AUTO_JSON Json *event = encoded ? json_parse(encoded, strlen(encoded), NULL) : NULL;
    const char *action = json_str(event, "action"), *id = json_text(json_get(event, "id"));
    int64_t level = json_int(event, "level", LEVEL_ERROR), type = json_int(event, "type", 0);
    Json *fields = json_get(event, "fields");
    const char *field = json_count(fields) ? json_str(json_object_array_get_idx(fields, 0), NULL) : NULL;
    if (!event || streq(action, "msg")) {
        AUTO_FREE char *message = without_colours(event ? json_str(event, "msg") : line);
        log_message(log, level, message);
    } else if (streq(action, "start")) {
        AUTO_FREE char *text = without_colours(json_str(event, "text"));
        if (*text && (level <= LEVEL_INFO || type == ACTIVITY_DOWNLOAD))
            progress_log(log->progress, "%s", text);
        if (type == ACTIVITY_BUILD)
            json_set_str(json_ensure_object(log->builds, id), "derivation", field);
    } else if (streq(action, "result") && type == RESULT_BUILD_LOG) {
        AUTO_FREE char *text = without_colours(field);
        progress_log(log->progress, "%s", text);
        keep_tail(json_ensure_object(log->builds, id), text);
    }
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

    AUTO_JSON Json *builds = json_object_new_object();
    Log log = {.progress = nix->progress, .builds = builds};
    AUTO_BUF Buf ignored = {0};
    const Command command = {.argv = (const char *const *)argv.items,
                             .output = output ? output : &ignored,
                             .on_line = log_line,
                             .context = &log};
    int status = command_run(&command, error);
    add_failed_tails(&log);
    if (status > 0 && log.errors.length)
        error_set(error, "%s", log.errors.data);
    else if (status > 0)
        error_set(error, "nix ended with status %d", status);
    buf_clear(&log.errors);
    return status == 0 ? 0 : -1;
}

char *nix_real_path(const Nix *nix, const char *path, Error **error) {
    AUTO_FREE char *real = strf("%s%s", nix->root, path);
    AUTO_FREE char *target = xalloc(PATH_MAX + 1);
    for (int hops = 0; hops < MAX_LINKS; hops++) {
        ssize_t length = readlink(real, target, PATH_MAX);
        if (length < 0)
            break;
        AUTO_FREE char *link = TAKE(real);
        AUTO_FREE char *base = *target == '/' ? xstrdup(nix->root) : path_parent(link);
        real = strf("%s%s%.*s", base, *target == '/' ? "" : "/", (int)length, target);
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

static int check_version(Error **error) {
    AUTO_BUF Buf printed = {0};
    if (command_check(&(Command){.argv = ARGV("nix", "--version"), .output = &printed}, error) < 0)
        return -1;
    /* "nix (Nix) 2.26.3", or with another maker's name and version in the brackets. */
    const char *version = strrchr(buf_text(&printed), ' ');
    if (version && strverscmp(version + 1, "2.18") >= 0)
        return 0;
    return error_set(error, "nixpkgs needs Nix 2.18 or newer, and this is%.*s",
                     version ? (int)strcspn(version, "\n") : 0, version ? version : "");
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
