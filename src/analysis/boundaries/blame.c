#include "analysis/boundaries/blame.h"

#include <inttypes.h>

#include "trace/describe.h"

static const double shown_precision = 1e-5;

const char *fd_boundary_title(fd_report *report, const fd_boundary *boundary) {
    const char *module = *boundary->module ? boundary->module : "the model";
    const char *article = *boundary->name ? "" : "the ";
    switch (boundary->role) {
    case FD_MODEL_INPUT:
        return fd_report_format(report, "%sinput%s of %s", article, boundary->name, module);
    case FD_MODULE_OUTPUT:
        return fd_report_format(report, "%soutput%s of %s", article, boundary->name, module);
    case FD_LOSS:
        return "the loss";
    case FD_GRADIENT:
        return fd_report_format(report, "the gradient of %s", boundary->name);
    default:
        return fd_report_format(report, "the %s %s", fd_role_name(boundary->role), boundary->name);
    }
}

static double largest_element(const fd_wholes *wholes) {
    double largest = 0;
    for (size_t i = 0; i < wholes->count; i++) {
        largest = fmax(largest, wholes->items[i].print.max_abs);
    }
    return largest;
}

const char *fd_sizes_text(fd_report *report, const fd_boundary *boundary) {
    const double *sizes = boundary->sizes;
    const double largest[] = {largest_element(&boundary->wholes[0]),
                              largest_element(&boundary->wholes[1])};
    if (isinf(boundary->error) && sizes[0] > 0) {
        return "with NaN or Inf on one side only";
    }
    if (fabs(sizes[1] - sizes[0]) > shown_precision * sizes[0]) {
        return fd_report_format(report, "with a root mean square of %.6g against %.6g", sizes[0],
                                sizes[1]);
    }
    if (fabs(largest[1] - largest[0]) > shown_precision * largest[0]) {
        return fd_report_format(report, "with a largest magnitude of %.6g against %.6g", largest[0],
                                largest[1]);
    }
    return "though its magnitudes are alike";
}

static bool is_any_op(const fd_node *node) { return fd_kind_of(node) != FD_REGION; }

const fd_node *fd_last_writer(const fd_diagnosis *the) {
    const fd_node *writer = fd_latest_op(&the->lineages[the->odd], is_any_op);
    return writer ? writer : the->lineages[the->odd].mark;
}

void fd_accuse(fd_diagnosis *the, fd_cause cause, fd_confidence confidence, const fd_node *node) {
    fd_finding *finding = &the->finding;
    const fd_boundary *boundary = the->boundary;
    const int side = fd_side_of(node);
    the->at = node;
    *finding = fd_finding_at(the->report, cause, node);
    finding->confidence = confidence;
    finding->rank = fd_rank_of(side == the->odd ? node : the->lineages[the->odd].mark);
    if (!fd_is_forward(boundary) && boundary->role != FD_LOSS && !*finding->module) {
        finding->module = fd_report_format(the->report, "%s", boundary->module);
    }
    finding->locations[side] = fd_location_of(the->report, node);
    finding->locations[!side] = fd_location_of(the->report, the->lineages[!side].mark);
}

static bool stays_spread(const fd_diagnosis *the, int side) {
    return fd_is_spread(the->boundary, side, the->bar) &&
           !fd_is_reduced_later(the->match->scratch, fd_first_mark(the->boundary, side));
}

/* The run whose replicas disagree, or else the one that is not the guide. */
static int odd_side(const fd_diagnosis *the) {
    const int guide = the->match->guide;
    const bool is_dealt = the->match->guide_deals_batch &&
                          (fd_is_forward(the->boundary) || the->boundary->role == FD_LOSS);
    return !is_dealt && stays_spread(the, guide) && !stays_spread(the, !guide) ? guide : !guide;
}

/* Of the first whole that differs. A plain one is its rank's own. */
static const fd_node *odd_mark(fd_diagnosis *the) {
    const fd_wholes *wholes = &the->boundary->wholes[the->odd];
    the->knows_rank = the->match->analysis->run_views[the->odd].traces.count == 1;
    for (size_t i = 0; the->boundary->method == FD_BY_SKETCH && i < wholes->count; i++) {
        if (wholes->items[i].error > the->bar) {
            the->knows_rank |= !wholes->items[i].first->access->layout->global_shape;
            return wholes->items[i].first->mark;
        }
    }
    return fd_first_mark(the->boundary, the->odd);
}

static void list_agreeing(fd_diagnosis *the) {
    for (size_t i = 0; i < the->all->count; i++) {
        const fd_boundary *other = the->all->items[i];
        for (int side = 0; side < 2 && fd_agrees(other, the->bar); side++) {
            for (size_t k = 0; k < other->pieces[side].count; k++) {
                fd_map_put(the->match->scratch, &the->agreeing,
                           (uintptr_t)other->pieces[side].items[k].mark, i + 1);
            }
        }
    }
}

static void add_evidence(fd_diagnosis *the) {
    fd_report *report = the->report;
    fd_finding *finding = &the->finding;
    const fd_boundary *boundary = the->boundary;
    const fd_lineage *lineage = &the->lineages[the->odd];
    finding->relative_error = isfinite(boundary->error) ? boundary->error : NAN;
    finding->size = the->may_be_rounding ? FD_SIZE_UNKNOWN : FD_BEYOND_ROUNDING;
    if (the->at != lineage->mark) {
        fd_add_quoted_related(report, finding, "first difference", lineage->mark);
    }
    if (lineage->last_agreeing) {
        const fd_boundary *last =
            the->all->items[fd_map_get(&the->agreeing, (uintptr_t)lineage->last_agreeing) - 1];
        fd_add_quoted_related(report, finding, "last agreement", lineage->last_agreeing);
        fd_add_quoted_note(report, finding, "Before it, %s still agrees.",
                           fd_boundary_title(report, last));
    }
    if (boundary->method == FD_BY_MAGNITUDE) {
        fd_add_quoted_note(report, finding,
                           "The pieces of %s do not say where they lie in the whole, so only their "
                           "magnitudes were compared, and the true error may be larger.",
                           fd_boundary_title(report, boundary));
    }
    if (!the->knows_rank) {
        fd_add_quoted_note(
            report, finding,
            "The ranks' pieces were compared together, so it may be born on any of them, and "
            "not only on rank %" PRId64 ".",
            finding->rank);
    }
    for (int side = 0; side < 2; side++) {
        finding->ranks[side] =
            finding->locations[side] ? finding->locations[side]->rank : finding->rank;
    }
}

fd_diagnosis fd_blame_boundary(fd_match *match, const fd_boundaries *all,
                               const fd_boundary *boundary, double bar) {
    fd_diagnosis the = {.match = match,
                        .report = match->analysis->report,
                        .all = all,
                        .boundary = boundary,
                        .bar = bar};
    the.odd = odd_side(&the);
    list_agreeing(&the);
    for (int side = 0; side < 2; side++) {
        const fd_node *mark = side == the.odd ? odd_mark(&the) : fd_first_mark(boundary, side);
        the.lineages[side] = fd_trace_lineage(match->scratch, mark, &the.agreeing);
    }
    fd_apply_rules(&the);
    add_evidence(&the);
    return the;
}
