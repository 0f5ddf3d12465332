#include "report/sections.h"

enum { MOST_HYPOTHESES = 6, MARGIN = 5 };

static void write_remark(fd_printer *printer, const char *label, const char *text) {
    if (*text) {
        fd_pad(printer, MARGIN);
        printer->indent = MARGIN + 2;
        fd_write(printer, FD_BOLD, "%s: ", label);
        fd_write(printer, FD_PLAIN, "%s", text);
        fd_end_line(printer);
    }
}

void fd_write_hypotheses(fd_printer *printer, const fd_report *report) {
    const size_t count = report->hypotheses.count;
    if (count == 0) {
        return;
    }
    fd_end_line(printer);
    fd_write(printer, FD_BOLD,
             "Hypotheses (unproven%s):", count > 1 ? ", the likeliest first" : "");
    fd_end_line(printer);
    for (size_t i = 0; i < count && i < MOST_HYPOTHESES; i++) {
        const fd_hypothesis *hypothesis = &report->hypotheses.items[i];
        printer->indent = MARGIN;
        fd_write(printer, FD_PLAIN, "  %zu. %s", i + 1, hypothesis->summary);
        fd_end_line(printer);
        write_remark(printer, "test", hypothesis->test);
        write_remark(printer, "workaround", hypothesis->workaround);
        write_remark(printer, "source", hypothesis->source);
    }
    if (count > MOST_HYPOTHESES) {
        fd_write(printer, FD_DIM, "  and %zu more, which --json lists", count - MOST_HYPOTHESES);
        fd_end_line(printer);
    }
}

void fd_json_hypotheses(fd_json *json, const fd_report *report) {
    fd_json_array(json, "hypotheses", FD_JSON_LINES);
    for (size_t i = 0; i < report->hypotheses.count; i++) {
        const fd_hypothesis *hypothesis = &report->hypotheses.items[i];
        fd_json_object(json, NULL, FD_JSON_LINES);
        fd_json_string(json, "summary", hypothesis->summary);
        fd_json_string(json, "test", hypothesis->test);
        fd_json_string(json, "source", *hypothesis->source ? hypothesis->source : NULL);
        fd_json_string(json, "workaround", *hypothesis->workaround ? hypothesis->workaround : NULL);
        fd_json_close(json);
    }
    fd_json_close(json);
}
