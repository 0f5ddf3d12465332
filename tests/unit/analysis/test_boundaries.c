/* Random matrices, cut into random grids with replicas, measured against their uncut selves. */
#include "analysis/boundaries/comparison.h"
#include "support/check.h"

enum { TRIALS = 300, MOST_SIDE = 40, STATISTICS_BYTES = 81 };

typedef struct matrix {
    int64_t shape[2];
    float values[MOST_SIDE * MOST_SIDE];
} matrix;

typedef struct grid {
    int64_t parts[2];
    int64_t copies;
    bool knows_offsets;
} grid;

static fd_arena arena;
static uint64_t seed = 7;

static int64_t below(int64_t limit) { return (int64_t)(next_random(&seed) % (uint64_t)limit); }

static matrix random_matrix(void) {
    matrix made = {{4 + below(MOST_SIDE - 3), 4 + below(MOST_SIDE - 3)}, {0}};
    for (size_t i = 0; i < FD_COUNT(made.values); i++) {
        made.values[i] = (float)(below(2001) - 1000) / 1000;
    }
    return made;
}

static grid random_grid(bool knows_offsets) {
    return (grid){{1 + below(4), 1 + below(4)}, 1 + below(3), knows_offsets};
}

/* As a trace stores it. */
static const uint8_t *statistics_of(const fd_fingerprint *fingerprint) {
    uint8_t *bytes = FD_NEW(&arena, uint8_t, STATISTICS_BYTES);
    memcpy(bytes + 9, &fingerprint->norm, sizeof fingerprint->norm);
    memcpy(bytes + 13, &fingerprint->max_abs, sizeof fingerprint->max_abs);
    memcpy(bytes + 17, fingerprint->sketch, sizeof fingerprint->sketch);
    return bytes;
}

static fd_piece piece_of(const matrix *original, const grid *cut, int64_t cell) {
    static const fd_site site = {.kind = FD_MARK, .role = FD_GRADIENT, .name = "weight"};
    static const fd_op_extras extras;
    static const fd_op op = {.site = &site, .extras = &extras};
    static fd_node mark = {.op = &op};
    const int64_t index[] = {cell / cut->parts[1], cell % cut->parts[1]};
    int64_t *shape = FD_NEW(&arena, int64_t, 2);
    int64_t *offset = FD_NEW(&arena, int64_t, 2);
    for (int dim = 0; dim < 2; dim++) {
        offset[dim] = original->shape[dim] * index[dim] / cut->parts[dim];
        shape[dim] = original->shape[dim] * (index[dim] + 1) / cut->parts[dim] - offset[dim];
    }
    const fd_tensor tensor = {.data = original->values + offset[0] * original->shape[1] + offset[1],
                              .dtype = FD_FLOAT32,
                              .ndim = 2,
                              .shape = shape,
                              .strides = (const int64_t[]){original->shape[1], 1},
                              .global_shape = cut->knows_offsets ? original->shape : NULL,
                              .global_offset = cut->knows_offsets ? offset : NULL};
    fd_fingerprint fingerprint;
    CHECK(fd_fingerprint_tensor(&tensor, FD_FULL, NULL, &fingerprint, NULL) == FD_OK);
    const fd_layout layout = {.dtype = FD_FLOAT32,
                              .ndim = 2,
                              .shape = shape,
                              .global_shape = tensor.global_shape,
                              .global_offset = tensor.global_offset,
                              .elements = shape[0] * shape[1]};
    const fd_access access = {.layout = fd_copy(&arena, &layout, sizeof layout),
                              .digest = fingerprint.digest,
                              .values = statistics_of(&fingerprint),
                              .evidence = FD_STATISTICS};
    return (fd_piece){.mark = &mark, .access = fd_copy(&arena, &access, sizeof access)};
}

static fd_pieces pieces_of(const matrix *original, grid cut) {
    const int64_t cells = cut.parts[0] * cut.parts[1];
    const bool copies_are_neighbours = below(2);
    fd_pieces pieces = {0};
    for (int64_t i = 0; i < cells * cut.copies; i++) {
        FD_PUSH(&arena, pieces,
                piece_of(original, &cut, copies_are_neighbours ? i / cut.copies : i % cells));
    }
    return pieces;
}

static fd_boundary measured(fd_pieces a, fd_pieces b) {
    fd_boundary boundary = {.role = FD_GRADIENT, .pieces = {a, b}};
    fd_boundaries all = {0};
    FD_PUSH(&arena, all, &boundary);
    fd_measure_boundaries(&(fd_layout_comparison){.scratch = &arena, .is_distributed = true}, &all);
    return boundary;
}

static void any_two_cuts_of_one_tensor_agree(void) {
    for (int trial = 0; trial < TRIALS; trial++) {
        const matrix original = random_matrix();
        const bool knows_offsets = below(2);
        const grid uncut = {{1, 1}, 1, false};
        const fd_boundary found =
            measured(pieces_of(&original, knows_offsets ? random_grid(true) : uncut),
                     pieces_of(&original, random_grid(knows_offsets)));
        CHECK(fd_agrees(&found, knows_offsets ? 0 : 1e-6));
    }
}

static void shards_show_two_rows_that_changed_places(void) {
    for (int trial = 0; trial < TRIALS; trial++) {
        const matrix original = random_matrix();
        matrix swapped = original;
        const size_t row = (size_t)original.shape[1];
        memcpy(swapped.values, original.values + row, row * sizeof(float));
        memcpy(swapped.values + row, original.values, row * sizeof(float));
        const fd_boundary found = measured(pieces_of(&original, random_grid(true)),
                                           pieces_of(&swapped, random_grid(true)));
        CHECK(found.method == FD_BY_SKETCH && found.error > 1e-3);
    }
}

static void a_factor_is_found_however_the_tensor_is_cut(void) {
    for (int trial = 0; trial < TRIALS; trial++) {
        const matrix original = random_matrix();
        matrix scaled = original;
        const float factor = (float)(2 + below(7));
        for (size_t i = 0; i < FD_COUNT(scaled.values); i++) {
            scaled.values[i] *= factor;
        }
        const fd_boundary found = measured(pieces_of(&original, random_grid(true)),
                                           pieces_of(&scaled, random_grid(below(2))));
        CHECK(fd_disagrees(&found, 0.1));
        CHECK(fabs(fd_common_factor(&found, 1e-4) - factor) < 1e-4);
    }
}

static void shards_with_a_gap_are_not_compared(void) {
    for (int trial = 0; trial < TRIALS; trial++) {
        const matrix original = random_matrix();
        grid cut = random_grid(true);
        cut.parts[0] = 2 + below(3);
        fd_pieces pieces = pieces_of(&original, cut);
        pieces.items[below((int64_t)pieces.count)] = pieces.items[pieces.count - 1];
        pieces.count--;
        CHECK(measured(pieces_of(&original, random_grid(true)), pieces).method == FD_UNCOMPARED);
    }
}

static fd_status run_all(void *context, fd_error *error) {
    (void)context;
    (void)error;
    RUN(any_two_cuts_of_one_tensor_agree);
    RUN(shards_show_two_rows_that_changed_places);
    RUN(a_factor_is_found_however_the_tensor_is_cut);
    RUN(shards_with_a_gap_are_not_compared);
    return FD_OK;
}

int main(void) {
    CHECK(fd_catch_oom(run_all, NULL, NULL) == FD_OK);
    fd_arena_free(&arena);
    return finish();
}
