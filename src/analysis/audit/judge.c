/* The rules that turn one measurement into a finding, a warning or nothing.
 *
 * An op is held to what rounding explains. That is a few roundings of its result, plus how far the
 * result moves when the inputs move by one rounding: a sum that cancels, or a value on the edge of
 * a floor, is then not the kernel's fault. A missing figure is NaN, which exceeds no limit. */
#include <stdlib.h>

#include "analysis/audit/audit.h"
#include "trace/op_classes.h"

unsigned fd_audit_traits(const char *op) {
    static const struct {
        fd_op_class op_class;
        fd_audit_trait trait;
    } rows[] = {{FD_OP_DEPENDS_ON_FORM, FD_AUDIT_HAS_NO_TWIN},
                {FD_OP_COMMUNICATES, FD_AUDIT_COMMUNICATES},
                {FD_OP_QUANTIZES, FD_AUDIT_QUANTIZES},
                {FD_OP_WEIGHT_PRODUCT, FD_AUDIT_MULTIPLIES_MATRICES},
                {FD_OP_HOLDS_PRODUCTS, FD_AUDIT_MULTIPLIES_MATRICES},
                {FD_OP_CONVERTS, FD_AUDIT_CONVERTS},
                {FD_OP_ALLOCATES, FD_AUDIT_ALLOCATES},
                {FD_OP_UNSCALES, FD_AUDIT_UNSCALES},
                {FD_OP_GENERATED, FD_AUDIT_IS_GENERATED}};
    unsigned traits = 0;
    for (size_t i = 0; i < FD_COUNT(rows); i++) {
        traits |= fd_op_is(op, rows[i].op_class) ? (unsigned)rows[i].trait : 0;
    }
    return traits;
}

static double figure(const fd_json_node *node, const char *key) {
    return fd_json_number_at(node, key, NAN);
}

static uint64_t count_at(const fd_json_node *node, const char *key) {
    const int64_t count = fd_json_integer_at(node, key, 0);
    return count > 0 ? (uint64_t)count : 0;
}

/* Ops. */

static double allowed_error(const fd_json_node *op, const fd_json_node *output,
                            double sensitivity) {
    const char *dtype = fd_json_text_at(output, "dtype", "");
    if (!strstr(dtype, "float") && !strstr(dtype, "complex")) {
        return 0;
    }
    const double norm = figure(output, "norm");
    const double epsilon = figure(op, "epsilon");
    /* Some of PyTorch's own kernels add up in a short dtype, by design. */
    const bool is_pytorchs = fd_op_is(fd_json_text_at(op, "op", ""), FD_OP_ATEN);
    const bool may_add_naively = epsilon < FD_LEAST_AUDITED_ERROR || is_pytorchs;
    const double terms = may_add_naively ? (double)count_at(output, "terms") : 0;
    const double roundings = FD_AUDITED_ROUNDINGS + sqrt(terms);
    const double smallest = fd_equal(dtype, "float16") ? FD_SMALLEST_FLOAT16 : FD_SMALLEST_SQUARED;
    const double underflow = smallest * sqrt((double)count_at(output, "elements"));
    /* Equal terms round the same way each time, so the error of their sum grows with its length. */
    const double longest = is_pytorchs ? (double)count_at(op, "longest_sum") : 0;
    const double drift = fmin(longest, FD_LARGEST_SUM_DRIFT / epsilon);
    return FD_LEAST_AUDITED_ERROR * norm +
           (roundings + drift) * (epsilon * norm + sensitivity + underflow);
}

static bool exceeds(const fd_json_node *op, const fd_json_node *output, const char *key) {
    return figure(output, key) >
           allowed_error(op, output, fd_json_number_at(output, "sensitivity", 0));
}

static void set_error(fd_audit_result *result, const fd_json_node *op, const fd_json_node *output,
                      const char *key) {
    const double norm = figure(output, "norm");
    result->relative_error = figure(output, key) / norm;
    result->size = exceeds(op, output, key) ? FD_BEYOND_ROUNDING : FD_ROUNDING;
    result->details.allowed =
        allowed_error(op, output, fd_json_number_at(output, "sensitivity", 0)) / norm;
    result->details.dtype = fd_json_text_at(output, "dtype", "");
    result->details.elements = count_at(output, "elements");
}

/* `runs` numbers each run's result, from the job's own. Returns whether just one run is odd. */
static bool count_runs(fd_audit_details *details, const fd_json_node *op) {
    uint64_t like_the_job = 0;
    FD_JSON_EACH(run, fd_json_member(op, "runs")) {
        const uint64_t number = run->is_integer && run->integer > 0 ? (uint64_t)run->integer : 0;
        details->runs++;
        like_the_job += number == 0;
        details->distinct_results =
            number < details->distinct_results ? details->distinct_results : number + 1;
    }
    details->job_got_odd_result = like_the_job == 1;
    return details->distinct_results == 2 && details->runs >= FD_FEWEST_RUNS_OF_ONE_OFF &&
           (like_the_job == 1 || like_the_job == details->runs - 1);
}

static void judge_variation(fd_audit_result *result, const fd_json_node *op, bool is_once) {
    const fd_json_node *worst = NULL;
    FD_JSON_EACH(output, fd_json_member(op, "outputs")) {
        worst = count_at(output, "differing") > count_at(worst, "differing") ? output : worst;
    }
    fd_audit_details *details = &result->details;
    set_error(result, op, worst, "repeat_error");
    details->differing = count_at(worst, "differing");
    details->keeps_state = fd_json_flag_at(op, "keeps_state");
    const double share =
        details->differing > 1 ? (double)details->differing / (double)details->elements : 0;
    const bool is_large = !(figure(worst, "repeat_error") <= allowed_error(op, worst, 0));
    const bool is_local = share <= (is_once && is_large ? FD_LARGEST_GLITCH : FD_LARGEST_BIT_FLIP);

    result->type = is_once && (is_large || is_local) ? FD_AUDIT_ONE_OFF : FD_AUDIT_VARIES;
    if (details->keeps_state && is_large && !is_local) {
        result->excuse = FD_EXCUSE_STATEFUL_OP;
    } else if (is_once && !is_large && !is_local && details->job_got_odd_result) {
        result->excuse = FD_EXCUSE_FIRST_CALL;
    }
    result->confidence = details->keeps_state || (is_once && !is_large) ? FD_MEDIUM : FD_HIGH;
}

static void judge_output(fd_audit_result *result, const fd_json_node *op,
                         const fd_json_node *output) {
    if (exceeds(op, output, "contiguous_error") && !exceeds(op, output, "contiguous_wide_error")) {
        result->type = FD_AUDIT_STRIDES;
        set_error(result, op, output, "contiguous_error");
    } else if (exceeds(op, output, "wide_error")) {
        result->type = FD_AUDIT_INEXACT;
        set_error(result, op, output, "wide_error");
    } else if (figure(output, "flushed_share") >= FD_LEAST_UNDERFLOW_SHARE &&
               count_at(output, "flushed") >= FD_FEWEST_UNDERFLOWS) {
        result->type = FD_AUDIT_UNDERFLOW;
        result->needs_loss_scaler = true;
        result->details.dtype = fd_json_text_at(output, "dtype", "");
        result->details.elements = count_at(output, "elements");
        result->details.affected = count_at(output, "flushed");
        result->details.share = figure(output, "flushed_share");
    }
}

static void judge_op(fd_audit_result *result, const fd_json_node *op) {
    const bool is_once = count_runs(&result->details, op);
    if (result->details.distinct_results > 1) {
        judge_variation(result, op, is_once);
        return;
    }
    const bool may_overflow = figure(op, "largest_input") > FD_LARGEST_AUDITED_INPUT;
    FD_JSON_EACH(output, fd_json_member(op, "outputs")) {
        if (result->type == FD_QUOTED && !may_overflow) {
            judge_output(result, op, output);
        }
    }
}

/* Hand-written backward functions. Each input has finite differences at one step or, if that one
 * looks wrong, at several from the widest on. A step's `gap` is to the one before it. */

typedef struct derivative {
    bool is_wrong;
    fd_remark_type excuse;
    double relative_error;
    double allowed;
} derivative;

static derivative judge_input(const fd_json_node *backward, const fd_json_node *input) {
    const fd_json_node *widest = fd_json_first(fd_json_member(input, "steps"));
    double error = INFINITY;
    double doubt = widest && widest->next ? INFINITY : 0;
    double size = INFINITY;
    double slope = 0;
    for (const fd_json_node *step = widest; step; step = step->next) {
        slope = figure(step, "error") < error ? figure(step, "slope") : slope;
        error = fmin(error, figure(step, "error"));
        size = fmin(size, figure(step, "size"));
        if (step != widest) {
            doubt = fmin(doubt, figure(step, "gap") + figure(step, "kink"));
        }
    }
    const double scale = fmax(size, figure(input, "size"));
    const double rounding = FD_AUDITED_ROUNDINGS * figure(backward, "epsilon") *
                            fmax(scale, figure(input, "output_size"));
    const double allowed = FD_LEAST_DERIVATIVE_ERROR * scale + rounding;
    /* Against the slopes themselves, the luck of a few directions cancels in the reported error. */
    const double unit = slope > error ? slope : scale;
    derivative found = {.relative_error = error / unit, .allowed = allowed / unit};
    if (!widest || !(error > allowed)) {
        return found;
    }
    const bool is_rough =
        widest->next && figure(widest->next, "gap") > FD_LEAST_ROUGHNESS * figure(widest, "size");
    if (!fd_json_flag_at(input, "has_gradient")) {
        found.excuse = FD_EXCUSE_NO_GRADIENT;
    } else if (size == 0 || is_rough || fd_json_flag_at(backward, "quantizes")) {
        found.excuse = FD_EXCUSE_STEP_FUNCTION;
    } else if (fd_json_flag_at(input, "is_passed_on")) {
        found.excuse = FD_EXCUSE_STRAIGHT_THROUGH;
    }
    found.is_wrong = found.excuse || error > allowed + FD_DERIVATIVE_DOUBTS * doubt;
    return found;
}

static fd_remark_type excuse_without_inputs(const fd_json_node *backward) {
    if (fd_json_flag_at(backward, "calls_collective")) {
        return FD_EXCUSE_COLLECTIVE;
    }
    if (fd_json_flag_at(backward, "changes_gradient")) {
        return FD_EXCUSE_IDENTITY;
    }
    const double allowed =
        FD_LEAST_DERIVATIVE_ERROR + FD_AUDITED_ROUNDINGS * figure(backward, "epsilon");
    const bool is_another_function =
        figure(backward, "forward_error") > allowed * figure(backward, "forward_norm");
    return is_another_function ? FD_EXCUSE_OTHER_FORWARD : FD_NO_REMARK;
}

static void judge_backward(fd_audit_result *result, const fd_json_node *backward) {
    result->excuse = excuse_without_inputs(backward);
    if (result->excuse) {
        result->type = FD_AUDIT_WRONG_BACKWARD;
        return;
    }
    FD_JSON_EACH(input, fd_json_member(backward, "inputs")) {
        const derivative found = judge_input(backward, input);
        /* A surrogate for one input goes with others: a quantizer's scale gets one too. */
        const bool excuses_all = found.excuse && found.excuse != FD_EXCUSE_NO_GRADIENT;
        const bool is_graver = result->excuse == FD_EXCUSE_NO_GRADIENT && !found.excuse;
        if (found.is_wrong && (result->type == FD_QUOTED || excuses_all || is_graver)) {
            result->type = FD_AUDIT_WRONG_BACKWARD;
            result->excuse = found.excuse;
            result->relative_error = found.relative_error;
            result->size = FD_BEYOND_ROUNDING;
            result->details.allowed = found.allowed;
            result->details.argument = fd_json_integer_at(input, "argument", 0);
            result->details.layout = fd_json_text_at(input, "layout", "");
        }
    }
}

/* Precision. */

static void judge_cast(fd_audit_result *result, const fd_json_node *cast) {
    fd_audit_details *details = &result->details;
    details->dtype = fd_json_text_at(cast, "dtype", "");
    details->source_dtype = fd_json_text_at(cast, "source", "");
    details->elements = count_at(cast, "distinct");
    details->affected = details->elements - count_at(cast, "remaining");
    const fd_json_node *number = fd_json_first(fd_json_member(cast, "example"));
    for (size_t i = 0; number && i < FD_COUNT(details->example); i++, number = number->next) {
        details->example[i] = number->type == FD_JSON_NUMBER ? number->number : NAN;
    }
    const bool are_positions =
        fd_json_flag_at(cast, "is_evenly_spaced") && details->elements >= FD_FEWEST_POSITIONS;
    if (are_positions || fd_json_flag_at(cast, "is_integer")) {
        result->type = FD_AUDIT_COLLISION;
        result->excuse = are_positions ? FD_NO_REMARK : FD_EXCUSE_AMOUNTS;
    }
}

static int most_lost_first(const void *a, const void *b) {
    const fd_json_node *x = *(const fd_json_node *const *)a;
    const fd_json_node *y = *(const fd_json_node *const *)b;
    const double gap = figure(y, "lost") - figure(x, "lost");
    return gap != 0 ? (gap > 0) - (gap < 0) : (x->column > y->column) - (x->column < y->column);
}

static bool is_warming_up(const fd_json_node *update) {
    const fd_json_node *first = fd_json_first(fd_json_member(update, "rates"));
    const fd_json_node *last = first;
    while (last && last->next) {
        last = last->next;
    }
    return first && first->type == FD_JSON_NUMBER && last->type == FD_JSON_NUMBER &&
           last->number > first->number;
}

static void judge_update(fd_arena *arena, fd_audit_result *result, const fd_json_node *update) {
    fd_audit_details *details = &result->details;
    FD_VECTOR(const fd_json_node *) stuck = {0};
    double lost = 0;
    FD_JSON_EACH(weight, fd_json_member(update, "parameters")) {
        const uint64_t elements = count_at(weight, "elements");
        details->all_weights++;
        details->elements += elements;
        if (figure(weight, "lost") >= FD_LEAST_LOST_UPDATE) {
            FD_PUSH(arena, stuck, weight);
            details->affected += elements;
            lost += figure(weight, "lost") * (double)elements;
        }
    }
    if (!details->affected) {
        return;
    }
    qsort((void *)stuck.items, stuck.count, sizeof(const fd_json_node *), most_lost_first);
    for (size_t i = 0; i < stuck.count; i++) {
        FD_PUSH(arena, details->weights,
                fd_format(arena, "%s (%.0f%%)", fd_json_text_at(stuck.items[i], "name", ""),
                          100 * figure(stuck.items[i], "lost")));
    }
    details->share = lost / (double)details->affected;
    details->dtype = fd_json_text_at(stuck.items[0], "dtype", "");
    result->type = FD_AUDIT_LOST_UPDATES;
    if ((double)details->affected < FD_LEAST_STUCK_SHARE * (double)details->elements) {
        result->excuse = FD_EXCUSE_FEW_WEIGHTS;
    } else if (is_warming_up(update)) {
        result->excuse = FD_EXCUSE_WARM_UP;
    }
}

fd_audit_result fd_judge_measurement(fd_arena *arena, const fd_json_node *measurement) {
    fd_audit_result result = {
        .relative_error = NAN,
        .details = {.device = "", .dtype = "", .layout = "", .source_dtype = ""}};
    result.details.is_pytorchs = fd_op_is(fd_json_text_at(measurement, "op", ""), FD_OP_ATEN);
    const char *check = fd_json_text_at(measurement, "check", "");
    if (fd_equal(check, "op")) {
        judge_op(&result, measurement);
    } else if (fd_equal(check, "backward")) {
        judge_backward(&result, measurement);
    } else if (fd_equal(check, "cast")) {
        judge_cast(&result, measurement);
    } else if (fd_equal(check, "update")) {
        judge_update(arena, &result, measurement);
    }
    return result;
}

typedef struct question {
    fd_arena arena;
    const char *line;
    int suspicion;
} question;

static fd_status answer(void *context, fd_error *error) {
    question *asked = context;
    fd_input_stream input = fd_input_stream_of_text("audit", asked->line, strlen(asked->line));
    fd_json_reader reader = {.input = &input, .scratch.arena = &asked->arena};
    const fd_json_node *measurement = NULL;
    FD_TRY(fd_json_read(&reader, &asked->arena, &measurement, error));
    const fd_audit_result result = fd_judge_measurement(&asked->arena, measurement);
    if (result.type == FD_QUOTED) {
        asked->suspicion = 0;
    } else if (!result.excuse) {
        asked->suspicion = FD_AUDIT_WARNING + 1 + (int)result.type;
    }
    return FD_OK;
}

int fd_audit_suspicion(const char *line) {
    /* If it cannot be judged now, it is kept. */
    question asked = {.line = line, .suspicion = FD_AUDIT_WARNING};
    fd_catch_oom(answer, &asked, NULL);
    fd_arena_free(&asked.arena);
    return asked.suspicion;
}
