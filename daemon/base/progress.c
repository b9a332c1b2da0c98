#include "daemon/base/progress.h"

#include "proto/text.h"

#include <stdio.h>
#include <systemd/sd-journal.h>
#include <time.h>

#define FORMAT_INTO(text)                                                                                    \
    va_list arguments;                                                                                       \
    va_start(arguments, format);                                                                             \
    AUTO_FREE char *text = vstrf(format, arguments);                                                         \
    va_end(arguments)

static void emit(const Progress *progress, const char *kind, const char *text) {
    if (progress && progress->emit)
        progress->emit(progress->context, kind, text);
}

void progress_step(const Progress *progress, const char *format, ...) {
    FORMAT_INTO(text);
    emit(progress, "step", text);
}

void progress_log(const Progress *progress, const char *format, ...) {
    FORMAT_INTO(text);
    emit(progress, "log", text);
}

void progress_notice(const Progress *progress, const char *format, ...) {
    FORMAT_INTO(text);
    emit(progress, "notice", text);
}

void daemon_log(int priority, const char *box, const char *format, ...) {
    FORMAT_INTO(text);
    AUTO_FREE char *safe = text_safe_lines(text);
    if (getenv("JOURNAL_STREAM")) {
        sd_journal_send("MESSAGE=%s", safe, "PRIORITY=%d", priority, "AGENTBOX_BOX=%s", box ? box : "",
                        "SYSLOG_IDENTIFIER=agentboxd", NULL);
        return;
    }
    char stamp[sizeof("2000-01-01T00:00:00Z")];
    struct tm now;
    strftime(stamp, sizeof(stamp), "%FT%TZ", gmtime_r(&(time_t){time(NULL)}, &now));
    fprintf(stderr, "%s %s %s%s%s\n", stamp,
            priority <= LOG_ERR       ? "error"
            : priority == LOG_WARNING ? "warning"
                                      : "info",
            box ? box : "", box ? ": " : "", safe);
}
