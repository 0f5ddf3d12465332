/* Span arithmetic, against a flag for each byte. */
#include <string.h>

#include "support/check.h"
#include "trace/extent.h"

enum { BYTES = 4096, DIMS = 3, TRIALS = 5000 };

typedef struct view {
    int64_t shape[DIMS];
    int64_t strides[DIMS];
    fd_layout layout;
    fd_access access;
    int64_t starts[4 * 4 * 4]; /* of the elements, in row-major order */
    bool bytes[BYTES];
} view;

static fd_arena arena;

static void make_view(uint64_t *seed, view *made, uint64_t variety) {
    memset(made, 0, sizeof *made);
    fd_layout *layout = &made->layout;
    *layout = (fd_layout){.shape = made->shape, .strides = made->strides, .elements = 1};
    layout->dtype = next_random(seed) % 2 ? FD_FLOAT32 : FD_INT16;
    layout->ndim = (int)(next_random(seed) % (DIMS + 1));
    for (int dim = 0; dim < layout->ndim; dim++) {
        made->shape[dim] = (int64_t)(next_random(seed) % 5);
        made->strides[dim] = (int64_t)(next_random(seed) % variety) - (int64_t)variety / 4;
        layout->elements *= made->shape[dim];
    }
    fd_measure_layout(layout);
    const int64_t offset = BYTES / 2 + 2 * (int64_t)(next_random(seed) % (variety / 2));
    made->access = (fd_access){.layout = layout, .storage = 1, .offset = offset};
    const size_t width = fd_dtype_size(layout->dtype);
    for (int64_t element = 0; element < layout->elements; element++) {
        int64_t start = offset;
        int64_t rest = element;
        for (int dim = layout->ndim; dim-- > 0; rest /= made->shape[dim]) {
            start += rest % made->shape[dim] * made->strides[dim] * (int64_t)width;
        }
        made->starts[element] = start;
        memset(made->bytes + start, true, width);
    }
}

/* The spans that the flags stand for: sorted, with gaps between them. */
static fd_spans spans_of(const bool *bytes) {
    fd_spans spans = {0};
    for (int64_t at = 1; at < BYTES; at++) {
        if (bytes[at] && !bytes[at - 1]) {
            FD_PUSH(&arena, spans, (fd_span){at, at});
        }
        if (bytes[at] && spans.count) {
            spans.items[spans.count - 1].end++;
        }
    }
    return spans;
}

static bool covers_exactly(const fd_spans *spans, const bool *expected) {
    bool bytes[BYTES] = {0};
    for (size_t i = 0; i < spans->count; i++) {
        const fd_span span = spans->items[i];
        CHECK(span.start < span.end && (!i || spans->items[i - 1].end <= span.start));
        memset(bytes + span.start, true, (size_t)(span.end - span.start));
    }
    return !memcmp(bytes, expected, sizeof bytes);
}

static void a_views_spans_are_its_bytes_or_else_its_hull(void) {
    uint64_t seed = 1;
    size_t exact = 0;
    for (size_t trial = 0; trial < TRIALS; trial++) {
        view made;
        make_view(&seed, &made, 40);
        const fd_spans expected = spans_of(made.bytes);
        const fd_span hull = fd_access_hull(&made.access);
        CHECK(expected.count ? hull.start == expected.items[0].start &&
                                   hull.end == expected.items[expected.count - 1].end
                             : hull.start == hull.end);
        fd_spans spans = {0};
        if (fd_access_spans(&arena, &made.access, &spans)) {
            CHECK(covers_exactly(&spans, made.bytes));
            exact++;
        } else {
            CHECK(spans.count == 1 && !memcmp(spans.items, &hull, sizeof hull));
        }
        fd_arena_free(&arena);
    }
    CHECK(exact > TRIALS / 2 && exact < TRIALS);
}

static void overlap_and_difference(void) {
    uint64_t seed = 2;
    for (size_t trial = 0; trial < TRIALS; trial++) {
        view a;
        view b;
        make_view(&seed, &a, 12);
        make_view(&seed, &b, 12);
        bool overlaps = false;
        bool only_a[BYTES];
        for (size_t at = 0; at < BYTES; at++) {
            overlaps |= a.bytes[at] && b.bytes[at];
            only_a[at] = a.bytes[at] && !b.bytes[at];
        }
        const fd_spans x = spans_of(a.bytes);
        const fd_spans y = spans_of(b.bytes);
        fd_spans result = {0};
        CHECK(fd_spans_overlap(&x, &y) == overlaps);
        fd_spans_subtract(&arena, &x, &y, &result);
        CHECK(covers_exactly(&result, only_a));
        fd_arena_free(&arena);
    }
}

static void the_same_view_has_the_same_elements_in_order(void) {
    uint64_t seed = 3;
    size_t same = 0;
    for (size_t trial = 0; trial < 10 * TRIALS; trial++) {
        view a;
        view b;
        make_view(&seed, &a, 3);
        make_view(&seed, &b, 3);
        if (fd_same_view(&a.access, &b.access)) {
            CHECK(a.layout.dtype == b.layout.dtype && a.layout.elements == b.layout.elements);
            CHECK(!memcmp(a.starts, b.starts, sizeof a.starts));
            same += a.layout.elements > 1;
        }
    }
    CHECK(same > 20);
}

int main(void) {
    RUN(a_views_spans_are_its_bytes_or_else_its_hull);
    RUN(overlap_and_difference);
    RUN(the_same_view_has_the_same_elements_in_order);
    return finish();
}
