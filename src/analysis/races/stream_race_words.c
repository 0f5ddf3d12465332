/* Names both accesses of a race between streams, and the wait that is missing. */
#include "analysis/races/mem_access.h"
#include "analysis/races/stream_races.h"
#include "model/location.h"
#include "trace/describe.h"

static const char *stream_title(fd_report *report, const fd_node *node) {
    return fd_stream_title(&report->arena, fd_trace_of(node)->process, fd_stream_of(node));
}

static void advise(fd_report *report, const fd_race *race, fd_finding *finding) {
    const uint32_t first = fd_stream_of(race->launch);
    const uint32_t second = fd_stream_of(race->access);
    if (!second) {
        finding->text.next =
            fd_report_format(report,
                             "Before this access, call synchronize() on stream %u, or on an event "
                             "that is recorded after the copy.",
                             first);
        return;
    }
    fd_add_quoted_note(
        report, finding, "%sNothing makes stream %u wait for stream %u between the two.",
        fd_waited_until(race->launch, second)
            ? fd_report_format(report,
                               "Stream %u has waited for stream %u, which orders one way only. ",
                               first, second)
            : "",
        second, first);
    if (race->kind == FD_AFTER_FREE) {
        finding->text.next =
            fd_report_format(report,
                             "If the freed tensor was made on another stream, call its "
                             "record_stream() with stream %u. Otherwise make stream %u wait for "
                             "stream %u before this access.",
                             first, second, first);
    } else {
        finding->text.next =
            fd_report_format(report,
                             "Before this access, make stream %u wait for stream %u: call "
                             "torch.cuda.current_stream().wait_stream() with the latter.",
                             second, first);
    }
}

void fd_describe_stream_race(fd_report *report, const fd_race *race, fd_finding *finding) {
    fd_touch touches[2];
    const bool is_known = fd_find_clash(&report->arena, race->launch, race->access, touches);
    const bool is_reuse = race->kind == FD_AFTER_FREE;
    finding->text.summary =
        fd_report_format(report, "%s on %s %s %s while %s on %s may still be %s it.",
                         fd_op_title(report, race->access), stream_title(report, race->access),
                         is_known && !fd_touch_writes(&touches[1]) ? "reads" : "writes",
                         is_reuse ? "memory that was freed" : "a buffer",
                         fd_op_title(report, race->launch), stream_title(report, race->launch),
                         is_known && !fd_touch_writes(&touches[0]) ? "reading" : "writing");
    fd_add_quoted_related(report, finding, "earlier access", race->launch);
    fd_add_quoted_related(report, finding, "access", race->access);
    advise(report, race, finding);
    if (is_reuse) {
        fd_add_quoted_note(
            report, finding,
            "No record_stream() was seen for the freed tensor; one made in C++ would not be.");
        finding->confidence = FD_MEDIUM;
    }
}
