/* The sentences of `show --nan`. */
#include "model/details.h"
#include "report/wording/wording.h"

static const char *value_name(const fd_wording *to) {
    return to->finding->details.nan->is_nan ? "NaN" : "Inf";
}

static const char *op_name(const fd_wording *to) { return to->finding->locations[0]->op; }

void fd_word_nan_in_data(fd_wording *to) {
    to->summary = fd_phrase(to, "The data holds %s when it is first seen.", value_name(to));
    to->next = "Check the file, the batch or the earlier steps that this data comes from.";
}

void fd_word_nan_from_unwritten_memory(fd_wording *to) {
    to->summary = fd_phrase(to, "%s gives %s from memory that nothing has written.", op_name(to),
                            value_name(to));
    to->next = "Initialise that memory after it is allocated.";
}

void fd_word_nan_from_mask(fd_wording *to) {
    to->summary = fd_phrase(to, "%s makes NaN out of an infinite constant.", op_name(to));
    to->next = "Look for a row that is masked whole, or for 0 times the mask.";
}

void fd_word_nan_from_unseen_write(fd_wording *to) {
    to->summary = fd_phrase(to, "The %s holds %s, though no recorded op wrote one.", op_name(to),
                            value_name(to));
    to->next = "Look for a write through numpy, a raw pointer or an extension.";
}

void fd_word_nan_from_op(fd_wording *to) {
    to->summary = fd_phrase(to, "%s makes %s out of finite inputs.", op_name(to), value_name(to));
    to->next = "Check this op's inputs for zeros, negative numbers and values too large for their "
               "dtype; `firstdiff show --ops` gives their norms.";
}

const char *fd_word_nan_remark(const fd_wording *to, const fd_remark *remark) {
    (void)to;
    return remark->type == FD_LABEL_FIRST_NAN ? "first NaN" : "constant";
}
