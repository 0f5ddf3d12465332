/* The checks that need the interpreter are in the package's _doctor.py. It leaves its results in a
 * file, because importing torch may print anything. */

#include "base/files.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/options.h"
#include "cli/recording.h"
#include "trace/reader.h"

static const char help[] =
    "Usage: firstdiff doctor [--python PATH]\n"
    "\n"
    "Says whether a Python environment can be recorded, and what to install if not. It builds the\n"
    "PyTorch hook, which takes some seconds the first time, and records two training steps.\n"
    "\n"
    "Options:\n" FD_HELP_PYTHON "\n"
    "Exit status: 0 ready, 1 something is missing, 2 trouble.\n"
    "\n"
    "Example:\n"
    "  firstdiff doctor --python /opt/envs/nightly/bin/python\n";

static const fd_option accepted_options[] = {
    FD_OPTION("python", FD_TAKES_TEXT, python),
    {0},
};

enum { SUBJECT_COLUMN = 6, DETAIL_COLUMN = 20, TRIAL_STEPS = 2, MOST_RESULT_BYTES = 1 << 24 };

/* `state` is "ok", "note" or "FAIL". */
static void print_result(fd_cli *cli, const char *state, const char *subject, const char *detail) {
    const bool failed = fd_equal(state, "FAIL");
    cli->exit_status |= failed;
    fd_write(&cli->out, failed ? FD_RED : (fd_equal(state, "ok") ? FD_GREEN : FD_YELLOW), "%s",
             state);
    fd_pad(&cli->out, SUBJECT_COLUMN);
    fd_write(&cli->out, FD_BOLD, "%s", subject);
    fd_pad(&cli->out, DETAIL_COLUMN);
    fd_write_lines(&cli->out, detail, DETAIL_COLUMN);
    fd_end_line(&cli->out);
    fflush(stdout);
}

/* The file holds a state, a subject and a detail for each check, each ended by a NUL. */
static void print_results(fd_cli *cli, const char *path) {
    size_t size = 0;
    const char *text = fd_read_file(&cli->arena, path, MOST_RESULT_BYTES, &size);
    fd_strings fields = {0};
    for (size_t start = 0; text && start < size; start += strlen(text + start) + 1) {
        FD_PUSH(&cli->arena, fields, text + start);
    }
    for (size_t i = 0; i + 2 < fields.count; i += 3) {
        print_result(cli, fields.items[i], fields.items[i + 1], fields.items[i + 2]);
    }
}

static fd_status inspect(fd_cli *cli, const char *python, const char *work, fd_error *error) {
    const char *script = NULL;
    FD_TRY(fd_package_path(cli, "_doctor.py", &script, error));
    const char *results = fd_format(&cli->arena, "%s/results", work);
    const char *const command[] = {python, script, results, NULL};
    fd_outcome outcome;
    FD_TRY(fd_run_job(cli, &(fd_job){.command = command, .output = FD_TO_STDERR}, &outcome, error));
    FD_TRY(fd_check_not_stopped(cli, &outcome, error));
    print_results(cli, results);
    if (outcome.status != 0) {
        print_result(cli, "FAIL", "checks",
                     fd_format(&cli->arena, "Python %s; see whether `%s -c 'import torch'` works",
                               fd_outcome_text(&cli->arena, &outcome), python));
    }
    return FD_OK;
}

static fd_status try_recording(fd_cli *cli, const char *python, const char *work, fd_error *error) {
    const char *script = NULL;
    FD_TRY(fd_package_path(cli, "demo/train.py", &script, error));
    const char *const command[] = {python, script, "--steps",
                                   fd_format(&cli->arena, "%d", TRIAL_STEPS), NULL};
    const fd_recording recording = {.folder = fd_format(&cli->arena, "%s/trial", work),
                                    .command = command,
                                    .output = FD_NOWHERE};
    fd_outcome outcome = {0};
    FD_TRY(fd_record_job(cli, &recording, &outcome, error));
    FD_TRY(fd_check_not_stopped(cli, &outcome, error));
    FD_TRY(fd_run_open(recording.folder, &cli->run, error));
    for (size_t i = 0; i < cli->run.problems.count; i++) {
        print_result(cli, "FAIL", "recording", cli->run.problems.items[i]);
    }
    const fd_totals totals = fd_run_totals(&cli->run);
    if (outcome.status == 0 && totals.steps == TRIAL_STEPS) {
        print_result(cli, "ok", "recording",
                     fd_format(&cli->arena, "a trial job of %d steps gave %llu ops", TRIAL_STEPS,
                               (unsigned long long)totals.ops));
    } else {
        print_result(cli, "FAIL", "recording",
                     fd_format(&cli->arena,
                               "a trial job %s, with %llu of its %d steps recorded; to see why:\n"
                               "firstdiff record -o trial -- %s %s",
                               fd_outcome_text(&cli->arena, &outcome),
                               (unsigned long long)totals.steps, TRIAL_STEPS, python, script));
    }
    return FD_OK;
}

static fd_status doctor(fd_cli *cli, const fd_request *request, fd_error *error) {
    FD_TRY(fd_expect_words(cli, request, 0, "only options", error));
    fd_python python;
    FD_TRY(fd_choose_python(cli, request->python, &python, error));
    fd_write(&cli->out, FD_PLAIN, "Checking %s (%s)", python.program, python.reason);
    fd_end_line(&cli->out);

    const char *work = NULL;
    FD_TRY(fd_work_folder(cli, NULL, &work, error));
    if (python.problem && !python.lacks_only_torch) {
        print_result(cli, "FAIL", "python", python.problem);
    } else {
        FD_TRY(inspect(cli, python.program, work, error));
    }
    if (cli->exit_status == 0) {
        FD_TRY(try_recording(cli, python.program, work, error));
    }
    print_result(cli, "ok", "fingerprint",
                 fd_format(&cli->arena, "the %s code path", fd_fingerprint_path()));
    print_result(
        cli, "note", "GPU",
        "firstdiff's CUDA path has not yet run on a GPU in its own tests, so each process\n"
        "first checks the kernel against the CPU's, and stops recording if they disagree");
    fd_write(&cli->out, FD_BOLD, "%s",
             cli->exit_status ? "This Python cannot be recorded yet." : "Ready to record.");
    fd_end_line(&cli->out);
    return FD_OK;
}

const fd_command fd_doctor_command = {
    .name = "doctor",
    .summary = "Say whether this environment can record, and what to install if not",
    .help = help,
    .options = accepted_options,
    .run = doctor,
};
