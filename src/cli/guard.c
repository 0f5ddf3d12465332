/* The guard itself is Python, in the job's processes. This puts it there, and hands it the options
 * in the environment. */
#include <inttypes.h>
#include <unistd.h>

#include "base/text.h"
#include "cli/analysis.h"
#include "cli/cli.h"
#include "cli/options.h"
#include "cli/recording.h"

static const char help[] =
    "Usage: firstdiff guard [--every N] [--on-drift raise|warn|repair] -- COMMAND...\n"
    "\n"
    "Runs a distributed job unchanged, and checks as it trains that parameters and optimizer\n"
    "state are equal on the ranks that replicate them. It also checks before torch.save or\n"
    "torch.distributed.checkpoint saves. It writes no trace. The job's output, signals and exit\n"
    "status are passed through. On several machines, run it on each.\n"
    "\n"
    "Options:\n"
    "  --every N          check after every N optimizer steps (default: 1)\n"
    "  --on-drift ACTION  raise an error on all ranks (the default), warn, or repair the odd\n"
    "                     ranks from one replica\n"
    "  --replicated RULE  PATTERN: all ranks that hold such a parameter must agree on it;\n"
    "                     PATTERN@0,1/2,3: the ranks of each of these groups must\n"
    "  --sharded PATTERN  no two ranks need agree on these parameters\n"
    "  --tied NAME,NAME   pipeline stages hold one weight under these names\n"
    "  --timeout SECONDS  how long a check waits for a rank (default: 120)\n"
    "\n"
    "Examples:\n"
    "  firstdiff guard -- torchrun --nproc-per-node 8 train.py\n"
    "  firstdiff guard --every 50 --on-drift repair --sharded '*.experts.*' -- ./train.sh\n";

static const fd_option accepted_options[] = {
    FD_OPTION("every", FD_TAKES_TEXT, every),
    FD_OPTION("on-drift", FD_TAKES_TEXT, on_drift),
    FD_OPTION("replicated", FD_TAKES_RULE, rules),
    FD_OPTION("sharded", FD_TAKES_RULE, rules),
    FD_OPTION("tied", FD_TAKES_RULE, rules),
    FD_OPTION("timeout", FD_TAKES_TEXT, timeout),
    {0},
};

enum { LONGEST_TIMEOUT = 1000 * 1000 };

/* The rules are those that `replicas` takes, so its readers check them. */
static fd_status add_rule(fd_cli *cli, const fd_rule_option *rule, fd_text *lines,
                          fd_error *error) {
    if (strchr(rule->value, '\n')) {
        return fd_usage_error(cli, error, "--%s takes one line; repeat the option for more",
                              rule->name);
    }
    FD_TRY(fd_apply_rule(cli->options, rule, error));
    fd_append(lines, "%s %s\n", rule->name, rule->value);
    return FD_OK;
}

static fd_status pass_rules(fd_cli *cli, const fd_request *request, fd_job *job, fd_error *error) {
    fd_text lines = {.arena = &cli->arena};
    cli->options = fd_options_new();
    if (!cli->options) {
        return FD_FAIL(error, FD_NO_MEMORY, "out of memory");
    }
    for (size_t i = 0; i < request->rules.count; i++) {
        FD_TRY(add_rule(cli, &request->rules.items[i], &lines, error));
    }
    fd_set_variable(cli, job, "FIRSTDIFF_RULES", fd_text_string(&lines));
    return FD_OK;
}

static fd_status pass_options(fd_cli *cli, const fd_request *request, fd_job *job,
                              fd_error *error) {
    int64_t number = 0;
    FD_TRY(fd_option_number(cli, "every", request->every, 1, &number, error));
    number = 0;
    FD_TRY(fd_option_number(cli, "timeout", request->timeout, 1, &number, error));
    if (number > LONGEST_TIMEOUT) {
        return fd_usage_error(cli, error, "--timeout takes at most %d seconds; got %" PRId64,
                              LONGEST_TIMEOUT, number);
    }
    const char *action = request->on_drift;
    if (action && !fd_is_one_of(action, "raise warn repair")) {
        return fd_usage_error(cli, error, "--on-drift takes raise, warn or repair; got '%s'",
                              action);
    }
    fd_set_variable(cli, job, "FIRSTDIFF_EVERY", request->every);
    fd_set_variable(cli, job, "FIRSTDIFF_TIMEOUT", request->timeout);
    fd_set_variable(cli, job, "FIRSTDIFF_ON_DRIFT", action);
    return pass_rules(cli, request, job, error);
}

/* A job that ends in silence must not pass for one whose replicas agree. */
static void warn_if_unchecked(fd_cli *cli, const char *folder) {
    if (access(fd_format(&cli->arena, "%s/spoke", folder), F_OK) != 0) {
        fd_print_message(
            cli, FD_WARNING,
            "no replicas were checked. Likely causes:"
            "\n- The job has one rank, or does not use torch.distributed."
            "\n- It took fewer steps than --every, or has no torch.optim optimizer."
            "\n- Python ran with -I, -E or -S, or a script replaced PYTHONPATH."
            "\n- The training ran in a container or on another host: run firstdiff there.");
    }
}

static fd_status guard(fd_cli *cli, const fd_request *request, fd_error *error) {
    fd_job job = {.command = (const char *const *)request->words};
    FD_TRY(pass_options(cli, request, &job, error));
    FD_TRY(fd_set_python_path(cli, &job, error));
    const char *folder = NULL;
    FD_TRY(fd_work_folder(cli, NULL, &folder, error));
    fd_set_variable(cli, &job, "FIRSTDIFF_GUARD", folder);

    fd_outcome outcome = {0};
    FD_TRY(fd_run_job(cli, &job, &outcome, error));
    cli->exit_status = outcome.status;
    cli->fatal_signal = outcome.signal;
    if (outcome.start_errno) {
        fd_print_start_failure(cli, job.command[0], outcome.start_errno);
    } else if (outcome.status == 0) {
        warn_if_unchecked(cli, folder);
    }
    return FD_OK;
}

const fd_command fd_guard_command = {
    .name = "guard",
    .summary = "Run a command, and check as it trains that its replicas agree",
    .help = help,
    .options = accepted_options,
    .takes_command = true,
    .run = guard,
};
