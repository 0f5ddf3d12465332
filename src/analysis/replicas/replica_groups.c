/* Decides which copies of a parameter must agree.
 *
 * Each rule gives a copy a key, and copies that get the same key are joined in a union-find. Every
 * set of two or more becomes a replica group. The rules run in this order:
 *
 * 1. The user's options. --replicated and --sharded replace all other rules for a parameter.
 * 2. What the job declares: DDP, ZeRO, a DTensor's placements, Megatron's attributes. These hold
 * whatever the values are, and declarations.c has the rules.
 * 3. What the values show: the same reduced gradient, or the same random numbers at the start.
 * Zeros and ones are equal by chance, so for those it matters how they are used.
 * 4. Weights that are tied across pipeline stages, such as an embedding that is also the head.
 *
 * For example, on a mesh of dp:2,tp:2 a weight is placed as (Replicate, Shard(0)). Its key has the
 * rank's shard and its axis along dp, so the groups are ranks 0,2 and ranks 1,3. */
#include <fnmatch.h>

#include "analysis/replicas/sharding.h"
#include "base/assert.h"
#include "base/occurrence.h"

/* These bound the time that one parameter takes, and the list of warnings. */
enum { MOST_STARTS_COMPARED = 64, MOST_POSSIBLE_TIES = 3 };

/* A union of two sets, kept for its reason. */
typedef struct set_link {
    fd_param_copy *copy;
    fd_replica_reason reason;
} set_link;

typedef struct group_builder {
    fd_param_table *table;
    fd_arena *scratch;
    fd_param_copies unruled; /* the new copies that no option covers, by rank */
    fd_param_copies keyed;
    fd_map by_key; /* indices into `keyed`, from 1 */
    FD_VECTOR(set_link) links;
} group_builder;

static fd_replica_reason reason_of(fd_replica_evidence evidence) {
    return (fd_replica_reason){.evidence = evidence};
}

uint64_t fd_reason_key(const fd_replica_reason *reason) {
    uint64_t key = fd_mix(1, reason->evidence);
    for (size_t i = 0; i < reason->dims.count; i++) {
        key = fd_mix(key, fd_hash_string(reason->dims.items[i]));
    }
    return key;
}

static size_t root_of(const group_builder *builder, const fd_param_copy *copy) {
    return fd_find_root(&builder->table->replica_sets, copy->id);
}

static void link_copies(group_builder *builder, fd_param_copy *a, const fd_param_copy *b,
                        fd_replica_reason reason) {
    if (a->rank_params != b->rank_params && root_of(builder, a) != root_of(builder, b)) {
        fd_union(&builder->table->replica_sets, a->id, b->id);
        FD_PUSH(builder->scratch, builder->links, (set_link){a, reason});
    }
}

/* The first copy that was given this key, which may be this one. */
static fd_param_copy *first_with_key(group_builder *builder, fd_param_copy *copy, uint64_t key) {
    const uint64_t index = fd_map_get(&builder->by_key, key);
    if (index) {
        return builder->keyed.items[index - 1];
    }
    FD_PUSH(builder->scratch, builder->keyed, copy);
    fd_map_put(builder->scratch, &builder->by_key, key, builder->keyed.count);
    return copy;
}

/* Links the copy with the earlier ones that were given this key for this reason. */
static void link_by_key(group_builder *builder, fd_param_copy *copy, uint64_t key,
                        fd_replica_reason reason) {
    link_copies(builder, first_with_key(builder, copy, fd_mix(key, fd_reason_key(&reason))), copy,
                reason);
}

static uint64_t shard_identity(const fd_param_copy *copy) {
    return fd_mix(copy->key, copy->shard_key);
}

/* Equal for the copies that could be one parameter. */
static uint64_t identity_key(const fd_param_copy *copy) {
    return fd_mix(shard_identity(copy), copy->rank_params->stage);
}

/* 1. The user's options. */

static bool name_matches(const char *pattern, const fd_param_copy *copy) {
    return fd_equal(pattern, copy->name) || fnmatch(pattern, copy->name, 0) == 0;
}

static bool rule_applies(const fd_rule *rule, const fd_param_copy *copy) {
    for (size_t i = 0; i < rule->patterns.count; i++) {
        if (name_matches(rule->patterns.items[i], copy)) {
            return true;
        }
    }
    return false;
}

/* A tie adds to the other rules: the n-th rank of a stage is tied to the n-th of the others. */
static void link_by_tie_rule(group_builder *builder, fd_param_copy *copy, size_t rule) {
    const fd_param_table *table = builder->table;
    const bool has_stages = table->ranks.items[table->ranks.count - 1]->stage > 0;
    const uint64_t key = fd_mix(fd_mix(rule, copy->layout->type_key),
                                has_stages ? copy->rank_params->rank_in_stage : 0);
    link_by_key(builder, copy, key, reason_of(FD_BY_TIED_OPTION));
}

static void apply_user_rules(group_builder *builder, const fd_param_copies *new_copies) {
    const fd_options *options = builder->table->analysis->options;
    for (size_t i = 0; i < new_copies->count; i++) {
        fd_param_copy *copy = new_copies->items[i];
        const fd_rule *last = NULL;
        for (size_t k = 0; k < options->rules.count; k++) {
            const fd_rule *rule = &options->rules.items[k];
            if (rule_applies(rule, copy) && rule->kind == FD_RULE_TIED) {
                link_by_tie_rule(builder, copy, k);
            } else if (rule_applies(rule, copy)) {
                last = rule;
            }
        }
        if (!last) {
            FD_PUSH(builder->scratch, builder->unruled, copy);
            continue;
        }
        copy->is_declared_shard = true;
        const uint64_t group_number =
            last->groups.count ? fd_map_get(&last->groups, (uint64_t)fd_rank_of_copy(copy)) : 1;
        if (last->kind == FD_RULE_REPLICATED && group_number) {
            link_by_key(builder, copy, fd_mix(copy->key, group_number),
                        reason_of(FD_BY_REPLICATED_OPTION));
        }
    }
}

static bool takes_effect(const fd_param_table *table, const fd_rule *rule, const char *pattern) {
    for (size_t i = 0; i < table->ranks.count; i++) {
        const fd_param_copies *copies = &table->ranks.items[i]->copies;
        for (size_t k = 0; k < copies->count; k++) {
            if (name_matches(pattern, copies->items[k]) &&
                (rule->kind == FD_RULE_SHARDED || copies->items[k]->group)) {
                return true;
            }
        }
    }
    return false;
}

void fd_warn_of_unused_rules(const fd_param_table *table) {
    const fd_options *options = table->analysis->options;
    fd_report *report = table->analysis->report;
    for (size_t i = 0; i < options->rules.count; i++) {
        const fd_rule *rule = &options->rules.items[i];
        const bool is_shard = rule->kind == FD_RULE_SHARDED;
        for (size_t k = 0; k < rule->patterns.count; k++) {
            if (!takes_effect(table, rule, rule->patterns.items[k])) {
                fd_add_message(
                    report, is_shard ? &report->warnings : &report->lacking,
                    "%s '%s' matches no parameter%s. Names are those of the unwrapped model's "
                    "named_parameters().",
                    fd_rule_flag(rule->kind), rule->patterns.items[k],
                    is_shard ? "" : " that two of those ranks hold in one shape");
            }
        }
    }
}

/* 2. What the job declares. */

/* The axes along which it lies in this way make one reason. */
static void link_along_axes(group_builder *builder, fd_param_copy *copy,
                            const fd_declaration *declared, fd_axis_relation relation,
                            fd_replica_evidence evidence) {
    fd_replica_reason reason = reason_of(evidence);
    for (size_t i = 0; i < declared->axis_count; i++) {
        if (declared->axes[i].relation == relation) {
            FD_PUSH(builder->scratch, reason.dims, declared->axes[i].name);
        }
    }
    for (size_t i = 0; i < declared->axis_count; i++) {
        if (declared->axes[i].relation == relation) {
            link_by_key(builder, copy, fd_mix(shard_identity(copy), declared->axes[i].key), reason);
        }
    }
}

static void link_in_group(group_builder *builder, fd_param_copy *copy, const char *process_group,
                          fd_replica_evidence evidence) {
    if (process_group) {
        link_by_key(builder, copy, fd_mix(shard_identity(copy), fd_hash_string(process_group)),
                    reason_of(evidence));
    }
}

static void link_by_declaration(group_builder *builder, fd_param_copy *copy,
                                const fd_declaration *declared) {
    link_along_axes(builder, copy, declared, FD_AXIS_REPLICATED, FD_BY_PLACEMENT);
    link_along_axes(builder, copy, declared, FD_AXIS_LEFT_OUT, FD_BY_OMITTED_DIMS);
    link_along_axes(builder, copy, declared, FD_AXIS_PLAIN, FD_BY_PLAIN_TENSOR);
    link_in_group(builder, copy, declared->ddp_group, FD_BY_DDP);
    link_in_group(builder, copy, declared->data_parallel_group, FD_BY_DATA_PARALLEL_GROUP);
    link_in_group(builder, copy, declared->zero_group, FD_BY_ZERO);
    link_in_group(builder, copy, declared->tensor_parallel_group, FD_BY_MEGATRON);
    if (declared->is_whole_in_stage && !declared->tensor_parallel_group) {
        link_by_key(builder, copy, identity_key(copy), reason_of(FD_BY_MEGATRON));
    }
}

static void note_declaration(fd_param_copy *copy, const fd_declaration *declared) {
    copy->shard_key = declared->shard_key;
    copy->is_expert = declared->is_expert;
    copy->is_marked_shard = declared->is_marked_shard;
    copy->is_marked_shared = declared->is_marked_shared;
    copy->is_declared_shard |=
        declared->is_marked_shard || declared->shard_key || copy->layout->global_shape;
    copy->is_under_ddp = declared->ddp_group && !declared->is_frozen_in_ddp;
    copy->is_gathered = declared->zero_group;
    copy->local_sgd_from = declared->local_sgd_after < 0 || declared->local_sgd_after > INT32_MAX
                               ? INT64_MAX
                               : copy->rank_params->step + declared->local_sgd_after;
}

/* The rules need all of a rank's parameters, since one's mesh tells of the others' replicas. */
static void apply_declarations(group_builder *builder) {
    fd_map is_unruled = {0};
    for (size_t i = 0; i < builder->unruled.count; i++) {
        fd_map_put(builder->scratch, &is_unruled, builder->unruled.items[i]->id, 1);
    }
    for (size_t i = 0; i < builder->table->ranks.count; i++) {
        const fd_rank_params *rank_params = builder->table->ranks.items[i];
        const fd_param_copies *copies = &rank_params->copies;
        if (!copies->count) {
            continue;
        }
        const fd_described_param *described =
            fd_describe_copies(builder->scratch, copies->items, copies->count);
        const fd_declaration *declared = fd_declarations_of(
            builder->scratch, rank_params->process->rank, described, copies->count);
        for (size_t k = 0; k < copies->count; k++) {
            if (fd_map_get(&is_unruled, copies->items[k]->id)) {
                note_declaration(copies->items[k], &declared[k]);
                link_by_declaration(builder, copies->items[k], &declared[k]);
            }
        }
    }
}

/* 3. What the values show. */

static uint64_t start_key(const fd_param_copy *copy) {
    return fd_mix(identity_key(copy), copy->start.digest);
}

static void link_by_gradient(group_builder *builder, fd_param_copy *copy) {
    for (size_t i = 0; copy->first_gradient && i < copy->reductions.count; i++) {
        const uint64_t process_group = fd_hash_string(copy->reductions.items[i]);
        link_by_key(builder, copy, fd_mix(fd_mix(copy->key, copy->first_gradient), process_group),
                    reason_of(FD_BY_SAME_GRADIENT));
    }
}

/* Ranks that seed alike give their experts, and their shards, the same start. */
static bool may_start_equal_by_chance(const fd_map *varied, const fd_param_copy *copy) {
    return copy->is_expert || (copy->is_marked_shard && !fd_map_get(varied, identity_key(copy)));
}

static double gap_at_start(const fd_param_copy *a, const fd_param_copy *b) {
    if (!(a->start.flags & b->start.flags & FD_HAS_STATISTICS)) {
        return NAN;
    }
    return fd_fingerprint_distance(&a->start, a->layout->dtype, &b->start, b->layout->dtype) /
           a->start.norm;
}

int fd_looks_random(int64_t elements, double norm, double max_abs, bool is_of_norm) {
    return elements >= FD_FEWEST_START_ELEMENTS &&
           (is_of_norm || max_abs >= FD_LEAST_START_SPREAD * norm / sqrt((double)elements));
}

int fd_is_near_start(double relative_gap) { return relative_gap < FD_NEAR_START_GAP; }

/* A job that was resumed, or recorded late, may have drifted before its first recorded step. So a
 * copy is compared with one copy from each set of its identity that has been found so far. */
static void link_if_near(group_builder *builder, fd_param_copy *copy) {
    if (!fd_looks_random(copy->layout->elements, copy->start.norm, copy->start.max_abs,
                         copy->usage == FD_NORMALISES)) {
        return;
    }
    for (uint64_t i = 0; i < MOST_STARTS_COMPARED; i++) {
        fd_param_copy *other = first_with_key(builder, copy, fd_mix(identity_key(copy), i));
        if (root_of(builder, other) == root_of(builder, copy) ||
            fd_is_near_start(gap_at_start(other, copy))) {
            link_copies(builder, other, copy, reason_of(FD_BY_NEAR_START));
            return;
        }
    }
}

/* For a copy that starts constant. A bias is shared by the ranks that share the weight before it, a
 * norm's parameters by all ranks, and anything else by the ranks that have the same `model`. */
static void link_by_usage(group_builder *builder, fd_param_copy *copy, uint64_t model) {
    const bool is_plain = !copy->is_marked_shard && !copy->is_expert;
    uint64_t peers_key = model;
    if (is_plain && copy->usage == FD_ADDED && copy->preceding_weight) {
        peers_key = root_of(builder, copy->preceding_weight) + 1;
    } else if (is_plain && (copy->usage == FD_ADDED || copy->usage == FD_NORMALISES)) {
        peers_key = 0;
    } else if (!is_plain) {
        return;
    }
    link_by_key(builder, copy, fd_mix(start_key(copy), peers_key), reason_of(FD_BY_EQUAL_START));
}

/* The identity keys of parameters that some ranks start otherwise than others. */
static fd_map find_varied(group_builder *builder) {
    fd_map varied = {0};
    for (size_t i = 0; i < builder->unruled.count; i++) {
        fd_param_copy *copy = builder->unruled.items[i];
        const fd_param_copy *first = first_with_key(builder, copy, ~identity_key(copy));
        if (first->start.digest != copy->start.digest) {
            fd_map_put(builder->scratch, &varied, identity_key(copy), 1);
        }
    }
    return varied;
}

static void infer_from_values(group_builder *builder) {
    const fd_param_copies *unruled = &builder->unruled;
    const fd_map varied = find_varied(builder);
    for (size_t i = 0; i < unruled->count; i++) {
        link_by_gradient(builder, unruled->items[i]);
    }
    for (size_t i = 0; i < unruled->count; i++) {
        fd_param_copy *copy = unruled->items[i];
        if (!fd_starts_constant(copy) && !may_start_equal_by_chance(&varied, copy)) {
            link_by_key(builder, copy, start_key(copy), reason_of(FD_BY_EQUAL_START));
            link_if_near(builder, copy);
        } else if (copy->first_gradient) {
            link_by_key(builder, copy, fd_mix(start_key(copy), copy->first_gradient),
                        reason_of(FD_BY_EQUAL_START));
        }
    }
    /* Two ranks have the same model if all their random weights are in the same sets. */
    uint64_t *models = FD_NEW(builder->scratch, uint64_t, builder->table->ranks.count);
    for (size_t i = 0; i < unruled->count; i++) {
        fd_param_copy *copy = unruled->items[i];
        if (!fd_starts_constant(copy)) {
            models[copy->rank_params->index] += fd_mix(1, root_of(builder, copy) + 1);
        }
    }
    for (size_t i = 0; i < unruled->count; i++) {
        fd_param_copy *copy = unruled->items[i];
        if (fd_starts_constant(copy)) {
            link_by_usage(builder, copy, models[copy->rank_params->index]);
        }
    }
}

/* 4. Tied weights. */

/* Two ranks of one stage that hold each other's names have two parameters, and no tie. */
static bool could_be_tied(const fd_param_copy *a, const fd_param_copy *b) {
    return a->rank_params->stage != b->rank_params->stage ||
           (!fd_map_get(&a->rank_params->by_key, b->key) &&
            !fd_map_get(&b->rank_params->by_key, a->key));
}

static void tie_by_gradient(group_builder *builder, fd_param_copy *copy) {
    for (size_t i = 0; copy->first_gradient && i < copy->reductions.count; i++) {
        const uint64_t key = fd_mix(fd_mix(copy->layout->type_key, copy->first_gradient),
                                    fd_hash_string(copy->reductions.items[i]));
        fd_param_copy *first = first_with_key(builder, copy, key);
        if (could_be_tied(first, copy)) {
            link_copies(builder, first, copy, reason_of(FD_BY_TIED_GRADIENT));
        }
    }
}

/* An earlier copy of another stage that starts with the same random values, or NULL. */
static fd_param_copy *equal_start_of(group_builder *builder, fd_param_copy *copy) {
    if (fd_starts_constant(copy) || copy->is_expert) {
        return NULL;
    }
    fd_param_copy *first =
        first_with_key(builder, copy, fd_mix(copy->layout->type_key, copy->start.digest));
    return could_be_tied(first, copy) ? first : NULL;
}

static uint64_t rank_pair_key(const fd_param_copy *a, const fd_param_copy *b) {
    return fd_mix(a->rank_params->index, b->rank_params->index);
}

/* Stages that seed alike or clone a layer match in many weights, or in one that both have drawn. */
static bool looks_deliberate(const fd_param_copy *a, const fd_param_copy *b, uint64_t matches) {
    const bool is_one_table = a->usage == FD_EMBEDS || b->usage == FD_EMBEDS;
    return is_one_table || a->is_marked_shared || b->is_marked_shared ||
           (matches == 1 && !(a->was_drawn && b->was_drawn));
}

static void infer_ties(group_builder *builder) {
    fd_param_table *table = builder->table;
    const fd_param_copies *unruled = &builder->unruled;
    fd_map matches = {0}; /* how many each pair of ranks has */
    for (size_t i = 0; i < unruled->count; i++) {
        tie_by_gradient(builder, unruled->items[i]);
        const fd_param_copy *match = equal_start_of(builder, unruled->items[i]);
        if (match) {
            fd_count_occurrence(builder->scratch, &matches,
                                rank_pair_key(match, unruled->items[i]));
        }
    }
    for (size_t i = 0; i < unruled->count; i++) {
        fd_param_copy *copy = unruled->items[i];
        fd_param_copy *match = equal_start_of(builder, copy);
        if (!match || root_of(builder, match) == root_of(builder, copy)) {
            continue;
        }
        const uint64_t count = fd_map_get(&matches, rank_pair_key(match, copy));
        if (looks_deliberate(match, copy, count)) {
            link_copies(builder, match, copy, reason_of(FD_BY_TIED_START));
        } else if (count == 1 && table->possible_ties.count < MOST_POSSIBLE_TIES) {
            FD_PUSH(table->arena, table->possible_ties, (fd_possible_tie){{match, copy}});
        }
    }
}

/* From sets to groups. */

/* Only new copies are linked, and their ids are consecutive. */
static fd_param_copy *root_copy(const group_builder *builder, const fd_param_copies *new_copies,
                                const fd_param_copy *copy) {
    const size_t root = root_of(builder, copy);
    const size_t index = root - new_copies->items[0]->id;
    FD_ASSERT(index < new_copies->count && new_copies->items[index]->id == root);
    return new_copies->items[index];
}

static void add_reason(fd_arena *arena, fd_replica_group *group, fd_replica_reason reason) {
    for (size_t i = 0; i < group->reasons.count; i++) {
        if (fd_reason_key(&group->reasons.items[i]) == fd_reason_key(&reason)) {
            return;
        }
    }
    reason.dims = fd_copy_names(arena, &reason.dims);
    FD_PUSH(arena, group->reasons, reason);
    group->is_inferred |= reason.evidence >= FD_BY_EQUAL_START;
}

static void create_groups(const group_builder *builder, const fd_param_copies *new_copies) {
    fd_param_table *table = builder->table;
    for (size_t i = 0; i < builder->links.count; i++) {
        fd_param_copy *root = root_copy(builder, new_copies, builder->links.items[i].copy);
        if (!root->group) {
            root->group = FD_NEW(table->arena, fd_replica_group, 1);
            *root->group = (fd_replica_group){.since = -1, .gap_stride = 1};
        }
        add_reason(table->arena, root->group, builder->links.items[i].reason);
    }
    for (size_t i = 0; i < new_copies->count; i++) {
        fd_param_copy *copy = new_copies->items[i];
        copy->group = root_copy(builder, new_copies, copy)->group;
        if (!copy->group) {
            continue;
        }
        if (!copy->group->copies.count) {
            FD_PUSH(table->arena, table->groups, copy->group);
        }
        FD_PUSH(table->arena, copy->group->copies, copy);
    }
}

void fd_form_replica_groups(fd_param_table *table, const fd_param_copies *new_copies) {
    group_builder builder = {.table = table, .scratch = &table->analysis->scratch};
    fd_find_stages(table);
    apply_user_rules(&builder, new_copies);
    apply_declarations(&builder);
    infer_from_values(&builder);
    infer_ties(&builder);
    create_groups(&builder, new_copies);
}
