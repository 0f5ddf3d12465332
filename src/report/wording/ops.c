#include "report/wording/wording.h"

const char *fd_word_op_label(const fd_wording *to, const fd_remark *remark) {
    return fd_phrase(to, "%s's value", to->sides.name[remark->side]);
}

void fd_word_other_tensor(fd_wording *to) {
    const fd_finding *finding = to->finding;
    const char *makers[] = {"no such op", "no such op"};
    for (size_t i = 0; i < finding->related.count; i++) {
        makers[finding->related.items[i].label.side] = finding->related.items[i].location->op;
    }
    to->summary =
        fd_phrase(to, "%s takes another tensor %s each %s: one made by %s against one made by %s.",
                  finding->locations[0]->op, to->sides.in, to->sides.noun, makers[0], makers[1]);
    to->next =
        finding->size == FD_ROUNDING
            ? "The terms are combined in another order; look for a set or a dict that decides it."
            : "Compare which variable this line is given, and the order of the lines before it.";
}
