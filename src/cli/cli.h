/* What the commands share. Each runs under fd_catch_oom and keeps what it opens in its fd_cli,
 * which main releases. A command that fails returns a status: main prints the message and exits 2.
 */
#ifndef FD_CLI_CLI_H
#define FD_CLI_CLI_H

#include "firstdiff/diff.h"
#include "report/printer.h"
#include "trace/model.h"
#include <signal.h>

/* `git bisect run` takes 2 for a bad commit, and 125 for one that cannot be tested. */
enum { FD_EXIT_TROUBLE = 2, FD_EXIT_SKIP = 125 };

typedef struct fd_cli fd_cli;
typedef struct fd_option fd_option;
typedef struct fd_request fd_request;

typedef struct fd_command {
    const char *name;
    const char *summary;
    const char *help;
    const fd_option *options;
    bool takes_command; /* the first plain word ends our options, since the rest are the job's */
    fd_status (*run)(fd_cli *cli, const fd_request *request, fd_error *error);
} fd_command;

struct fd_cli {
    fd_arena arena;
    const fd_command *command;
    int argc; /* from the command's name on */
    char **argv;
    const char *home_python; /* the Python that firstdiff is installed in, or NULL */
    fd_printer out;
    fd_printer err;

    int exit_status; /* if the command does not fail */
    bool is_bisecting;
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
extern const fd_command fd_audit_command;
extern const fd_command fd_replicas_command;
extern const fd_command fd_races_command;
extern const fd_command fd_rollouts_command;
extern const fd_command fd_confirm_command;
extern const fd_command fd_explain_command;
extern const fd_command fd_guard_command;
extern const fd_command fd_show_command;
extern const fd_command fd_doctor_command;
extern const fd_command fd_demo_command;

/* Talking to the user on standard error: messages, and a progress line. */

typedef enum fd_severity { FD_NOTICE, FD_WARNING, FD_ERROR } fd_severity;

/* Sets up both printers, with colour where it is wanted. */
void fd_open_terminal(fd_cli *cli);

void fd_print_message(fd_cli *cli, fd_severity severity, const char *format, ...) FD_PRINTF(3);
/* For a message in pieces: write them with `cli->err`, and end the line. */
void fd_begin_message(fd_cli *cli, fd_severity severity);

/* Progress shows only on a terminal, and only once the work has taken a noticeable time. */
void fd_begin_progress(fd_cli *cli, const char *activity);
void fd_draw_progress(fd_cli *cli, uint64_t done, uint64_t total);
void fd_clear_progress(fd_cli *cli);

/* Passes on the status of a write to standard output, unless the reader has left, as head does. */
fd_status fd_check_stdout(fd_status status);

/* The folders that a command finds or makes for itself. */

/* The absolute path of something in the Python package that came with this binary. */
fd_status fd_package_path(fd_cli *cli, const char *name, const char **path, fd_error *error);

/* A folder for a command's runs: `keep`, which must be new or empty, or else a temporary one.
 * Signals are held for as long as a temporary one exists. */
fd_status fd_work_folder(fd_cli *cli, const char *keep, const char **folder, fd_error *error);
/* Does nothing if there is no temporary folder. */
void fd_remove_scratch(fd_cli *cli);

/* Choosing the Python that doctor and demo run. */

#define FD_HELP_PYTHON                                                                       \
    "  --python PATH     the Python to use, from any environment; by default the one that\n" \
    "                    firstdiff is installed in, or python3 if only that has torch\n"

typedef struct fd_python {
    const char *program;
    const char *reason;  /* why this one: "given with --python" */
    const char *problem; /* why it cannot train, with the remedy; or NULL */
    bool lacks_only_torch;
} fd_python;

/* `given` is the value of --python, or NULL. */
fd_status fd_choose_python(fd_cli *cli, const char *given, fd_python *python, fd_error *error);

#endif
