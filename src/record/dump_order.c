/* A rerun for `confirm`. When the process has saved what was ordered, or can no longer, it closes
 * its trace and stands still until it is killed, so that the job overwrites nothing more. */
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/files.h"
#include "firstdiff/replay.h"
#include "record/dumper.h"
#include "trace/reader.h"

enum { GPU_PATIENCE_SECONDS = 10 };

typedef struct turn {
    fd_call *call;
    fd_part part;
    bool is_over;
    fd_run run;
} turn;

static void (*replayer)(const char *folder, uint32_t times);

void fd_set_replayer(void (*replay)(const char *folder, uint32_t times)) { replayer = replay; }

static bool is_like(const fd_recorder *recorder, fd_part part, const fd_site *site) {
    const fd_target *target = &recorder->dumper->order.targets[part];
    return (recorder->dumper->missing & 1U << part) && target->step == recorder->step &&
           target->key == fd_site_key(site);
}

fd_part fd_ordered_part(const fd_recorder *recorder, const fd_site *site) {
    const fd_dumper *dumper = recorder->dumper;
    fd_part part = FD_PART_OP;
    while (part < FD_PART_COUNT &&
           !(is_like(recorder, part, site) &&
             dumper->sightings[part] + 1 == dumper->order.targets[part].occurrence)) {
        part++;
    }
    return part;
}

static fd_status count_attempts(void *context, fd_error *error) {
    turn *now = context;
    const fd_recorder *recorder = now->call->recorder;
    fd_dumper *dumper = recorder->dumper;
    const uint64_t rank = dumper->order.rank ? dumper->order.rank - 1 : 0;
    dumper->attempt = 1;
    FD_TRY(fd_run_open(recorder->folder, &now->run, error));
    for (size_t i = 0; i < now->run.processes.count; i++) {
        const fd_process *process = now->run.processes.items[i];
        dumper->attempt += (uint64_t)process->rank == rank &&
                           process->identity != recorder->writer.output.identity;
    }
    return FD_OK;
}

static bool is_ordered_process(turn *now) {
    const fd_recorder *recorder = now->call->recorder;
    const fd_dumper *dumper = recorder->dumper;
    const char *rank = fd_stated_rank(recorder);
    if ((rank ? strtoull(rank, NULL, 10) + 1 : 0) != dumper->order.rank) {
        return false;
    }
    if (dumper->order.attempt && !dumper->attempt) {
        fd_catch_oom(count_attempts, now, NULL);
        fd_run_close(&now->run);
    }
    return dumper->attempt == dumper->order.attempt;
}

/* A spawned process learns its rank only when it joins its group. Until then its values tell. */
static bool has_ordered_values(const fd_call *call, fd_part part) {
    const fd_order *order = &call->recorder->dumper->order;
    if (!order->rank || fd_stated_rank(call->recorder)) {
        return false;
    }
    const fd_bundle *bundle = &call->dump->bundle;
    uint64_t digests = 0;
    for (size_t i = 0; i < bundle->tensors.count; i++) {
        fd_fingerprint print = {0};
        fd_fingerprint_tensor(&bundle->tensors.items[i].tensor, FD_DIGEST_ONLY, NULL, &print, NULL);
        digests += print.digest;
    }
    return digests == order->targets[part].digests;
}

static bool can_still_save(const fd_recorder *recorder) {
    const fd_dumper *dumper = recorder->dumper;
    for (unsigned part = 0; part < FD_PART_COUNT; part++) {
        if ((dumper->missing & 1U << part) && dumper->order.targets[part].step >= recorder->step) {
            return true;
        }
    }
    return false;
}

static fd_status take_turn(void *context, fd_error *error) {
    (void)error;
    turn *now = context;
    const fd_recorder *recorder = now->call->recorder;
    fd_dumper *dumper = recorder->dumper;
    const fd_site site = fd_site_of_call(now->call);
    const fd_part part = fd_ordered_part(recorder, &site);
    for (fd_part each = FD_PART_OP; each < FD_PART_COUNT; each++) {
        dumper->sightings[each] += is_like(recorder, each, &site);
    }
    if (part != FD_PART_COUNT && now->call->dump &&
        (is_ordered_process(now) || has_ordered_values(now->call, part))) {
        now->part = part;
        dumper->missing &= ~(1U << part);
        now->is_over = !can_still_save(recorder);
    } else if (!can_still_save(recorder)) {
        now->is_over = is_ordered_process(now);
    }
    return FD_OK;
}

static fd_status save_part(void *context, fd_error *error) {
    const turn *now = context;
    fd_dump *dump = now->call->dump;
    const char *path = fd_part_path(&dump->arena, now->call->recorder->folder, now->part);
    return fd_bundle_write(&dump->arena, &dump->bundle, path, error);
}

static fd_status close_trace(void *context, fd_error *error) {
    fd_recorder *recorder = context;
    FD_TRY(fd_writer_finish(&recorder->writer, FD_RAISED, error));
    return FD_FAIL(error, FD_INVALID, "`firstdiff confirm` has what it asked for");
}

static _Noreturn void stand_still(const fd_recorder *recorder, const char *trouble) {
    char draft[PATH_MAX];
    char path[PATH_MAX];
    snprintf(draft, sizeof draft, "%s/." FD_DONE_FILE, recorder->folder);
    snprintf(path, sizeof path, "%s/" FD_DONE_FILE, recorder->folder);
    fd_write_file(draft, O_CREAT | O_TRUNC, trouble, strlen(trouble), NULL);
    const bool is_heard = rename(draft, path) == 0 || access(path, F_OK) == 0;
    while (true) {
        /* Nobody else would end a rerun whose supervisor has been killed. */
        if (!is_heard || kill((pid_t)recorder->dumper->order.supervisor, 0) != 0) {
            raise(SIGKILL);
        }
        sleep(1);
    }
}

void fd_follow_order(fd_call *call) {
    fd_recorder *recorder = call->recorder;
    fd_dump *dump = call->dump;
    turn now = {.call = call, .part = FD_PART_COUNT};
    fd_locked(recorder, take_turn, &now);
    const bool is_wanted = now.part != FD_PART_COUNT;
    if (is_wanted && dump->status == FD_OK) {
        dump->status = fd_catch_oom(save_part, &now, &dump->error);
    }
    const bool has_failed = is_wanted && dump->status != FD_OK;
    if (!now.is_over && !has_failed) {
        return;
    }
    fd_backlog_finish(recorder, GPU_PATIENCE_SECONDS);
    fd_locked(recorder, close_trace, recorder);
    if (is_wanted && !has_failed && dump->will_replay && replayer) {
        replayer(recorder->folder, (uint32_t)recorder->dumper->order.replays);
    }
    stand_still(recorder, has_failed ? dump->error.message : "");
}
