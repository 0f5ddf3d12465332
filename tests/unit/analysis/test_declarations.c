/* The rules that `replicas` and the guard share, on the words that a job's adapters would give. */
#include "analysis/replicas/sharding.h"
#include "base/text.h"
#include "support/check.h"

static fd_arena arena;

/* For the last parameter on rank 1, such as "dp:plain@1,3 ". */
static const char *axes_of_last(const char *first_sharding, fd_described_param last) {
    static const char *const relations[] = {"replicated", "left-out", "plain", "unknown", "apart"};
    const fd_described_param params[] = {{"up.weight", "Net", first_sharding, false, false}, last};
    const fd_declaration *declared = fd_declarations_of(&arena, 1, params, 2) + 1;
    fd_text text = {.arena = &arena};
    for (size_t i = 0; i < declared->axis_count; i++) {
        const fd_axis *axis = &declared->axes[i];
        fd_append(&text, "%s:%s@%d,%d ", axis->name, relations[axis->relation], (int)axis->ranks[0],
                  (int)axis->ranks[1]);
    }
    return fd_text_string(&text);
}

static fd_described_param plain(const char *name, const char *sharding) {
    return (fd_described_param){name, "Net", sharding, false, false};
}

static const char *on_submesh(const char *outer) {
    return fd_format(&arena, "placements=S(0) mesh=tp:2@0,1 root_mesh=%s:2,tp:2@all", outer);
}

static void an_unused_dimension_goes_by_its_name(void) {
    static const char *const cases[][2] = {{"cp", "left-out"},   {"dp_shard", "left-out"},
                                           {"Data", "left-out"}, {"replicate", "left-out"},
                                           {"dpx", "unknown"},   {"outer", "unknown"},
                                           {"pp", "apart"},      {"ep", "apart"}};
    for (size_t i = 0; i < FD_COUNT(cases); i++) {
        const char *words = on_submesh(cases[i][0]);
        CHECK(fd_equal(axes_of_last(words, plain("down.weight", words)),
                       fd_format(&arena, "%s:%s@1,3 ", cases[i][0], cases[i][1])));
    }
}

static void only_routed_experts_are_each_rank_s_own(void) {
    static const char *const whole[] = {"moe.shared_experts.w", "shared.experts.w",
                                        "expert_gate.weight", "moe.expert_router.weight", "norm"};
    static const char *const routed[] = {"moe.experts.0.gate.weight", "LocalExperts.w",
                                         "shared_layer.experts.w", "expert_gate_proj.weight"};
    for (size_t i = 0; i < FD_COUNT(whole); i++) {
        CHECK(fd_equal(axes_of_last(on_submesh("dp"), plain(whole[i], "")),
                       "dp:plain@1,3 tp:plain@0,1 "));
    }
    for (size_t i = 0; i < FD_COUNT(routed); i++) {
        CHECK(fd_equal(axes_of_last(on_submesh("dp"), plain(routed[i], "")),
                       "dp:unknown@1,3 tp:unknown@0,1 "));
    }
}

static void a_flat_root_gives_way_to_the_meshes_cut_from_it(void) {
    const char *both = "placements=S(0),S(0) mesh=a:2,b:2@all root_mesh=world:4@all";
    const char *one = "placements=R mesh=b:2@0,1 root_mesh=world:4@all";
    CHECK(fd_equal(axes_of_last(both, plain("bias", one)), "b:replicated@0,1 a:left-out@1,3 "));
}

static void meshes_say_nothing_of_other_models_or_of_what_fsdp_ignores(void) {
    const char *words = "placements=S(0) mesh=dp:2@all";
    CHECK(fd_equal(axes_of_last(words, plain("table", "fsdp_ignores=1")), "dp:unknown@0,1 "));
    CHECK(fd_equal(axes_of_last(words, (fd_described_param){"w", "Probe", "", false, false}), ""));
    CHECK(fd_equal(axes_of_last("placements=R mesh=dp:2@4,5", plain("w", "mesh=dp:0@")), ""));
}

int main(void) {
    RUN(an_unused_dimension_goes_by_its_name);
    RUN(only_routed_experts_are_each_rank_s_own);
    RUN(a_flat_root_gives_way_to_the_meshes_cut_from_it);
    RUN(meshes_say_nothing_of_other_models_or_of_what_fsdp_ignores);
    fd_arena_free(&arena);
    return finish();
}
