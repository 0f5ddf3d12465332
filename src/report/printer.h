/* The one way that text reaches a terminal. Whatever a terminal would obey or hide is written as a
 * visible escape, so names from a trace need no care. It allocates nothing, and so can report that
 * memory has run out. */
#ifndef FD_REPORT_PRINTER_H
#define FD_REPORT_PRINTER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include "base/error.h"

enum { FD_PAGE_WIDTH = 100 };

typedef enum fd_style { FD_PLAIN, FD_BOLD, FD_DIM, FD_RED, FD_GREEN, FD_YELLOW, FD_BLUE } fd_style;

typedef struct fd_printer {
    FILE *out;
    bool colour;
    size_t column;
    size_t indent; /* if not 0, lines are broken between words and go on at this column */
    size_t spaces; /* held back until a word follows, so that no line ends in them */
} fd_printer;

/* A piece of more than 4 kB is cut. A newline is escaped too: use fd_end_line. */
void fd_write(fd_printer *printer, fd_style style, const char *format, ...) FD_PRINTF(3);
/* For a message that may quote several lines: the later ones are indented. */
void fd_write_lines(fd_printer *printer, const char *text, size_t indent);
/* "1 step", "5,318 ops". The plural adds "s", or "es" after an "s". */
void fd_write_count(fd_printer *printer, fd_style style, uint64_t count, const char *noun);
/* The line that ends a list of which only `shown` entries were written. */
void fd_write_remainder(fd_printer *printer, size_t count, size_t shown);
/* Moves on to `column`, or by one space if it has been reached. */
void fd_pad(fd_printer *printer, size_t column);
void fd_end_line(fd_printer *printer);

/* Drops the folders above an installed package, or else the working directory. */
const char *fd_short_path(const char *path);
/* Flushes, and fails if anything written to `out` was lost. */
fd_status fd_finish_output(FILE *out, fd_error *error);

#endif
