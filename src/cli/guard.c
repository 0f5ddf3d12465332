/* The guard itself is Python, in the job's processes. This puts it there, and hands it the options
 * in the environment. */
#include <inttypes.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/folders.h"
#include "cli/options.h"
#include "cli/recording.h"
#include "cli/terminal.h"

static const char help[] =
    "Usage: firstdiff guard [--every N] [--on-drift raise|warn|repair] -- COMMAND...\n"
    "\n"
    "Runs a distributed job unchanged, and checks as it trains that parameters and optimizer\n"
    "state are equal on the ranks that replicate them. It also checks before\n"
    "torch.distributed.checkpoint saves. It writes no trace. The job's output, signals and exit\n"
    "status are passed through. On several machines, run it on each.\n"
    "\n"
    "Options:\n"
    "  --every N            check after every N optimizer steps (default: 1)\n"
    "  --on-drift ACTION    raise an error on all ranks (the default), warn, or repair the odd\n"
    "                       ranks from one replica\n"
    "  --replicas GLOB=WHO  say who must agree on the parameters that match: all, none, or groups\n"
    "                       of ranks such as 0,1/2,3; it may be repeated, and the last match wins\n"
    "  --timeout SECONDS    how long a check waits for a rank (default: 120)\n"
    "\n"
    "Examples:\n"
    "  firstdiff guard -- torchrun --nproc-per-node 8 train.py\n"
    "  firstdiff guard --every 50 --on-drift repair --replicas '*.experts.*=none' -- ./train.sh\n";

enum { LONGEST_TIMEOUT = 1000 * 1000, LONGEST_RANK = 9 };

static bool lists_ranks_once(fd_cli *cli, const char *text) {
    fd_strings seen = {0};
    for (;; text++) {
        const size_t length = strspn(text, "0123456789");
        if (length == 0 || length > LONGEST_RANK) {
            return false;
        }
        const size_t zeros = strspn(text, "0");
        const char *rank = fd_copy_string(&cli->arena, text + zeros, length - zeros);
        for (size_t i = 0; i < seen.count; i++) {
            if (fd_equal(seen.items[i], rank)) {
                return false;
            }
        }
        FD_PUSH(&cli->arena, seen, rank);
        text += length;
        if (*text != ',' && *text != '/') {
            return !*text;
        }
    }
}

static fd_status pass_rules(fd_cli *cli, const fd_request *request, fd_job *job, fd_error *error) {
    const fd_strings rules = fd_own_values(cli, request, "replicas");
    fd_text lines = {.arena = &cli->arena};
    for (size_t i = 0; i < rules.count; i++) {
        const char *rule = rules.items[i];
        const char *equals = strrchr(rule, '=');
        if (!equals || equals == rule || strchr(rule, '\n') ||
            !(fd_is_one_of(equals + 1, "all none") || lists_ranks_once(cli, equals + 1))) {
            return fd_misuse(cli, error,
                             "--replicas takes GLOB=all, GLOB=none, or groups that name no rank "
                             "twice, as in 'norm.*=0,1/2,3'; got '%s'",
                             rule);
        }
        fd_append(&lines, "%s\n", rule);
    }
    fd_set_variable(cli, job, "FIRSTDIFF_REPLICAS", fd_text_string(&lines));
    return FD_OK;
}

static fd_status pass_options(fd_cli *cli, const fd_request *request, fd_job *job,
                              fd_error *error) {
    int64_t number = 0;
    FD_TRY(fd_own_number(cli, request, "every", 1, &number, error));
    number = 0;
    FD_TRY(fd_own_number(cli, request, "timeout", 1, &number, error));
    if (number > LONGEST_TIMEOUT) {
        return fd_misuse(cli, error, "--timeout takes at most %d seconds; got %" PRId64,
                         LONGEST_TIMEOUT, number);
    }
    const char *action = fd_own_option(request, "on-drift");
    if (action && !fd_is_one_of(action, "raise warn repair")) {
        return fd_misuse(cli, error, "--on-drift takes raise, warn or repair; got '%s'", action);
    }
    fd_set_variable(cli, job, "FIRSTDIFF_EVERY", fd_own_option(request, "every"));
    fd_set_variable(cli, job, "FIRSTDIFF_TIMEOUT", fd_own_option(request, "timeout"));
    fd_set_variable(cli, job, "FIRSTDIFF_ON_DRIFT", action);
    return pass_rules(cli, request, job, error);
}

/* A job that ends in silence must not pass for one whose replicas agree. */
static void warn_if_unchecked(fd_cli *cli, const char *folder) {
    if (access(fd_format(&cli->arena, "%s/spoke", folder), F_OK) != 0) {
        fd_cli_say(cli, FD_WARNING,
                   "no replicas were checked. Likely causes:"
                   "\n- The job has one rank, or does not use torch.distributed."
                   "\n- It took fewer steps than --every, or has no torch.optim optimizer."
                   "\n- Python ran with -I, -E or -S, or a script replaced PYTHONPATH."
                   "\n- The training ran in a container or on another host: run firstdiff there.");
    }
}

static fd_status guard(fd_cli *cli, fd_error *error) {
    fd_request request;
    FD_TRY(fd_parse_request(cli, "every= on-drift= replicas= timeout=", FD_THEN_COMMAND, &request,
                            error));
    if (request.answered) {
        return FD_OK;
    }
    fd_job job = {.command = (const char *const *)request.words};
    FD_TRY(pass_options(cli, &request, &job, error));
    FD_TRY(fd_set_python_path(cli, &job, error));
    const char *folder = NULL;
    FD_TRY(fd_work_folder(cli, NULL, &folder, error));
    fd_set_variable(cli, &job, "FIRSTDIFF_GUARD", folder);

    fd_outcome outcome = {0};
    FD_TRY(fd_run_job(cli, &job, &outcome, error));
    cli->exit_status = outcome.status;
    cli->fatal_signal = outcome.signal;
    if (outcome.start_errno) {
        fd_explain_no_start(cli, job.command[0], outcome.start_errno);
    } else if (outcome.status == 0) {
        warn_if_unchecked(cli, folder);
    }
    return FD_OK;
}

const fd_command fd_guard_command = {
    "guard", "Run a command, and check as it trains that its replicas agree", help, guard};
