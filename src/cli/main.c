#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/paging.h"
#include "base/text.h"
#include "cli/cli.h"
#include "cli/job.h"
#include "cli/options.h"
#include "firstdiff/firstdiff.h"
#include "trace/reader.h"

static const fd_command *const commands[] = {
    &fd_record_command,   &fd_diff_command,  &fd_check_command,    &fd_audit_command,
    &fd_replicas_command, &fd_races_command, &fd_rollouts_command, &fd_confirm_command,
    &fd_explain_command,  &fd_guard_command, &fd_show_command,     &fd_doctor_command,
    &fd_demo_command,
};

static void print_overview(FILE *out) {
    fputs("firstdiff records PyTorch training, and says where and why two runs differ.\n\n"
          "Usage: firstdiff COMMAND [OPTIONS]\n\nCommands:\n",
          out);
    for (size_t i = 0; i < FD_COUNT(commands); i++) {
        fprintf(out, "  %-9s %s\n", commands[i]->name, commands[i]->summary);
    }
    fputs(
        "\nExamples:\n"
        "  firstdiff record -o good -- python train.py\n"
        "  firstdiff record -o bad -- python train.py --fused\n"
        "  firstdiff diff good bad\n"
        "  firstdiff check -- torchrun --nproc-per-node 2 train.py\n"
        "  firstdiff audit -- python train.py\n"
        "  firstdiff replicas bad\n"
        "  firstdiff races bad\n"
        "  firstdiff rollouts bad\n"
        "  firstdiff confirm good bad\n"
        "  firstdiff explain packet.txt\n"
        "  firstdiff guard -- torchrun --nproc-per-node 8 train.py\n"
        "  firstdiff show bad --step 3 --module 'blocks.0.*'\n"
        "  firstdiff doctor --python /opt/envs/nightly/bin/python\n"
        "  firstdiff demo\n\n"
        "`firstdiff COMMAND --help` lists its options; `firstdiff --version` gives the version.\n",
        out);
}

static fd_status find_command(fd_cli *cli, const char *name, fd_error *error) {
    fd_strings names = {0};
    for (size_t i = 0; i < FD_COUNT(commands); i++) {
        if (fd_equal(name, commands[i]->name)) {
            cli->command = commands[i];
            return FD_OK;
        }
        FD_PUSH(&cli->arena, names, commands[i]->name);
    }
    if (*name == '-') {
        return fd_usage_error(cli, error, "unknown option '%s'; options go after a command", name);
    }
    const char *likely = fd_nearest_word(name, &names);
    if (likely) {
        return fd_usage_error(cli, error, "unknown command '%s'; did you mean '%s'?", name, likely);
    }
    return fd_usage_error(cli, error, "unknown command '%s'", name);
}

/* For a command line that cannot be read to its end: a typo must convict no commit. */
static bool mentions_bisect(const fd_cli *cli) {
    for (int i = 1; i < cli->argc && !fd_equal(cli->argv[i], "--"); i++) {
        if (fd_starts_with(cli->argv[i], "--bisect")) {
            return true;
        }
    }
    return false;
}

static fd_status dispatch(void *context, fd_error *error) {
    fd_cli *cli = context;
    /* The console script names its Python for us alone, not for the job. */
    const char *python = getenv("FIRSTDIFF_PYTHON");
    cli->home_python = python && *python ? fd_format(&cli->arena, "%s", python) : NULL;
    unsetenv("FIRSTDIFF_PYTHON");

    if (cli->argc < 1) {
        print_overview(stderr);
        cli->exit_status = FD_EXIT_TROUBLE;
        return FD_OK;
    }
    if (fd_is_one_of(cli->argv[0], "--version -V")) {
        puts("firstdiff " FD_VERSION);
        return FD_OK;
    }
    if (fd_is_one_of(cli->argv[0], "--help -h help")) {
        if (cli->argc == 1) {
            print_overview(stdout);
            return FD_OK;
        }
        FD_TRY(find_command(cli, cli->argv[1], error));
        fputs(cli->command->help, stdout);
        return FD_OK;
    }
    FD_TRY(find_command(cli, cli->argv[0], error));
    fd_request request;
    cli->is_bisecting = mentions_bisect(cli);
    FD_TRY(fd_parse_request(cli, &request, error));
    cli->is_bisecting = request.bisect;
    if (request.help) {
        fputs(cli->command->help, stdout);
        return FD_OK;
    }
    return cli->command->run(cli, &request, error);
}

/* If a standard stream is closed, the next file that we open would take its place. */
static void reserve_standard_streams(void) {
    for (int stream = STDIN_FILENO; stream <= STDERR_FILENO; stream++) {
        if (fcntl(stream, F_GETFD) < 0 && open("/dev/null", O_RDONLY | O_CLOEXEC) < 0) {
            return;
        }
    }
}

static void release(fd_cli *cli) {
    fd_remove_scratch(cli);
    fd_report_free(cli->report);
    fd_options_free(cli->options);
    fd_arena_free(&cli->step.arena);
    fd_run_close(&cli->run);
    fd_arena_free(&cli->arena);
}

int main(int argc, char **argv) {
    fd_cli cli = {.argc = argc - 1, .argv = argv + 1};
    reserve_standard_streams();
    fd_prepare_signals(&cli);
    fd_allow_paging();
    fd_open_terminal(&cli);

    fd_error error = {{0}};
    fd_status status = fd_catch_oom(dispatch, &cli, &error);
    fd_clear_progress(&cli);
    if (status == FD_OK) {
        status = fd_check_stdout(fd_finish_output(stdout, &error));
    }
    if (status != FD_OK) {
        fd_print_message(&cli, FD_ERROR, "%s", error.message);
    }
    release(&cli);
    if (cli.fatal_signal) {
        fd_exit_by_signal(cli.fatal_signal);
    }
    const int exit_status = status == FD_OK ? cli.exit_status : FD_EXIT_TROUBLE;
    return cli.is_bisecting && exit_status == FD_EXIT_TROUBLE ? FD_EXIT_SKIP : exit_status;
}
