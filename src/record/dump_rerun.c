/* A rerun for `confirm`. When the process has saved what was requested, or can no longer, it closes
 * its trace and sleeps until it is killed, so that the job overwrites nothing more. */
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/files.h"
#include "firstdiff/replay.h"
#include "record/dump.h"
#include "trace/reader.h"

enum { GPU_PATIENCE_SECONDS = 10 };

typedef struct part_check {
    fd_call *call;
    fd_part part;
    bool is_over;
    fd_run run;
} part_check;

static void (*replayer)(const char *folder, uint32_t times);

void fd_set_replayer(void (*replay)(const char *folder, uint32_t times)) { replayer = replay; }

static bool matches_target(const fd_recorder *recorder, fd_part part, const fd_site *site) {
    const fd_target *target = &recorder->dumper->request.targets[part];
    return (recorder->dumper->missing & 1U << part) && target->step == recorder->step &&
           target->key == fd_site_key(site);
}

fd_part fd_requested_part(const fd_recorder *recorder, const fd_site *site) {
    const fd_dumper *dumper = recorder->dumper;
    fd_part part = FD_PART_OP;
    while (part < FD_PART_COUNT &&
           !(matches_target(recorder, part, site) &&
             dumper->occurrences[part] + 1 == dumper->request.targets[part].occurrence)) {
        part++;
    }
    return part;
}

static fd_status count_attempts(void *context, fd_error *error) {
    part_check *check = context;
    const fd_recorder *recorder = check->call->recorder;
    fd_dumper *dumper = recorder->dumper;
    const uint64_t rank = dumper->request.rank ? dumper->request.rank - 1 : 0;
    dumper->attempt = 1;
    FD_TRY(fd_run_open(recorder->folder, &check->run, error));
    for (size_t i = 0; i < check->run.processes.count; i++) {
        const fd_process *process = check->run.processes.items[i];
        dumper->attempt += (uint64_t)process->rank == rank &&
                           process->identity != recorder->writer.output.identity;
    }
    return FD_OK;
}

static bool is_requested_process(part_check *check) {
    const fd_recorder *recorder = check->call->recorder;
    const fd_dumper *dumper = recorder->dumper;
    const char *rank = fd_stated_rank(recorder);
    if ((rank ? strtoull(rank, NULL, 10) + 1 : 0) != dumper->request.rank) {
        return false;
    }
    if (dumper->request.attempt && !dumper->attempt) {
        fd_catch_oom(count_attempts, check, NULL);
        fd_run_close(&check->run);
    }
    return dumper->attempt == dumper->request.attempt;
}

/* A spawned process learns its rank only when it joins its group. Until then its values tell. */
static bool has_requested_values(const fd_call *call, fd_part part) {
    const fd_dump_request *request = &call->recorder->dumper->request;
    if (!request->rank || fd_stated_rank(call->recorder)) {
        return false;
    }
    const fd_safetensors *contents = &call->dump->contents;
    uint64_t digests = 0;
    for (size_t i = 0; i < contents->tensors.count; i++) {
        fd_fingerprint print = {0};
        fd_fingerprint_tensor(&contents->tensors.items[i].tensor, FD_DIGEST_ONLY, NULL, &print,
                              NULL);
        digests += print.digest;
    }
    return digests == request->targets[part].digests;
}

static bool can_still_save(const fd_recorder *recorder) {
    const fd_dumper *dumper = recorder->dumper;
    for (unsigned part = 0; part < FD_PART_COUNT; part++) {
        if ((dumper->missing & 1U << part) &&
            dumper->request.targets[part].step >= recorder->step) {
            return true;
        }
    }
    return false;
}

static fd_status check_part(void *context, fd_error *error) {
    (void)error;
    part_check *check = context;
    const fd_recorder *recorder = check->call->recorder;
    fd_dumper *dumper = recorder->dumper;
    const fd_site site = fd_site_of_call(check->call);
    const fd_part part = fd_requested_part(recorder, &site);
    for (fd_part each = FD_PART_OP; each < FD_PART_COUNT; each++) {
        dumper->occurrences[each] += matches_target(recorder, each, &site);
    }
    if (part != FD_PART_COUNT && check->call->dump &&
        (is_requested_process(check) || has_requested_values(check->call, part))) {
        check->part = part;
        dumper->missing &= ~(1U << part);
        check->is_over = !can_still_save(recorder);
    } else if (!can_still_save(recorder)) {
        check->is_over = is_requested_process(check);
    }
    return FD_OK;
}

static fd_status save_part(void *context, fd_error *error) {
    const part_check *check = context;
    fd_dump *dump = check->call->dump;
    const char *path = fd_part_path(&dump->arena, check->call->recorder->folder, check->part);
    return fd_safetensors_write(&dump->arena, &dump->contents, path, error);
}

static fd_status close_trace(void *context, fd_error *error) {
    fd_recorder *recorder = context;
    FD_TRY(fd_writer_finish(&recorder->writer, FD_RAISED, error));
    return FD_FAIL(error, FD_INVALID, "`firstdiff confirm` has what it asked for");
}

static _Noreturn void wait_to_be_killed(const fd_recorder *recorder, const char *trouble) {
    char draft[PATH_MAX];
    char path[PATH_MAX];
    snprintf(draft, sizeof draft, "%s/." FD_DONE_FILE, recorder->folder);
    snprintf(path, sizeof path, "%s/" FD_DONE_FILE, recorder->folder);
    fd_write_file(draft, O_CREAT | O_TRUNC, trouble, strlen(trouble), NULL);
    const bool is_heard = rename(draft, path) == 0 || access(path, F_OK) == 0;
    while (true) {
        /* Nobody else would end a rerun whose supervisor has been killed. */
        if (!is_heard || kill((pid_t)recorder->dumper->request.supervisor, 0) != 0) {
            raise(SIGKILL);
        }
        sleep(1);
    }
}

void fd_serve_dump_request(fd_call *call) {
    fd_recorder *recorder = call->recorder;
    fd_dump *dump = call->dump;
    part_check check = {.call = call, .part = FD_PART_COUNT};
    fd_locked(recorder, check_part, &check);
    const bool is_wanted = check.part != FD_PART_COUNT;
    if (is_wanted && dump->status == FD_OK) {
        dump->status = fd_catch_oom(save_part, &check, &dump->error);
    }
    const bool has_failed = is_wanted && dump->status != FD_OK;
    if (!check.is_over && !has_failed) {
        return;
    }
    fd_queue_finish(recorder, GPU_PATIENCE_SECONDS);
    fd_locked(recorder, close_trace, recorder);
    if (is_wanted && !has_failed && dump->will_replay && replayer) {
        replayer(recorder->folder, (uint32_t)recorder->dumper->request.replays);
    }
    wait_to_be_killed(recorder, has_failed ? dump->error.message : "");
}
