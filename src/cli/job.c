/* The job stays in our process group, so the terminal and job control treat it as they would
 * without us. A signal sent to the group, as Ctrl-C is, therefore reaches it directly, and only one
 * sent to us alone must be passed on. Nothing in a signal says which kind it is. So a probe, an
 * idle child in the same group, is asked whether it got the signal too. */
#include "cli/job.h"
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "base/assert.h"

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

/* In a child, before it becomes the job. */
static void restore_signals(const fd_cli *cli) {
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
    FD_ASSERT(cli->signal_holds > 0);
    if (--cli->signal_holds == 0) {
        sigprocmask(SIG_SETMASK, &cli->inherited_mask, NULL);
    }
}

int fd_take_signal(const fd_cli *cli) {
    const int number = sigtimedwait(&cli->held_signals, NULL, &(struct timespec){0});
    return number > 0 ? number : 0;
}

void fd_exit_by_signal(int number) {
    fflush(NULL);
    /* Our core dump would be useless, and could replace the job's. */
    prctl(PR_SET_DUMPABLE, 0);
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    sigprocmask(SIG_UNBLOCK, &only, NULL);
    raise(number);
    /* A container's first process is not killed by its own signal. */
    _exit(128 + number);
}

enum { NOT_RUNNABLE = 126, NOT_FOUND = 127 };

typedef struct signal_probe {
    pid_t pid; /* -1 if it could not be started: then every signal is passed on */
    int line;
} signal_probe;

/* `pkill firstdiff` must not find the probe, or its signal would pass for the group's. */
static void drop_our_name(const fd_cli *cli) {
    prctl(PR_SET_NAME, "signal-witness");
    memset(program_invocation_name, 0, strlen(program_invocation_name));
    for (char **word = cli->argv; *word; word++) {
        memset(*word, 0, strlen(*word));
    }
}

/* Answers each signal's number with its sender, or -1 if it is not pending. */
static _Noreturn void answer_queries(int line) {
    int number = 0;
    while (read(line, &number, sizeof number) == sizeof number) {
        sigset_t only;
        sigemptyset(&only);
        sigaddset(&only, number);
        siginfo_t info;
        const pid_t sender =
            sigtimedwait(&only, &info, &(struct timespec){0}) > 0 ? info.si_pid : -1;
        if (write(line, &sender, sizeof sender) != sizeof sender) {
            break;
        }
    }
    _exit(0);
}

static signal_probe start_probe(const fd_cli *cli) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) {
        return (signal_probe){-1, -1};
    }
    const pid_t pid = fork();
    if (pid == 0) {
        close(ends[0]);
        drop_our_name(cli);
        answer_queries(ends[1]);
    }
    close(ends[1]);
    return (signal_probe){pid, ends[0]};
}

static void stop_probe(const signal_probe *probe) {
    if (probe->line >= 0) {
        close(probe->line);
    }
    if (probe->pid > 0) {
        kill(probe->pid, SIGKILL);
        waitpid(probe->pid, NULL, 0);
    }
}

static bool went_to_group(const signal_probe *probe, const siginfo_t *info) {
    pid_t sender = -1;
    return probe->pid > 0 && write(probe->line, &info->si_signo, sizeof info->si_signo) > 0 &&
           read(probe->line, &sender, sizeof sender) > 0 && sender == info->si_pid;
}

static bool redirect(fd_job_output output) {
    if (output == FD_NOWHERE) {
        const int nowhere = open("/dev/null", O_WRONLY | O_CLOEXEC);
        if (nowhere < 0 || dup2(nowhere, STDERR_FILENO) < 0) {
            return false;
        }
    }
    return output == FD_TO_STDOUT || dup2(STDERR_FILENO, STDOUT_FILENO) >= 0;
}

static bool set_variables(const fd_job *job) {
    for (size_t i = 0; i < job->variables.count; i++) {
        const fd_variable *variable = &job->variables.items[i];
        if (variable->value ? setenv(variable->name, variable->value, 1)
                            : unsetenv(variable->name)) {
            return false;
        }
    }
    return true;
}

static _Noreturn void exec_job(const fd_cli *cli, const fd_job *job, int failure_line) {
    /* SIGKILL is the one signal that we cannot pass on ourselves. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    restore_signals(cli);
    if (set_variables(job) && redirect(job->output)) {
        execvp(job->command[0], (char *const *)job->command);
    }
    const int cause = errno;
    const bool told = write(failure_line, &cause, sizeof cause) > 0;
    _exit(told && cause == ENOENT ? NOT_FOUND : NOT_RUNNABLE);
}

static void supervise(const fd_cli *cli, pid_t pid, const signal_probe *probe,
                      fd_outcome *outcome) {
    sigset_t awaited = cli->held_signals;
    sigaddset(&awaited, SIGCHLD);
    int status = 0;
    while (waitpid(pid, &status, WNOHANG) == 0) {
        siginfo_t info;
        const int number = sigwaitinfo(&awaited, &info);
        if (number < 0 || number == SIGCHLD) {
            continue;
        }
        if (!went_to_group(probe, &info) || getpgid(pid) != getpgrp()) {
            kill(pid, number);
        }
        if (number == SIGHUP || number == SIGINT || number == SIGQUIT || number == SIGTERM) {
            outcome->stop_signal = number;
        }
    }
    outcome->signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    outcome->status = outcome->signal ? 128 + outcome->signal : WEXITSTATUS(status);
}

static fd_status run_held(const fd_cli *cli, const fd_job *job, fd_outcome *outcome,
                          fd_error *error) {
    int failure[2];
    if (pipe2(failure, O_CLOEXEC) != 0) {
        return FD_FAIL(error, FD_IO,
                       "cannot start '%s': %s; close some files, or raise `ulimit -n`",
                       job->command[0], strerror(errno));
    }
    fflush(NULL);
    const pid_t pid = fork();
    if (pid == 0) {
        exec_job(cli, job, failure[1]);
    }
    const int fork_errno = errno;
    close(failure[1]);
    if (pid < 0) {
        close(failure[0]);
        return FD_FAIL(error, FD_IO, "cannot start '%s': %s; free memory, or raise `ulimit -u`",
                       job->command[0], strerror(fork_errno));
    }
    /* After the job, so that the probe sees no signal that the job has missed. */
    const signal_probe probe = start_probe(cli);
    if (read(failure[0], &outcome->start_errno, sizeof outcome->start_errno) <= 0) {
        outcome->start_errno = 0;
    }
    close(failure[0]);
    supervise(cli, pid, &probe, outcome);
    stop_probe(&probe);
    return FD_OK;
}

fd_status fd_run_job(fd_cli *cli, const fd_job *job, fd_outcome *outcome, fd_error *error) {
    *outcome = (fd_outcome){0};
    fd_hold_signals(cli);
    const fd_status status = run_held(cli, job, outcome, error);
    fd_release_signals(cli);
    return status;
}

const char *fd_outcome_text(fd_arena *arena, const fd_outcome *outcome) {
    if (outcome->signal) {
        return fd_format(arena, "was killed by signal %d (%s)", outcome->signal,
                         strsignal(outcome->signal));
    }
    return fd_format(arena, "exited with status %d", outcome->status);
}

fd_status fd_check_not_stopped(fd_cli *cli, const fd_outcome *outcome, fd_error *error) {
    cli->fatal_signal = outcome->stop_signal;
    return cli->fatal_signal ? FD_FAIL(error, FD_INVALID, "stopped by signal %d (%s)",
                                       cli->fatal_signal, strsignal(cli->fatal_signal))
                             : FD_OK;
}
