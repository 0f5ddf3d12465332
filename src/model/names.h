/* The words that every output format uses for the model's enums. */
#ifndef FD_MODEL_NAMES_H
#define FD_MODEL_NAMES_H

#include "model/report.h"

static inline const char *fd_verdict_name(fd_verdict verdict) {
    static const char *const names[] = {[FD_IDENTICAL] = "identical",
                                        [FD_DIVERGED] = "diverged",
                                        [FD_INCONCLUSIVE] = "inconclusive"};
    return names[verdict];
}

static inline const char *fd_confidence_name(fd_confidence confidence) {
    static const char *const names[] = {
        [FD_HIGH] = "high", [FD_MEDIUM] = "medium", [FD_LOW] = "low"};
    return names[confidence];
}

static inline const char *fd_question_name(fd_question question) {
    static const char *const names[] = {
        [FD_ASKED_DIFF] = "diff",         [FD_ASKED_RACES] = "races",
        [FD_ASKED_NAN] = "nan",           [FD_ASKED_AUDIT] = "audit",
        [FD_ASKED_REPLICAS] = "replicas", [FD_ASKED_ROLLOUTS] = "rollouts",
        [FD_ASKED_SPIKES] = "spikes",     [FD_ASKED_EXPLAIN] = "explain"};
    return names[question];
}

static inline const char *fd_finding_kind_name(fd_finding_kind kind) {
    static const char *const names[] = {[FD_KIND_UNSET] = "none",
                                        [FD_KIND_ROUNDING] = "rounding",
                                        [FD_KIND_UNDECIDED] = "undecided",
                                        [FD_KIND_FAULT] = "fault"};
    return names[kind];
}

#endif
