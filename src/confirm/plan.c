/* The finding's op is saved in each run that has it. The traces already tell whether its tensors
 * will differ. Where they will not, or cannot be paired, as when the op runs on one side only, the
 * reruns go on to a loss, gradient or other training state that does. */
#include "base/hash.h"
#include "base/occurrence.h"
#include "base/text.h"
#include "confirm/confirmation.h"
#include "trace/reader.h"

static void target_op(fd_confirmation *confirmation, int side, fd_part part, const fd_op *op) {
    fd_arena *arena = &confirmation->arena;
    const fd_step *step = &confirmation->steps[side];
    fd_saved_op *saved_op = &confirmation->reruns[side].saved_ops[part];
    fd_target *target = &confirmation->reruns[side].dump_request.targets[part];
    *saved_op = (fd_saved_op){.site = op->site,
                              .step = step->number,
                              .serial = op->serial,
                              .draws = op->extras->draw != NULL};
    *target = (fd_target){.step = (uint64_t)step->number, .key = fd_site_key(op->site)};
    for (const fd_op *earlier = step->ops; earlier <= op; earlier++) {
        target->occurrence += fd_site_key(earlier->site) == target->key;
    }
    fd_map counts = {0};
    for (const fd_access *access = op->accesses; access < op->accesses + op->access_count;
         access++) {
        const bool has_digest = access->evidence >= FD_DIGEST;
        if (fd_is_saved_access(op->site, access->slot, access->use)) {
            target->digests += has_digest ? access->digest : 0;
            FD_PUSH(arena, saved_op->tensors,
                    (fd_expected){
                        .name = fd_saved_name(arena, &counts, op->site, access->slot, access->use),
                        .layout = access->layout,
                        .storage = access->storage,
                        .digest = access->digest,
                        .has_digest = has_digest,
                        .is_input = access->use == FD_READS});
        }
    }
}

static fd_status target_wait(fd_confirmation *confirmation, int side, fd_error *error) {
    const fd_rerun *rerun = &confirmation->reruns[side];
    const fd_saved_op *launch = &rerun->saved_ops[FD_PART_OP];
    const fd_step *step = &confirmation->steps[side];
    for (int64_t later = 0; later <= FD_LONGEST_FLIGHT_STEPS; later++) {
        const fd_step_entry *entry = fd_find_step(rerun->process, launch->step + later);
        if (entry) {
            FD_TRY(fd_load_scratch_step(confirmation, side, rerun->process, entry, error));
        }
        for (size_t i = 0; entry && i < step->op_count; i++) {
            if (step->ops[i].site->kind == FD_WAIT && step->ops[i].link == launch->serial) {
                target_op(confirmation, side, FD_PART_WAIT, &step->ops[i]);
                return FD_OK;
            }
        }
    }
    return FD_OK;
}

static fd_status target_location(fd_confirmation *confirmation, const fd_location *location,
                                 fd_error *error) {
    fd_rerun *rerun = &confirmation->reruns[location->side];
    rerun->process = fd_process_at(&rerun->run, location->rank, location->attempt);
    const fd_step_entry *entry =
        rerun->process ? fd_find_step_of(rerun->process, location->serial) : NULL;
    if (!entry) {
        return FD_FAIL(error, FD_INVALID, "%s has changed while it was read; try again",
                       rerun->run.folder);
    }
    FD_TRY(fd_load_scratch_step(confirmation, location->side, rerun->process, entry, error));
    const fd_op *op =
        &confirmation->steps[location->side].ops[location->serial - entry->first_serial];
    target_op(confirmation, location->side, FD_PART_OP, op);
    return op->site->kind == FD_LAUNCH ? target_wait(confirmation, location->side, error) : FD_OK;
}

static bool same_shape(const fd_layout *a, const fd_layout *b) {
    return a->ndim == b->ndim &&
           (!a->ndim || !memcmp(a->shape, b->shape, (size_t)a->ndim * sizeof *a->shape));
}

static bool will_differ(const fd_confirmation *confirmation, fd_part part) {
    const fd_saved_op *saved_op = &confirmation->reruns[0].saved_ops[part];
    for (size_t i = 0; fd_is_same_op(confirmation, part) && i < saved_op->tensors.count; i++) {
        const fd_expected *a = &saved_op->tensors.items[i];
        const fd_expected *b = fd_expected_named(&confirmation->reruns[1].saved_ops[part], a->name);
        if (b && a->has_digest && b->has_digest && a->digest != b->digest &&
            same_shape(a->layout, b->layout)) {
            return true;
        }
    }
    return false;
}

static uint64_t state_roles(const fd_process *process) {
    const uint64_t training = 1U << FD_LOSS | 1U << FD_GRADIENT | 1U << FD_PARAMETER |
                              1U << FD_BUFFER | 1U << FD_OPTIMIZER_STATE | 1U << FD_LEAF_GRADIENT;
    return process->roles & 1U << FD_LOSS ? training : training | 1U << FD_MODEL_OUTPUT;
}

/* What a mark of training state is known by in both runs; 0 for any other op. */
static uint64_t state_key(fd_arena *arena, fd_map *counts, uint64_t roles, const fd_op *op) {
    if (op->site->kind != FD_MARK || !(roles & 1U << op->site->role) || op->access_count != 1 ||
        op->accesses[0].evidence < FD_DIGEST) {
        return 0;
    }
    const uint64_t key = fd_mix(fd_hash_string(op->site->name), op->site->role);
    const uint64_t earlier = fd_count_occurrence(arena, counts, key);
    return fd_mix(key, earlier) | 1;
}

static bool follows_op(const fd_rerun *rerun, const fd_op *mark) {
    return mark->serial > rerun->saved_ops[FD_PART_OP].serial;
}

static bool is_written_by_op(const fd_rerun *rerun, const fd_op *mark) {
    for (int part = FD_PART_OP; part <= FD_PART_WAIT; part++) {
        const fd_saved_op *saved_op = &rerun->saved_ops[part];
        for (size_t i = 0; i < saved_op->tensors.count; i++) {
            if (!saved_op->tensors.items[i].is_input &&
                saved_op->tensors.items[i].storage == mark->accesses[0].storage) {
                return true;
            }
        }
    }
    return false;
}

/* The state that the finding's chain leads to, if that is on the op's rank. */
static const fd_chain_link *end_of_chain(const fd_finding *finding) {
    const fd_chain_link *end =
        finding->chain.count ? &finding->chain.items[finding->chain.count - 1] : NULL;
    return end && end->rank == finding->rank ? end : NULL;
}

/* Scores a pair of marks by how surely the op affects them, since other state may differ for other
 * reasons. 0 if they cannot be used. */
static int relevance(fd_confirmation *confirmation, const fd_op *a, const fd_op *b) {
    const fd_rerun *reruns = confirmation->reruns;
    if (!follows_op(&reruns[0], a) || !follows_op(&reruns[1], b) ||
        (a->accesses[0].digest == b->accesses[0].digest &&
         a->accesses[0].layout->type_key == b->accesses[0].layout->type_key)) {
        return 0;
    }
    if (is_written_by_op(&reruns[0], a) || is_written_by_op(&reruns[1], b)) {
        return 3;
    }
    const fd_chain_link *end = end_of_chain(confirmation->finding);
    return end && fd_equal(end->name, fd_site_title(&confirmation->steps[0].arena, a->site)) ? 2
                                                                                             : 1;
}

static bool target_state_in_steps(fd_confirmation *confirmation, uint64_t roles) {
    fd_step *steps = confirmation->steps;
    fd_map counts[2] = {{0}, {0}};
    fd_map marks_of_b = {0};
    for (size_t i = 0; i < steps[1].op_count; i++) {
        const uint64_t key = state_key(&steps[1].arena, &counts[1], roles, &steps[1].ops[i]);
        if (key) {
            fd_map_put(&steps[1].arena, &marks_of_b, key, i + 1);
        }
    }
    const fd_op *best[2] = {NULL, NULL};
    int most = 0;
    for (const fd_op *a = steps[0].ops; a < steps[0].ops + steps[0].op_count; a++) {
        const uint64_t key = state_key(&steps[0].arena, &counts[0], roles, a);
        const uint64_t found = key ? fd_map_get(&marks_of_b, key) : 0;
        const int score = found ? relevance(confirmation, a, &steps[1].ops[found - 1]) : 0;
        if (score > most) {
            most = score;
            best[0] = a;
            best[1] = &steps[1].ops[found - 1];
        }
    }
    for (int side = 0; most && side < 2; side++) {
        target_op(confirmation, side, FD_PART_STATE, best[side]);
    }
    return most;
}

static bool state_may_differ(const fd_summary *a, const fd_summary *b, uint64_t roles) {
    bool differs = a->ending == FD_CUT || b->ending == FD_CUT;
    for (unsigned role = 0; role < FD_ROLE_COUNT; role++) {
        differs |= (roles & 1U << role) && a->digests[role] != b->digests[role];
    }
    return differs;
}

static fd_status target_state(fd_confirmation *confirmation, fd_error *error) {
    const fd_process *a = confirmation->reruns[0].process;
    const fd_process *b = confirmation->reruns[1].process;
    const fd_chain_link *end = end_of_chain(confirmation->finding);
    const int64_t first_step = end ? end->step : confirmation->finding->step;
    for (size_t i = 0; a && b && i < a->steps.count; i++) {
        const fd_step_entry *entry = &a->steps.items[i];
        const fd_step_entry *other = fd_find_step(b, entry->number - confirmation->report->offset);
        if (entry->number >= first_step && other &&
            state_may_differ(&entry->summary, &other->summary, state_roles(a))) {
            FD_TRY(fd_load_scratch_step(confirmation, 0, a, entry, error));
            FD_TRY(fd_load_scratch_step(confirmation, 1, b, other, error));
            if (target_state_in_steps(confirmation, state_roles(a))) {
                break;
            }
        }
    }
    return FD_OK;
}

/* A restarted job is compared, attempt by attempt, with the other's last. */
static const fd_process *partner_of(const fd_process *process, const fd_run *other) {
    const fd_process *partner = NULL;
    for (int64_t attempt = process->attempt; !partner && attempt >= 0; attempt--) {
        partner = fd_process_at(other, process->rank, attempt);
    }
    return partner;
}

static void choose_process(fd_rerun *rerun) {
    const fd_process *process = rerun->process;
    const bool states_rank = fd_fact_at(&process->facts, "process.rank", INT64_MAX);
    const bool has_attempts = fd_process_at(&rerun->run, process->rank, 1);
    rerun->dump_request.rank = states_rank ? (uint64_t)process->rank + 1 : 0;
    rerun->dump_request.attempt = has_attempts ? (uint64_t)process->attempt + 1 : 0;
}

/* A replay could not draw the same numbers, nor call a kernel that is no op of PyTorch's. */
static bool can_replay(const fd_confirmation *confirmation) {
    const fd_saved_op *a = &confirmation->reruns[0].saved_ops[FD_PART_OP];
    return confirmation->finding->cause == FD_CAUSE_OPERATOR &&
           will_differ(confirmation, FD_PART_OP) && a->site->kind == FD_COMPUTE && !a->draws &&
           !(a->site->traits & FD_KERNEL);
}

fd_status fd_plan_reruns(fd_confirmation *confirmation, uint64_t replays, fd_error *error) {
    fd_rerun *reruns = confirmation->reruns;
    for (int side = 0; side < 2; side++) {
        FD_TRY(fd_run_open(confirmation->report->runs[side], &reruns[side].run, error));
        if (confirmation->finding->locations[side]) {
            FD_TRY(target_location(confirmation, confirmation->finding->locations[side], error));
        }
    }
    for (int side = 0; side < 2; side++) {
        if (!reruns[side].process && reruns[1 - side].process) {
            reruns[side].process = partner_of(reruns[1 - side].process, &reruns[side].run);
        }
    }
    if (!will_differ(confirmation, FD_PART_OP) && !will_differ(confirmation, FD_PART_WAIT)) {
        FD_TRY(target_state(confirmation, error));
    }
    for (int side = 0; side < 2; side++) {
        if (fd_is_planned(&reruns[side])) {
            choose_process(&reruns[side]);
            reruns[side].dump_request.replays = can_replay(confirmation) ? replays : 0;
        }
    }
    return FD_OK;
}
