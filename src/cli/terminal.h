/* Talking to the user on standard error: messages, and a progress line. */
#ifndef FD_CLI_TERMINAL_H
#define FD_CLI_TERMINAL_H

#include "cli/cli.h"

typedef enum fd_tone { FD_NEWS, FD_WARNING, FD_ERROR } fd_tone;

/* Sets up both pens, with colour where it is wanted. */
void fd_open_terminal(fd_cli *cli);

void fd_cli_say(fd_cli *cli, fd_tone tone, const char *format, ...) FD_PRINTF(3);
/* For a message in pieces: write them with `cli->err`, and end the line. */
void fd_begin_message(fd_cli *cli, fd_tone tone);

/* Progress shows only on a terminal, and only once the work has taken a noticeable time. */
void fd_begin_progress(fd_cli *cli, const char *activity);
void fd_draw_progress(fd_cli *cli, uint64_t done, uint64_t total);
void fd_clear_progress(fd_cli *cli);

/* Passes on the status of a write to standard output, unless the reader has left, as head does. */
fd_status fd_check_stdout(fd_status status);

#endif
