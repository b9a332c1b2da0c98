#include "daemon/build/log.h"

#include "proto/text.h"

/* The numbers of Nix's internal-json log. */
enum { LEVEL_ERROR = 0, LEVEL_WARNING = 1, LEVEL_INFO = 3 };
enum { ACTIVITY_DOWNLOAD = 101, ACTIVITY_BUILD = 105, RESULT_BUILD_LOG = 101 };

enum { ERRORS_KEPT = 64 * KIB, LOG_LINES_KEPT = 25 };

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

static void log_message(NixLog *log, int64_t level, const char *text) {
    /* These speak of our own command line and copy of the lock. */
    if (level != LEVEL_ERROR && (strstr(text, " lock file ") || strstr(text, "--override-input")))
        return;
    /* These come again and again, and an error follows if they matter. */
    bool routine = strstr(text, "; retrying in ") || strstr(text, "don't have Internet access");
    if ((level == LEVEL_WARNING && !routine) || str_after(text, "trace: ")) {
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

static void add_failed_tails(NixLog *log) {
    json_object_object_foreach (log->builds, id, build) {
        (void)id;
        const char *derivation = json_str(build, "derivation"), *tail = json_str(build, "tail");
        if (derivation && tail && strstr(buf_text(&log->errors), derivation))
            buf_printf(&log->errors, "\nThe log of %s ends:\n%.*s", derivation, (int)strlen(tail) - 1, tail);
    }
}

void nix_log_line(void *context, const char *line) {
    NixLog *log = context;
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

int nix_log_failure(NixLog *log, int status, Error **error) {
    add_failed_tails(log);
    return log->errors.length ? error_set(error, "%s", log->errors.data)
                              : error_set(error, "nix ended with status %d", status);
}

void nix_log_clear(NixLog *log) {
    buf_clear(&log->errors);
    json_clear(&log->builds);
}
