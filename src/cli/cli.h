/* What the commands share. Each runs under fd_catch_oom and keeps what it opens in its fd_cli,
 * which main releases. A command that fails returns a status: main prints the message and exits 2.
 */
#ifndef FD_CLI_CLI_H
#define FD_CLI_CLI_H

#include <signal.h>

#include "firstdiff/diff.h"
#include "report/printer.h"
#include "trace/model.h"

enum { FD_EXIT_TROUBLE = 2 };

typedef struct fd_cli fd_cli;

typedef struct fd_command {
    const char *name;
    const char *summary;
    const char *help;
    fd_status (*run)(fd_cli *cli, fd_error *error);
} fd_command;

struct fd_cli {
    fd_arena arena;
    const fd_command *command;
    int argc; /* from the command's name on */
    char **argv;
    const char *home_python; /* the Python that firstdiff is installed in, or NULL */
    fd_printer out;
    fd_printer err;

    int exit_status;  /* if the command does not fail */
    int fatal_signal; /* to die by, once all is cleaned up; or 0 */

    fd_run run;
    fd_step step;
    fd_options *options;
    fd_report *report;
    const char *scratch; /* a temporary folder, or NULL */

    int signal_holds;
    sigset_t held_signals;
    sigset_t inherited_mask;
    bool inherited_ignoring_pipe;
    bool inherited_ignoring_children;

    const char *activity; /* what the progress line says */
    double progress_due;  /* when it may next be drawn */
    bool progress_visible;
};

extern const fd_command fd_record_command;
extern const fd_command fd_diff_command;
extern const fd_command fd_check_command;
extern const fd_command fd_replicas_command;
extern const fd_command fd_races_command;
extern const fd_command fd_confirm_command;
extern const fd_command fd_explain_command;
extern const fd_command fd_guard_command;
extern const fd_command fd_show_command;
extern const fd_command fd_doctor_command;
extern const fd_command fd_demo_command;

#endif
