/* Signals are held, never handled: while there is a job to pass them to, or a folder to remove
 * before we go, they stay pending and are taken up at points of our choosing. */
#ifndef FD_CLI_SIGNALS_H
#define FD_CLI_SIGNALS_H

#include "cli/cli.h"

/* Notes what we inherited, so that a job can inherit the same. */
void fd_prepare_signals(fd_cli *cli);
/* In a child, before it becomes the job. */
void fd_restore_signals(const fd_cli *cli);

/* These nest. The last release lets a pending signal take its usual course. */
void fd_hold_signals(fd_cli *cli);
void fd_release_signals(fd_cli *cli);
/* Takes a held signal that is pending; 0 if there is none. */
int fd_take_signal(const fd_cli *cli);

/* Ends this process so that its parent sees that signal. */
_Noreturn void fd_die_by(int number);

#endif
