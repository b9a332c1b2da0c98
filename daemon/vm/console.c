/* The serial console. The daemon reads it, rather than QEMU writing a file, so that a guest cannot fill the
 * disk. */
#include "daemon/vm/private.h"

#include "daemon/base/io.h"
#include "proto/text.h"

#include <fcntl.h>

enum { KEPT_LINES = 20, MAX_LINE = 1000, BURST = 256 * KIB, BURST_PAUSE_MS = 1000 };

typedef struct Console {
    Box *box;
    int fd;
    TaskGroup reader;
    Buf line, recent;
    bool in_escape, panicked;
} Console;

static const BoxService console_service;

static void end_line(Console *console) {
    if (!console->line.length)
        return;
    progress_log(&console->box->progress, "%s", console->line.data);
    /* The kernel's stack trace would push the cause out. */
    if (!console->panicked)
        buf_printf(&console->recent, "  %s\n", console->line.data);
    console->panicked |= strstr(console->line.data, "Kernel panic") != NULL;
    buf_consume(&console->recent,
                (size_t)(text_tail(console->recent.data, KEPT_LINES) - console->recent.data));
    buf_clear(&console->line);
    task_share();
}

/* Drops systemd's colours. Whatever else is left is escaped before anyone sees it. */
static void take_byte(Console *console, char byte) {
    bool hidden = byte == '\033' || console->in_escape;
    console->in_escape = hidden && byte != '\n' && (byte == '[' || byte < '@');
    if (byte == '\n' || console->line.length >= MAX_LINE)
        end_line(console);
    if (!hidden && byte && byte != '\r' && byte != '\n')
        buf_add(&console->line, &byte, 1);
}

static void reader_task(void *argument) {
    Console *console = argument;
    char chunk[4 * KIB];
    size_t total = 0;
    for (ssize_t n; (n = io_read(console->fd, chunk, sizeof(chunk), -1)) > 0;) {
        for (ssize_t i = 0; i < n; i++)
            take_byte(console, chunk[i]);
        total += (size_t)n;
        if (total > BURST && task_sleep(BURST_PAUSE_MS) == 0)
            total = 0;
    }
    end_line(console);
    fd_close(&console->fd);
}

static void console_stop(Box *box) {
    Console *console = TAKE(*box_slot(box, &console_service));
    if (!console)
        return;
    task_group_cancel(&console->reader);
    task_group_join(&console->reader);
    buf_clear(&console->recent);
    free(console);
}

void console_follow(Box *box, int fd) {
    console_stop(box);
    Console *console = xalloc(sizeof(Console));
    *console = (Console){.box = box, .fd = fd};
    *box_slot(box, &console_service) = console;
    fcntl(fd, F_SETFL, O_NONBLOCK);
    task_spawn(&console->reader, reader_task, console);
}

void console_explain(Box *box, Buf *text) {
    Console *console = *box_slot(box, &console_service);
    if (console && task_group_busy(&console->reader))
        waitq_wait(&console->reader.emptied, 200);
    if (console && console->recent.length)
        buf_printf(text, "the console's last lines (`agentbox logs` has all):\n%.*s",
                   (int)console->recent.length - 1, console->recent.data);
}

BOX_SERVICE(console_service) = {.order = ORDER_SYSTEM, .deactivate = console_stop, .release = console_stop};
