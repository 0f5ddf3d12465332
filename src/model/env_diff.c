#include "model/env_diff.h"

#include "base/hash.h"
#include "base/source_secrets.h"
#include "base/text.h"
#include "model/location.h"
#include "trace/describe.h"
#include "trace/format.h"
#include "trace/reader.h"

#define TUNING_KEY "tuning."

enum { MOST_ENV_DIFFS = 200, LONGEST_SOURCE_SEARCH = 1 << 16, BLANK_LINES_AT_END = 64 };

static bool has_prefix(const char *key, const char *const *prefixes, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (fd_starts_with(key, prefixes[i])) {
            return true;
        }
    }
    return false;
}

static bool bears_on_kernels(const char *key) {
    static const char *const prefixes[] = {"torch.version", "cuda.",    "cpu.",
                                           "gpu.",          "setting.", "env."};
    /* torchrun and the compiler put their own ports and folders here. */
    static const char *const incidental[] = {"env.TORCHINDUCTOR_CACHE_DIR", "env.TRITON_CACHE_DIR",
                                             "env.CUDA_VISIBLE_DEVICES"};
    return has_prefix(key, prefixes, FD_COUNT(prefixes)) &&
           !has_prefix(key, incidental, FD_COUNT(incidental));
}

static bool is_compared(const char *key) {
    static const char *const prefixes[] = {"python.",   "torch.",  "package.", "process.world_size",
                                           "sharding.", TUNING_KEY};
    return bears_on_kernels(key) || has_prefix(key, prefixes, FD_COUNT(prefixes));
}

static void add(fd_report *report, const char *key, const char *a, const char *b) {
    for (size_t i = 0; i < report->env_diffs.count; i++) {
        if (fd_equal(report->env_diffs.items[i].key, key)) {
            return;
        }
    }
    if (!fd_equal(a ? a : "", b ? b : "") && report->env_diffs.count < MOST_ENV_DIFFS) {
        FD_PUSH(&report->arena, report->env_diffs,
                (fd_env_diff){fd_report_format(report, "%s", key),
                              {fd_report_format(report, "%s", a ? a : ""),
                               fd_report_format(report, "%s", b ? b : "")}});
    }
}

/* The same path if the other run has it, else the path that ends most alike. */
static const fd_fact *namesake(const fd_facts *facts, const char *key) {
    const fd_fact *best = NULL;
    size_t longest = strlen(fd_base_name(key));
    for (size_t i = 0; i < facts->count; i++) {
        const char *other = facts->items[i].key;
        size_t shared = 0;
        for (size_t x = strlen(key), y = strlen(other); x && y && key[x - 1] == other[y - 1];
             x--, y--) {
            shared++;
        }
        if (fd_starts_with(other, FD_SOURCE_KEY) && shared > longest) {
            longest = shared;
            best = &facts->items[i];
        }
    }
    return best;
}

static void add_source(fd_report *report, const fd_process *a, const fd_process *b,
                       const fd_fact *fact) {
    const fd_fact *other = namesake(&b->facts, fact->key);
    const char *files[] = {fact->key + strlen(FD_SOURCE_KEY),
                           other ? other->key + strlen(FD_SOURCE_KEY) : ""};
    /* A library's version already says that its files differ. */
    const fd_frame frames[] = {{&frames[1], files[0], "", 0}, {NULL, "", "", 0}};
    if (!other || fd_equal(fact->value, other->value) || fd_user_frame(frames) != frames) {
        return;
    }
    const char *key = fd_report_format(report, FD_SOURCE_KEY "%s", fd_base_name(files[0]));
    for (uint32_t line = 1, blanks = 0; line < LONGEST_SOURCE_SEARCH && blanks < BLANK_LINES_AT_END;
         line++) {
        const char *texts[] = {fd_source_line(a, files[0], line),
                               fd_source_line(b, files[1], line)};
        blanks = *texts[0] ? 0 : blanks + 1;
        if (!fd_equal(texts[0], texts[1])) {
            add(report, key,
                fd_report_format(report, "line %u: %s", line,
                                 fd_mask_source(&report->arena, texts[0])),
                fd_report_format(report, "line %u: %s", line,
                                 fd_mask_source(&report->arena, texts[1])));
            return;
        }
    }
    add(report, key, fact->value, other->value);
}

static bool is_version(const char *key) {
    return fd_starts_with(key, "package.") || fd_ends_with(key, "version");
}

/* A process may have facts about each of its parameters. */
typedef struct facts_by_key {
    fd_map numbers;
    FD_VECTOR(fd_facts) lists;
} facts_by_key;

static facts_by_key index_facts(fd_arena *arena, const fd_facts *facts) {
    facts_by_key index = {0};
    for (size_t i = 0; i < facts->count; i++) {
        const uint64_t key = fd_hash_string(facts->items[i].key);
        if (!fd_map_get(&index.numbers, key)) {
            FD_PUSH(arena, index.lists, (fd_facts){0});
            fd_map_put(arena, &index.numbers, key, index.lists.count);
        }
        FD_PUSH(arena, index.lists.items[fd_map_get(&index.numbers, key) - 1], facts->items[i]);
    }
    return index;
}

static const char *value_beside(const facts_by_key *index, const fd_fact *fact) {
    const uint64_t number = fd_map_get(&index->numbers, fd_hash_string(fact->key));
    return number ? fd_fact_at(&index->lists.items[number - 1], fact->key, fact->step) : NULL;
}

static void add_facts(fd_report *report, const fd_process *a, const fd_process *b,
                      const facts_by_key indexes[2], bool versions) {
    for (int side = 0; side < 2; side++) {
        const fd_facts *facts = side ? &b->facts : &a->facts;
        for (size_t i = 0; i < facts->count; i++) {
            const fd_fact *fact = &facts->items[i];
            if (!is_compared(fact->key) || is_version(fact->key) != versions) {
                continue;
            }
            const char *values[] = {value_beside(&indexes[0], fact),
                                    value_beside(&indexes[1], fact)};
            /* A package is known only to the run that imports it, and a kernel likewise. */
            if ((values[0] && values[1]) ||
                !(fd_starts_with(fact->key, "package.") || fd_starts_with(fact->key, TUNING_KEY))) {
                add(report, fact->key, values[0], values[1]);
            }
        }
    }
}

/* The text shows only the first few, and another version explains many changed files. */
void fd_add_env_diffs(fd_report *report, const fd_process *a, const fd_process *b) {
    add(report, "command", fd_fact_at(&a->facts, "process.command", 0),
        fd_fact_at(&b->facts, "process.command", 0));
    const facts_by_key indexes[] = {index_facts(&report->arena, &a->facts),
                                    index_facts(&report->arena, &b->facts)};
    add_facts(report, a, b, indexes, true);
    add_facts(report, a, b, indexes, false);
    for (size_t i = 0; i < a->facts.count; i++) {
        if (fd_starts_with(a->facts.items[i].key, FD_SOURCE_KEY)) {
            add_source(report, a, b, &a->facts.items[i]);
        }
    }
}

fd_numeric_diffs fd_numeric_env_diffs(fd_report *report, const fd_node *a, const fd_node *b) {
    fd_arena *arena = &report->arena;
    const fd_facts *const facts[] = {&fd_trace_of(a)->process->facts,
                                     &fd_trace_of(b)->process->facts};
    fd_numeric_diffs diffs = {0};
    fd_map told = {0};
    const char *tuning = fd_format(arena, TUNING_KEY "%s ", fd_name_of(a));
    for (int side = 0; side < 2; side++) {
        for (size_t i = 0; i < facts[side]->count; i++) {
            const char *key = facts[side]->items[i].key;
            const bool is_tuning = fd_starts_with(key, tuning);
            if (!(is_tuning || bears_on_kernels(key)) ||
                fd_map_put(arena, &told, fd_hash_string(key), 1)) {
                continue;
            }
            const char *x = fd_fact_at(facts[0], key, a->graph->entry->number);
            const char *y = fd_fact_at(facts[1], key, b->graph->entry->number);
            if (x && y ? !fd_equal(x, y) : !is_tuning) {
                const bool has_plain_name =
                    fd_starts_with(key, "setting.") || fd_starts_with(key, "env.");
                const fd_env_diff diff = {
                    fd_report_format(report, "%s", has_plain_name ? strchr(key, '.') + 1 : key),
                    {x ? fd_report_format(report, "%s", x) : NULL,
                     y ? fd_report_format(report, "%s", y) : NULL}};
                FD_PUSH(arena, diffs, diff);
            }
        }
    }
    return diffs;
}
