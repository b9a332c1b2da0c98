#include "client/display.h"

#include "proto/text.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { SPIN_MS = 100 };

/* The line at the bottom of a terminal. */
static struct {
    char *step, *detail;
    int64_t since;
} live;

static bool holding;
static Strv held;

static bool fancy(void) {
    return isatty(STDERR_FILENO) && !streq(getenv("TERM"), "dumb");
}

static const char *colour(const char *code) {
    return fancy() && !getenv("NO_COLOR") ? code : "";
}

static void erase(void) {
    if (live.step)
        fputs("\r\033[K", stderr);
}

static size_t width_of(const char *text) {
    size_t width = 0;
    for (; *text; text++)
        width += (*text & 0xc0) != 0x80;
    return width;
}

int display_tick(void) {
    if (!live.step)
        return -1;
    struct winsize size = {0};
    ioctl(STDERR_FILENO, TIOCGWINSZ, &size);
    int64_t elapsed = now_ms() - live.since;
    AUTO_FREE char *line = strf("%c %s (%d s)  %s", "|/-\\"[elapsed / SPIN_MS % 4], live.step,
                                (int)(elapsed / 1000), live.detail ? live.detail : "");
    /* Cut by bytes, which errs on the short side, so that the line never wraps. */
    size_t length = SMALLER(strlen(line), (size_t)(size.ws_col ? size.ws_col : 80) - 1);
    while (length && (line[length] & 0xc0) == 0x80)
        length--;
    fprintf(stderr, "\r%.*s\033[K", (int)length, line);
    return SPIN_MS;
}

void display_settle(void) {
    erase();
    if (live.step)
        fprintf(stderr, "%s%s (%.1f s)%s\n", colour("\033[2m"), live.step,
                (double)(now_ms() - live.since) / 1000, colour("\033[0m"));
    free(TAKE(live.step));
    free(TAKE(live.detail));
}

static void say(const char *code, const char *text) {
    AUTO_FREE char *safe = text_safe_lines(text);
    erase();
    fprintf(stderr, "%sagentbox:%s %s\n", colour(code), colour("\033[0m"), safe);
}

void display_progress(const char *kind, const char *text) {
    AUTO_FREE char *safe = text_safe(text);
    if (holding) {
        if (streq(kind, "notice"))
            strv_add(&held, text);
    } else if (streq(kind, "notice")) {
        say("\033[33m", text);
    } else if (!fancy()) {
        /* Whoever reads a pipe is spared the details; `agentbox logs` has them. */
        if (streq(kind, "step"))
            say("", text);
    } else if (streq(kind, "step")) {
        display_settle();
        live.step = TAKE(safe);
        live.since = now_ms();
    } else {
        free(live.detail);
        live.detail = TAKE(safe);
    }
}

void display_hold(bool hold) {
    display_settle();
    holding = hold;
    for (size_t i = 0; i < held.count; i++)
        display_progress("notice", held.items[i]);
    strv_clear(&held);
}

void display_notice(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    AUTO_FREE char *text = vstrf(format, arguments);
    va_end(arguments);
    say("\033[33m", text);
}

void display_error(const char *message) {
    display_settle();
    say("\033[31m", message);
}

void display_table(const Strv *cells, size_t columns) {
    AUTO_STRV Strv safe = {0};
    AUTO_FREE size_t *widths = xalloc(columns * sizeof(size_t));
    for (size_t i = 0; i < cells->count; i++) {
        strv_take(&safe, text_safe(cells->items[i]));
        widths[i % columns] = LARGER(widths[i % columns], width_of(safe.items[i]));
    }
    for (size_t i = 0; i < safe.count; i++) {
        bool last = i % columns == columns - 1;
        printf("%s%*s%s", safe.items[i], last ? 0 : (int)(widths[i % columns] - width_of(safe.items[i]) + 2),
               "", last ? "\n" : "");
    }
}
