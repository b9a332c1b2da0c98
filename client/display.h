/* What the client shows people: progress on stderr, tables on stdout. No text passes unescaped. */
#pragma once

#include "proto/util.h"

/* kind is "step", "log" or "notice". */
void display_progress(const char *kind, const char *text);
/* Turns the spinner. Returns the milliseconds until it wants to be called again, or -1. */
int display_tick(void);
/* Removes the spinner's line. */
void display_settle(void);
/* While a command has the terminal, notices wait; they are shown when holding ends. */
void display_hold(bool hold);
void display_notice(const char *format, ...) PRINTF(1, 2);
void display_error(const char *message);

/* Prints cells, `columns` to a row, in aligned columns. */
void display_table(const Strv *cells, size_t columns);
