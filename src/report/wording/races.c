/* The sentences of races. */
#include "base/assert.h"
#include "model/details.h"
#include "report/wording/wording.h"

enum { EARLIER, LATER };

static const char *op_name(const fd_wording *to, size_t which) {
    FD_ASSERT(which < to->finding->related.count);
    return to->finding->related.items[which].location->op;
}

void fd_word_collective_race(fd_wording *to) {
    const fd_race_details *race = to->finding->details.race;
    to->summary =
        fd_phrase(to, "%s %s a buffer while %s may still be using it.", op_name(to, LATER),
                  race->later.only_reads ? "reads" : "writes", op_name(to, EARLIER));
    if (!race->has_wait) {
        fd_word_note(to, "No wait for it was seen; one made inside an extension would not be.");
    }
    to->next = "Call wait() on the collective's work before this access.";
}

static void word_missing_wait(fd_wording *to, const fd_race_details *race) {
    const uint32_t first = race->earlier.stream;
    const uint32_t second = race->later.stream;
    if (!second) {
        to->next = fd_phrase(to,
                             "Before this access, call synchronize() on stream %u, or on an event "
                             "that is recorded after the copy.",
                             first);
        return;
    }
    fd_word_note(to, "%sNothing makes stream %u wait for stream %u between the two.",
                 race->has_reverse_wait
                     ? fd_phrase(to,
                                 "Stream %u has waited for stream %u, which orders one way only. ",
                                 first, second)
                     : "",
                 second, first);
    if (to->finding->type == FD_FREED_MEMORY_RACE) {
        to->next = fd_phrase(
            to,
            "If the freed tensor was made on another stream, call its record_stream() with stream "
            "%u. Otherwise make stream %u wait for stream %u before this access.",
            first, second, first);
    } else {
        to->next = fd_phrase(to,
                             "Before this access, make stream %u wait for stream %u: call "
                             "torch.cuda.current_stream().wait_stream() with the latter.",
                             second, first);
    }
}

void fd_word_stream_race(fd_wording *to) {
    const fd_race_details *race = to->finding->details.race;
    const bool is_freed = to->finding->type == FD_FREED_MEMORY_RACE;
    to->summary =
        fd_phrase(to, "%s on %s %s %s while %s on %s may still be %s it.", op_name(to, LATER),
                  race->later.stream_name, race->later.only_reads ? "reads" : "writes",
                  is_freed ? "memory that was freed" : "a buffer", op_name(to, EARLIER),
                  race->earlier.stream_name, race->earlier.only_reads ? "reading" : "writing");
    word_missing_wait(to, race);
    if (is_freed) {
        fd_word_note(
            to, "No record_stream() was seen for the freed tensor; one made in C++ would not be.");
    }
}

const char *fd_word_race_remark(const fd_wording *to, const fd_remark *remark) {
    switch (remark->type) {
    case FD_LABEL_RACING_LAUNCH:
        return "launch";
    case FD_LABEL_EARLIER_ACCESS:
        return "earlier access";
    case FD_LABEL_RACING_ACCESS:
        return "access";
    case FD_LABEL_LATE_WAIT:
        return "wait";
    default:
        FD_ASSERT(remark->type == FD_NOTE_SIDE_OF_RACE);
        return fd_phrase(to, "The race is %s %s.", to->sides.in, to->sides.name[remark->side]);
    }
}
