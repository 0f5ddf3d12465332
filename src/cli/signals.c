#include "cli/signals.h"

#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

static bool is_ignored(int number) {
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

void fd_prepare_signals(fd_cli *cli) {
    static const int from_outside[] = {SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM};
    sigprocmask(SIG_BLOCK, NULL, &cli->inherited_mask);
    sigemptyset(&cli->held_signals);
    for (size_t i = 0; i < FD_COUNT(from_outside); i++) {
        /* What nohup or a background shell has turned off stays off. */
        if (!is_ignored(from_outside[i])) {
            sigaddset(&cli->held_signals, from_outside[i]);
        }
    }
    /* A closed pipe must not cost us the cleanup or the exit status. */
    cli->inherited_ignoring_pipe = signal(SIGPIPE, SIG_IGN) == SIG_IGN;
    /* With SIGCHLD ignored, the job's exit status would be thrown away. */
    cli->inherited_ignoring_children = signal(SIGCHLD, SIG_DFL) == SIG_IGN;
}

void fd_restore_signals(const fd_cli *cli) {
    signal(SIGPIPE, cli->inherited_ignoring_pipe ? SIG_IGN : SIG_DFL);
    signal(SIGCHLD, cli->inherited_ignoring_children ? SIG_IGN : SIG_DFL);
    sigprocmask(SIG_SETMASK, &cli->inherited_mask, NULL);
}

void fd_hold_signals(fd_cli *cli) {
    sigset_t blocked = cli->held_signals;
    sigaddset(&blocked, SIGCHLD);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    cli->signal_holds++;
}

void fd_release_signals(fd_cli *cli) {
    if (--cli->signal_holds == 0) {
        sigprocmask(SIG_SETMASK, &cli->inherited_mask, NULL);
    }
}

int fd_take_signal(const fd_cli *cli) {
    const int number = sigtimedwait(&cli->held_signals, NULL, &(struct timespec){0});
    return number > 0 ? number : 0;
}

void fd_die_by(int number) {
    fflush(NULL);
    /* Our core dump would be useless, and could replace the job's. */
    prctl(PR_SET_DUMPABLE, 0);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &only, NULL);
    raise(number);
    /* A container's first process survives that. */
    _exit(128 + number);
}
