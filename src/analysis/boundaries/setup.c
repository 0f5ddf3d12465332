/* Decides how two runs are compared: whether at boundaries at all, which run is the reference,
 * within what tolerance, and which step of one is which of the other.
 *
 * The last matters because a checkpoint is often resumed on other ranks than those that saved it.
 * The digests of shards add up exactly to that of their tensor, so the step that ended with the
 * parameters that the resumed run starts from is found however they are sharded. */
#include <inttypes.h>

#include "analysis/boundaries/boundaries.h"
#include "analysis/boundaries/comparison.h"
#include "trace/reader.h"

static const fd_process *last_process(const fd_run *run) {
    return run->processes.items[run->processes.count - 1];
}

static int64_t world_size(const fd_run *run) { return last_process(run)->world_size; }

/* A hash of the kinds of placement that the parameters have. It takes the sizes of a mesh's
 * dimensions, and not their names. */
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

/* FSDP1 and ZeRO declare no placements, so it also counts whether any tensor is a shard. So do the
 * settings that decide which rank holds what, since every ZeRO stage has shards. */
static uint64_t sharding_key(const fd_process *process) {
    static const char *const settings[][2] = {
        {"setting.deepspeed.stage", "0"},
        {"setting.megatron.tensor_model_parallel_size", "1"},
        {"setting.megatron.pipeline_model_parallel_size", "1"},
        {"setting.megatron.expert_model_parallel_size", "1"},
        {"setting.megatron.context_parallel_size", "1"},
        {"setting.megatron.overlap_param_gather", "False"},
        {"setting.megatron.bucket_size", "None"}};
    bool has_shards = false;
    for (size_t i = 0; i < process->layouts.count; i++) {
        has_shards |= process->layouts.items[i] && process->layouts.items[i]->global_shape;
    }
    uint64_t key = fd_mix(placements_key(process), has_shards);
    for (size_t i = 0; i < FD_COUNT(settings); i++) {
        const char *value = fd_fact_at(&process->facts, settings[i][0], INT64_MAX);
        key = fd_mix(key, fd_hash_string(value ? value : settings[i][1]));
    }
    return key;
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
    if (analysis->options->mapped[0].count) {
        return "a map was given";
    }
    return analysis->options->wants_boundaries ? "that was asked for" : NULL;
}

static bool rounds_more(fd_dtype a, fd_dtype b) {
    return fd_dtype_epsilon(a) > fd_dtype_epsilon(b);
}

bool fd_uses_tf32(const fd_process *process) {
    const char *products =
        fd_fact_at(&process->facts, "setting.float32_matmul_precision", INT64_MAX);
    return products && !fd_equal(products, "highest") &&
           fd_fact_at(&process->facts, "gpu.model", INT64_MAX);
}

/* The shortest floating-point type that the run's tensors have. TF32 has float16's digits. */
fd_dtype fd_precision_of(fd_layout_comparison *comparison, int side) {
    const fd_run_view *run_view = &comparison->analysis->run_views[side];
    const fd_process *process = run_view->traces.items[0]->process;
    fd_dtype shortest = FD_FLOAT64;
    for (size_t i = 0; i < process->layouts.count; i++) {
        const fd_layout *layout = process->layouts.items[i];
        if (layout && layout->elements > 1 && rounds_more(layout->dtype, shortest)) {
            shortest = layout->dtype;
        }
    }
    return fd_uses_tf32(process) && rounds_more(FD_FLOAT16, shortest) ? FD_FLOAT16 : shortest;
}

/* Whoever gives a tolerance expects the rounding of the less precise run. */
static void take_tolerance(fd_layout_comparison *comparison) {
    const fd_dtype dtypes[] = {fd_precision_of(comparison, 0), fd_precision_of(comparison, 1)};
    comparison->tolerance = comparison->analysis->report->tolerance =
        comparison->analysis->options->tolerance;
    comparison->rounding =
        fmin(comparison->tolerance, fd_rounding_limit(dtypes[rounds_more(dtypes[1], dtypes[0])]));
}

static bool has_role(const fd_run_view *run_view, fd_role role) {
    bool found = false;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        found |= run_view->traces.items[i]->process->roles >> role & 1;
    }
    return found;
}

fd_layout_comparison fd_open_comparison(fd_analysis *analysis) {
    const fd_run *runs = analysis->runs;
    const fd_run_view *a = &analysis->run_views[0];
    const fd_run_view *b = &analysis->run_views[1];
    const bool has_equal_ranks = world_size(&runs[0]) == world_size(&runs[1]);
    fd_layout_comparison comparison = {
        .analysis = analysis,
        .scratch = &analysis->scratch,
        .reference = has_equal_ranks ? is_compiled(&runs[0]) && !is_compiled(&runs[1])
                                     : world_size(&runs[1]) < world_size(&runs[0]),
        .is_distributed = world_size(&runs[0]) > 1 || world_size(&runs[1]) > 1,
        .has_loss = has_role(a, FD_LOSS) && has_role(b, FD_LOSS),
        .has_gradients = has_role(a, FD_GRADIENT) || has_role(b, FD_GRADIENT)};
    take_tolerance(&comparison);
    return comparison;
}

/* One digest of the step's marks of this role whose names are `wanted`; 0 if there is none. Equal
 * shards count once, so replicas do not change it. If `names` is given, all names are added to it.
 */
static uint64_t digest_of(fd_layout_comparison *comparison, fd_run_view *run_view, int64_t step,
                          fd_role role, const fd_map *wanted, fd_map *names) {
    fd_map seen = {0};
    uint64_t sum = 0;
    for (size_t i = 0; i < run_view->traces.count; i++) {
        const fd_step_graph *graph = fd_load_step(run_view->traces.items[i], step);
        const fd_values marked =
            graph ? fd_marked(comparison->scratch, graph, role) : (fd_values){0};
        for (size_t k = 0; k < marked.count; k++) {
            const fd_access *access = marked.items[k]->access;
            const uint64_t name = fd_hash_string(fd_name_of(marked.items[k]->node));
            if (names) {
                fd_map_put(&comparison->analysis->arena, names, name, 1);
            }
            if (fd_map_get(wanted, name) &&
                !fd_map_put(comparison->scratch, &seen, fd_mix(name, access->digest), 1)) {
                sum += (name | 1) * access->digest;
            }
        }
    }
    return sum;
}

static int64_t first_optimizer_step(const fd_run_view *run_view) {
    const fd_process *process = run_view->traces.items[0]->process;
    for (size_t i = 0; i < process->steps.count; i++) {
        if (process->steps.items[i].summary.roles & 1U << FD_INITIAL_PARAMETER) {
            return process->steps.items[i].number;
        }
    }
    return INT64_MAX;
}

/* What to add to a step of `resumed` to get that of `original`, if some step of `original` starts
 * with the parameters that `resumed` starts with; else INT64_MAX. */
static int64_t find_start(fd_layout_comparison *comparison, fd_run_view *original,
                          fd_run_view *resumed) {
    const int64_t start = first_optimizer_step(resumed);
    const int64_t first = first_optimizer_step(original);
    fd_map names = {0};
    const uint64_t wanted =
        digest_of(comparison, resumed, start, FD_INITIAL_PARAMETER, &names, &names);
    if (!wanted) {
        return INT64_MAX;
    }
    if (digest_of(comparison, original, first, FD_INITIAL_PARAMETER, &names, NULL) == wanted) {
        return first - start;
    }
    for (int64_t step = first; step != INT64_MAX; step = fd_next_step(original, step + 1)) {
        if (digest_of(comparison, original, step, FD_PARAMETER, &names, NULL) == wanted) {
            return step + 1 - start;
        }
        fd_arena_free(comparison->scratch);
        fd_run_view_trim(original, NULL, step);
    }
    return INT64_MAX;
}

int64_t fd_offset_across_layouts(fd_layout_comparison *comparison) {
    fd_run_view *a = &comparison->analysis->run_views[0];
    fd_run_view *b = &comparison->analysis->run_views[1];
    int64_t offset = find_start(comparison, a, b);
    if (offset != INT64_MAX) {
        return offset;
    }
    offset = find_start(comparison, b, a);
    return offset == INT64_MAX ? 0 : -offset;
}
