/* The sentences of the walk's findings, for two runs and for two ranks. */
#include <inttypes.h>

#include "base/assert.h"
#include "base/text.h"
#include "model/details.h"
#include "report/wording/wording.h"
#include "trace/describe.h"

static const fd_op_details *details_of(const fd_wording *to) { return to->finding->details.op; }

/* The first side's, unless only the second has the op. */
static const fd_location *location_of(const fd_wording *to) {
    return to->finding->locations[!to->finding->locations[0]];
}

static const char *op_name(const fd_wording *to) { return location_of(to)->op; }

static const char *both_values(const fd_wording *to) {
    return fd_both_values_text(to, details_of(to)->tensors);
}

static const char *in_each(const fd_wording *to) {
    return fd_phrase(to, "%s each %s", to->sides.in, to->sides.noun);
}

static const char *in_both(const fd_wording *to) {
    return fd_phrase(to, "%s both %ss", to->sides.in, to->sides.noun);
}

/* The name of the related op with this label, or NULL. */
static const char *related_op(const fd_wording *to, fd_remark_type label, int side) {
    for (size_t i = 0; i < to->finding->related.count; i++) {
        const fd_related *related = &to->finding->related.items[i];
        if (related->label.type == label && related->label.side == side) {
            return related->location->op;
        }
    }
    return NULL;
}

/* ", and aten::div then divides by 40 against 36", or "". */
static const char *scaling_text(const fd_wording *to) {
    for (size_t i = 0; i < to->finding->related.count; i++) {
        const fd_related *related = &to->finding->related.items[i];
        if (related->label.type == FD_LABEL_FACTOR || related->label.type == FD_LABEL_DIVISOR) {
            return fd_phrase(to, ", and %s then %s", related->location->op,
                             fd_word_op_remark(to, &related->label));
        }
    }
    return "";
}

/* NULL where what makes two runs match does so for two ranks too. */
static const char *advice_for_ranks(const fd_finding *finding) {
    /* Reducing the gradients helps only against what comes before them. */
    const bool is_curable = finding->phase == FD_FORWARD || finding->phase == FD_BACKWARD;
    switch (finding->cause) {
    case FD_CAUSE_RANDOM:
        if (finding->phase == FD_SETUP) {
            return "Seed these ranks alike while the model is built, or broadcast its parameters "
                   "from one of them afterwards.";
        }
        return is_curable ? "Make this draw from a generator that these ranks seed alike, or call "
                            "firstdiff.keep_replicas_equal(model, optimizer)."
                          : "Make this draw from a generator that these ranks seed alike.";
    case FD_CAUSE_OPERATOR:
        return is_curable ? "Call firstdiff.keep_replicas_equal(model, optimizer), or make this op "
                            "deterministic. If it is always one rank that differs, test its host."
                          : NULL;
    case FD_CAUSE_ARGUMENT:
        return "Give this line the same value on all ranks that share the parameter; all-reduce it "
               "if it comes from a rank's own loss or batch. If the ranks are meant to differ "
               "here, reduce the gradient after it.";
    default:
        return NULL;
    }
}

/* Sets the next thing to try, unless the cause has advice of its own for ranks. */
static void advise(fd_wording *to, const char *advice) {
    const char *for_ranks = to->sides.are_ranks ? advice_for_ranks(to->finding) : NULL;
    to->next = for_ranks ? for_ranks : advice;
}

/* Memory. */

static const char *memory_read(const fd_wording *to) {
    const fd_op_details *details = details_of(to);
    const char *tensor = fd_tensor_text(to, &details->tensors[details->side]);
    return details->memory.is_read_by_mark
               ? fd_phrase(to, "The step ends with %s", tensor)
               : fd_phrase(to, "%s reads %s", to->finding->locations[details->side]->op, tensor);
}

void fd_word_unwritten_memory(fd_wording *to) {
    to->summary = fd_phrase(to, "%s, in which %s has memory that nothing has written.",
                            memory_read(to), to->sides.name[details_of(to)->side]);
    advise(to, "Initialise it after it is allocated; after to_empty(), that means every parameter "
               "and buffer.");
}

void fd_word_changed_memory(fd_wording *to) {
    const fd_memory_details *memory = &details_of(to)->memory;
    const char *where = in_both(to);
    if (memory->has_changed[0] != memory->has_changed[1]) {
        where = fd_phrase(to, "%s %s", to->sides.in, to->sides.name[memory->has_changed[1]]);
    } else if (!memory->has_changed[0]) {
        where = fd_phrase(to, "%s one of the %ss", to->sides.in, to->sides.noun);
    }
    to->summary = fd_phrase(to, "%s, which has changed %s since %s wrote it.", memory_read(to),
                            where, related_op(to, FD_LABEL_LAST_GOOD_WRITE, 0));
    if (memory->permutation == FD_LOOKS_PERMUTED) {
        fd_word_note(to, "The norm is unchanged though the values are not, so they look permuted.");
    } else if (memory->permutation == FD_LOOKS_UNPERMUTED) {
        fd_word_note(to, "The values do not look permuted.");
    }
    if (memory->may_be_shared_with_numpy) {
        fd_word_note(to, "This memory may be shared with numpy, whose writes are not ops.");
    }
    advise(to, "Look between those two places for a write through numpy, a raw pointer, an "
               "extension or another thread. If there is none, test that host's memory.");
}

/* Random numbers. */

static const char *generator_event(const fd_wording *to) {
    const fd_generator_details *generator = &details_of(to)->generator;
    const int side = details_of(to)->side;
    const char *name = to->sides.name[side];
    switch (generator->event) {
    case FD_OTHER_SEED:
        return fd_phrase(to, "its seed is %" PRIu64 " against %" PRIu64, generator->seeds[0],
                         generator->seeds[1]);
    case FD_RESEEDED:
        return fd_phrase(to, "%s reset it with %s", name, generator->op);
    case FD_REDRAWN_IN_RECOMPUTATION:
        return fd_phrase(
            to, "%s draws again when it recomputes, and not what its forward pass drew", name);
    case FD_EXTRA_DRAWS:
        return fd_phrase(to, "%s made %s%zu draw%s that %s did not, %s by %s", name,
                         generator->may_be_more ? "at least " : "", generator->extra_draws,
                         generator->extra_draws > 1 ? "s" : "", to->sides.name[1 - side],
                         generator->may_be_more ? "one" : "the first", generator->op);
    case FD_UNEVEN_DRAW:
        return fd_phrase(to, "an earlier %s drew another amount", generator->op);
    case FD_STATE_RESTORED:
        return fd_phrase(to, "%s put it back to an earlier state", name);
    default:
        return "its state was set, or moved on, where the traces do not show it";
    }
}

static const char *generator_advice(fd_generator_event event) {
    switch (event) {
    case FD_OTHER_SEED:
        return "Seed this generator alike in both runs, or record with --deterministic.";
    case FD_RESEEDED:
        return "If this is a resume, save torch.get_rng_state() with the checkpoint and restore it "
               "last. Otherwise remove the reseed.";
    case FD_REDRAWN_IN_RECOMPUTATION:
        return "Pass preserve_rng_state=True to checkpoint, and draw from the default generator "
               "inside it.";
    case FD_EXTRA_DRAWS:
        return "Give the extra draw a torch.Generator of its own, or wrap it in "
               "torch.random.fork_rng().";
    case FD_UNEVEN_DRAW:
        return "Give that earlier draw a torch.Generator of its own.";
    default:
        return "Compare where this generator is seeded, saved and restored.";
    }
}

void fd_word_generator_state(fd_wording *to) {
    const fd_generator_details *generator = &details_of(to)->generator;
    to->summary = fd_phrase(to, "%s%s draws from %s in another state: %s.", op_name(to),
                            generator->is_in_loader ? " in the data loader" : "",
                            generator->is_default ? "the default generator" : "a generator",
                            generator_event(to));
    advise(to, generator_advice(generator->event));
}

void fd_word_kept_generator_state(fd_wording *to) {
    const fd_generator_details *generator = &details_of(to)->generator;
    to->summary = fd_phrase(to, "This is the state of %s, and it differs: %s.",
                            generator->is_default ? "the default generator" : "a generator",
                            generator_event(to));
    advise(to, generator_advice(generator->event));
}

/* Data, views and lists. */

void fd_word_other_data(fd_wording *to) {
    static const char *const sources[] = {[FD_DATA_FROM_OUTSIDE] = "outside PyTorch",
                                          [FD_DATA_FROM_LOADER] = "the data loader",
                                          [FD_DATA_FROM_PROCESS] = "a file or another process",
                                          [FD_DATA_FROM_PYTHON] = "Python or numpy"};
    const fd_op_details *details = details_of(to);
    to->summary = fd_phrase(to, "The data that enters from %s differs: %s%s.",
                            sources[details->data.source], both_values(to), scaling_text(to));
    if (details->data.is_one_sided) {
        fd_word_note(to, "Only %s takes it from outside; the other computes it.",
                     to->sides.name[details->side]);
    }
    advise(to, details->data.source == FD_DATA_FROM_LOADER
                   ? "Seed what the dataset draws from (numpy's default_rng, random, an "
                     "augmentation library), and compare its files and their order."
                   : "Compare how this data is made or which file it is read from; unseeded numpy "
                     "and the order of a set are common causes.");
}

static const char *argument_text(const fd_wording *to, const fd_argument_details *argument) {
    return fd_phrase(to, "%s = %s%s against %s%s", argument->name,
                     argument->is_tensor[0] ? "a tensor, " : "", argument->values[0],
                     argument->is_tensor[1] ? "a tensor, " : "", argument->values[1]);
}

static const char *view_text(const fd_wording *to, int side) {
    const fd_view_details *view = &details_of(to)->view;
    fd_text text = {.arena = to->arena};
    fd_append(&text, "%s from element %" PRId64 " at strides [",
              details_of(to)->tensors[side].layout, view->first_elements[side]);
    for (size_t dim = 0; dim < view->strides[side].count; dim++) {
        fd_append(&text, "%s%" PRId64, dim ? ", " : "", view->strides[side].items[dim]);
    }
    fd_append(&text, "]");
    return fd_text_string(&text);
}

void fd_word_other_view(fd_wording *to) {
    const fd_view_details *view = &details_of(to)->view;
    if (view->argument.name) {
        to->summary = fd_phrase(to, "%s takes another part of the same data: %s%s.", op_name(to),
                                argument_text(to, &view->argument), scaling_text(to));
    } else if (view->signs[0] != view->signs[1]) {
        static const char *const SIGNS[] = {"plain", "conjugated", "negated",
                                            "conjugated and negated"};
        to->summary = fd_phrase(to, "%s gives the same data other signs: %s against %s.",
                                op_name(to), SIGNS[view->signs[0]], SIGNS[view->signs[1]]);
        advise(to, fd_phrase(to, "Compare the conj(), .H or .mH on this line %s.", in_each(to)));
        return;
    } else {
        const char *views =
            view->types_differ ? both_values(to)
                               : fd_phrase(to, "%s against %s", view_text(to, 0), view_text(to, 1));
        to->summary =
            to->finding->locations[0] && to->finding->locations[1]
                ? fd_phrase(to, "%s sees the same data as %s%s.", op_name(to), views,
                            scaling_text(to))
                : fd_phrase(to, "After %s %s %s, the same data is read as %s%s.", op_name(to),
                            to->sides.in, to->sides.name[location_of(to)->side], views,
                            scaling_text(to));
    }
    advise(to,
           to->finding->type == FD_OTHER_VIEW_OF_DATASET
               ? "Compare the loader's sampler, its seed and epoch, and where it resumes."
               : fd_phrase(to, "Compare the index, slice, reshape or transpose on this line %s.",
                           in_each(to)));
}

void fd_word_list_length(fd_wording *to) {
    const size_t *lengths = details_of(to)->list_lengths;
    to->summary =
        fd_phrase(to, "%s is given %zu tensors against %zu.", op_name(to), lengths[0], lengths[1]);
    advise(to, to->finding->type == FD_OTHER_BATCH_LENGTH
                   ? "Compare the loader's batch size and drop_last, and the dataset's length."
                   : "Compare how the list that this line is given is built.");
}

void fd_word_list_order(fd_wording *to) {
    to->summary = fd_phrase(to, "%s is given the same tensors in another order.", op_name(to));
    advise(to,
           "Look for a set, a dict or a directory listing that decides their order, and sort it.");
}

/* Arguments. */

void fd_word_other_argument(fd_wording *to) {
    to->summary = fd_phrase(to, "%s is given %s%s.", op_name(to),
                            argument_text(to, &details_of(to)->argument), scaling_text(to));
    advise(
        to,
        fd_is_one_of(details_of(to)->argument.name, "train training")
            ? "Compare where each run calls model.train() and model.eval()."
            : "Find where this value is set in each run: a configuration, a default that changed, "
              "or a count.");
}

void fd_word_result_type(fd_wording *to) {
    const fd_tensor_summary *tensors = details_of(to)->tensors;
    to->summary =
        fd_phrase(to, "%s makes %s against %s.", op_name(to), tensors[0].layout, tensors[1].layout);
    advise(to, "Compare the dtypes, the autocast settings and the sizes that reach this line.");
}

void fd_word_other_cast(fd_wording *to) {
    const fd_cast_details *cast = &details_of(to)->cast;
    to->summary = fd_phrase(to, "This value is computed in %s against %s%s.",
                            fd_dtype_name(cast->dtypes[0]), fd_dtype_name(cast->dtypes[1]),
                            cast->is_under_autocast ? ", under autocast" : "");
    advise(to, "Compare the autocast settings and the casts of the model and the data.");
}

void fd_word_hyperparameters(fd_wording *to) {
    const fd_hyperparameter_diffs *diffs = &details_of(to)->hyperparameters;
    fd_text list = {.arena = to->arena};
    for (size_t i = 0; i < diffs->count; i++) {
        const fd_hyperparameter_diff *diff = &diffs->items[i];
        fd_append(&list, "%s%s %s against %s", i ? ", " : "", diff->name,
                  fd_number_text(to->arena, diff->values[0], false),
                  fd_number_text(to->arena, diff->values[1], false));
    }
    to->summary =
        fd_phrase(to, "The optimizer steps with %s%s.", fd_text_string(&list),
                  to->finding->type == FD_OTHER_OPTIMIZER_OPS ? ", and runs other ops" : "");
    advise(to, "Compare how the optimizer and its scheduler are built, stepped and restored.");
}

/* Code paths. */

static const char *times_text(const fd_wording *to, size_t calls) {
    return calls == 1 ? "once" : fd_phrase(to, "%zu times", calls);
}

static const char *one_sided_text(const fd_wording *to) {
    const fd_path_details *path = &details_of(to)->path;
    const int side = location_of(to)->side;
    const char *tensor = fd_tensor_text(to, &details_of(to)->tensors[side]);
    const char *in = to->sides.in;
    if (!path->calls[!side]) {
        return fd_phrase(to, "%s%s runs only %s %s, and changes %s",
                         path->is_run_by_both ? "Here " : "", op_name(to), in, to->sides.name[side],
                         tensor);
    }
    if (path->calls[side] > path->calls[!side]) {
        return fd_phrase(to,
                         "In this step the line%s runs %s %s %s %s and %s %s %s, which changes %s",
                         *location_of(to)->node ? "'s backward" : "", op_name(to),
                         times_text(to, path->calls[0]), in, to->sides.name[0],
                         times_text(to, path->calls[1]), in, to->sides.name[1], tensor);
    }
    return fd_phrase(to, "Both %ss call %s here, but this call changes %s only %s %s",
                     to->sides.noun, op_name(to), tensor, in, to->sides.name[side]);
}

static const char *other_ops_text(const fd_wording *to) {
    const fd_location *const *locations = to->finding->locations;
    if (!locations[0] || !locations[1]) {
        return one_sided_text(to);
    }
    if (details_of(to)->path.ops_have_one_name) {
        return fd_phrase(to, "Each %s computes this value through another call of %s",
                         to->sides.noun, op_name(to));
    }
    return fd_phrase(to, "%s computes this value through %s, and %s through %s",
                     to->sides.capital[0], locations[0]->op, to->sides.name[1], locations[1]->op);
}

/* ": 139 against 131" if the value is a single number. */
static const char *tiny_values_text(const fd_wording *to) {
    const fd_tensor_summary *tensors = details_of(to)->tensors;
    return tensors[0].elements && tensors[1].elements && *tensors[0].elements != '[' &&
                   !fd_equal(tensors[0].elements, tensors[1].elements)
               ? fd_phrase(to, ": %s against %s", tensors[0].elements, tensors[1].elements)
               : "";
}

void fd_word_other_ops(fd_wording *to) {
    const fd_location *location = location_of(to);
    to->summary = fd_phrase(to, "%s%s.", other_ops_text(to),
                            *scaling_text(to) ? scaling_text(to) : tiny_values_text(to));
    if (location->phase == FD_BACKWARD && !*location->node) {
        fd_word_note(to, "It runs during backward, as a hook or activation checkpointing does.");
    }
    if (details_of(to)->path.adds_to_old_gradient) {
        advise(
            to,
            fd_phrase(
                to,
                "%s adds to a gradient that is left from an earlier step; call zero_grad() first.",
                to->sides.capital[location->side]));
    } else if (details_of(to)->path.is_detached && to->finding->size != FD_ROUNDING) {
        advise(to, fd_phrase(to,
                             "%s runs the forward op too, but not this part of its backward; look "
                             "for detach(), no_grad() or requires_grad.",
                             to->sides.capital[!location->side]));
    } else if (location->phase == FD_OPTIMIZER && !to->sides.are_ranks &&
               details_of(to)->path.calls[!location->side]) {
        advise(
            to,
            "Compare which parameters each optimizer is given, and which of them have gradients.");
    } else if (to->finding->size == FD_ROUNDING) {
        advise(to,
               "If the two ways are meant to be equivalent, pass --tolerance to look past them.");
    } else if (to->sides.are_ranks) {
        advise(to, "Find the branch on the rank, or on a rank's own values, that selects this "
                   "code. What is done to a replica must be done on all of its ranks.");
    } else {
        advise(to, "Find the flag, version or branch that selects this code in each run.");
    }
}

void fd_word_other_tensor(fd_wording *to) {
    const char *a = related_op(to, FD_LABEL_VALUE, 0);
    const char *b = related_op(to, FD_LABEL_VALUE, 1);
    const char *tensors = fd_phrase(to, "one made by %s against one made by %s",
                                    a ? a : "no recorded op", b ? b : "no recorded op");
    if (a && b && fd_equal(a, b)) {
        tensors = fd_phrase(to, "the results of two different calls of %s", a);
    }
    to->summary =
        fd_phrase(to, "%s takes another tensor %s: %s.", op_name(to), in_each(to), tensors);
    advise(
        to,
        to->finding->size == FD_ROUNDING
            ? "The terms are combined in another order; look for a set or a dict that decides it."
            : "Compare which variable this line is given, and the order of the lines before it.");
}

/* Collectives. */

static const char *call_text(const fd_wording *to, const fd_collective_call *call) {
    fd_text text = {.arena = to->arena};
    fd_append(&text, "%" PRIu32 " ranks", call->group_size);
    for (size_t i = 0; i < call->argument_names.count; i++) {
        fd_append(&text, ", %s = %s", call->argument_names.items[i],
                  call->argument_values.items[i]);
    }
    return fd_text_string(&text);
}

void fd_word_collective_call(fd_wording *to) {
    const char *a = call_text(to, &details_of(to)->calls[0]);
    const char *b = call_text(to, &details_of(to)->calls[1]);
    to->summary = fd_phrase(to, "%s is called with (%s) against (%s)%s.", op_name(to), a, b,
                            fd_equal(a, b) ? ", over other ranks" : "");
    advise(to, "Compare the process group, the root and the reduction of this collective.");
}

void fd_word_collective_order(fd_wording *to) {
    const fd_collective_call *calls = details_of(to)->calls;
    to->summary = fd_phrase(
        to,
        "The ranks make their collectives in different orders: this tensor goes through "
        "number %" PRIu64 " of its group against number %" PRIu64 ", and so is mixed with another.",
        calls[0].sequence, calls[1].sequence);
    advise(to, "Look for a set, a dict or a hook that decides their order, and sort it.");
}

void fd_word_collective_result(fd_wording *to) {
    const fd_collective_call *calls = details_of(to)->calls;
    to->summary = fd_phrase(
        to, "%s over %" PRIu32 " ranks gives another result from the same contributions: %s.",
        op_name(to), calls[0].group_size, both_values(to));
    if (calls[0].elements != calls[1].elements) {
        fd_word_note(to, "The buffers differ in size, and where an element lies in its buffer "
                         "decides the order in which the ranks are added.");
        advise(to, fd_phrase(to, "Use the same bucket size %s, or pass --tolerance.", in_both(to)));
    } else {
        advise(to, "Compare the backends' versions and algorithms. If the error is beyond "
                   "rounding, suspect the network or a host.");
    }
}

/* Operators and kernels. */

static const char *environment_text(const fd_wording *to) {
    const fd_numeric_diffs *diffs = &details_of(to)->op.environment;
    fd_text list = {.arena = to->arena};
    for (size_t i = 0; i < diffs->count; i++) {
        const fd_env_diff *diff = &diffs->items[i];
        fd_append(&list, "%s%s %s against %s", i ? ", " : "", diff->key,
                  diff->values[0] ? diff->values[0] : "unset",
                  diff->values[1] ? diff->values[1] : "unset");
    }
    return fd_text_string(&list);
}

void fd_word_other_result(fd_wording *to) {
    const fd_operator_details *op = &details_of(to)->op;
    to->summary =
        fd_phrase(to, "%s gives another result from %s: %s.", op_name(to),
                  op->reused_input ? "inputs that were equal just before" : "the same inputs",
                  both_values(to));
    if (op->reused_input) {
        fd_word_note(to,
                     "Its input `%s` had only just been fingerprinted, and was not read again. "
                     "To rule out a fault of its memory since, record with FIRSTDIFF_REREAD=1.",
                     op->reused_input);
    }
    if (op->is_nondeterministic) {
        fd_word_note(to, "PyTorch lists this op as nondeterministic.");
    }
    if (op->environment.count) {
        fd_word_note(to, "What may choose another kernel: %s.", environment_text(to));
    } else if (!op->is_nondeterministic) {
        fd_word_note(to, "Versions, flags, threads and hardware model are the same, and PyTorch "
                         "does not list this op as nondeterministic.");
    }
    if (op->is_opaque) {
        fd_word_note(to, "firstdiff cannot see into this op, which may depend on state that is not "
                         "among its inputs.");
    }
    if (op->restrided_input) {
        fd_word_note(to, "Its input `%s` has other strides, which can choose another kernel.",
                     op->restrided_input);
        advise(to, fd_phrase(to, "Give that input the same memory layout %s, with contiguous().",
                             in_both(to)));
    } else if (op->is_nondeterministic && op->is_pinned && !op->environment.count) {
        advise(to,
               "--deterministic was on. If PyTorch warned that this op has no deterministic form, "
               "use another op; if it did not, run `firstdiff check` on each host.");
    } else if (op->is_nondeterministic && !op->is_pinned) {
        advise(to,
               "Record with --deterministic, or call torch.use_deterministic_algorithms(True).");
    } else if (op->environment.count) {
        advise(to, "Make those settings equal, and record again.");
    } else {
        advise(to, "Run `firstdiff check` on each host: a difference that follows one host is its "
                   "hardware, and one that follows the op is its kernel.");
    }
}

void fd_word_error_jump(fd_wording *to) {
    to->summary = fd_phrase(
        to, "%s magnifies the difference in its inputs far more than it ever did before: %s.",
        op_name(to), both_values(to));
    fd_word_note(
        to, "Its inputs already differed slightly, so this rests on the size of the error alone.");
    advise(to, "Remove the earlier difference and record again, to see this op on equal inputs.");
}

static void note_fusion(fd_wording *to) {
    if (details_of(to)->op.is_fused) {
        fd_word_note(to,
                     "torch.compile fused several ops into it, which may also lie on other lines.");
    }
}

void fd_word_kernel_constant(fd_wording *to) {
    const double *constants = details_of(to)->op.constants;
    to->summary = fd_phrase(to, "%s was compiled with the constant %s against %s.", op_name(to),
                            fd_number_text(to->arena, constants[0], false),
                            fd_number_text(to->arena, constants[1], false));
    note_fusion(to);
    advise(to, details_of(to)->op.is_fused ? "Find where this value is set in each run; "
                                             "TORCHDYNAMO_DISABLE=1 shows the op that takes it."
                                           : "Find where this value is set in each run.");
}

void fd_word_kernel_code(fd_wording *to) {
    to->summary = fd_phrase(to, "The kernel %s has other code %s.", op_name(to), in_each(to));
    note_fusion(to);
    advise(to, details_of(to)->op.is_fused
                   ? fd_phrase(to,
                               "If the two are meant to be equivalent, pass --tolerance to look "
                               "past them. If not, record %s with TORCHDYNAMO_DISABLE=1.",
                               to->sides.whole)
                   : "Compare the two versions of the kernel's source.");
}

void fd_word_kernel_result(fd_wording *to) {
    const bool environment_differs = details_of(to)->op.environment.count;
    to->summary = fd_phrase(to, "The kernel %s gives another result from the same inputs: %s.",
                            op_name(to), both_values(to));
    note_fusion(to);
    if (environment_differs) {
        fd_word_note(to, "What may change how it runs: %s.", environment_text(to));
    }
    fd_word_note(to, "firstdiff cannot see into it. Atomic adds, autotuning and state that is not "
                     "among its arguments can all do this.");
    advise(to, environment_differs
                   ? "Make those settings equal, and record again."
                   : "Run `firstdiff check`, to see whether the kernel repeats itself.");
}

/* Origins that are out of sight. */

void fd_word_before_recording(fd_wording *to) {
    to->summary = fd_phrase(to, "When the recording first sees %s, it already differs: %s.",
                            fd_tensor_text(to, &details_of(to)->tensors[0]), both_values(to));
    advise(to, "Record from an earlier step, or the whole job with `firstdiff record`.");
}

void fd_word_behind_compiled_code(fd_wording *to) {
    to->summary = fd_phrase(to,
                            "The difference is first seen at %s, in memory that compiled code may "
                            "have written, and firstdiff cannot see into that code.",
                            op_name(to));
    advise(to,
           fd_phrase(
               to,
               "Record %s with TORCHDYNAMO_DISABLE=1 and no CUDA graphs, so that every op is seen.",
               to->sides.whole));
}

void fd_word_missed_update(fd_wording *to) {
    const int side = !to->finding->locations[0];
    const bool goes_on = to->finding->type == FD_MISSED_UPDATE;
    to->summary = fd_phrase(to, "%s updates its weights here, and %s %s without an update.",
                            to->sides.capital[side], to->sides.name[!side],
                            goes_on ? "goes on to its next backward pass" : "ends");
    if (goes_on) {
        fd_word_note(to, "Later steps hold other batches in the two runs, and were not compared.");
    }
    to->next = fd_phrase(to,
                         "Find what keeps %s from calling the optimizer's step: a condition, or "
                         "the count of micro-batches.",
                         to->sides.name[!side]);
}

const char *fd_word_unused_backward(const fd_wording *to, const fd_remark *remark) {
    (void)to;
    (void)remark;
    return "the backward pass that no update follows";
}

void fd_word_dead_end(fd_wording *to) {
    to->summary =
        fd_phrase(to, "The difference can be followed back to %s, and no further.", op_name(to));
    fd_word_note(
        to,
        "What it depends on was not fingerprinted, or lies in a part of a trace that is missing.");
    advise(to, fd_phrase(to, "Record %s whole, on every rank, and look at what feeds this line.",
                         to->sides.whole));
}

/* Remarks. */

static const char *lost_state_text(const fd_wording *to, const fd_remark *remark) {
    return fd_phrase(
        to, "%s resumed without %s: %s%s.", to->sides.capital[remark->side],
        remark->type == FD_NOTE_LOST_BUFFERS ? "these buffers" : "this optimizer state",
        remark->names[0],
        remark->numbers[0] ? fd_phrase(to, " and %" PRId64 " more", remark->numbers[0]) : "");
}

static const char *one_rank_text(const fd_wording *to, const char *const hosts[2]) {
    return fd_phrase(to, "It is born on rank %" PRId64 " alone, on host %s.", to->finding->rank,
                     fd_equal(hosts[0], hosts[1])
                         ? hosts[0]
                         : fd_phrase(to, "%s against %s", hosts[0], hosts[1]));
}

const char *fd_word_op_remark(const fd_wording *to, const fd_remark *remark) {
    static const char *const fixed[FD_REMARK_TYPE_COUNT] = {
        [FD_LABEL_ALLOCATION] = "allocation",
        [FD_LABEL_LAST_GOOD_WRITE] = "last good write",
        [FD_LABEL_FIRST_BAD_READ] = "first bad read",
        [FD_LABEL_RESEED] = "reseed",
        [FD_LABEL_EXTRA_DRAW] = "extra draw",
        [FD_LABEL_UNEVEN_DRAW] = "draw of another size",
        [FD_LABEL_PYTHON_READ] = "a differing value goes to Python",
        [FD_LABEL_CALL_ELSEWHERE] = "a call on another line",
        [FD_NOTE_MAY_FOLLOW_FROM_PYTHON] =
            "Python had read a differing value before, and this may follow from that.",
        [FD_NOTE_GOES_THROUGH_PYTHON] =
            "Its result goes to Python, and what comes back differs. The link is not traced.",
        [FD_NOTE_PAIRED_AMONG_CALLS] =
            "The line runs several times in the step, and the wrong calls may have been paired.",
        [FD_NOTE_BEHIND_DOUBTFUL_PAIR] =
            "It reaches this result in only one run, so the wrong ops may have been paired.",
        [FD_NOTE_PAIRED_ACROSS_LINES] =
            "The two ops are on different source lines, and were paired by what they feed.",
        [FD_NOTE_INPUTS_MAY_DIFFER] =
            "This is the earliest thing found to differ, but what flows into it may differ too.",
        [FD_NOTE_OFFSET_IS_GUESS] =
            "Several steps start from the resumed weights. If this one is wrong, pass --offset.",
        [FD_NOTE_RESTS_ON_SIZE] =
            "Its inputs already differed, by far less, so this rests on the size of the error.",
        [FD_ADVICE_SAVE_OPTIMIZER_STATE] =
            "Save the optimizer's state_dict() with the checkpoint, and load it on resuming.",
        [FD_ADVICE_SAVE_BUFFERS] =
            "Save the model's whole state_dict(), and make those buffers persistent.",
    };
    switch (remark->type) {
    case FD_LABEL_VALUE:
        return fd_phrase(to, "%s's value", to->sides.name[remark->side]);
    case FD_LABEL_FACTOR:
    case FD_LABEL_DIVISOR:
        return fd_phrase(to, "%s by %s against %s",
                         remark->type == FD_LABEL_FACTOR ? "multiplies" : "divides",
                         remark->names[0], remark->names[1]);
    case FD_NOTE_ON_ONE_RANK:
        return one_rank_text(to, remark->names);
    case FD_NOTE_LOST_OPTIMIZER_STATE:
    case FD_NOTE_LOST_BUFFERS:
        return lost_state_text(to, remark);
    default:
        FD_ASSERT(fixed[remark->type]);
        return fixed[remark->type];
    }
}
