/* The ops of one step as rows: each beside its partner, with how far apart their results are. */
#include "align/align.h"
#include "analysis/races/races.h"
#include "report/view/sampler.h"
#include "report/wording/wording.h"

enum { MOST_FINDINGS_MARKED = 256 };

/* What the findings say of an op. */
typedef struct mention {
    size_t origin;
    const char *remark;
} mention;

typedef struct draft_row {
    fd_node *nodes[2];
    mention mention;
    fd_agreement agreement;
    double error;
    bool is_kept;
} draft_row;

typedef struct draft {
    fd_sampler *sampler;
    fd_step_graph *graphs[2];
    mention *mentions[2]; /* one for each op of the graph */
    FD_VECTOR(draft_row) rows;
} draft;

static fd_node *node_at(const draft *work, int side, const fd_location *location) {
    const fd_step_graph *graph = work->graphs[side];
    if (!location || !graph || graph->trace->process->rank != location->rank ||
        graph->trace->process->attempt != location->attempt ||
        location->serial - graph->entry->first_serial >= graph->step.op_count) {
        return NULL;
    }
    return &graph->nodes[location->serial - graph->entry->first_serial];
}

static bool is_pairable(const fd_node *node) {
    const fd_kind kind = fd_kind_of(node);
    return kind != FD_VIEW && kind != FD_ALLOCATE && kind != FD_MARK;
}

/* For marks and allocations, which the alignment leaves alone. */
static void join_if_single(fd_node *a, fd_node *b) {
    if (a && b && !is_pairable(a) && !is_pairable(b) && !fd_partner(a) && !fd_partner(b)) {
        a->partner = b;
        b->partner = a;
    }
}

static void note_finding(draft *work, const fd_finding *finding, size_t number) {
    const bool has_two_runs = work->sampler->report->question == FD_ASKED_DIFF;
    fd_report *report = work->sampler->report;
    const fd_finding worded = fd_worded_finding(&report->arena, report, finding);
    fd_node *nodes[2];
    for (int side = 0; side < 2; side++) {
        nodes[side] = node_at(work, side, finding->locations[side]);
        if (nodes[side]) {
            work->mentions[side][fd_index_of(nodes[side])].origin = number;
        }
        for (size_t i = 0; i < finding->related.count; i++) {
            const fd_related *related = &worded.related.items[i];
            const fd_node *node = node_at(work, side, related->location);
            if (node && (!has_two_runs || related->location->side == side)) {
                work->mentions[side][fd_index_of(node)].remark = related->label.text;
            }
        }
    }
    join_if_single(nodes[0], nodes[1]);
}

static void note_findings(draft *work) {
    const fd_report *report = work->sampler->report;
    const size_t count = report->findings.count;
    /* The earliest goes last, and so has an op that two findings name. */
    for (size_t n = count < MOST_FINDINGS_MARKED ? count : MOST_FINDINGS_MARKED; n > 0; n--) {
        note_finding(work, &report->findings.items[n - 1], n);
    }
}

static void pair_losses(draft *work) {
    const fd_pairs losses =
        fd_pair_state(&work->sampler->scratch, work->graphs, 1U << FD_LOSS).pairs;
    for (size_t i = 0; i < losses.count; i++) {
        join_if_single(losses.items[i].sides[0]->node, losses.items[i].sides[1]->node);
    }
}

static bool is_listed(const draft *work, const fd_node *node) {
    const mention *mentioned = &work->mentions[fd_side_of(node)][fd_index_of(node)];
    return is_pairable(node) || node->op->site->role == FD_LOSS || mentioned->origin ||
           mentioned->remark;
}

/* An op is judged by what it writes; one that writes nothing, by what it reads. */
static fd_use telling_use(const fd_node *node) {
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        if (node->op->accesses[i].use == FD_WRITES) {
            return FD_WRITES;
        }
    }
    return FD_READS;
}

static void compare(draft_row *row) {
    const fd_node *node = row->nodes[0];
    const fd_use use = telling_use(node);
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        const fd_access *a = node->values[i].access;
        const fd_value *other = a->use == use ? fd_counterpart(&node->values[i]) : NULL;
        fd_agreement agreement = FD_UNCOMPARED;
        if (other && fd_values_differ(a, other->access)) {
            const double error = fd_relative_error(a, other->access);
            const bool is_small =
                fd_dtype_is_float(a->layout->dtype) && error <= fd_rounding_limit(a->layout->dtype);
            agreement = is_small ? FD_WITHIN_ROUNDING : FD_DIFFERENT;
            row->error = row->agreement > FD_EQUAL ? fd_worse(row->error, error) : error;
        } else if (other && fd_same_value(a, other->access)) {
            agreement = FD_EQUAL;
        }
        row->agreement = agreement > row->agreement ? agreement : row->agreement;
    }
}

static void add_row(draft *work, fd_node *a, fd_node *b) {
    fd_arena *scratch = &work->sampler->scratch;
    draft_row row = {.nodes = {a, b}, .error = NAN};
    for (int side = 0; side < 2; side++) {
        if (row.nodes[side]) {
            const mention *mentioned = &work->mentions[side][fd_index_of(row.nodes[side])];
            row.mention.origin = row.mention.origin ? row.mention.origin : mentioned->origin;
            row.mention.remark = row.mention.remark ? row.mention.remark : mentioned->remark;
        }
    }
    if (a && b) {
        compare(&row);
    } else if (work->graphs[0] && work->graphs[1] && is_pairable(a ? a : b)) {
        row.agreement = a ? FD_ONLY_A : FD_ONLY_B;
    } else if (work->sampler->report->question == FD_ASKED_RACES &&
               fd_race_of(scratch, a).earlier) {
        row.agreement = FD_RACING;
    }
    FD_PUSH(scratch, work->rows, row);
}

static void add_rows_of_b_alone(draft *work, size_t *next, size_t end) {
    for (; *next < end; ++*next) {
        fd_node *node = &work->graphs[1]->nodes[*next];
        if (is_listed(work, node) && !fd_partner(node)) {
            add_row(work, NULL, node);
        }
    }
}

static void merge(draft *work) {
    size_t next_of_b = 0;
    for (size_t i = 0; work->graphs[0] && i < work->graphs[0]->step.op_count; i++) {
        fd_node *node = &work->graphs[0]->nodes[i];
        if (is_listed(work, node)) {
            fd_node *partner = fd_partner(node);
            add_rows_of_b_alone(work, &next_of_b, partner ? fd_index_of(partner) : 0);
            add_row(work, node, partner);
        }
    }
    add_rows_of_b_alone(work, &next_of_b, work->graphs[1] ? work->graphs[1]->step.op_count : 0);
}

/* The first origin, or else the first op that is not the same on both sides. */
static size_t centre_of(const draft *work) {
    for (int needs_origin = 1; needs_origin >= 0; needs_origin--) {
        for (size_t i = 0; i < work->rows.count; i++) {
            const draft_row *row = &work->rows.items[i];
            if (needs_origin ? row->mention.origin > 0 : row->agreement > FD_EQUAL) {
                return i;
            }
        }
    }
    return 0;
}

static void keep_worst(draft_row *rows, size_t count) {
    draft_row *worst = rows;
    for (draft_row *row = rows; row < rows + count; row++) {
        if (row->agreement > worst->agreement ||
            (row->agreement == worst->agreement && row->error > worst->error)) {
            worst = row;
        }
    }
    worst->is_kept = true;
}

static void thin(draft *work, size_t most, fd_thinning thinning) {
    const size_t count = work->rows.count;
    const size_t stretches = count > most && thinning == FD_KEEP_OUTLINE ? most / 2 : 0;
    const size_t width = count > most ? most - stretches : count;
    const size_t centre = centre_of(work);
    size_t first = centre > width / 2 ? centre - width / 2 : 0;
    first = first + width > count ? count - width : first;
    for (size_t i = 0; i < count; i++) {
        draft_row *row = &work->rows.items[i];
        row->is_kept = i - first < width || row->mention.origin || row->mention.remark;
    }
    for (size_t i = 0; i < stretches; i++) {
        const size_t start = i * count / stretches;
        keep_worst(work->rows.items + start, (i + 1) * count / stretches - start);
    }
}

static const char *result_of(fd_arena *scratch, const fd_node *node) {
    const fd_use use = telling_use(node);
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        if (node->op->accesses[i].use == use) {
            return fd_layout_text(scratch, node->op->accesses[i].layout);
        }
    }
    return "";
}

static fd_op_summary op_summary_of(fd_sampler *sampler, const fd_node *node) {
    if (!node) {
        return (fd_op_summary){0};
    }
    const fd_site *site = node->op->site;
    const fd_frame *frame = fd_user_frame(fd_defining_stack(site));
    const char *name = site->kind == FD_MARK ? fd_op_title(sampler->report, node) : site->name;
    name = site->kind == FD_WAIT ? fd_format(&sampler->scratch, "wait for %s", name) : name;
    const char *place =
        frame ? fd_format(&sampler->scratch, "%s:%u", fd_base_name(frame->file), frame->line) : "";
    return (fd_op_summary){.op = fd_intern(sampler, name),
                           .module = fd_intern(sampler, site->module),
                           .place = fd_intern(sampler, place),
                           .result = fd_intern(sampler, result_of(&sampler->scratch, node)),
                           .phase = site->phase,
                           .serial = node->op->serial,
                           .microseconds = node->op->microseconds};
}

static void keep_rows(const draft *work, fd_op_table *op_table) {
    size_t kept = 0;
    for (size_t i = 0; i < work->rows.count; i++) {
        kept += work->rows.items[i].is_kept;
    }
    fd_arena *arena = &work->sampler->report->arena;
    FD_RESERVE(arena, op_table->rows, kept);
    for (size_t i = 0; i < work->rows.count; i++) {
        const draft_row *row = &work->rows.items[i];
        if (row->is_kept) {
            FD_PUSH(arena, op_table->rows,
                    (fd_row){.position = i,
                             .sides = {op_summary_of(work->sampler, row->nodes[0]),
                                       op_summary_of(work->sampler, row->nodes[1])},
                             .agreement = row->agreement,
                             .relative_error = row->error,
                             .origin = row->mention.origin,
                             .remark = row->mention.remark ? row->mention.remark : ""});
        }
    }
}

void fd_add_op_table(fd_sampler *sampler, fd_op_tables *op_tables, fd_sample_point point,
                     size_t most_rows, fd_thinning thinning) {
    fd_rank_trace *traces[2];
    fd_sampler_move(sampler, point, traces);
    draft work = {.sampler = sampler};
    fd_op_table op_table = {.step = point.step};
    for (int side = 0; side < 2; side++) {
        fd_step_graph *graph = work.graphs[side] = fd_load_step(traces[side], point.step);
        work.mentions[side] = FD_NEW(&sampler->scratch, mention, graph ? graph->step.op_count : 0);
        op_table.ranks[side] = graph ? point.ranks[side] : FD_NO_RANK;
    }
    note_findings(&work);
    if (work.graphs[0] && work.graphs[1]) {
        pair_losses(&work);
    }
    merge(&work);
    op_table.length = work.rows.count;
    if (op_table.length) {
        thin(&work, most_rows, thinning);
        keep_rows(&work, &op_table);
        FD_PUSH(&sampler->report->arena, *op_tables, op_table);
    }
}
