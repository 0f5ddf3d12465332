/* The sentences of a comparison by token. */
#include <inttypes.h>

#include "model/tokens.h"
#include "report/wording/wording.h"

static const fd_token_details *details_of(const fd_wording *to) {
    return to->finding->details.token;
}

static const char *token_text(const fd_wording *to) {
    const fd_token_details *details = details_of(to);
    return fd_phrase(to, "token %zu of sequence %zu", details->token, details->row);
}

static const char *module_text(const char *module) { return *module ? module : "the model"; }

static void note_tokens(fd_wording *to) {
    const fd_token_details *details = details_of(to);
    if (!details->differing) {
        return;
    }
    fd_word_note(to, "%zu of %zu %stokens differ, first %s%s.", details->differing,
                 details->compared, details->is_of_sample ? "recorded " : "", token_text(to),
                 details->is_decoded ? ", which was read behind a cache" : "");
    if (details->agrees) {
        fd_word_note(to, "They agree up to the output of %s.", module_text(details->agrees));
    }
}

void fd_word_token_positions(fd_wording *to) {
    const fd_token_details *details = details_of(to);
    if (to->finding->type == FD_TOKEN_POSITION_ENCODING) {
        to->summary = fd_phrase(to, "%s encodes position %.0f otherwise in %s than in %s.",
                                module_text(to->finding->module), details->numbers[0],
                                to->sides.name[0], to->sides.name[1]);
        to->next = "Compare the base, the scaling and the dtype of the two position embeddings.";
    } else {
        to->summary = fd_phrase(to, "%s gives %s the position %.0f, and %s gives it %.0f.",
                                to->sides.capital[0], token_text(to), details->numbers[0],
                                to->sides.name[1], details->numbers[1]);
        to->next =
            "Pass both the same position ids, counted from each sequence's first real token.";
    }
    note_tokens(to);
}

void fd_word_token_context(fd_wording *to) {
    const fd_token_details *details = details_of(to);
    if (details->numbers[0] > 0) {
        to->summary = fd_phrase(to,
                                "%s attends to %.0f more token%s in front of a sequence than %s "
                                "does: a mask is missing.",
                                to->sides.capital[details->side], details->numbers[0],
                                details->numbers[0] > 1 ? "s" : "", to->sides.name[!details->side]);
    } else {
        to->summary =
            fd_phrase(to, "Only padded sequences differ, so %s and %s mask padding otherwise.",
                      to->sides.name[0], to->sides.name[1]);
    }
    to->next =
        details->numbers[1] > 0
            ? "Keep packed documents apart: pass a block-diagonal mask, or no mask where the "
              "model derives one from the position ids."
            : "Pass both the same attention mask and the same prompt, in every call.";
    note_tokens(to);
}

void fd_word_token_dropout(fd_wording *to) {
    const fd_token_details *details = details_of(to);
    to->summary = fd_phrase(to, "%s applies dropout, or other noise, in %s, and %s %s.",
                            to->sides.capital[details->side], module_text(to->finding->module),
                            to->sides.name[!details->side],
                            details->numbers[0] > 0 ? "draws its own" : "does not");
    to->next = "Set the dropout to 0, or call eval() before both passes.";
    note_tokens(to);
}

void fd_word_token_cache(fd_wording *to) {
    const fd_token_details *details = details_of(to);
    if (to->finding->type == FD_TOKEN_OLD_CACHE) {
        to->summary =
            fd_phrase(to,
                      "The sampler has the weights of step %" PRId64
                      ", and reuses a cache that it filled with those of step %" PRId64 ".",
                      details->steps[1], details->steps[0]);
        to->next = "Empty the prefix cache whenever the weights are updated.";
        return;
    }
    to->summary = fd_phrase(to, "The prompts agree, and %s gets other values from its cache in %s.",
                            to->sides.name[details->side], module_text(to->finding->module));
    to->next =
        to->finding->related.count
            ? "Check the line that changes the cache between two passes."
            : "Check which entries of the cache are written and read, and the mask over them.";
    note_tokens(to);
}

void fd_word_token_temperature(fd_wording *to) {
    const fd_token_details *details = details_of(to);
    to->summary =
        fd_phrase(to, "%s %s at a temperature of %.4g, and %s computes its own at %.4g.",
                  to->sides.capital[0],
                  to->finding->type == FD_TOKEN_TEMPERATURE ? "draws from probabilities"
                                                            : "gives the loss log-probabilities",
                  details->numbers[0], to->sides.name[1], details->numbers[1]);
    to->next = "Divide the logits by the same temperature before each softmax.";
}

void fd_word_token_experts(fd_wording *to) {
    const fd_token_details *details = details_of(to);
    const bool is_flip = to->finding->type == FD_TOKEN_FLIP;
    to->summary = fd_phrase(to, "%s chooses other experts for %zu of %zu tokens, %s.",
                            module_text(to->finding->module), details->differing, details->compared,
                            is_flip ? "as rounding can make it do" : "more than rounding explains");
    to->next = is_flip
                   ? "Run the router in float32, or replay the sampler's choices in the trainer."
                   : "Compare the two routers: their weights, biases and top-k.";
    note_tokens(to);
}

void fd_word_token_weight(fd_wording *to) {
    const fd_token_details *details = details_of(to);
    const int64_t *steps = details->steps;
    switch (to->finding->type) {
    case FD_TOKEN_STALE_WEIGHT:
        to->summary = fd_phrase(to,
                                "%s did not reach the sampler: it is that of step %" PRId64
                                ", and other weights are those of step %" PRId64 ".",
                                details->name, steps[0], steps[1]);
        to->next = "Check the names that the update sends and those that the sampler loads, with "
                   "strict=True.";
        if (details->numbers[0] > 1) {
            fd_word_note(to, "In all, %.0f weights are left behind.", details->numbers[0]);
        }
        break;
    case FD_TOKEN_REPLACED_WEIGHT:
        to->summary = fd_phrase(to,
                                "The sampler had %s of step %" PRId64
                                ", and overwrote it with that of step %" PRId64 ".",
                                details->name, steps[1], steps[0]);
        to->next = "Load the trainer's weights after whatever restores the old ones.";
        break;
    case FD_TOKEN_UNCHANGED_WEIGHTS:
        to->summary = fd_phrase(to,
                                "The sampler keeps the weights of step %" PRId64
                                " to the end, when the trainer is at step %" PRId64 ".",
                                steps[0], steps[1]);
        to->next = "Check that the update reaches it. If updates are this rare, record more steps.";
        break;
    default:
        to->summary = fd_phrase(to, "%s has other values in %s than it ever has in %s.",
                                details->name, to->sides.name[0], to->sides.name[1]);
        to->next = "Check how that weight is loaded, converted or changed.";
    }
}

void fd_word_token_values(fd_wording *to) {
    const fd_token_details *details = details_of(to);
    const char *module = module_text(to->finding->module);
    if (to->finding->type == FD_TOKEN_ARGUMENT) {
        to->summary =
            fd_phrase(to, "%s in %s has %s=%g in %s and %g in %s.", to->finding->locations[1]->op,
                      module, details->name, details->numbers[0], to->sides.name[0],
                      details->numbers[1], to->sides.name[1]);
        to->next = "Give both models the same setting.";
    } else {
        to->summary = fd_phrase(to, "%s gives the same tokens other values in %s than in %s.",
                                module, to->sides.name[0], to->sides.name[1]);
        to->next = to->finding->kind == FD_KIND_UNDECIDED
                       ? "Run both in float32, where rounding is too small to hide a fault."
                       : "Compare what the two compute in that module, and its weights.";
    }
    note_tokens(to);
}

void fd_word_token_rounding(fd_wording *to) {
    static const char *const reasons[] = {[FD_FROM_BATCH] = "with the shape of the batch",
                                          [FD_FROM_CACHE] = "behind a cache",
                                          [FD_FROM_DTYPE] = "in another dtype"};
    const fd_token_details *details = details_of(to);
    to->summary = fd_phrase(
        to, "%s in %s rounds otherwise %s: it adds about %.2g to %zu of %zu tokens.",
        to->finding->locations[1]->op, module_text(to->finding->module), reasons[details->source],
        to->finding->relative_error, details->differing, details->compared);
    to->next = details->source == FD_FROM_DTYPE
                   ? "Run both in one dtype."
                   : "For a gap of zero, give both one kernel that sums in a fixed order.";
}

const char *fd_word_token_remark(const fd_wording *to, const fd_remark *remark) {
    (void)to;
    return remark->type == FD_LABEL_WEIGHT_WRITE ? "the weight's last write" : "writes the cache";
}
