/* Rewrites a quoted finding, which speaks of two runs, for two ranks. */
#include <inttypes.h>

#include "analysis/ops/walk.h"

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
        return fd_starts_with(finding->text.next, "Find the flag")
                   ? "Find the branch on the rank, or on a rank's own values, that selects this "
                     "code. "
                     "What is done to a replica must be done on all of its ranks."
                   : NULL;
    default:
        return NULL;
    }
}

static void fd_speak_of_ranks(fd_report *report, fd_finding *finding) {
    const char *advice = finding->type == FD_QUOTED ? advice_for(finding) : NULL;
    finding->text.summary = reworded(report, finding, finding->text.summary);
    finding->text.next = advice ? advice : reworded(report, finding, finding->text.next);
    for (size_t i = 0; i < finding->notes.count; i++) {
        fd_remark *note = &finding->notes.items[i];
        note->text = note->text ? reworded(report, finding, note->text) : NULL;
    }
    for (size_t i = 0; i < finding->related.count; i++) {
        fd_related *related = &finding->related.items[i];
        related->label.text =
            related->label.text ? reworded(report, finding, related->label.text) : NULL;
    }
}
