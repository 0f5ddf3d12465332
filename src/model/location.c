#include "model/location.h"

#include <math.h>

#include "base/source_secrets.h"
#include "base/text.h"
#include "graph/relative_error.h"
#include "trace/describe.h"
#include "trace/extent.h"
#include "trace/reader.h"

enum { MOST_TENSORS_SHOWN = 8, FIRST_HOPS = 3, LAST_HOPS = 3, DEEPEST_STACK = 256 };

void fd_add_note(fd_report *report, fd_finding *finding, fd_remark note) {
    FD_PUSH(&report->arena, finding->notes, note);
}

void fd_add_related(fd_report *report, fd_finding *finding, fd_remark label, const fd_node *node) {
    FD_PUSH(&report->arena, finding->related, (fd_related){label, fd_location_of(report, node)});
}

static const char *keep(fd_report *report, const char *text) {
    return text ? fd_copy_string(&report->arena, text, strlen(text)) : "";
}

static fd_line line_of(fd_report *report, const fd_process *process, const fd_frame *frame) {
    return (fd_line){
        keep(report, frame->file), keep(report, frame->function),
        fd_mask_source(&report->arena, fd_source_line(process, frame->file, frame->line)),
        frame->line};
}

static fd_lines lines_of(fd_report *report, const fd_process *process, const fd_frame *stack) {
    fd_lines lines = {0};
    for (const fd_frame *frame = stack; frame && lines.count < DEEPEST_STACK;
         frame = frame->caller) {
        FD_PUSH(&report->arena, lines, line_of(report, process, frame));
    }
    return lines;
}

static const fd_line *one_line(fd_report *report, const fd_process *process,
                               const fd_frame *frame) {
    const fd_line line = line_of(report, process, frame);
    return fd_copy(&report->arena, &line, sizeof line);
}

static bool passes_through(const fd_frame *stack, const fd_frame *line) {
    for (; stack; stack = stack->caller) {
        if (stack->line == line->line && fd_equal(stack->file, line->file)) {
            return true;
        }
    }
    return false;
}

/* Whether both the forward passes and the updates run under this line, as under `trainer.train()`.
 */
static bool starts_training(const fd_process *process, const fd_frame *line) {
    bool runs_forward = false;
    bool updates = false;
    for (size_t i = 0; i < process->sites.count && !(runs_forward && updates); i++) {
        const fd_site *site = process->sites.items[i];
        if (!site) {
            continue;
        }
        updates = updates || (site->phase == FD_OPTIMIZER && passes_through(site->stack, line));
        runs_forward =
            runs_forward || (site->phase == FD_FORWARD && passes_through(site->stack, line));
    }
    return runs_forward && updates;
}

const fd_location *fd_location_of(fd_report *report, const fd_node *node) {
    if (!node) {
        return NULL;
    }
    const fd_process *process = fd_trace_of(node)->process;
    const fd_site *site = node->op->site;
    fd_location *location = FD_NEW(&report->arena, fd_location, 1);
    *location =
        (fd_location){.side = fd_side_of(node),
                      .rank = process->rank,
                      .step = node->graph->entry->number,
                      .attempt = process->attempt,
                      .serial = node->op->serial,
                      .phase = site->phase,
                      .host = keep(report, fd_fact_at(&process->facts, "process.host", INT64_MAX)),
                      .op = fd_op_title(report, node),
                      .node = keep(report, site->node),
                      .module = keep(report, site->module),
                      .module_class = keep(report, site->module_class),
                      .stack = lines_of(report, process, site->stack),
                      .forward_stack = lines_of(report, process, site->forward_stack)};
    const fd_frame *user = fd_user_frame(fd_defining_stack(site));
    const fd_frame *caller = fd_caller_frame(fd_defining_stack(site));
    location->user = user ? one_line(report, process, user) : NULL;
    location->caller = caller != user ? one_line(report, process, caller) : NULL;
    location->library_trains = caller != user && starts_training(process, user);
    for (uint32_t i = 0; i < node->op->access_count; i++) {
        const fd_access *access = &node->op->accesses[i];
        const bool is_input = access->use == FD_READS || access->use == FD_VIEW_BASE;
        fd_strings *list = is_input ? &location->inputs : &location->outputs;
        if (access->slot != FD_HIDDEN_SLOT && list->count <= MOST_TENSORS_SHOWN) {
            FD_PUSH(&report->arena, *list,
                    list->count < MOST_TENSORS_SHOWN
                        ? fd_layout_text(&report->arena, access->layout)
                        : "...");
        }
    }
    return location;
}

fd_finding fd_new_finding(fd_report *report, fd_finding_type type, const fd_node *node) {
    return (fd_finding){.type = type,
                        .cause = fd_cause_of(type),
                        .step = node->graph->number,
                        .rank = fd_rank_of(node),
                        .phase = node->op->site->phase,
                        .module = keep(report, node->op->site->module),
                        .relative_error = NAN};
}

void fd_add_chain_link(fd_report *report, fd_finding *finding, const fd_node *node, double error) {
    FD_PUSH(&report->arena, finding->chain,
            (fd_chain_link){fd_op_title(report, node), keep(report, node->op->site->module),
                            fd_rank_of(node), node->graph->number, error});
}

void fd_shorten_chain(fd_finding *finding) {
    finding->chain_length = finding->chain.count;
    if (finding->chain.count > FIRST_HOPS + LAST_HOPS) {
        memmove(finding->chain.items + FIRST_HOPS,
                finding->chain.items + finding->chain.count - LAST_HOPS,
                LAST_HOPS * sizeof(fd_chain_link));
        finding->chain.count = FIRST_HOPS + LAST_HOPS;
    }
}

const char *fd_op_title(fd_report *report, const fd_node *node) {
    const fd_site *site = node->op->site;
    if (site->kind != FD_MARK) {
        return keep(report, site->name);
    }
    const bool needs_space = *site->name && *site->name != '[';
    return fd_report_format(report, "%s%s%s", fd_role_name(site->role), needs_space ? " " : "",
                            site->name);
}

/* State is marked at the step's end, so search from there. */
static const fd_node *mark_of(const fd_value *value) {
    const fd_step_graph *graph = value->node->graph;
    for (size_t i = graph->value_count; value->access->storage && i-- > 0;) {
        const fd_value *other = &graph->values[i];
        if (fd_kind_of(other->node) == FD_MARK &&
            other->node->op->site->role <= FD_OPTIMIZER_STATE &&
            other->access->storage == value->access->storage &&
            fd_span_overlaps(fd_access_hull(other->access), fd_access_hull(value->access))) {
            return other->node;
        }
    }
    return NULL;
}

static const char *elements_text(fd_arena *arena, const fd_access *access) {
    const fd_layout *layout = access->layout;
    const size_t width = fd_dtype_size(layout->dtype);
    fd_text text = {.arena = arena};
    for (int64_t i = 0; i < layout->elements; i++) {
        const double value = fd_dtype_value(layout->dtype, access->values + (size_t)i * width);
        const bool is_single = width <= sizeof(float) && fd_dtype_is_float(layout->dtype);
        fd_append(&text, "%s%s", i ? ", " : "", fd_number_text(arena, value, is_single));
    }
    return layout->elements == 1 ? fd_text_string(&text)
                                 : fd_format(arena, "[%s]", fd_text_string(&text));
}

fd_tensor_summary fd_summarize_tensor(fd_report *report, const fd_value *value) {
    const fd_access *access = value->access;
    const fd_node *mark = fd_kind_of(value->node) == FD_MARK ? value->node : mark_of(value);
    return (fd_tensor_summary){
        .state = mark ? fd_op_title(report, mark) : NULL,
        .layout = fd_layout_text(&report->arena, access->layout),
        .elements = access->evidence == FD_BYTES ? elements_text(&report->arena, access) : NULL,
        .norm = fd_norm(access),
        .digest = access->digest,
        .not_finite = fd_not_finite(access)};
}

bool fd_shows_not_finite(const fd_tensor_summary tensors[2]) {
    if (!fd_equal(tensors[0].layout, tensors[1].layout)) {
        return false;
    }
    const bool gives_elements = tensors[0].elements && tensors[1].elements;
    return gives_elements ? tensors[0].not_finite || tensors[1].not_finite
                          : tensors[0].not_finite != tensors[1].not_finite;
}

const char *fd_place_text(fd_report *report, const fd_node *node) {
    const fd_frame *stack = fd_defining_stack(node->op->site);
    const fd_frame *frame = fd_user_frame(stack);
    if (frame && starts_training(fd_trace_of(node)->process, frame)) {
        frame = fd_caller_frame(stack);
    }
    return frame ? fd_report_format(report, "%s:%u", fd_base_name(frame->file), frame->line) : "";
}

const char *fd_result_title(fd_report *report, const fd_node *node) {
    const fd_site *site = node->op->site;
    const char *place = fd_place_text(report, node);
    const char *before_place = *place ? " at " : "";
    switch (site->role) {
    case FD_READ_OUT:
        return fd_report_format(report, "the value that is read out%s%s", before_place, place);
    case FD_SAVED:
        return fd_report_format(report, "the tensor %s%sthat is saved%s%s", site->name,
                                *site->name ? " " : "", before_place, place);
    case FD_FINAL_STATE:
        return fd_report_format(report, "the final %s of %s", site->name, site->module_class);
    default:
        return fd_report_format(report, "the %s", fd_op_title(report, node));
    }
}
