/* Follows the tokens that each thread's model is working on, and summarises their rows.
 *
 * A pass begins with an embedding lookup. Its mask and its positions are among the integer inputs
 * of the model, which have no names, and are told by their shapes and values. A module's output has
 * rows if its leading sizes are those of the tokens.
 *
 * Logits and a model's outputs are summarised for every token, and other modules for a sample. The
 * sample depends on the ids alone, so two batchings of the same text choose the same tokens.
 *
 * All this reads the host's memory. A GPU's tensors are copied there first, which waits for their
 * stream, and so is done only on request. */
#include "record/tokens.h"

#include <stdlib.h>

#include "record/recorder.h"
#include "record/row_summary.h"
#include "trace/extent.h"
#include "trace/op_classes.h"

/* Training seldom needs more than the layer of a fault. A process that samples is likely to be
 * asked about single tokens. */
enum { SAMPLE_OF_TRAINING = 32, SAMPLE_OF_INFERENCE = 128, SAMPLE_OF_SAMPLER = 1024 };
enum { MOST_INPUTS = 6, MOST_INPUT_ELEMENTS = 1 << 22, HEADER_BYTES = 4 * FD_VARINT_BYTES };
enum { ELEMENTS_IN_TASK = 1 << 18 };

typedef struct integers {
    FD_VECTOR(int32_t) values;
    uint64_t storage;
    size_t rows;
    size_t columns;
    int ndim;
} integers;

/* Only its own thread uses it, but its vectors grow under the lock. */
typedef struct fd_token_pass {
    integers inputs[MOST_INPUTS];
    size_t input_count;
    uint64_t input_call;
    bool has_new_call; /* an outermost module has been called since the last lookup */
    bool reads_input;  /* the ids were given to the model */
    size_t lookups;
    size_t outputs;
    uint64_t table; /* its storage */
    size_t vocabulary;
    FD_VECTOR(fd_token) tokens;
    size_t columns;
    size_t sampled;
    uint64_t last_summarized;
} fd_token_pass;

typedef struct request {
    fd_call *call;
    const fd_operand *operand;
    const fd_new_access *access;
    fd_token_pass *pass;
    bool is_on_gpu;
    char *copy;      /* of such a tensor, as far as it is needed */
    bool needs_copy; /* before it can be noted. No GPU is waited for under the lock. */
    /* Rows that are to be summarised once the lock is released. */
    fd_row_layout layout;
    size_t columns;
    size_t count;
    size_t rows_in_task;
    fd_row *rows;
    bool is_sampled;
} request;

static int64_t stride_of(const fd_tensor *tensor, int dim) {
    int64_t stride = 1;
    for (int later = dim + 1; later < tensor->ndim; later++) {
        stride *= tensor->shape[later];
    }
    return tensor->strides ? tensor->strides[dim] : stride;
}

static bool is_readable(const request *note) {
    const fd_operand *operand = note->operand;
    const bool has_values = note->is_on_gpu
                                ? note->access->is_pending || note->access->evidence >= FD_DIGEST
                                : operand->device == FD_CPU && note->access->evidence >= FD_DIGEST;
    return has_values && operand->tensor.data && !operand->sparse && !operand->signs &&
           !operand->tensor.global_shape && operand->tensor.ndim > 0 &&
           operand->tensor.dtype < FD_COMPLEX32;
}

static const char *host_data(const request *note) {
    return note->is_on_gpu ? note->copy : note->operand->tensor.data;
}

/* For a tensor of one or two dimensions. */
static size_t columns_of(const fd_tensor *tensor) {
    return (size_t)tensor->shape[tensor->ndim - 1];
}
static size_t rows_of(const fd_tensor *tensor) {
    return tensor->ndim > 1 ? (size_t)tensor->shape[0] : 1;
}

static void read_integers(fd_arena *arena, const request *note, integers *out) {
    const fd_tensor *tensor = &note->operand->tensor;
    const fd_row_layout layout = {
        .data = host_data(note), .dtype = tensor->dtype, .batch_stride = stride_of(tensor, 0)};
    const int64_t step =
        stride_of(tensor, tensor->ndim - 1) * (int64_t)fd_dtype_size(tensor->dtype);
    out->storage = note->access->storage;
    out->ndim = tensor->ndim;
    out->rows = rows_of(tensor);
    out->columns = columns_of(tensor);
    out->values.count = out->rows * out->columns;
    FD_RESERVE(arena, out->values, out->values.count);
    for (size_t row = 0; row < out->rows; row++) {
        const char *start = fd_row_start(&layout, row, 0);
        for (size_t column = 0; column < out->columns; column++) {
            const double value = fd_dtype_value(tensor->dtype, start + (int64_t)column * step);
            out->values.items[row * out->columns + column] =
                value >= 0 && value <= INT32_MAX ? (int32_t)value : -1;
        }
    }
}

static void note_input(fd_arena *arena, const request *note) {
    fd_token_pass *pass = note->pass;
    const fd_tensor *tensor = &note->operand->tensor;
    if (pass->input_call != note->call->op.module_call) {
        pass->input_call = note->call->op.module_call;
        pass->input_count = 0;
    }
    pass->has_new_call = true;
    if (is_readable(note) && !fd_dtype_is_float(tensor->dtype) && tensor->ndim <= 2 &&
        rows_of(tensor) * columns_of(tensor) <= MOST_INPUT_ELEMENTS &&
        pass->input_count + 1 < MOST_INPUTS) {
        read_integers(arena, note, &pass->inputs[pass->input_count++]);
    }
}

/* How many ones it has, if it can be the mask of these ids; else 0. With a cache it is wider. */
static size_t ones_of_mask(const integers *mask, const integers *ids) {
    if (mask->ndim != 2 || mask->rows != ids->rows || mask->columns < ids->columns ||
        mask->columns < 2) {
        return 0;
    }
    size_t ones = 0;
    for (size_t row = 0; row < mask->rows; row++) {
        const size_t before = ones;
        for (size_t column = 0; column < mask->columns; column++) {
            const int32_t value = mask->values.items[row * mask->columns + column];
            if (value != 0 && value != 1) {
                return 0;
            }
            ones += (size_t)value;
        }
        if (ones == before) {
            return 0;
        }
    }
    return ones;
}

/* Positions mostly rise in even steps, but for those of a server's flat batch. */
static bool can_be_positions(const request *note, const integers *input, const integers *ids) {
    if (input->columns != ids->columns || (input->rows != ids->rows && input->rows != 1)) {
        return false;
    }
    const int32_t *values = input->values.items;
    size_t even = 0;
    size_t changes = 0;
    for (size_t i = 0; i < input->values.count; i++) {
        if (values[i] < 0) {
            return false;
        }
        const size_t column = i % input->columns;
        const int32_t rise = column ? values[i] - values[i - 1] : 0;
        changes += rise != 0;
        even += rise == 1 || (rise > 0 && column > 1 && rise == values[i - 1] - values[i - 2]);
    }
    const bool is_served = ids->ndim == 1 && !(note->call->op.place.traits & FD_GRAD_ENABLED);
    return ids->columns == 1 || is_served || 2 * even > changes;
}

/* A server casts them on the way to the lookup. */
static bool are_the_ids(const fd_token_pass *pass, const integers *input, const integers *ids) {
    return input->storage == ids->storage ||
           (input == pass->inputs && ids->ndim == 1 && input->values.count == ids->values.count &&
            !memcmp(input->values.items, ids->values.items, ids->values.count * sizeof(int32_t)));
}

static uint32_t add_masks_and_positions(const request *note, const integers *ids) {
    const fd_token_pass *pass = note->pass;
    const integers *mask = NULL;
    const integers *positions = NULL;
    size_t most_ones = 0;
    for (const integers *input = pass->inputs; input < pass->inputs + pass->input_count; input++) {
        const size_t ones = input->storage == ids->storage ? 0 : ones_of_mask(input, ids);
        mask = ones > most_ones ? input : mask;
        most_ones = ones > most_ones ? ones : most_ones;
    }
    for (const integers *input = pass->inputs; input < pass->inputs + pass->input_count; input++) {
        if (!are_the_ids(pass, input, ids) && input != mask &&
            (!positions || input->ndim > positions->ndim) && can_be_positions(note, input, ids)) {
            positions = input;
        }
    }
    for (size_t i = 0; i < pass->tokens.count; i++) {
        const size_t row = i / ids->columns;
        const size_t from_end = ids->columns - i % ids->columns;
        fd_token *token = &pass->tokens.items[i];
        token->flags = mask && !mask->values.items[(row + 1) * mask->columns - from_end]
                           ? FD_TOKEN_PADDING
                           : 0;
        token->position =
            positions ? (uint32_t)positions->values.items[i % positions->values.count] : 0;
    }
    return (mask ? FD_HAS_MASK : 0) | (positions ? FD_HAS_POSITIONS : 0);
}

/* A token is chosen by a hash of itself and the one before, so a smaller sample of the same text
 * is part of a larger one. It has no key, so that a report does not depend on who records. */
static void choose_sample(fd_token_pass *pass, const int32_t *ids, size_t wanted) {
    const uint64_t threshold = ((uint64_t)wanted << 32) / pass->tokens.count;
    pass->sampled = 0;
    for (size_t i = 0; i < pass->tokens.count && pass->sampled < 2 * wanted; i++) {
        fd_token *token = &pass->tokens.items[i];
        const uint32_t before = i ? (uint32_t)fd_mix(0, (uint64_t)ids[i - 1]) : 0;
        if (!token->flags &&
            fd_mix(before, (uint32_t)fd_mix(0, (uint64_t)ids[i])) >> 32 < threshold) {
            token->flags = FD_TOKEN_SAMPLED;
            pass->sampled++;
        }
    }
}

/* Returns the room for the items. */
static void *begin_rows(fd_call *call, const fd_rows *header, size_t item_bytes) {
    fd_bytes *bytes = &call->op.rows;
    bytes->count = 0;
    fd_bytes_reserve(&call->arena, bytes, HEADER_BYTES + header->count * item_bytes);
    fd_put_varint(bytes, header->kind);
    fd_put_varint(bytes, header->width);
    fd_put_varint(bytes, header->columns);
    fd_put_varint(bytes, header->flags);
    bytes->count += header->count * item_bytes;
    call->op.flags |= FD_OP_ROWS;
    return bytes->items + bytes->count - header->count * item_bytes;
}

/* Positions and token types are looked up too, before any other module has returned. */
static bool begins_pass(const request *note, uint64_t table, const integers *ids) {
    fd_token_pass *pass = note->pass;
    bool reads_input = false;
    for (size_t i = 0; i < pass->input_count; i++) {
        reads_input |= are_the_ids(pass, &pass->inputs[i], ids);
    }
    const bool has_gone_on = pass->outputs > pass->lookups;
    const bool begins = !pass->tokens.count ||
                        (!has_gone_on && reads_input && !pass->reads_input) ||
                        (pass->has_new_call && (has_gone_on || table == pass->table));
    pass->has_new_call = false;
    pass->lookups = begins ? 1 : pass->lookups + 1;
    pass->reads_input = begins ? reads_input : pass->reads_input;
    return begins;
}

static void note_lookup(fd_token_passes *passes, const request *note) {
    fd_token_pass *pass = note->pass;
    const fd_new_op *op = &note->call->op;
    const fd_tensor *tensor = &note->operand->tensor;
    if (op->accesses.count != 2) {
        return;
    }
    size_t count =
        is_readable(note) && tensor->ndim <= 2 ? rows_of(tensor) * columns_of(tensor) : 0;
    count = count > FD_MOST_TOKENS ? 0 : count;
    integers *ids = &pass->inputs[MOST_INPUTS - 1];
    ids->storage = note->access->storage;
    ids->ndim = 0;
    if (count) {
        read_integers(&passes->arena, note, ids);
    }
    if (!begins_pass(note, op->accesses.items[0].storage, ids)) {
        return;
    }
    pass->table = op->accesses.items[0].storage;
    pass->vocabulary = note->call->first_rows;
    pass->outputs = pass->tokens.count = pass->last_summarized = 0;
    if (!count) {
        return;
    }
    FD_RESERVE(&passes->arena, pass->tokens, count);
    pass->tokens.count = count;
    pass->columns = ids->columns;
    for (size_t i = 0; i < count; i++) {
        pass->tokens.items[i].hash =
            (uint32_t)fd_hash_token(&passes->key, (uint64_t)ids->values.items[i]);
    }
    const fd_rows header = {.kind = FD_TOKENS,
                            .width = (uint32_t)pass->vocabulary,
                            .columns = (uint32_t)ids->columns,
                            .flags = add_masks_and_positions(note, ids) |
                                     (ids->ndim == 1 ? FD_IS_FLAT : 0),
                            .count = count};
    const bool is_served = ids->ndim == 1 && header.flags & FD_HAS_POSITIONS;
    passes->has_decoded |=
        (ids->columns == 1 || is_served) && !(op->place.traits & FD_GRAD_ENABLED);
    choose_sample(pass, ids->values.items,
                  passes->has_decoded                  ? SAMPLE_OF_SAMPLER
                  : op->place.traits & FD_GRAD_ENABLED ? SAMPLE_OF_TRAINING
                                                       : SAMPLE_OF_INFERENCE);
    memcpy(begin_rows(note->call, &header, sizeof(fd_token)), pass->tokens.items,
           count * sizeof(fd_token));
}

/* Finds the tokens' dimensions among the tensor's first. Returns how many they are, or 0. */
static int find_token_dimensions(request *note) {
    const fd_tensor *tensor = &note->operand->tensor;
    const int64_t *shape = tensor->shape;
    const int64_t columns = (int64_t)note->pass->columns;
    const int64_t batch = (int64_t)note->pass->tokens.count / columns;
    fd_row_layout *layout = &note->layout;
    note->columns = (size_t)columns;
    if (tensor->ndim > 2) {
        const bool are_last_logits = tensor->ndim == 3 && shape[0] == batch && shape[1] < columns &&
                                     shape[2] == (int64_t)note->pass->vocabulary;
        /* [batch, heads, tokens, size] may have as many heads as tokens. */
        if (tensor->ndim > 3 && shape[2] == columns) {
            return 0;
        }
        if (are_last_logits || (shape[1] == columns && (shape[0] == batch || shape[0] == 1))) {
            note->columns = (size_t)shape[1];
            layout->batch_stride = shape[0] == 1 ? 0 : stride_of(tensor, 0);
            layout->column_stride = stride_of(tensor, 1);
            return 2;
        }
        if (shape[0] == columns && shape[1] == batch) {
            layout->batch_stride = stride_of(tensor, 1);
            layout->column_stride = stride_of(tensor, 0);
            return 2;
        }
    }
    /* The first lookups' outputs may be shared by the batch, as those of positions are. */
    const bool is_shared = shape[0] == columns && note->pass->outputs <= note->pass->lookups;
    layout->column_stride = stride_of(tensor, 0);
    layout->batch_stride = is_shared ? 0 : columns * layout->column_stride;
    return tensor->ndim > 1 && (is_shared || shape[0] == batch * columns);
}

static bool lay_out_rows(request *note) {
    const fd_tensor *tensor = &note->operand->tensor;
    const int first =
        note->pass->tokens.count && is_readable(note) ? find_token_dimensions(note) : 0;
    const int last = tensor->ndim - 1;
    if (!first || last - first > 1) {
        return false;
    }
    fd_row_layout *layout = &note->layout;
    layout->data = host_data(note);
    layout->dtype = tensor->dtype;
    layout->parts = first < last ? tensor->shape[first] : 1;
    layout->part_stride = stride_of(tensor, first);
    layout->length = tensor->shape[last];
    layout->stride = stride_of(tensor, last);
    return note->columns && layout->parts * layout->length > 0 &&
           layout->parts * layout->length < UINT32_MAX;
}

static void note_choices(request *note) {
    if (!lay_out_rows(note) || note->layout.parts > 1 || note->columns != note->pass->columns) {
        return;
    }
    const fd_row_layout *layout = &note->layout;
    const fd_rows header = {
        .kind = FD_CHOICES, .width = (uint32_t)layout->length, .count = note->pass->tokens.count};
    fd_choice *choices = begin_rows(note->call, &header, sizeof(fd_choice));
    const int64_t step = layout->stride * (int64_t)fd_dtype_size(layout->dtype);
    for (size_t i = 0; i < header.count; i++) {
        const char *start = fd_row_start(layout, i / note->columns, i % note->columns);
        choices[i].hash = 0;
        for (int64_t k = 0; k < layout->length; k++) {
            const double index = fd_dtype_value(layout->dtype, start + k * step);
            choices[i].hash += (uint32_t)fd_hash_bytes(&index, sizeof index);
        }
    }
}

static void note_output(request *note) {
    fd_token_pass *pass = note->pass;
    pass->outputs++;
    if (!fd_dtype_is_float(note->operand->tensor.dtype) || !lay_out_rows(note)) {
        return;
    }
    const size_t width = (size_t)(note->layout.parts * note->layout.length);
    note->is_sampled = note->call->op.place.role != FD_MODEL_OUTPUT && width != pass->vocabulary;
    const uint64_t key =
        fd_mix(fd_mix(note->access->fingerprint.digest, note->access->type_key), note->is_sampled);
    fd_rows header = {.kind = FD_SAME_ROWS};
    /* A GPU's digest has not arrived yet. */
    if (note->is_on_gpu || key != pass->last_summarized) {
        pass->last_summarized = key;
        note->count =
            note->is_sampled ? pass->sampled : pass->tokens.count / pass->columns * note->columns;
        header = (fd_rows){.kind = note->is_sampled ? FD_SAMPLED_ROWS : FD_LAST_ROWS,
                           .width = (uint32_t)width,
                           .columns = (uint32_t)note->columns,
                           .count = note->count};
    }
    note->rows = begin_rows(note->call, &header, sizeof(fd_row));
    note->rows_in_task = ELEMENTS_IN_TASK / width + 1;
}

static fd_status note_under_lock(void *context, fd_error *error) {
    (void)error;
    request *note = context;
    fd_recorder *recorder = note->call->recorder;
    fd_token_passes *passes = &recorder->token_passes;
    const fd_place *place = &note->call->op.place;
    if (!fd_tables_know(&recorder->writer.tables, place) || place->thread > UINT16_MAX) {
        return FD_OK;
    }
    while (passes->threads.count <= place->thread) {
        FD_PUSH(&passes->arena, passes->threads, NULL);
    }
    fd_token_pass **pass = &passes->threads.items[place->thread];
    note->pass = *pass = *pass ? *pass : FD_NEW(&passes->arena, fd_token_pass, 1);
    const char *name = place->name ? recorder->writer.tables.texts.items[place->name - 1] : "";
    const bool is_lookup = note->access->use == FD_READS && fd_op_is(name, FD_OP_TOKEN_LOOKUP);
    const bool is_choice = note->access->use == FD_WRITES && fd_op_is(name, FD_OP_TOP_K);
    const bool reads_integers = (place->role == FD_MODEL_INPUT || is_lookup || is_choice) &&
                                !fd_dtype_is_float(note->operand->tensor.dtype);
    note->needs_copy = note->is_on_gpu && !note->copy && reads_integers && is_readable(note);
    if (note->needs_copy) {
        return FD_OK;
    }
    if (place->role == FD_MODEL_INPUT) {
        note_input(&passes->arena, note);
    } else if (place->kind == FD_MARK) {
        note_output(note);
    } else if (is_lookup) {
        note_lookup(passes, note);
    } else if (is_choice) {
        note_choices(note);
    }
    return FD_OK;
}

/* The copy has the tensor's strides. Pages of it that nothing is copied to take no memory. */
static bool copy_bytes(request *note, fd_span bytes) {
    const fd_operand *operand = note->operand;
    const fd_call *call = note->call;
    note->copy = note->copy ? note->copy : malloc((size_t)fd_tensor_hull(&operand->tensor, 0).end);
    const bool is_own = call->has_stream && call->stream.device_index == operand->device_index;
    fd_gpu *gpu = NULL;
    fd_error error;
    return note->copy && fd_gpu_open(operand->device_index, &gpu, &error) == FD_OK &&
           fd_gpu_copy_to_host(gpu,
                               is_own ? call->stream.handle
                                      : call->recorder->streams->current(operand->device_index),
                               note->copy + bytes.start,
                               (const char *)operand->tensor.data + bytes.start,
                               (size_t)(bytes.end - bytes.start), &error) == FD_OK;
}

static bool copy_rows(request *note) {
    fd_row_layout *layout = &note->layout;
    const int64_t size = (int64_t)fd_dtype_size(layout->dtype);
    const int64_t width =
        ((layout->parts - 1) * layout->part_stride + (layout->length - 1) * layout->stride + 1) *
        size;
    bool is_copied =
        note->is_sampled || copy_bytes(note, fd_tensor_hull(&note->operand->tensor, 0));
    for (size_t i = 0; is_copied && note->is_sampled && i < note->pass->tokens.count; i++) {
        const int64_t start = fd_row_offset(layout, i / note->columns, i % note->columns);
        is_copied = !(note->pass->tokens.items[i].flags & FD_TOKEN_SAMPLED) ||
                    copy_bytes(note, (fd_span){start, start + width});
    }
    layout->data = note->copy;
    return is_copied;
}

static void summarize_some(void *context, size_t task) {
    const request *note = context;
    for (size_t i = task * note->rows_in_task;
         i < note->count && i < (task + 1) * note->rows_in_task; i++) {
        note->rows[i] = fd_summarize_row(&note->layout, i / note->columns, i % note->columns);
    }
}

static void summarize(request *note) {
    const fd_token_pass *pass = note->pass;
    const fd_parallel *parallel = note->call->recorder->host.parallel;
    const size_t tasks = note->is_sampled ? 0 : (note->count - 1) / note->rows_in_task + 1;
    for (size_t i = 0, done = 0; note->is_sampled && done < note->count; i++) {
        if (pass->tokens.items[i].flags & FD_TOKEN_SAMPLED) {
            note->rows[done++] =
                fd_summarize_row(&note->layout, i / note->columns, i % note->columns);
        }
    }
    if (parallel && tasks > 1) {
        parallel->run(tasks, summarize_some, note);
        return;
    }
    for (size_t task = 0; task < tasks; task++) {
        summarize_some(note, task);
    }
}

void fd_note_tokens(fd_call *call, const fd_operand *operand) {
    const fd_place *place = &call->op.place;
    const fd_tensor *tensor = &operand->tensor;
    if (call->op.accesses.count == 1) {
        call->first_rows = tensor->ndim ? (size_t)tensor->shape[0] : 0;
    }
    const bool matters = place->kind == FD_MARK
                             ? call->op.accesses.count == 1 && (place->role == FD_MODEL_INPUT ||
                                                                place->role == FD_MODULE_OUTPUT ||
                                                                place->role == FD_MODEL_OUTPUT)
                             : tensor->dtype == FD_INT64 || tensor->dtype == FD_INT32;
    if (!matters || place->phase != FD_FORWARD || call->recorder->is_light ||
        call->recorder->token_passes.is_off) {
        return;
    }
    request note = {.call = call,
                    .operand = operand,
                    .access = &call->op.accesses.items[call->op.accesses.count - 1],
                    .is_on_gpu = operand->device == FD_CUDA && call->recorder->streams &&
                                 call->recorder->token_passes.waits_for_gpus &&
                                 fd_tensor_hull(tensor, 0).start == 0 &&
                                 fd_tensor_hull(tensor, 0).end > 0};
    bool is_noted = fd_locked(call->recorder, note_under_lock, &note);
    if (is_noted && note.needs_copy) {
        note.is_on_gpu = copy_bytes(&note, fd_tensor_hull(tensor, 0));
        is_noted = fd_locked(call->recorder, note_under_lock, &note);
    }
    if (is_noted && note.count && note.is_on_gpu && !copy_rows(&note)) {
        call->op.flags &= ~(uint32_t)FD_OP_ROWS;
        call->op.rows.count = 0;
    } else if (is_noted && note.count) {
        summarize(&note);
    }
    free(note.copy);
}
