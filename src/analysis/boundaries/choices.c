/* Whether two runs are compared at boundaries, which of them is the guide, and within what. */
#include <inttypes.h>

#include "analysis/boundaries/boundary.h"
#include "analysis/boundaries/layouts.h"
#include "model/boundary_scope.h"
#include "trace/reader.h"

static const fd_process *last_process(const fd_run *run) {
    return run->processes.items[run->processes.count - 1];
}

static int64_t world_size(const fd_run *run) { return last_process(run)->world_size; }

/* Of how each parameter is placed on which mesh, whatever the mesh's dimensions are called. */
static uint64_t placements_key(const fd_process *process) {
    uint64_t key = 0;
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        const char *words = fd_starts_with(fact->key, "sharding.") ? fact->value : "";
        const char *placements = strstr(words, "placements=");
        const char *mesh = strstr(words, " mesh=");
        if (!placements || !mesh) {
            continue;
        }
        uint64_t own = fd_hash_bytes(placements, strcspn(placements, " "));
        for (mesh += strcspn(mesh, ":@"); *mesh == ':'; mesh += 1 + strcspn(mesh + 1, ":@")) {
            own = fd_mix(own, fd_hash_bytes(mesh, strcspn(mesh, ",@")));
        }
        /* One bit for each kind, so that a model with one more layer has the same layout. */
        key |= (uint64_t)1 << own % 64 | (uint64_t)1 << (own >> 8) % 64;
    }
    return key;
}

/* FSDP1 and ZeRO declare no placements. ZeRO's stages all have shards, of different things. */
static uint64_t sharding_key(const fd_process *process) {
    const char *stage = fd_fact_at(&process->facts, "setting.deepspeed.stage", INT64_MAX);
    bool has_shards = false;
    for (size_t i = 0; i < process->layouts.count; i++) {
        has_shards |= process->layouts.items[i] && process->layouts.items[i]->global_shape;
    }
    return fd_mix(fd_mix(placements_key(process), has_shards), fd_hash_string(stage ? stage : "0"));
}

static bool placements_differ(const fd_run runs[2]) {
    const fd_process *a = last_process(&runs[0]);
    const fd_process *b = last_process(&runs[1]);
    return a->world_size > 1 && a->rank == b->rank &&
           (a->roles & b->roles) >> FD_INITIAL_PARAMETER & 1 && sharding_key(a) != sharding_key(b);
}

static bool is_compiled(const fd_run *run) {
    const fd_process *process = last_process(run);
    for (size_t i = 0; i < process->steps.count; i++) {
        if (process->steps.items[i].summary.kinds >> FD_REGION & 1) {
            return true;
        }
    }
    return false;
}

static const char *torch_version(const fd_run *run) {
    const char *version = fd_fact_at(&last_process(run)->facts, "torch.version", INT64_MAX);
    return version ? version : "";
}

const char *fd_reason_for_boundaries(fd_analysis *analysis) {
    const fd_run *runs = analysis->runs;
    if (!runs[0].processes.count || !runs[1].processes.count) {
        return NULL;
    }
    if (world_size(&runs[0]) != world_size(&runs[1])) {
        return fd_report_format(analysis->report, "A has %" PRId64 " rank%s and B has %" PRId64,
                                world_size(&runs[0]), world_size(&runs[0]) == 1 ? "" : "s",
                                world_size(&runs[1]));
    }
    if (placements_differ(runs)) {
        return "the runs shard their parameters differently";
    }
    if (analysis->options->tolerance > 0 && is_compiled(&runs[0]) != is_compiled(&runs[1])) {
        return fd_report_format(analysis->report, "only %s is compiled",
                                fd_run_name(is_compiled(&runs[1])));
    }
    if (analysis->options->tolerance > 0 && is_compiled(&runs[0]) &&
        !fd_equal(torch_version(&runs[0]), torch_version(&runs[1]))) {
        return "two versions of PyTorch compiled the runs";
    }
    return analysis->options->wants_boundaries ? "that was asked for" : NULL;
}

static bool rounds_more(fd_dtype a, fd_dtype b) {
    return fd_dtype_epsilon(a) > fd_dtype_epsilon(b);
}

/* The shortest floating-point type that the run's tensors have. TF32 has float16's digits. */
static fd_dtype precision_of(fd_match *match, int side) {
    const fd_run_view *run_view = &match->analysis->run_views[side];
    const fd_process *process = run_view->traces.items[0]->process;
    fd_dtype shortest = FD_FLOAT64;
    for (size_t i = 0; i < process->layouts.count; i++) {
        const fd_layout *layout = process->layouts.items[i];
        if (layout && layout->elements > 1 && rounds_more(layout->dtype, shortest)) {
            shortest = layout->dtype;
        }
    }
    const char *products =
        fd_fact_at(&process->facts, "setting.float32_matmul_precision", INT64_MAX);
    const bool has_tf32 = products && !fd_equal(products, "highest") &&
                          fd_fact_at(&process->facts, "gpu.model", INT64_MAX);
    return has_tf32 && rounds_more(FD_FLOAT16, shortest) ? FD_FLOAT16 : shortest;
}

static double default_tolerance(fd_dtype dtype) {
    if (rounds_more(dtype, FD_FLOAT16)) {
        return rounds_more(dtype, FD_BFLOAT16) ? 0.25 : 0.1;
    }
    return rounds_more(dtype, FD_FLOAT32) ? 0.02 : 1e-4;
}

/* The default is the more precise run's, so that a precision that was lost shows. */
static void choose_tolerance(fd_match *match) {
    fd_report *report = match->analysis->report;
    const fd_dtype dtypes[] = {precision_of(match, 0), precision_of(match, 1)};
    const int finer = rounds_more(dtypes[0], dtypes[1]);
    const double given = match->analysis->options->tolerance;
    match->tolerance = report->tolerance = given > 0 ? given : default_tolerance(dtypes[finer]);
    match->rounding = fmin(match->tolerance, fd_rounding_limit(dtypes[given > 0 ? !finer : finer]));
    report->boundaries->default_for = given > 0 ? "" : fd_dtype_name(dtypes[finer]);
}

static bool has_role(const fd_run_view *run_view, fd_role role) {
    bool found = false;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        found |= run_view->traces.items[i]->process->roles >> role & 1;
    }
    return found;
}

fd_match fd_open_match(fd_analysis *analysis) {
    const fd_run *runs = analysis->runs;
    const fd_run_view *a = fd_open_attempt(analysis, 0, fd_attempt_count(&runs[0]) - 1);
    const fd_run_view *b = fd_open_attempt(analysis, 1, fd_attempt_count(&runs[1]) - 1);
    const bool has_equal_ranks = world_size(&runs[0]) == world_size(&runs[1]);
    fd_match match = {.analysis = analysis,
                      .scratch = &analysis->walk.scratch,
                      .guide = has_equal_ranks ? is_compiled(&runs[0]) && !is_compiled(&runs[1])
                                               : world_size(&runs[1]) < world_size(&runs[0]),
                      .cuts_differ = world_size(&runs[0]) > 1 || world_size(&runs[1]) > 1,
                      .has_loss = has_role(a, FD_LOSS) && has_role(b, FD_LOSS)};
    choose_tolerance(&match);
    return match;
}
