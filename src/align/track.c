#include "align/track.h"

#include "base/workers.h"
#include "trace/reader.h"
#include "trace/segments.h"

enum { VERIFIED_BYTES = 64 << 20 };

void fd_cohort_open(fd_cohort *cohort, const fd_run *run, int64_t attempt) {
    for (size_t i = 0; i < run->processes.count; i++) {
        const fd_process *process = run->processes.items[i];
        if (process->attempt == attempt) {
            fd_track *track = FD_NEW(cohort->arena, fd_track, 1);
            track->cohort = cohort;
            track->process = process;
            track->shelves = FD_NEW(cohort->arena, fd_shelf, process->steps.count);
            FD_PUSH(cohort->arena, cohort->tracks, track);
        }
    }
}

bool fd_face(fd_track *a, fd_track *b) {
    if (!a->partner && !b->partner) {
        a->partner = b;
        b->partner = a;
    }
    return a->partner == b;
}

fd_track *fd_find_rank(const fd_tracks *tracks, int64_t rank) {
    size_t low = 0;
    for (size_t high = tracks->count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (tracks->items[middle]->process->rank < rank) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    fd_track *track = low < tracks->count ? tracks->items[low] : NULL;
    return track && track->process->rank == rank ? track : NULL;
}

static void set_pinned(fd_track *track, bool is_pinned) {
    track->is_pinned = is_pinned;
    if (track->partner) {
        track->partner->is_pinned = is_pinned;
    }
}

void fd_pin(fd_track *track) { set_pinned(track, true); }

void fd_unpin_all(fd_cohort *cohort) {
    for (size_t i = 0; i < cohort->tracks.count; i++) {
        set_pinned(cohort->tracks.items[i], false);
    }
}

static void number_siblings(fd_value *values, uint32_t count) {
    for (uint32_t start = 0, end = 0; start < count; start = end) {
        while (end < count && values[end].access->slot == values[start].access->slot &&
               values[end].access->use == values[start].access->use) {
            end++;
        }
        for (uint32_t i = start; i < end; i++) {
            values[i].position = i - start;
            values[i].siblings = end - start;
        }
    }
}

static void index_page(fd_page *page) {
    fd_arena *arena = &page->step.arena;
    size_t total = 0;
    for (size_t i = 0; i < page->step.op_count; i++) {
        total += page->step.ops[i].access_count;
    }
    fd_map_reserve(arena, &page->last_writes, page->step.op_count / 2);
    page->nodes = fd_take_room(arena, page->step.op_count, sizeof(fd_node));
    page->values = fd_take_room(arena, total, sizeof(fd_value));
    for (size_t i = 0; i < page->step.op_count; i++) {
        const fd_op *op = &page->step.ops[i];
        fd_node *node = &page->nodes[i];
        *node = (fd_node){.op = op, .page = page, .values = page->values + page->value_count};
        for (uint32_t a = 0; a < op->access_count; a++) {
            const fd_access *access = &op->accesses[a];
            fd_value *value = &page->values[page->value_count++];
            const uint64_t previous =
                access->use == FD_WRITES && access->storage
                    ? fd_map_put(arena, &page->last_writes, access->storage, page->value_count)
                    : fd_map_get(&page->last_writes, access->storage);
            *value = (fd_value){.access = access,
                                .node = node,
                                .previous_write = previous ? &page->values[previous - 1] : NULL};
            if (op->site->kind == FD_MARK) {
                FD_PUSH(arena, page->marked[op->site->role], value);
            }
        }
        number_siblings(node->values, op->access_count);
    }
}

typedef struct loading {
    fd_track *track;
    const fd_step_entry *entry;
    fd_page *page;
    fd_error error;
} loading;

/* A job that still runs may have dropped the step since its run was opened. */
static void give_up_step(void *context) {
    const loading *failed = context;
    fd_cohort *cohort = failed->track->cohort;
    fd_shelf_of(failed->track, failed->entry)->is_unreadable = true;
    if (!fd_is_dropped_now(failed->track->process, failed->entry)) {
        FD_PUSH(cohort->arena, cohort->damage,
                fd_format(cohort->arena, "%s", failed->error.message));
    }
}

/* The page lives in its own arena, and is listed before anything else can fail. */
static void list_page(void *context) {
    loading *now = context;
    fd_cohort *cohort = now->track->cohort;
    FD_RESERVE(cohort->arena, cohort->loaded, cohort->loaded.count + 1);
    fd_arena arena = {0};
    now->page = FD_NEW(&arena, fd_page, 1);
    *now->page = (fd_page){.step.arena = arena,
                           .track = now->track,
                           .entry = now->entry,
                           .number = now->entry->number + cohort->shift};
    cohort->loaded.items[cohort->loaded.count++] = now->page;
}

static fd_page *read_page(fd_track *track, const fd_step_entry *entry) {
    loading now = {.track = track, .entry = entry};
    fd_with_lock(track->cohort->lock, list_page, &now);
    const fd_status status = fd_step_load(track->process, entry, &now.page->step, &now.error);
    if (status == FD_NO_MEMORY) {
        fd_give_up();
    }
    if (status != FD_OK) {
        fd_with_lock(track->cohort->lock, give_up_step, &now);
        return NULL;
    }
    index_page(now.page);
    return now.page;
}

static fd_page *load(fd_track *track, const fd_step_entry *entry) {
    fd_shelf *shelf = entry ? fd_shelf_of(track, entry) : NULL;
    if (!shelf || shelf->is_unreadable || entry->is_dropped) {
        return NULL;
    }
    shelf->page = shelf->page ? shelf->page : read_page(track, entry);
    if (shelf->page) {
        shelf->page->was_used = true;
    }
    return shelf->page;
}

const fd_step_entry *fd_track_entry(const fd_track *track, int64_t number) {
    return track ? fd_find_step(track->process, number - track->cohort->shift) : NULL;
}

fd_page *fd_track_page(fd_track *track, int64_t number) {
    return track ? load(track, fd_track_entry(track, number)) : NULL;
}

void fd_track_verify(fd_track *track, int64_t number) {
    const fd_step_entry *entry = fd_track_entry(track, number);
    if (!entry || entry->is_dropped || track->cohort->verified_bytes >= VERIFIED_BYTES ||
        fd_shelf_of(track, entry)->page || fd_shelf_of(track, entry)->is_unreadable) {
        return;
    }
    track->cohort->verified_bytes += entry->end - entry->start;
    loading now = {.track = track, .entry = entry};
    if (fd_step_verify(track->process, entry, &now.error) != FD_OK) {
        give_up_step(&now);
    }
}

fd_node *fd_track_node(fd_track *track, uint64_t serial) {
    const fd_page *page = load(track, fd_find_step_of(track->process, serial));
    return page ? &page->nodes[serial - page->entry->first_serial] : NULL;
}

fd_node *fd_previous_node(const fd_node *node) {
    const size_t index = fd_index_of(node);
    return index ? &node->page->nodes[index - 1]
                 : fd_track_node(fd_track_of(node), node->op->serial - 1);
}

fd_node *fd_next_node(const fd_node *node) {
    const size_t index = fd_index_of(node) + 1;
    return index < node->page->step.op_count
               ? &node->page->nodes[index]
               : fd_track_node(fd_track_of(node), node->op->serial + 1);
}

bool fd_was_seen(const fd_value *value) {
    const fd_page *page = value->node->page;
    const uint8_t *seen = fd_shelf_of(page->track, page->entry)->seen;
    const size_t index = (size_t)(value - page->values);
    return seen && (seen[index / 8] >> (index % 8) & 1);
}

void fd_set_seen(const fd_value *value) {
    const fd_page *page = value->node->page;
    fd_shelf *shelf = fd_shelf_of(page->track, page->entry);
    if (!shelf->seen) {
        shelf->seen = FD_NEW(page->track->cohort->arena, uint8_t, page->value_count / 8 + 1);
    }
    const size_t index = (size_t)(value - page->values);
    shelf->seen[index / 8] |= 1U << (index % 8);
}

uint64_t fd_content_key(const fd_access *access) {
    return fd_mix(fd_mix(access->digest, access->layout->dtype),
                  (uint64_t)access->layout->elements);
}

bool fd_page_holds(fd_page *page, const fd_access *access) {
    if (!page->contents.capacity) {
        for (size_t i = 0; i < page->value_count; i++) {
            if (fd_has_digest(page->values[i].access)) {
                fd_map_put(&page->step.arena, &page->contents,
                           fd_content_key(page->values[i].access), 1);
            }
        }
    }
    return fd_has_digest(access) && fd_map_get(&page->contents, fd_content_key(access));
}
