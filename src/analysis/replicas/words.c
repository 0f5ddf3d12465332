#include "analysis/replicas/words.h"

#include <inttypes.h>
#include <stdlib.h>

#include "analysis/replicas/sharding.h"

enum { MOST_NAMES = 4, MOST_RANKS = 8 };

static const char *list_text(fd_arena *arena, const fd_strings *names, size_t most) {
    const size_t shown = names->count > most ? most - 1 : names->count;
    fd_text text = {.arena = arena};
    for (size_t i = 0; i < shown; i++) {
        fd_append(&text, "%s%s", !i ? "" : i + 1 == names->count ? " and " : ", ", names->items[i]);
    }
    if (shown < names->count) {
        fd_append(&text, " and %zu more", names->count - shown);
    }
    return fd_text_string(&text);
}

const char *fd_names_text(fd_arena *arena, const fd_strings *names) {
    return list_text(arena, names, MOST_NAMES);
}

static fd_strings ranks_in(fd_arena *arena, const char *list) {
    fd_strings ranks = {0};
    for (; *list; list += *list == ',') {
        const size_t length = strcspn(list, ",");
        FD_PUSH(arena, ranks, fd_copy_string(arena, list, length));
        list += length;
    }
    return ranks;
}

static bool has_both(const fd_strings *ranks, const fd_birth *birth) {
    size_t found = 0;
    for (size_t i = 0; i < ranks->count; i++) {
        const int64_t rank = strtoll(ranks->items[i], NULL, 10);
        found += rank == fd_holder(birth->sides[0]) || rank == fd_holder(birth->sides[1]);
    }
    return found == 2;
}

static const char *mesh_text(fd_arena *arena, const fd_birth *birth) {
    const fd_shardings shardings = fd_read_shardings(arena, birth->sides[0]->member->process);
    for (size_t i = 0; i < shardings.all.count; i++) {
        const fd_mesh *root = shardings.all.items[i].root;
        const uint32_t dims =
            root ? fd_dims_between(root, fd_holder(birth->sides[0]), fd_holder(birth->sides[1]))
                 : 0;
        if (dims) {
            return fd_dims_text(arena, root, dims);
        }
    }
    return NULL;
}

const char *fd_group_text(fd_arena *arena, const fd_birth *birth) {
    const fd_process *process = birth->sides[0]->member->process;
    fd_strings smallest = {0};
    const char *name = NULL;
    for (size_t i = 0; i < process->facts.count; i++) {
        const fd_fact *fact = &process->facts.items[i];
        const fd_strings ranks =
            fd_starts_with(fact->key, "group.") ? ranks_in(arena, fact->value) : (fd_strings){0};
        if (has_both(&ranks, birth) && (!name || ranks.count < smallest.count)) {
            smallest = ranks;
            name = fact->key + strlen("group.");
        }
    }
    if (!name) {
        return fd_format(arena, "ranks %" PRId64 " and %" PRId64, fd_holder(birth->sides[0]),
                         fd_holder(birth->sides[1]));
    }
    const char *title = mesh_text(arena, birth);
    if (!title) {
        title = (int64_t)smallest.count == process->world_size
                    ? "the whole world"
                    : fd_format(arena, "process group %s", name);
    }
    return fd_format(arena, "ranks %s (%s)", list_text(arena, &smallest, MOST_RANKS), title);
}

/* '0' and '1' stand for the ranks of the two sides. Longer phrases come first. */
static const char *const phrases[][2] = {{"in which run A", "in which rank 0"},
                                         {"in which run B", "in which rank 1"},
                                         {"in run A", "on rank 0"},
                                         {"in run B", "on rank 1"},
                                         {"run A", "rank 0"},
                                         {"run B", "rank 1"},
                                         {"Run A", "Rank 0"},
                                         {"Run B", "Rank 1"},
                                         {"in both runs", "on both ranks"},
                                         {"in each run", "on each rank"},
                                         {"in one of the runs", "on one of the ranks"},
                                         {"both runs", "the job"},
                                         {"Each run", "Each rank"},
                                         {"The runs", "The ranks"},
                                         {"one run", "one rank"}};

static const char *reworded(fd_report *report, const fd_finding *finding, const char *sentence) {
    fd_text text = {.arena = &report->arena};
    while (*sentence) {
        size_t i = 0;
        while (i < FD_COUNT(phrases) && !fd_starts_with(sentence, phrases[i][0])) {
            i++;
        }
        if (i == FD_COUNT(phrases)) {
            fd_append_bytes(&text, sentence++, 1);
            continue;
        }
        const char *phrase = phrases[i][1];
        const size_t length = strcspn(phrase, "01");
        fd_append_bytes(&text, phrase, length);
        if (phrase[length]) {
            fd_append(&text, "%" PRId64, finding->ranks[phrase[length] - '0']);
        }
        sentence += strlen(phrases[i][0]);
    }
    return fd_text_string(&text);
}

/* The engine's advice is for making two runs match. NULL where that holds for two ranks too. */
static const char *advice_for(const fd_finding *finding) {
    /* Reducing the gradients helps only against what comes before them. */
    const bool is_curable = finding->phase == FD_FORWARD || finding->phase == FD_BACKWARD;
    switch (finding->cause) {
    case FD_CAUSE_RANDOM:
        if (finding->phase == FD_SETUP) {
            return "Seed these ranks alike while the model is built, or broadcast its "
                   "parameters from one of them afterwards.";
        }
        return is_curable ? "Make this draw from a generator that these ranks seed alike, or call "
                            "firstdiff.keep_replicas_equal(model, optimizer)."
                          : "Make this draw from a generator that these ranks seed alike.";
    case FD_CAUSE_OPERATOR:
        return !is_curable
                   ? NULL
                   : "Call firstdiff.keep_replicas_equal(model, optimizer), or make this op "
                     "deterministic. If it is always one rank that differs, test its host.";
    case FD_CAUSE_ARGUMENT:
        return "Give this line the same value on all ranks that share the parameter; all-reduce it "
               "if "
               "it comes from a rank's own loss or batch. If the ranks are meant to differ here, "
               "reduce the gradient after it.";
    case FD_CAUSE_CODE_PATH:
        return fd_starts_with(finding->next, "Find the flag")
                   ? "Find the branch on the rank, or on a rank's own values, that selects this "
                     "code. "
                     "What is done to a replica must be done on all of its ranks."
                   : NULL;
    default:
        return NULL;
    }
}

void fd_speak_of_ranks(fd_report *report, fd_finding *finding) {
    const char *advice = advice_for(finding);
    finding->rank = finding->ranks[0];
    finding->summary = reworded(report, finding, finding->summary);
    finding->next = advice ? advice : reworded(report, finding, finding->next);
    for (size_t i = 0; i < finding->notes.count; i++) {
        finding->notes.items[i] = reworded(report, finding, finding->notes.items[i]);
    }
    for (size_t i = 0; i < finding->related.count; i++) {
        fd_related *related = &finding->related.items[i];
        related->label = reworded(report, finding, related->label);
    }
}
