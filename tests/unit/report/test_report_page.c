/* The page of a report that is far too large for one. */
#include <math.h>
#include <string.h>

#include "base/text.h"
#include "firstdiff/outputs.h"
#include "model/report.h"
#include "support/check.h"

enum { FINDINGS = 400, FRAMES = 60, NAME_BYTES = 200 };

static size_t occurrences(const char *text, const char *word) {
    size_t count = 0;
    for (const char *at = text; (at = strstr(at, word)); at++) {
        count++;
    }
    return count;
}

/* Every name is of the character that grows most when it is escaped. */
static void fill_with_markup(fd_report *report) {
    char *name = FD_NEW(&report->arena, char, NAME_BYTES + 1);
    memset(name, '<', NAME_BYTES);
    fd_location *location = FD_NEW(&report->arena, fd_location, 1);
    *location = (fd_location){
        .host = "", .op = "</script>", .node = "", .module = name, .module_class = ""};
    for (int i = 0; i < FRAMES; i++) {
        FD_PUSH(&report->arena, location->stack, (fd_line){name, name, name, 1});
    }
    for (int i = 0; i < FINDINGS; i++) {
        FD_PUSH(&report->arena, report->findings,
                (fd_finding){.step = i,
                             .module = name,
                             .relative_error = NAN,
                             .text.summary = fd_format(&report->arena, "Finding %d.", i),
                             .text.next = "",
                             .locations = {location, location}});
    }
}

static void the_page_drops_later_findings_until_it_fits(void) {
    fd_report report = {.verdict = FD_DIVERGED, .runs = {"a", "b"}};
    fill_with_markup(&report);
    char *page = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&page, &size);
    CHECK(out && fd_report_write_html(&report, out, NULL) == FD_OK && fclose(out) == 0);
    CHECK(size > 1000000 && size < 5000000);
    CHECK(strstr(page, "\"Finding 0.\"") && !strstr(page, "\"Finding 399.\""));
    CHECK(strstr(page, "\"findings\": 400"));
    CHECK(occurrences(page, "</script>") == 3 && !strstr(page, "<<"));
    free(page);
    fd_arena_free(&report.arena);
}

static void missing_arguments_are_refused(void) {
    CHECK(fd_report_write_html(NULL, stdout, NULL) == FD_INVALID);
    CHECK(fd_report_write_perfetto(NULL, stdout, NULL) == FD_INVALID);
    CHECK(fd_output_check(FD_OUTPUT_HTML, NULL, NULL) == FD_INVALID);
    CHECK(fd_output_check(FD_OUTPUT_HTML, "", NULL) == FD_INVALID);
}

int main(void) {
    RUN(the_page_drops_later_findings_until_it_fits);
    RUN(missing_arguments_are_refused);
    return finish();
}
