#include "cli/cli.h"

#include <poll.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "base/text.h"

static const double seconds_before_progress = 0.5;
static const double seconds_between_redraws = 0.1;

static bool is_capable_terminal(int stream) {
    const char *kind = getenv("TERM");
    return isatty(stream) && !(kind && fd_equal(kind, "dumb"));
}

static bool wants_colour(int stream) {
    const char *no_colour = getenv("NO_COLOR");
    return is_capable_terminal(stream) && !(no_colour && *no_colour);
}

void fd_open_terminal(fd_cli *cli) {
    /* Whole lines, so that ours do not mix with those of other launchers on the same terminal. */
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    cli->out = (fd_printer){.out = stdout, .colour = wants_colour(STDOUT_FILENO)};
    cli->err = (fd_printer){.out = stderr, .colour = wants_colour(STDERR_FILENO)};
}

void fd_begin_message(fd_cli *cli, fd_severity severity) {
    fd_clear_progress(cli);
    fd_write(&cli->err, FD_BOLD, "firstdiff: ");
    if (severity == FD_WARNING) {
        fd_write(&cli->err, FD_YELLOW, "warning: ");
    } else if (severity == FD_ERROR) {
        fd_write(&cli->err, FD_RED, "error: ");
    }
}

void fd_print_message(fd_cli *cli, fd_severity severity, const char *format, ...) {
    char message[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fd_begin_message(cli, severity);
    fd_write_lines(&cli->err, message, 2);
    fd_end_line(&cli->err);
}

static double seconds_now(void) {
    struct timespec now = {0};
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + ((double)now.tv_nsec * 1e-9);
}

void fd_begin_progress(fd_cli *cli, const char *activity) {
    cli->activity = is_capable_terminal(STDERR_FILENO) ? activity : NULL;
    cli->progress_due = seconds_now() + seconds_before_progress;
}

void fd_draw_progress(fd_cli *cli, uint64_t done, uint64_t total) {
    if (!cli->activity || total == 0 || seconds_now() < cli->progress_due) {
        return;
    }
    fprintf(stderr, "\rfirstdiff: %s: %3.0f%%", cli->activity,
            100.0 * (double)done / (double)total);
    fflush(stderr);
    cli->progress_visible = true;
    cli->progress_due = seconds_now() + seconds_between_redraws;
}

void fd_clear_progress(fd_cli *cli) {
    if (cli->progress_visible) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
        cli->progress_visible = false;
    }
}

fd_status fd_check_stdout(fd_status status) {
    struct pollfd out = {.fd = STDOUT_FILENO};
    if (status == FD_IO && poll(&out, 1, 0) > 0 && (out.revents & (POLLERR | POLLHUP))) {
        return FD_OK;
    }
    return status;
}
