/* The rules of `audit` at their edges, and its report from logs that are cut short or garbled. */
#include "analysis/audit/audit.h"
#include "base/files.h"
#include "driver/audit.h"
#include "support/trace_support.h"
#include <fcntl.h>

#define OP(runs, more, output)                                                          \
    "{\"check\": \"op\", \"op\": \"my::op\", \"epsilon\": 1.2e-7, \"runs\": " runs more \
    ", \"outputs\": [{\"dtype\": \"float32\", \"elements\": 1000, \"norm\": 1, " output "}]}"
#define STEADY(output) OP("[0, 0, 0]", "", output)
#define ONCE "[0, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1]"
#define SELDOM "[0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0]"
#define STATE ", \"keeps_state\": true"
#define STEP(error, gap, kink) \
    "{\"size\": 1, \"error\": " error ", \"gap\": " gap ", \"kink\": " kink "}"
#define BACKWARD(gap, kink)                                                                 \
    "{\"check\": \"backward\", \"epsilon\": 1.2e-7, \"inputs\": [{\"has_gradient\": true, " \
    "\"size\": 1, \"steps\": [" STEP("0.1", "0", "0") ", " STEP("0.1", gap, kink) "]}]}"
#define UPDATE(rates, elements)                                                                   \
    "{\"check\": \"update\", \"rates\": " rates ", \"parameters\": [{\"name\": \"a\", \"lost\": " \
    "0.9, \"elements\": " elements "}, {\"name\": \"b\", \"lost\": 0.1, \"elements\": 100}]}"

static const struct {
    const char *line;
    fd_finding_type type;
    fd_remark_type excuse;
} cases[] = {
    {STEADY("\"wide_error\": 1e-6"), FD_QUOTED, FD_NO_REMARK},
    {STEADY("\"wide_error\": 0.01"), FD_AUDIT_INEXACT, FD_NO_REMARK},
    {STEADY("\"wide_error\": 0.01, \"sensitivity\": 0.005"), FD_QUOTED, FD_NO_REMARK},
    {STEADY("\"wide_error\": 5, \"sensitivity\": Infinity"), FD_QUOTED, FD_NO_REMARK},
    {STEADY("\"wide_error\": 1, \"contiguous_error\": 1"), FD_AUDIT_STRIDES, FD_NO_REMARK},
    {STEADY("\"wide_error\": 1, \"contiguous_error\": 1, \"contiguous_wide_error\": 1"),
     FD_AUDIT_INEXACT, FD_NO_REMARK},
    {STEADY("\"flushed\": 900, \"flushed_share\": 0.01"), FD_QUOTED, FD_NO_REMARK},
    {STEADY("\"flushed\": 900, \"flushed_share\": 0.6"), FD_AUDIT_UNDERFLOW, FD_NO_REMARK},
    {OP("[0, 1, 2]", "", "\"differing\": 900, \"repeat_error\": 1e-7"), FD_AUDIT_VARIES,
     FD_NO_REMARK},
    {OP("[0, 1, 2]", STATE, "\"differing\": 900, \"repeat_error\": 1"), FD_AUDIT_VARIES,
     FD_EXCUSE_STATEFUL_OP},
    {OP(ONCE, STATE, "\"differing\": 1, \"repeat_error\": 1e-9"), FD_AUDIT_ONE_OFF, FD_NO_REMARK},
    {OP(ONCE, "", "\"differing\": 900, \"repeat_error\": 1e-7"), FD_AUDIT_VARIES,
     FD_EXCUSE_FIRST_CALL},
    {OP(SELDOM, "", "\"differing\": 900, \"repeat_error\": 1e-7"), FD_AUDIT_VARIES, FD_NO_REMARK},
    {OP(SELDOM, "", "\"differing\": 900, \"repeat_error\": 1"), FD_AUDIT_ONE_OFF, FD_NO_REMARK},
    {BACKWARD("1e-4", "0"), FD_AUDIT_WRONG_BACKWARD, FD_NO_REMARK},
    {BACKWARD("1e-4", "0.1"), FD_QUOTED, FD_NO_REMARK},
    {BACKWARD("0.9", "0"), FD_AUDIT_WRONG_BACKWARD, FD_EXCUSE_STEP_FUNCTION},
    {UPDATE("[1, 1]", "900"), FD_AUDIT_LOST_UPDATES, FD_NO_REMARK},
    {UPDATE("[1, 1]", "10"), FD_AUDIT_LOST_UPDATES, FD_EXCUSE_FEW_WEIGHTS},
    {UPDATE("[1, 2]", "900"), FD_AUDIT_LOST_UPDATES, FD_EXCUSE_WARM_UP},
};

static const char tally[] =
    "{\"check\": \"tally\", \"ops\": 5, \"unchecked\": {\"random\": [\"a\"]}}\n";

static void each_measurement_gets_its_result(void) {
    fd_arena arena = {0};
    for (size_t i = 0; i < FD_COUNT(cases); i++) {
        fd_input_stream input = fd_input_stream_of_text("", cases[i].line, strlen(cases[i].line));
        fd_json_reader reader = {.input = &input, .scratch.arena = &arena};
        const fd_json_node *measurement = NULL;
        CHECK(fd_json_read(&reader, &arena, &measurement, NULL) == FD_OK);
        const fd_audit_result result = fd_judge_measurement(&arena, measurement);
        CHECK(result.type == cases[i].type && result.excuse == cases[i].excuse);
        const int suspicion = fd_audit_suspicion(cases[i].line);
        CHECK((suspicion > 0) == (cases[i].type != FD_QUOTED));
        CHECK((suspicion == FD_AUDIT_WARNING) == (cases[i].excuse != FD_NO_REMARK));
    }
    fd_arena_free(&arena);
}

/* Also writes the report, for the sanitizers. */
static fd_verdict verdict_of(const char *folder, const char *log, size_t size) {
    char path[4200];
    snprintf(path, sizeof path, "%s/audit-0.jsonl", folder);
    CHECK(fd_write_file(path, O_CREAT | O_TRUNC, log, size, NULL) == FD_OK);
    fd_report *report = NULL;
    CHECK(fd_report_audit(folder, "the job", NULL, NULL, &report, NULL) == FD_OK);
    FILE *nowhere = fopen("/dev/null", "w");
    CHECK(nowhere);
    CHECK(fd_report_write_text(report, nowhere, false, NULL) == FD_OK);
    CHECK(fd_report_write_json(report, nowhere, NULL) == FD_OK);
    fclose(nowhere);
    const fd_verdict verdict = report->verdict;
    fd_report_free(report);
    return verdict;
}

static void a_damaged_log_is_never_clean(void) {
    fd_arena arena = {0};
    const scratch_run run = start_empty_run();
    const char *folder = run.folder;
    CHECK(verdict_of(folder, tally, strlen(tally)) == FD_IDENTICAL);
    const char *log = fd_format(&arena, "%s%s\n", tally, cases[1].line);
    CHECK(verdict_of(folder, log, strlen(log)) == FD_DIVERGED);
    for (size_t size = 0; size < strlen(log); size += 3) {
        CHECK(size == strlen(tally) || verdict_of(folder, log, size) == FD_INCONCLUSIVE);
    }
    uint64_t seed = 1;
    for (size_t round = 0; round < 10 * FD_COUNT(cases); round++) {
        char *garbled = fd_format(&arena, "%s%s\n", tally, cases[round % FD_COUNT(cases)].line);
        const size_t at = next_random(&seed) % strlen(garbled);
        garbled[at] = "0-9e[]\"x"[next_random(&seed) % 8];
        verdict_of(folder, garbled, strlen(garbled));
    }
    remove_run(&run);
    fd_arena_free(&arena);
}

int main(void) {
    RUN(each_measurement_gets_its_result);
    RUN(a_damaged_log_is_never_clean);
    return finish();
}
