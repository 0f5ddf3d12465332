/* A rerun proves something about its run only if it saved the very tensors that the trace saw. If
 * it did not, its own trace shows where it first deviated. */
#include <inttypes.h>
#include <unistd.h>

#include "base/files.h"
#include "base/text.h"
#include "confirm/confirmation.h"
#include "trace/reader.h"

enum { LONGEST_TROUBLE = 4096, MOST_REASONS = 3 };

typedef struct match_counts {
    const fd_saved_op *unsaved; /* the first of each */
    const fd_saved_op *astray;
    const fd_expected *stray;
    bool has_other_inputs;
} match_counts;

static bool has_layout(const fd_tensor *tensor, const fd_layout *layout) {
    return tensor->dtype == layout->dtype && tensor->ndim == layout->ndim &&
           (!layout->ndim ||
            !memcmp(tensor->shape, layout->shape, (size_t)layout->ndim * sizeof *layout->shape));
}

static void check_tensor(const fd_tensor *saved, fd_expected *expected) {
    expected->matches_trace = saved && has_layout(saved, expected->layout);
    if (expected->matches_trace) {
        fd_tensor tensor = *saved;
        tensor.global_shape = expected->layout->global_shape;
        tensor.global_offset = expected->layout->global_offset;
        fd_fingerprint print = {0};
        fd_fingerprint_tensor(&tensor, FD_DIGEST_ONLY, NULL, &print, NULL);
        expected->saved_digest = print.digest;
        expected->matches_trace = !expected->has_digest || print.digest == expected->digest;
    }
}

static fd_status check_saved_op(fd_confirmation *confirmation, fd_rerun *rerun, fd_part part,
                                match_counts *counts, fd_error *error) {
    fd_arena *arena = &confirmation->arena;
    fd_saved_op *saved_op = &rerun->saved_ops[part];
    const char *path = fd_part_path(arena, rerun->folder, part);
    if (access(path, F_OK) != 0) {
        counts->unsaved = counts->unsaved ? counts->unsaved : saved_op;
        return FD_OK;
    }
    FD_TRY(fd_safetensors_open(arena, path, &saved_op->saved, error));
    saved_op->path = path;
    size_t left_out = 0;
    for (size_t i = 0; i < saved_op->tensors.count; i++) {
        fd_expected *expected = &saved_op->tensors.items[i];
        const fd_tensor *saved = fd_safetensors_find(&saved_op->saved, expected->name);
        if (!saved && !expected->has_digest) {
            left_out++;
            continue;
        }
        check_tensor(saved, expected);
        if (!expected->matches_trace && !counts->stray) {
            counts->astray = saved_op;
            counts->stray = expected;
        }
        counts->has_other_inputs |= !expected->matches_trace && expected->is_input;
    }
    if (left_out) {
        FD_PUSH(arena, confirmation->notes,
                fd_format(arena,
                          "In run %c, %zu of the tensors of %s could not be saved: they have no "
                          "values that firstdiff can read.",
                          fd_rerun_letter(confirmation, rerun), left_out,
                          fd_site_title(arena, saved_op->site)));
    }
    return FD_OK;
}

static const fd_op *next_work(const fd_step *step, size_t *at) {
    while (*at < step->op_count) {
        const fd_op *op = &step->ops[(*at)++];
        const fd_kind kind = op->site->kind;
        if (kind != FD_MARK && kind != FD_VIEW && kind != FD_ALLOCATE) {
            return op;
        }
    }
    return NULL;
}

static bool writes_differ(const fd_op *a, const fd_op *b) {
    bool differs = a->access_count != b->access_count;
    for (uint32_t i = 0; !differs && i < a->access_count; i++) {
        const fd_access *x = &a->accesses[i];
        const fd_access *y = &b->accesses[i];
        differs = x->use == FD_WRITES && x->slot != FD_HIDDEN_SLOT &&
                  (x->layout->type_key != y->layout->type_key || x->digest != y->digest);
    }
    return differs;
}

/* The recorded step is in the first scratch step, and the rerun's in the second. */
static const char *deviation_in_steps(fd_confirmation *confirmation, fd_rerun *rerun) {
    size_t at[2] = {0, 0};
    while (true) {
        const fd_op *recorded = next_work(&confirmation->steps[0], &at[0]);
        const fd_op *repeated = next_work(&confirmation->steps[1], &at[1]);
        if (!recorded || !repeated) {
            return NULL;
        }
        const bool is_same_op = fd_site_key(recorded->site) == fd_site_key(repeated->site);
        if (!is_same_op || writes_differ(recorded, repeated)) {
            rerun->departs_early = recorded->serial < rerun->saved_ops[FD_PART_OP].serial;
            return is_same_op ? fd_format(&confirmation->arena, "%s gives other values",
                                          repeated->site->name)
                              : fd_format(&confirmation->arena, "it runs %s in place of %s",
                                          repeated->site->name, recorded->site->name);
        }
    }
}

static fd_status explain_deviation(fd_confirmation *confirmation, fd_rerun *rerun,
                                   const fd_process *repeated, fd_text *explanation,
                                   fd_error *error) {
    for (size_t i = 0; i < repeated->steps.count; i++) {
        const fd_step_entry *entry = &repeated->steps.items[i];
        const fd_step_entry *recorded = fd_find_step(rerun->process, entry->number);
        if (!recorded ||
            (entry->summary.ending == FD_STEPPED &&
             entry->summary.digests[FD_NO_ROLE] == recorded->summary.digests[FD_NO_ROLE])) {
            continue;
        }
        FD_TRY(fd_load_scratch_step(confirmation, 0, rerun->process, recorded, error));
        FD_TRY(fd_load_scratch_step(confirmation, 1, repeated, entry, error));
        const char *departure = deviation_in_steps(confirmation, rerun);
        if (departure) {
            fd_append(explanation, " It first departs at step %" PRId64 ", where %s.",
                      entry->number, departure);
            break;
        }
    }
    return FD_OK;
}

static bool is_setup(const char *key) {
    return fd_starts_with(key, "setting.") || fd_starts_with(key, "package.") ||
           fd_is_one_of(key, "torch.version python.version cpu.model cpu.capability");
}

static void explain_other_setup(fd_rerun *rerun, const fd_process *repeated, fd_text *explanation) {
    size_t reasons = 0;
    for (; reasons < rerun->launch.changed_files.count && reasons < MOST_REASONS; reasons++) {
        fd_append(explanation, " %s has changed since it was recorded.",
                  rerun->launch.changed_files.items[reasons]);
    }
    for (size_t i = 0; repeated && i < repeated->facts.count && reasons < MOST_REASONS; i++) {
        const fd_fact *fact = &repeated->facts.items[i];
        const char *was =
            is_setup(fact->key) ? fd_fact_at(&rerun->process->facts, fact->key, fact->step) : NULL;
        if (was && !fd_equal(was, fd_fact_at(&repeated->facts, fact->key, fact->step))) {
            fd_append(explanation, " Its %s is %s, and was %s.", fact->key, fact->value, was);
            reasons++;
        }
    }
    rerun->has_other_setup = reasons > 0;
}

static fd_status explain_mismatch(fd_confirmation *confirmation, fd_rerun *rerun,
                                  fd_text *explanation, fd_error *error) {
    const bool has_trace = fd_run_open(rerun->folder, &rerun->repeated, NULL) == FD_OK;
    const fd_process *repeated =
        has_trace ? fd_process_at(&rerun->repeated, rerun->process->rank, rerun->process->attempt)
                  : NULL;
    rerun->departs_early = true;
    if (repeated) {
        FD_TRY(explain_deviation(confirmation, rerun, repeated, explanation, error));
    }
    explain_other_setup(rerun, repeated, explanation);
    for (size_t i = 0; has_trace && i < rerun->repeated.problems.count && i < MOST_REASONS; i++) {
        fd_append(explanation, " While it ran: %s.", rerun->repeated.problems.items[i]);
    }
    return FD_OK;
}

fd_status fd_verify_rerun(fd_confirmation *confirmation, fd_rerun *rerun, fd_error *error) {
    fd_arena *arena = &confirmation->arena;
    match_counts counts = {0};
    for (fd_part part = FD_PART_OP; part < FD_PART_COUNT; part++) {
        if (rerun->saved_ops[part].site) {
            FD_TRY(check_saved_op(confirmation, rerun, part, &counts, error));
        }
    }
    size_t size = 0;
    const char *trouble = fd_read_file(arena, fd_format(arena, "%s/" FD_DONE_FILE, rerun->folder),
                                       LONGEST_TROUBLE, &size);
    fd_text explanation = {.arena = arena};
    fd_append(&explanation, "The rerun of %c ", fd_rerun_letter(confirmation, rerun));
    if (counts.unsaved && size) {
        rerun->result = FD_NOT_SAVED;
        fd_append(&explanation, "could not save its tensors: %s.", trouble);
    } else if (counts.unsaved) {
        rerun->result = FD_NOT_REACHED;
        fd_append(&explanation,
                  "does not follow its trace: it %s without reaching %s of step %" PRId64 ".",
                  rerun->ending ? rerun->ending : "went on",
                  fd_site_title(arena, counts.unsaved->site), counts.unsaved->step);
    } else if (counts.stray) {
        rerun->result = counts.has_other_inputs ? FD_DEVIATED : FD_SAME_INPUTS;
        fd_append(&explanation, "does not follow its trace: %s of %s is not as it was recorded.",
                  counts.stray->name, fd_site_title(arena, counts.astray->site));
    } else {
        rerun->result = FD_REPRODUCED;
        fd_append(&explanation, "saved the very tensors that its trace fingerprinted.");
    }
    if (rerun->result != FD_REPRODUCED && rerun->result != FD_NOT_SAVED) {
        FD_TRY(explain_mismatch(confirmation, rerun, &explanation, error));
    }
    rerun->explanation = fd_text_string(&explanation);
    return FD_OK;
}
