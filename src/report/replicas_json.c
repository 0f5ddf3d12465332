#include "report/replicas.h"

static void write_ranks(fd_json *json, const char *key, const fd_ranks *ranks) {
    fd_json_array(json, key, FD_JSON_ONE_LINE);
    for (size_t i = 0; i < ranks->count; i++) {
        fd_json_integer(json, NULL, ranks->items[i]);
    }
    fd_json_close(json);
}

static void write_parameter(fd_json *json, const fd_replicated *row) {
    fd_json_object(json, NULL, FD_JSON_LINES);
    fd_json_string(json, "name", row->name);
    fd_json_array(json, "groups", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < row->groups.count; i++) {
        write_ranks(json, NULL, &row->groups.items[i]);
    }
    fd_json_close(json);
    fd_json_string(json, "reason", row->reason);
    if (row->is_trained) {
        fd_json_flag(json, "synchronised", row->is_synchronised);
    } else {
        fd_json_null(json, "synchronised");
    }
    fd_json_flag(json, "drifted", row->has_drifted);
    if (row->since >= 0) {
        fd_json_integer(json, "since", row->since);
    } else {
        fd_json_null(json, "since");
    }
    write_ranks(json, "odd_ranks", &row->odd_ranks);
    fd_json_array(json, "gaps", FD_JSON_ONE_LINE);
    for (size_t i = 0; i < row->gaps.count; i++) {
        fd_json_object(json, NULL, FD_JSON_ONE_LINE);
        fd_json_integer(json, "step", row->gaps.items[i].step);
        fd_json_real(json, "relative_error", row->gaps.items[i].relative_error);
        fd_json_close(json);
    }
    fd_json_close(json);
    fd_json_strings(json, "drifted_state", &row->drifted_state, FD_JSON_ONE_LINE);
    fd_json_strings(json, "equal_state", &row->equal_state, FD_JSON_ONE_LINE);
    fd_json_close(json);
}

void fd_json_replicas(fd_json *json, const fd_report *report) {
    fd_json_array(json, "drifted", FD_JSON_LINES);
    for (size_t i = 0; i < report->replicated.count; i++) {
        if (report->replicated.items[i].has_drifted) {
            fd_json_string(json, NULL, report->replicated.items[i].name);
        }
    }
    fd_json_close(json);
    if (report->question != FD_ASKED_REPLICAS) {
        return;
    }
    fd_json_array(json, "replicated", FD_JSON_LINES);
    for (size_t i = 0; i < report->replicated.count; i++) {
        write_parameter(json, &report->replicated.items[i]);
    }
    fd_json_close(json);
    fd_json_strings(json, "unreplicated", &report->unreplicated, FD_JSON_LINES);
}
