/* Runs a job with the recorder in it, and then says what was recorded, or why nothing was. */
#include "cli/recording.h"
#include "base/files.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/job.h"
#include "record/token_key.h"
#include "trace/launch.h"
#include "trace/reader.h"
#include "trace/scan.h"
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>

uint64_t fd_step_total(const fd_step_entry *entry) {
    return entry->summary.ending == FD_CUT ? entry->op_count : entry->summary.computed;
}

fd_totals fd_process_totals(const fd_process *process) {
    struct stat file;
    fd_totals totals = {.bytes = stat(process->path, &file) == 0 ? (uint64_t)file.st_size : 0};
    for (size_t i = 0; i < process->steps.count; i++) {
        const fd_step_entry *entry = &process->steps.items[i];
        totals.steps += entry->summary.ending == FD_STEPPED;
        totals.ops += fd_step_total(entry);
        totals.bytes += entry->segment && !entry->is_dropped ? entry->end - entry->start : 0;
        totals.unfingerprinted += entry->summary.unreadable;
    }
    return totals;
}

fd_totals fd_run_totals(const fd_run *run) {
    fd_totals totals = {0};
    for (size_t i = 0; i < run->processes.count; i++) {
        const fd_totals part = fd_process_totals(run->processes.items[i]);
        totals.steps = part.steps > totals.steps ? part.steps : totals.steps;
        totals.ops += part.ops;
        totals.unfingerprinted += part.unfingerprinted;
        totals.bytes += part.bytes;
    }
    return totals;
}

void fd_write_totals(fd_printer *printer, const fd_totals *totals) {
    static const char *const units[] = {"kB", "MB", "GB", "TB"};
    double size = (double)totals->bytes / 1000;
    size_t unit = 0;
    for (; size >= 1000 && unit + 1 < FD_COUNT(units); unit++) {
        size /= 1000;
    }
    fd_write_count(printer, FD_PLAIN, totals->steps, "step");
    fd_write(printer, FD_PLAIN, ", ");
    fd_write_count(printer, FD_PLAIN, totals->ops, "op");
    fd_write(printer, FD_PLAIN, ", %.*f %s", size < 10 ? 1 : 0, size, units[unit]);
    if (totals->unfingerprinted > 0) {
        fd_write(printer, FD_PLAIN, ", ");
        fd_write_count(printer, FD_YELLOW, totals->unfingerprinted, "tensor");
        fd_write(printer, FD_YELLOW, " not fingerprinted");
    }
}

/* What is read before any Python of ours runs, or as a library loads. */
static const fd_variable pins[] = {
    {"PYTHONHASHSEED", "0"},
    {"CUBLAS_WORKSPACE_CONFIG", ":4096:8"},
    /* Every collective has a ring, and Simple is safe on all hardware; Tree and LL128 are not. */
    {"NCCL_ALGO", "Ring"},
    {"NCCL_PROTO", "Simple"},
    /* Attention in Transformer Engine, and in flash-attn as Transformers calls it. */
    {"NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0"},
    {"FLASH_ATTENTION_DETERMINISTIC", "1"},
    /* Fixed reductions and scheduling, while keeping the best kernels for this CPU. */
    {"MKL_CBWR", "AUTO"},
};

void fd_set_variable(fd_cli *cli, fd_job *job, const char *name, const char *value) {
    FD_PUSH(&cli->arena, job->variables, (fd_variable){name, value});
}

static void pin_variables(fd_cli *cli, fd_job *job) {
    fd_text pinned = {.arena = &cli->arena};
    fd_text kept = {.arena = &cli->arena};
    for (size_t i = 0; i < FD_COUNT(pins); i++) {
        const char *value = getenv(pins[i].name);
        if (value && *value) {
            fd_append(&kept, " %s=%s", pins[i].name, value);
        } else {
            fd_append(&pinned, " %s=%s", pins[i].name, pins[i].value);
            fd_set_variable(cli, job, pins[i].name, pins[i].value);
        }
    }
    fd_print_message(cli, FD_NOTICE, "pinned%s%s%s",
                     pinned.chars.count ? pinned.chars.items : " no variable",
                     kept.chars.count ? "; kept your" : "", fd_text_string(&kept));
}

fd_status fd_set_python_path(fd_cli *cli, fd_job *job, fd_error *error) {
    const char *boot = NULL;
    FD_TRY(fd_package_path(cli, "boot", &boot, error));
    if (strchr(boot, ':')) {
        return FD_FAIL(error, FD_INVALID,
                       "PYTHONPATH cannot name '%s', because of its colon; install firstdiff in a "
                       "folder with none",
                       boot);
    }
    /* An empty entry would put the working directory on the job's path. */
    const char *inherited = getenv("PYTHONPATH");
    fd_set_variable(cli, job, "PYTHONPATH",
                    inherited && *inherited ? fd_format(&cli->arena, "%s:%s", boot, inherited)
                                            : boot);
    return FD_OK;
}

void fd_print_start_failure(fd_cli *cli, const char *program, int cause) {
    if (cause != ENOENT) {
        fd_print_message(cli, FD_ERROR,
                         "cannot run '%s': %s; make it executable, or name its interpreter, as in "
                         "`python train.py`",
                         program, strerror(cause));
    } else if (strchr(program, ' ')) {
        fd_print_message(
            cli, FD_ERROR,
            "command not found: '%s'; give the command as separate words, or through `sh -c`",
            program);
    } else {
        fd_print_message(cli, FD_ERROR, "command not found: '%s'; %s", program,
                         fd_ends_with(program, ".py")
                             ? "put `python` before it"
                             : "check its spelling and PATH, or give its full path");
    }
}

static fd_status run_in_folder(fd_cli *cli, const fd_recording *recording, fd_job *job,
                               fd_outcome *outcome, fd_error *error) {
    char folder[PATH_MAX];
    if (!realpath(recording->folder, folder)) {
        return FD_FAIL(error, FD_IO, "cannot use '%s': %s; choose another folder",
                       recording->folder, strerror(errno));
    }
    fd_set_variable(cli, job, "FIRSTDIFF_RUN", fd_format(&cli->arena, "%s", folder));
    fd_set_variable(cli, job, "FIRSTDIFF_DETERMINISTIC", recording->deterministic ? "1" : NULL);
    fd_set_variable(cli, job, "FIRSTDIFF_STEPS", recording->steps);
    /* Its processes may have other homes, or none. */
    fd_set_variable(cli, job, FD_TOKEN_KEY_VARIABLE, fd_token_secret(&cli->arena));
    if (recording->deterministic) {
        pin_variables(cli, job);
    }
    return fd_run_job(cli, job, outcome, error);
}

static fd_status record_held(fd_cli *cli, const fd_recording *recording, fd_outcome *outcome,
                             fd_error *error) {
    fd_job job = {.command = recording->command, .output = recording->output};
    FD_TRY(fd_set_python_path(cli, &job, error));
    fd_launch_file launch = {.arena = &cli->arena, .folder = recording->folder};
    FD_TRY(fd_launch_begin(&launch, recording->command, error));
    fd_set_variable(cli, &job, FD_LAUNCH_VARIABLE, launch.identity);
    const fd_status status = run_in_folder(cli, recording, &job, outcome, error);
    if (status != FD_OK) {
        fd_launch_abandon(&launch);
    } else if (outcome->start_errno) {
        fd_launch_abandon(&launch);
        fd_print_start_failure(cli, recording->command[0], outcome->start_errno);
    } else if (fd_launch_finish(&launch, outcome->status, error) != FD_OK) {
        fd_print_message(cli, FD_WARNING, "%s", error->message);
    }
    return status;
}

fd_status fd_record_job(fd_cli *cli, const fd_recording *recording, fd_outcome *outcome,
                        fd_error *error) {
    fd_hold_signals(cli);
    const fd_status status = record_held(cli, recording, outcome, error);
    fd_release_signals(cli);
    return status;
}

static void explain_empty_run(fd_cli *cli, const fd_recording *recording,
                              const fd_outcome *outcome) {
    fd_text text = {.arena = &cli->arena};
    fd_append(&text, "nothing was recorded in '%s'.", recording->folder);
    if (cli->run.problems.count > 0) {
        fd_print_message(cli, FD_WARNING, "%s `firstdiff doctor` checks an environment.",
                         text.chars.items);
        return;
    }
    fd_append(&text, " Likely causes:");
    if (outcome->status != 0) {
        fd_append(&text,
                  "\n- The command %s before it ran an op, or was ended by os._exit or a signal "
                  "before its first step: get it working without firstdiff.",
                  fd_outcome_text(&cli->arena, outcome));
    }
    if (recording->steps) {
        fd_append(&text,
                  "\n- The job ended before the range of --steps %s began; steps count from 0.",
                  recording->steps);
    }
    fd_append(&text,
              "\n- It never imported torch, or ran no op: record the command that trains."
              "\n- Python ran with -I, -E or -S, which keep firstdiff from loading: drop the flag."
              "\n- A script replaced PYTHONPATH: extend it, as in PYTHONPATH=src:$PYTHONPATH."
              "\n- The training ran in a container or on another host: run firstdiff there.");
    fd_print_message(cli, FD_WARNING, "%s", text.chars.items);
}

/* The job's other launches may still be running, and a thousand must not each read all traces. */
static bool summarize_part(fd_cli *cli, const char *folder) {
    fd_strings names = {0};
    fd_list_folder(&cli->arena, folder, &names);
    size_t launches = 0;
    size_t traces = 0;
    for (size_t i = 0; i < names.count; i++) {
        launches += fd_is_trace_name(names.items[i], FD_LAUNCH_PREFIX);
        traces += fd_is_trace_name(names.items[i], FD_PROCESS_PREFIX);
    }
    if (launches > 1) {
        fd_print_message(
            cli, traces ? FD_NOTICE : FD_WARNING,
            "the job's %zu launches have %zu trace%s so far, in '%s'; `firstdiff show` lists "
            "them",
            launches, traces, traces == 1 ? "" : "s", folder);
    }
    return launches > 1;
}

fd_status fd_summarize_run(fd_cli *cli, const fd_recording *recording, const fd_outcome *outcome,
                           fd_error *error) {
    fd_run_close(&cli->run);
    if (summarize_part(cli, recording->folder)) {
        return FD_OK;
    }
    FD_TRY(fd_run_open(recording->folder, &cli->run, error));
    for (size_t i = 0; i < cli->run.problems.count; i++) {
        fd_print_message(cli, FD_WARNING, "%s", cli->run.problems.items[i]);
    }
    if (cli->run.processes.count == 0) {
        explain_empty_run(cli, recording, outcome);
        return FD_OK;
    }
    const fd_totals totals = fd_run_totals(&cli->run);
    fd_begin_message(cli, FD_NOTICE);
    fd_write(&cli->err, FD_PLAIN, "recorded ");
    fd_write_count(&cli->err, FD_PLAIN, cli->run.processes.count, "process");
    fd_write(&cli->err, FD_PLAIN, ", ");
    fd_write_totals(&cli->err, &totals);
    if (!cli->scratch) {
        fd_write(&cli->err, FD_PLAIN, ", in '%s'", recording->folder);
    }
    fd_end_line(&cli->err);
    return FD_OK;
}

fd_status fd_record_checked(fd_cli *cli, const fd_recording *recording, fd_error *error) {
    fd_outcome outcome = {0};
    FD_TRY(fd_record_job(cli, recording, &outcome, error));
    FD_TRY(fd_check_not_stopped(cli, &outcome, error));
    if (outcome.start_errno) {
        return FD_FAIL(error, FD_INVALID, "the job did not start, so there is nothing to compare");
    }
    if (outcome.status != 0) {
        return FD_FAIL(error, FD_INVALID,
                       "the job %s, so nothing was compared; fix that first, or use `firstdiff "
                       "record` and `firstdiff diff`, which compare runs as far as they got",
                       fd_outcome_text(&cli->arena, &outcome));
    }
    FD_TRY(fd_summarize_run(cli, recording, &outcome, error));
    if (!cli->run.folder) {
        return FD_FAIL(error, FD_INVALID,
                       "other launches share this job, and may still be running; use `firstdiff "
                       "record` on each node, and then `firstdiff diff` on one");
    }
    if (cli->run.processes.count == 0) {
        return FD_FAIL(error, FD_INVALID, "there is nothing to compare");
    }
    return FD_OK;
}
