/* The sentences of `show --spikes`. */
#include <inttypes.h>

#include "model/details.h"
#include "model/scope.h"
#include "report/wording/wording.h"

static const fd_spike_details *details_of(const fd_wording *to) {
    return to->finding->details.spike;
}

/* "The loss spikes to 312 at step 180, from about 0.31." */
static const char *spike_text(const fd_wording *to) {
    const fd_spike_summary *spike = &details_of(to)->spike;
    return fd_phrase(to, "The %s spikes to %.4g at step %" PRId64 "%s, from about %.3g.",
                     spike->is_in_loss ? "loss" : "gradient norm", spike->value, spike->step,
                     to->report->ranks > 1 ? fd_phrase(to, " on rank %" PRId64, spike->rank) : "",
                     spike->usual);
}

/* "60 times its usual size" */
static const char *factor_text(const fd_wording *to) {
    const fd_departure *departure = &details_of(to)->departure;
    const double factor = departure->size / departure->usual;
    return factor == 0 ? "all zeros"
                       : fd_phrase(to,
                                   factor >= 10 && factor < 1e6 ? "%.0f times its usual size"
                                                                : "%.2g times its usual size",
                                   factor);
}

static void word(fd_wording *to, const char *origin, const char *next) {
    const fd_spike_details *details = details_of(to);
    const fd_departure *departure = &details->departure;
    to->summary = fd_phrase(to, "%s %s", spike_text(to), origin);
    to->next = next;
    if (departure->steps) {
        const char *measure =
            to->finding->type == FD_SPIKE_FROM_UPDATE
                ? "The norm of the change in all weights"
                : fd_phrase(to, "The %s of %s",
                            departure->measure == FD_LARGEST_ELEMENT ? "largest element"
                                                                     : "root mean square",
                            fd_tensor_text(to, &details->tensor));
        fd_word_note(to, "%s is %.3g, and was %.3g to %.3g in %" PRIu32 " earlier steps.", measure,
                     departure->size, departure->low, departure->high, departure->steps);
    }
    if (details->spike.last_step > details->spike.step) {
        fd_word_note(to, "It lasts or comes back until step %" PRId64 ".",
                     details->spike.last_step);
    }
    if (fd_is_light(to->report)) {
        fd_word_note(to,
                     "A light run has only the tensors at modules' boundaries. For the op, record "
                     "in full with --steps %" PRId64 ":%" PRId64 ".",
                     details->spike.step > 2 * FD_SPIKE_FEWEST_STEPS
                         ? details->spike.step - (2 * FD_SPIKE_FEWEST_STEPS)
                         : 0,
                     details->spike.step + 1);
    }
}

static const char *start_text(const fd_wording *to, const char *what) {
    const int64_t step = to->finding->step;
    return fd_phrase(to, "It starts with %s%s, which is %s.", what,
                     step != details_of(to)->spike.step ? fd_phrase(to, " of step %" PRId64, step)
                                                        : "",
                     factor_text(to));
}

void fd_word_spike_from_batch(fd_wording *to) {
    word(to, start_text(to, "the batch"),
         "Look at this step's data and at how it is prepared; skip or repair the batch.");
}

void fd_word_spike_from_activation(fd_wording *to) {
    word(to, start_text(to, "an activation"),
         "The tensors before it have their usual sizes. Check this op for a small divisor or an "
         "unbounded result; `firstdiff show --ops --step N` gives the norms.");
}

void fd_word_spike_from_loss(fd_wording *to) {
    word(to, start_text(to, "a term of the loss"),
         "The model's inputs, activations and last updates have their usual sizes. So look at what "
         "the batch holds, above all at its labels, and at how the loss is normalised.");
}

void fd_word_spike_from_gradient(fd_wording *to) {
    word(to, start_text(to, "a gradient"),
         "The forward pass has its usual sizes. Check this derivative for a singularity, such as "
         "that of a square root, a norm or a logarithm near 0, and any hook on it.");
}

void fd_word_spike_from_weight(fd_wording *to) {
    word(to, start_text(to, "a weight"),
         "Check what last wrote this weight: a load, an initialisation or the optimizer.");
}

void fd_word_spike_from_write(fd_wording *to) {
    word(to,
         fd_phrase(to, "Before it, %s changes %s, which it did not do in earlier steps.",
                   to->finding->locations[0]->op, fd_tensor_text(to, &details_of(to)->tensor)),
         "Check that the weights are meant to change here, and that they get the right values.");
}

void fd_word_spike_from_update(fd_wording *to) {
    const fd_spike_details *details = details_of(to);
    word(to, start_text(to, "the update"),
         details->setting
             ? "Check the schedule, or whatever else changes that setting."
             : "That step's gradients have their usual sizes. Check the learning rate and "
               "the optimizer's state: was it reset, or has Adam's second moment decayed?");
    if (details->setting) {
        fd_word_note(to, "In that step, %s goes from %g to %g.", details->setting,
                     details->setting_values[0], details->setting_values[1]);
    }
    fd_word_note(to, "What moves most is %s.", fd_tensor_text(to, &details->tensor));
}

void fd_word_spike_unexplained(fd_wording *to) {
    word(
        to, "No tensor before it is far from its usual size.",
        "Look at what this step's batch holds, above all at its labels. If a run without the spike "
        "exists, `firstdiff diff` says where the two part.");
}
