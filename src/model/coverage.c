/* Work is counted in ops that compute. One is seen if all its tensors have fingerprints. A
 * mark without one counts as an unseen op, since something has made what it could not read. Unseen
 * code counts as a single op each time that it runs, so where there is any the share is a ceiling.
 * A step's summary mostly says that nothing was missed, and then its ops are not decoded. */
#include "model/coverage.h"

#include "graph/dataflow.h"
#include "model/location.h"
#include "trace/reader.h"

typedef struct census {
    const fd_process *process;
    const fd_step_entry *entry;
    fd_step step;
} census;

static bool has_unreadable_tensor(const fd_op *op) {
    const fd_kind kind = op->site->kind;
    for (uint32_t i = 0; i < op->access_count; i++) {
        if (op->accesses[i].evidence == FD_UNREADABLE) {
            return kind != FD_VIEW && kind != FD_ALLOCATE;
        }
    }
    return false;
}

static fd_status load(void *context, fd_error *error) {
    census *taken = context;
    return fd_step_load(taken->process, taken->entry, &taken->step, error);
}

/* A step that cannot be read is all unseen. The analysis reports the damage. */
static void count_missed(fd_coverage *coverage, const fd_process *process,
                         const fd_step_entry *entry) {
    census taken = {process, entry, {.op_count = 0}};
    const fd_status status = fd_catch_oom(load, &taken, NULL);
    uint64_t missed = status == FD_OK ? 0 : entry->summary.computed;
    for (size_t i = 0; status == FD_OK && i < taken.step.op_count; i++) {
        const fd_op *op = &taken.step.ops[i];
        coverage->unseen_regions += fd_hides_work(op->site);
        const bool is_missed = fd_hides_work(op->site) || has_unreadable_tensor(op);
        coverage->ops += is_missed && op->site->kind == FD_MARK;
        missed += is_missed && op->site->kind != FD_MARK;
    }
    fd_arena_free(&taken.step.arena);
    coverage->seen -= missed < entry->summary.computed ? missed : entry->summary.computed;
}

static void measure_process(fd_coverage *coverage, const fd_process *process) {
    bool hides_work = false;
    for (size_t i = 1; i < process->sites.count; i++) {
        hides_work |= fd_hides_work(process->sites.items[i]);
        coverage->has_kernels |= (process->sites.items[i]->traits & FD_KERNEL) != 0;
    }
    for (size_t i = 0; i < process->steps.count; i++) {
        const fd_step_entry *entry = &process->steps.items[i];
        if (entry->is_dropped) {
            continue;
        }
        coverage->ops += entry->summary.computed;
        coverage->seen += entry->summary.computed;
        if (entry->summary.unreadable || (hides_work && (entry->summary.kinds & 1U << FD_REGION))) {
            count_missed(coverage, process, entry);
        }
    }
}

void fd_measure_coverage(fd_report *report, const fd_run *run) {
    for (size_t i = 0; i < run->processes.count; i++) {
        measure_process(&report->coverage, run->processes.items[i]);
    }
    if (report->coverage.unseen_regions && report->question == FD_ASKED_DIFF) {
        fd_add_message(
            report, &report->warnings,
            "Some work ran unseen, in CUDA graphs or in compiled kernels that an earlier "
            "firstdiff recorded, so a difference born there cannot be placed.");
    }
}
