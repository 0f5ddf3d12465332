#include "align/track.h"

#include "base/hash.h"
#include "trace/reader.h"
#include "trace/segments.h"

enum { CACHE_BYTES = 96 << 20, VERIFIED_BYTES = 32 << 20 };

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

static fd_shelf *shelf_of(const fd_track *track, const fd_step_entry *entry) {
    return &track->shelves[entry - track->process->steps.items];
}

static void drop_pages(fd_cohort *cohort, int64_t keep_from, int64_t keep_to) {
    size_t kept = 0;
    for (size_t i = 0; i < cohort->loaded.count; i++) {
        fd_page *page = cohort->loaded.items[i];
        if (page->number >= keep_from && page->number <= keep_to) {
            cohort->loaded.items[kept++] = page;
            /* These may point into pages that go. */
            for (size_t v = 0; v < page->value_count; v++) {
                page->values[v].ancestry = NULL;
                page->values[v].downstream = NULL;
            }
        } else {
            shelf_of(page->track, page->entry)->page = NULL;
            fd_arena arena = page->step.arena;
            fd_arena_free(&arena);
        }
    }
    cohort->loaded.count = kept;
}

void fd_cohort_close(fd_cohort *cohort) { drop_pages(cohort, 1, 0); }

static size_t loaded_bytes(const fd_cohort *cohort) {
    size_t bytes = 0;
    for (size_t i = 0; cohort && i < cohort->loaded.count; i++) {
        bytes += cohort->loaded.items[i]->step.arena.bytes;
    }
    return bytes;
}

void fd_cohort_trim(fd_cohort *cohort, fd_cohort *other, int64_t current_step) {
    if (loaded_bytes(cohort) + loaded_bytes(other) > CACHE_BYTES) {
        drop_pages(cohort, current_step, current_step + 1);
        if (other) {
            drop_pages(other, current_step, current_step + 1);
        }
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
    page->nodes = FD_NEW(arena, fd_node, page->step.op_count);
    page->values = FD_NEW(arena, fd_value, total);
    for (size_t i = 0; i < page->step.op_count; i++) {
        const fd_op *op = &page->step.ops[i];
        fd_node *node = &page->nodes[i];
        *node = (fd_node){.op = op, .page = page, .values = page->values + page->value_count};
        for (uint32_t a = 0; a < op->access_count; a++) {
            const fd_access *access = &op->accesses[a];
            fd_value *value = &page->values[page->value_count++];
            value->access = access;
            value->node = node;
            const uint64_t previous =
                access->use == FD_WRITES && access->storage
                    ? fd_map_put(arena, &page->last_writes, access->storage, page->value_count)
                    : fd_map_get(&page->last_writes, access->storage);
            value->previous_write = previous ? &page->values[previous - 1] : NULL;
        }
        number_siblings(node->values, op->access_count);
    }
}

/* A job that still runs may have dropped the step since its run was opened. */
static void give_up_step(fd_track *track, const fd_step_entry *entry, const fd_error *why) {
    fd_cohort *cohort = track->cohort;
    shelf_of(track, entry)->is_unreadable = true;
    if (!fd_is_dropped_now(track->process, entry)) {
        FD_PUSH(cohort->arena, cohort->damage, fd_format(cohort->arena, "%s", why->message));
    }
}

static fd_page *load(fd_track *track, const fd_step_entry *entry) {
    fd_shelf *shelf = entry ? shelf_of(track, entry) : NULL;
    if (!shelf || shelf->page || shelf->is_unreadable || entry->is_dropped) {
        return shelf ? shelf->page : NULL;
    }
    fd_cohort *cohort = track->cohort;
    FD_RESERVE(cohort->arena, cohort->loaded, cohort->loaded.count + 1);
    /* The page lives in its own arena, and is listed before anything else can fail. */
    fd_arena arena = {0};
    fd_page *page = FD_NEW(&arena, fd_page, 1);
    *page = (fd_page){.step.arena = arena,
                      .track = track,
                      .entry = entry,
                      .number = entry->number + cohort->shift};
    cohort->loaded.items[cohort->loaded.count++] = page;
    fd_error error;
    if (fd_step_load(track->process, entry, &page->step, &error) != FD_OK) {
        give_up_step(track, entry, &error);
        return NULL;
    }
    index_page(page);
    shelf->page = page;
    return page;
}

const fd_step_entry *fd_track_entry(const fd_track *track, int64_t number) {
    return track ? fd_find_step(track->process, number - track->cohort->shift) : NULL;
}

fd_page *fd_track_page(fd_track *track, int64_t number) {
    return track ? load(track, fd_track_entry(track, number)) : NULL;
}

void fd_track_verify(fd_track *track, int64_t number) {
    const fd_step_entry *entry = fd_track_entry(track, number);
    if (entry && !entry->is_dropped && track->cohort->verified_bytes < VERIFIED_BYTES) {
        track->cohort->verified_bytes += entry->end - entry->start;
        load(track, entry);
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
    const uint8_t *seen = shelf_of(page->track, page->entry)->seen;
    const size_t index = (size_t)(value - page->values);
    return seen && (seen[index / 8] >> (index % 8) & 1);
}

void fd_set_seen(const fd_value *value) {
    const fd_page *page = value->node->page;
    fd_shelf *shelf = shelf_of(page->track, page->entry);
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
