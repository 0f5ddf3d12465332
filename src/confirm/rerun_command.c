#include "confirm/rerun_command.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/secrets.h"
#include "base/text.h"
#include "trace/format.h"
#include "trace/reader.h"
#include "trace/writer.h"

#define VARIABLE_KEY "env."

static const char *fact_of(const fd_facts *facts, const char *key) {
    const char *value = fd_fact_at(facts, key, INT64_MAX);
    return value ? value : "";
}

bool fd_split_command(fd_arena *arena, const char *text, fd_strings *words) {
    while (*(text += strspn(text, " "))) {
        fd_text word = {.arena = arena};
        while (*text && *text != ' ') {
            const char *closing = *text == '\'' ? strchr(text + 1, '\'') : NULL;
            if (closing) {
                fd_append_bytes(&word, text + 1, (size_t)(closing - text - 1));
                text = closing + 1;
            } else if (*text == '\'' || fd_equal(text, "\\")) {
                return false;
            } else {
                text += *text == '\\';
                fd_append_bytes(&word, text++, 1);
            }
        }
        FD_PUSH(arena, *words, fd_text_string(&word));
    }
    return words->count > 0;
}

static fd_status check_origin(fd_arena *arena, const fd_run *run, fd_error *error) {
    char host[256] = "";
    gethostname(host, sizeof host - 1);
    const char *its_host = fact_of(&run->facts, "launch.host");
    const char *its_user = fact_of(&run->facts, "launch.user");
    struct stat folder;
    const char *objection = NULL;
    if (!fd_equal(its_host, host)) {
        objection = fd_format(arena, "was recorded on another machine, '%.100s'", its_host);
    } else if (!fd_equal(its_user, fd_format(arena, "%u", (unsigned)getuid()))) {
        objection = fd_format(arena, "was recorded by another user, number %.20s", its_user);
    } else if (stat(run->folder, &folder) == 0 && folder.st_uid != getuid()) {
        objection = "belongs to another user";
    }
    return objection ? FD_FAIL(error, FD_INVALID,
                               "%s %s, so nothing was run. If you trust it, pass --force; with "
                               "--dry-run as well, that only shows what would be run",
                               run->folder, objection)
                     : FD_OK;
}

/* Only `firstdiff record` notes an exit status. A program that records itself would, if it ran
 * again, record over the very run that we are to leave alone. */
static bool has_recorded_itself(const fd_process *process) {
    const bool is_python = *fact_of(&process->facts, "process.python");
    return !*fact_of(&process->run->facts, "launch.status") &&
           (!is_python || *fact_of(&process->facts, "record.joined_late"));
}

static fd_status restore_command(fd_arena *arena, const fd_command_source *source,
                                 fd_rerun_command *command, fd_error *error) {
    const fd_run *run = source->process->run;
    command->text = fact_of(&run->facts, "launch.command");
    if (!*command->text || has_recorded_itself(source->process)) {
        return FD_FAIL(error, FD_INVALID,
                       "%s has no command to rerun, as when a program records itself. Record it "
                       "with `firstdiff record`, or save its tensors with firstdiff.record(run, "
                       "dump=PATTERN)",
                       run->folder);
    }
    if (strstr(command->text, FD_MASK) && !source->force) {
        return FD_FAIL(error, FD_INVALID,
                       "a secret was masked as " FD_MASK " in the command of %s. Give the whole "
                       "command with --command-%c, or pass --force to run it as it stands: %s",
                       run->folder, source->side, command->text);
    }
    if (!fd_split_command(arena, command->text, &command->words)) {
        return FD_FAIL(error, FD_INVALID,
                       "the command of %s has broken quoting; give it with --command-%c",
                       run->folder, source->side);
    }
    return FD_OK;
}

static void change(fd_arena *arena, fd_rerun_command *command, const char *name,
                   const char *value) {
    const char *now = getenv(name);
    const bool is_so = value && now ? fd_equal(value, now) : value == now;
    if (!is_so && !(value && strstr(value, FD_MASK))) {
        FD_PUSH(arena, command->changes, (fd_fact){.key = name, .value = value});
    }
}

/* Variables that the trace has after its first setting were set by the job itself, and setting them
 * before its libraries load could change what it computes. */
static fd_facts inherited_variables(fd_arena *arena, const fd_process *process) {
    fd_facts variables = {0};
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        if (fd_starts_with(fact->key, "setting.")) {
            break;
        }
        if (fd_starts_with(fact->key, VARIABLE_KEY)) {
            FD_PUSH(arena, variables,
                    (fd_fact){.key = fact->key + strlen(VARIABLE_KEY), .value = fact->value});
        }
    }
    return variables;
}

/* A variable that differs by process is the launcher's to set. */
static bool is_shared(fd_arena *arena, const fd_run *run, const fd_fact *variable) {
    for (size_t i = 0; i < run->processes.count; i++) {
        const fd_facts others = inherited_variables(arena, run->processes.items[i]);
        const char *value = fd_fact_at(&others, variable->key, 0);
        if (!value || !fd_equal(value, variable->value)) {
            return false;
        }
    }
    return true;
}

static void restore_variables(fd_arena *arena, const fd_process *process,
                              fd_rerun_command *command) {
    const fd_facts recorded = inherited_variables(arena, process);
    for (size_t i = 0; i < recorded.count; i++) {
        const fd_fact *variable = &recorded.items[i];
        if (fd_is_relevant_variable(variable->key, strlen(variable->key)) &&
            is_shared(arena, process->run, variable)) {
            change(arena, command, variable->key, variable->value);
        }
    }
    for (char **variable = environ; *variable; variable++) {
        const char *name = fd_copy_string(arena, *variable, strcspn(*variable, "="));
        if (fd_is_relevant_variable(name, strlen(name)) && !fd_fact_at(&recorded, name, 0)) {
            change(arena, command, name, NULL);
        }
    }
    const char *python_path = fd_fact_at(&process->run->facts, "launch.python_path", 0);
    if (python_path) {
        change(arena, command, "PYTHONPATH", *python_path ? python_path : NULL);
    }
}

/* `python` and `torchrun` must be those of the environment that was recorded. */
static void restore_python(fd_arena *arena, const fd_process *process, fd_rerun_command *command) {
    const char *python = fact_of(&process->facts, "process.python");
    const char *path = getenv("PATH");
    if (*python != '/' || !path || strchr(python, ':')) {
        return;
    }
    const char *name = fd_base_name(python);
    for (char *rest = fd_format(arena, "%s", path); rest;) {
        const char *candidate = fd_format(arena, "%s/%s", strsep(&rest, ":"), name);
        if (fd_equal(candidate, python)) {
            return;
        }
        struct stat status;
        if (stat(candidate, &status) == 0 && S_ISREG(status.st_mode)) {
            break;
        }
    }
    change(arena, command, "PATH",
           fd_format(arena, "%.*s:%s", (int)(name - python - 1), python, path));
}

static void find_changed_files(fd_arena *arena, const fd_process *process,
                               fd_rerun_command *command) {
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        if (!fd_starts_with(fact->key, FD_SOURCE_KEY "/")) {
            continue;
        }
        const char *file = fact->key + strlen(FD_SOURCE_KEY);
        if (!fd_source_has_hash(arena, file, fact->value)) {
            FD_PUSH(arena, command->changed_files, file);
        }
    }
}

fd_status fd_make_rerun_command(fd_arena *arena, const fd_command_source *source,
                                fd_rerun_command *command, fd_error *error) {
    const fd_process *process = source->process;
    const fd_run *run = process->run;
    if (!source->force) {
        FD_TRY(check_origin(arena, run, error));
    }
    if (source->replacement) {
        command->text = source->replacement;
        FD_PUSH(arena, command->words, "/bin/sh");
        FD_PUSH(arena, command->words, "-c");
        FD_PUSH(arena, command->words, source->replacement);
    } else {
        FD_TRY(restore_command(arena, source, command, error));
    }
    FD_PUSH(arena, command->words, NULL);
    command->masked_text =
        source->replacement ? fd_mask_secrets(arena, command->text) : command->text;
    command->directory = fact_of(&run->facts, "launch.directory");
    if (access(fd_format(arena, "%s/.", command->directory), X_OK) != 0 || !*command->directory) {
        if (!source->replacement) {
            return FD_FAIL(error, FD_MISSING,
                           "%s was recorded in '%s', which is gone; restore that folder, or give "
                           "--command-%c, which then runs in the current one",
                           run->folder, command->directory, source->side);
        }
        command->directory = ".";
    }
    restore_variables(arena, process, command);
    restore_python(arena, process, command);
    find_changed_files(arena, process, command);
    command->deterministic = *fact_of(&process->facts, "setting.pinned");
    const int64_t first_step = process->steps.items[0].number;
    command->steps = first_step ? fd_format(arena, "%" PRId64 ":", first_step) : NULL;
    return FD_OK;
}
