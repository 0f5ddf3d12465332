#include "report/printer.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"
#include "base/unicode.h"

/* One character of the text, as it is shown. */
typedef struct glyph {
    char shown[16];
    size_t bytes; /* of the text */
    size_t width;
} glyph;

static glyph glyph_at(const char *text) {
    uint32_t character = 0;
    glyph result = {.bytes = fd_decode_utf8(text, &character), .width = 1};
    if (result.bytes > 0 && !fd_is_unprintable(character)) {
        memcpy(result.shown, text, result.bytes);
        return result;
    }
    if (result.bytes > 1) {
        snprintf(result.shown, sizeof result.shown, "\\u{%x}", character);
    } else {
        snprintf(result.shown, sizeof result.shown, "\\x%02x", (unsigned char)*text);
        result.bytes = 1;
    }
    result.width = strlen(result.shown);
    return result;
}

static size_t width_between(const char *start, const char *end) {
    size_t width = 0;
    while (start < end) {
        const glyph next = glyph_at(start);
        width += next.width;
        start += next.bytes;
    }
    return width;
}

static void write_word(fd_printer *printer, const char *start, const char *end) {
    const size_t width = width_between(start, end);
    const bool may_break =
        printer->indent > 0 && printer->spaces > 0 && printer->column > printer->indent;
    if (may_break && printer->column + printer->spaces + width > FD_PAGE_WIDTH) {
        fputc('\n', printer->out);
        printer->column = 0;
        printer->spaces = printer->indent;
    }
    fprintf(printer->out, "%*s", (int)printer->spaces, "");
    printer->column += printer->spaces + width;
    printer->spaces = 0;
    while (start < end) {
        const glyph next = glyph_at(start);
        fputs(next.shown, printer->out);
        start += next.bytes;
    }
}

void fd_write(fd_printer *printer, fd_style style, const char *format, ...) {
    static const char *const codes[] = {[FD_BOLD] = "1",      [FD_DIM] = "2",
                                        [FD_RED] = "1;31",    [FD_GREEN] = "1;32",
                                        [FD_YELLOW] = "1;33", [FD_BLUE] = "1;34"};
    char text[4096];
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (length <= 0) {
        return;
    }
    if ((size_t)length >= sizeof text) {
        memcpy(text + sizeof text - sizeof "...", "...", sizeof "...");
    }
    const bool styled = printer->colour && style != FD_PLAIN;
    if (styled) {
        fprintf(printer->out, "\033[%sm", codes[style]);
    }
    for (const char *next = text; *next;) {
        if (*next == ' ') {
            printer->spaces++;
            next++;
        } else {
            const char *end = next + strcspn(next, " ");
            write_word(printer, next, end);
            next = end;
        }
    }
    if (styled) {
        fputs("\033[0m", printer->out);
    }
}

void fd_write_lines(fd_printer *printer, const char *text, size_t indent) {
    while (*text) {
        const size_t length = strcspn(text, "\n");
        fd_write(printer, FD_PLAIN, "%.*s", (int)length, text);
        text += length + strspn(text + length, "\n");
        if (*text) {
            fd_end_line(printer);
            fd_pad(printer, indent);
        }
    }
}

void fd_write_count(fd_printer *printer, fd_style style, uint64_t count, const char *noun) {
    char digits[24];
    char grouped[32] = "";
    const int length = snprintf(digits, sizeof digits, "%" PRIu64, count);
    for (int i = 0, used = 0; i < length; i++) {
        if (i > 0 && (length - i) % 3 == 0) {
            grouped[used++] = ',';
        }
        grouped[used++] = digits[i];
    }
    const char *plural = fd_ends_with(noun, "s") ? "es" : "s";
    fd_write(printer, style, "%s %s%s", grouped, noun, count == 1 ? "" : plural);
}

void fd_write_remainder(fd_printer *printer, size_t count, size_t shown) {
    if (count > shown) {
        fd_write(printer, FD_DIM, "  and %zu more, which --json lists", count - shown);
        fd_end_line(printer);
    }
}

void fd_pad(fd_printer *printer, size_t column) {
    printer->spaces = column > printer->column ? column - printer->column : 1;
}

void fd_end_line(fd_printer *printer) {
    fputc('\n', printer->out);
    *printer = (fd_printer){.out = printer->out, .colour = printer->colour};
}

const char *fd_short_path(const char *path) {
    static const char *const package_folders[] = {"/site-packages/", "/dist-packages/"};
    for (size_t i = 0; i < FD_COUNT(package_folders); i++) {
        const char *found = strstr(path, package_folders[i]);
        if (found) {
            return found + strlen(package_folders[i]);
        }
    }
    char here[PATH_MAX];
    if (getcwd(here, sizeof here) && fd_starts_with(path, here) && path[strlen(here)] == '/') {
        return path + strlen(here) + 1;
    }
    return path;
}

fd_status fd_finish_output(FILE *out, fd_error *error) {
    if (fflush(out) != 0 || ferror(out)) {
        return FD_FAIL(error, FD_IO, "cannot write the output: %s; send it somewhere else",
                       strerror(errno));
    }
    return FD_OK;
}
