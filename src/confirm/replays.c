/* What kind of fault an `operator` finding is. Each run has given three kinds of result from the
 * same inputs: the one in its trace, its rerun's, and those of the replays inside the rerun. */
#include <inttypes.h>
#include <stdlib.h>

#include "base/files.h"
#include "base/hash.h"
#include "base/text.h"
#include "confirm/confirmation.h"

enum { LONGEST_REPLAYS = 64 << 20 };

/* Each result is a hash of the digests of all the op's outputs. */
typedef struct replay_results {
    uint64_t recorded;
    uint64_t rerun;
    uint64_t replayed; /* the last */
    const char *obstacle;
} replay_results;

/* A line holds one replay's digests, or "!" and why there are no more. */
static void read_replays(fd_arena *arena, fd_rerun *rerun, replay_results *results) {
    size_t size = 0;
    char *rest = fd_read_file(arena, fd_format(arena, "%s/" FD_REPLAYS_FILE, rerun->folder),
                              LONGEST_REPLAYS, &size);
    fd_map distinct = {0};
    /* What follows the last newline was cut short. */
    for (const char *line = strsep(&rest, "\n"); rest; line = strsep(&rest, "\n")) {
        if (*line == '!') {
            results->obstacle = line + 1;
            break;
        }
        results->replayed = 0;
        for (char *after = NULL;; line = after) {
            const uint64_t digest = strtoull(line, &after, 16);
            if (after == line) {
                break;
            }
            results->replayed = fd_mix(results->replayed, digest);
        }
        rerun->replays++;
        rerun->distinct_replays += !fd_map_put(arena, &distinct, results->replayed, 1);
    }
}

static replay_results results_of(fd_arena *arena, fd_rerun *rerun) {
    const fd_saved_op *op = &rerun->saved_ops[FD_PART_OP];
    replay_results results = {0};
    for (size_t i = 0; i < op->tensors.count; i++) {
        if (!op->tensors.items[i].has_digest) {
            results.obstacle = "its trace lacks the fingerprint of one of the op's tensors";
            return results;
        }
        if (!op->tensors.items[i].is_input) {
            results.recorded = fd_mix(results.recorded, op->tensors.items[i].digest);
            results.rerun = fd_mix(results.rerun, op->tensors.items[i].saved_digest);
        }
    }
    if (rerun->result != FD_REPRODUCED && rerun->result != FD_SAME_INPUTS) {
        results.obstacle = "its rerun did not give the op the recorded inputs";
        return results;
    }
    read_replays(arena, rerun, &results);
    if (!results.obstacle && rerun->replays < 2) {
        results.obstacle = "the job did not get through two replays";
    }
    return results;
}

static bool have_same_inputs(const fd_confirmation *confirmation) {
    const fd_saved_op *op = &confirmation->reruns[0].saved_ops[FD_PART_OP];
    for (size_t i = 0; i < op->tensors.count; i++) {
        const fd_expected *a = &op->tensors.items[i];
        const fd_expected *b =
            fd_expected_named(&confirmation->reruns[1].saved_ops[FD_PART_OP], a->name);
        if (a->is_input && (!b || a->digest != b->digest)) {
            return false;
        }
    }
    return true;
}

static void conclude(fd_confirmation *confirmation, fd_replay_verdict replay_verdict,
                     const char *format, ...) FD_PRINTF(3);

static void conclude(fd_confirmation *confirmation, fd_replay_verdict replay_verdict,
                     const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    confirmation->replay_verdict = replay_verdict;
    confirmation->replay_explanation = fd_vformat(&confirmation->arena, format, arguments);
    va_end(arguments);
}

/* The replays of `side` agree with each other, and not with its trace. */
static void judge_odd_side(fd_confirmation *confirmation, const replay_results results[2],
                           int side) {
    const fd_rerun *rerun = &confirmation->reruns[side];
    const char odd = fd_rerun_letter(confirmation, rerun);
    const char other = fd_rerun_letter(confirmation, &confirmation->reruns[1 - side]);
    const bool came_again = results[side].rerun == results[side].recorded;
    if (results[side].replayed != results[1 - side].recorded && have_same_inputs(confirmation)) {
        conclude(confirmation, FD_UNSETTLED,
                 "In run %c the replays agree on a result that neither run recorded, so the op "
                 "depends on something besides its arguments.",
                 odd);
    } else if (!came_again && rerun->has_other_setup) {
        conclude(confirmation, FD_UNSETTLED,
                 "The recorded result of run %c never came again, but its rerun is not set up as "
                 "the run was. Restore that, and confirm again.",
                 odd);
    } else {
        conclude(confirmation, FD_ONE_OFF_FAULT,
                 "In run %c all %" PRIu64
                 " replays give one result, and it is not the recorded one, "
                 "while those of run %c repeat its own. %s",
                 odd, rerun->replays, other,
                 came_again ? "The rerun went wrong at the very same call, so it is no accident: "
                              "look for state that the op keeps, or for what ran just before it."
                            : "The rerun did not go wrong either. Unless the run had a variable or "
                              "a file that the rerun lacks, test that host's hardware.");
    }
}

static void judge_repeatable(fd_confirmation *confirmation, const replay_results results[2]) {
    const bool repeats[] = {results[0].replayed == results[0].recorded,
                            results[1].replayed == results[1].recorded};
    if (repeats[0] != repeats[1]) {
        judge_odd_side(confirmation, results, repeats[0]);
    } else if (!repeats[0]) {
        conclude(confirmation, FD_UNSETTLED,
                 "The replays agree within each run, but with neither trace, so the op depends on "
                 "something besides its arguments.");
    } else if (!have_same_inputs(confirmation)) {
        conclude(
            confirmation, FD_UNSETTLED,
            "Each run's replays repeat its own result, but the runs' inputs differ too. Remove "
            "the earlier difference, and record again.");
    } else {
        conclude(confirmation, FD_ANOTHER_KERNEL,
                 "From the same inputs, all %" PRIu64 " replays in run A give A's result, and all "
                 "%" PRIu64
                 " in run B give B's. Look for what differs in versions, threads, flags, "
                 "strides or hardware: `firstdiff diff` lists those that it knows.",
                 confirmation->reruns[0].replays, confirmation->reruns[1].replays);
    }
}

void fd_judge_replays(fd_confirmation *confirmation) {
    fd_rerun *reruns = confirmation->reruns;
    if (!reruns[0].dump_request.replays) {
        conclude(
            confirmation, FD_NOT_REPLAYED,
            "Only an op that draws no random numbers, and whose results have one shape in both "
            "runs, can be replayed.");
        return;
    }
    const replay_results results[] = {results_of(&confirmation->arena, &reruns[0]),
                                      results_of(&confirmation->arena, &reruns[1])};
    for (int side = 0; side < 2; side++) {
        if (reruns[side].distinct_replays > 1) {
            conclude(confirmation, FD_NONDETERMINISTIC_KERNEL,
                     "In run %c, %" PRIu64 " replays on the same inputs give %" PRIu64
                     " different results. Record with --deterministic, or replace the op.",
                     fd_rerun_letter(confirmation, &reruns[side]), reruns[side].replays,
                     reruns[side].distinct_replays);
            return;
        }
    }
    for (int side = 0; side < 2; side++) {
        if (results[side].obstacle) {
            conclude(confirmation, FD_NOT_REPLAYED, "In run %c, %s.",
                     fd_rerun_letter(confirmation, &reruns[side]), results[side].obstacle);
            return;
        }
    }
    judge_repeatable(confirmation, results);
}
