/* The optimizers' settings. Ranks may group their parameters otherwise, so what is compared is the
 * set of values that each setting takes in a run. */
#include "analysis/boundaries/blame.h"
#include "trace/describe.h"

typedef struct setting {
    const fd_node *mark;
    const char *name;
    double value;
} setting;

typedef FD_VECTOR(setting) settings;

static void add_settings(fd_arena *arena, const fd_node *mark, fd_map *seen, settings *found) {
    for (uint32_t i = 0; i < mark->op->argument_count; i++) {
        const fd_argument *argument = &mark->op->arguments[i];
        const char *name = fd_slot_name(arena, mark->op->site, argument->slot);
        if (argument->type == FD_REAL && !isnan(argument->real) &&
            fd_is_one_of(name, "lr weight_decay momentum dampening nesterov eps alpha betas[0] "
                               "betas[1] amsgrad maximize") &&
            !fd_map_put(arena, seen, fd_mix(fd_hash_string(name), (uint64_t)argument->integer),
                        1)) {
            FD_PUSH(arena, *found, (setting){mark, name, argument->real});
        }
    }
}

static settings settings_of(fd_match *match, int side, int64_t step) {
    const fd_run_view *run_view = &match->analysis->run_views[side];
    settings found = {0};
    fd_map seen = {0};
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
        for (size_t k = 0; graph && k < graph->step.op_count; k++) {
            if (graph->nodes[k].op->site->role == FD_HYPERPARAMETERS) {
                add_settings(match->scratch, &graph->nodes[k], &seen, &found);
            }
        }
    }
    return found;
}

/* The nearest setting of that name, or NULL. */
static const setting *nearest(const settings *among, const setting *wanted) {
    const setting *best = NULL;
    for (size_t i = 0; i < among->count; i++) {
        const setting *other = &among->items[i];
        if (fd_equal(other->name, wanted->name) &&
            (!best || fabs(other->value - wanted->value) < fabs(best->value - wanted->value))) {
            best = other;
        }
    }
    return best;
}

static void describe(fd_match *match, const setting *const pair[2], fd_finding *finding) {
    fd_report *report = match->analysis->report;
    *finding = fd_finding_at(report, FD_CAUSE_ARGUMENT, pair[!match->guide]->mark);
    for (int side = 0; side < 2; side++) {
        finding->locations[side] = fd_location_of(report, pair[side]->mark);
        finding->ranks[side] = fd_rank_of(pair[side]->mark);
    }
    finding->text.summary =
        fd_report_format(report, "The optimizer steps with %s %s against %s.", pair[0]->name,
                         fd_number_text(match->scratch, pair[0]->value, false),
                         fd_number_text(match->scratch, pair[1]->value, false));
    finding->text.next =
        "Check whether the setting, or its schedule, depends on the number of ranks.";
}

bool fd_blame_settings(fd_match *match, int64_t step, fd_finding *finding) {
    const settings sides[] = {settings_of(match, 0, step), settings_of(match, 1, step)};
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < sides[side].count; i++) {
            const setting *own = &sides[side].items[i];
            const setting *other = nearest(&sides[!side], own);
            if (other && fabs(other->value - own->value) > FD_ERROR_FLOOR * fabs(own->value)) {
                describe(match, (const setting *const[]){side ? other : own, side ? own : other},
                         finding);
                return true;
            }
        }
    }
    return false;
}

double fd_learning_rate(fd_match *match, int64_t step) {
    const settings all = settings_of(match, match->guide, step);
    double largest = 0;
    for (size_t i = 0; i < all.count; i++) {
        largest = fd_equal(all.items[i].name, "lr") ? fmax(largest, all.items[i].value) : largest;
    }
    return largest;
}
