/* What the user says about who must agree. It replaces every other rule for that parameter. */
#include <fnmatch.h>
#include <stdlib.h>

#include "analysis/replicas/agreement.h"
#include "firstdiff/replicas.h"

static const char *const option_names[] = {[FD_RULE_REPLICATED] = "--replicated",
                                           [FD_RULE_SHARDED] = "--sharded",
                                           [FD_RULE_TIED] = "--tied"};

typedef struct addition {
    fd_options *options;
    fd_rule_kind kind;
    const char *text;
} addition;

static fd_status read_groups(fd_arena *arena, const char *text, fd_rule *rule, fd_error *error) {
    uint64_t group = 1;
    for (const char *next = text;; next++) {
        char *end = NULL;
        const uint64_t rank = *next >= '0' && *next <= '9' ? strtoull(next, &end, 10) : 0;
        if (!end || (*end && *end != ',' && *end != '/') ||
            fd_map_put(arena, &rule->groups, rank, group)) {
            return FD_FAIL(error, FD_INVALID,
                           "cannot read the groups '%s'; name each rank once, with commas within a "
                           "group and slashes between groups, as in 'norm.*@0,1/2,3'",
                           text);
        }
        if (!*end) {
            return FD_OK;
        }
        group += *end == '/';
        next = end;
    }
}

static fd_status add_rule(void *context, fd_error *error) {
    const addition *added = context;
    fd_arena *arena = &added->options->arena;
    const char *text = fd_format(arena, "%s", added->text ? added->text : "");
    fd_rule rule = {.kind = added->kind};
    const char *groups = added->kind == FD_RULE_REPLICATED ? strchr(text, '@') : NULL;
    if (groups) {
        FD_TRY(read_groups(arena, groups + 1, &rule, error));
    }
    const char *ends = added->kind == FD_RULE_TIED ? "," : groups ? "@" : "";
    for (const char *next = text;; next++) {
        const size_t length = strcspn(next, ends);
        if (!length) {
            return FD_FAIL(error, FD_INVALID,
                           "%s '%s' lacks a parameter's name; give one such as %s",
                           option_names[added->kind], text,
                           added->kind == FD_RULE_TIED ? "'embed.weight,head.weight'" : "'norm.*'");
        }
        FD_PUSH(arena, rule.patterns, fd_copy_string(arena, next, length));
        next += length;
        if (*next != ',') {
            break;
        }
    }
    FD_PUSH(arena, added->options->rules, rule);
    return FD_OK;
}

fd_status fd_options_replicated(fd_options *options, const char *rule, fd_error *error) {
    return fd_catch_oom(add_rule, &(addition){options, FD_RULE_REPLICATED, rule}, error);
}

fd_status fd_options_sharded(fd_options *options, const char *pattern, fd_error *error) {
    return fd_catch_oom(add_rule, &(addition){options, FD_RULE_SHARDED, pattern}, error);
}

fd_status fd_options_tied(fd_options *options, const char *names, fd_error *error) {
    return fd_catch_oom(add_rule, &(addition){options, FD_RULE_TIED, names}, error);
}

static bool matches(const char *pattern, const fd_holding *holding) {
    return fd_equal(pattern, holding->name) || fnmatch(pattern, holding->name, 0) == 0;
}

static bool applies(const fd_rule *rule, const fd_holding *holding) {
    for (size_t i = 0; i < rule->patterns.count; i++) {
        if (matches(rule->patterns.items[i], holding)) {
            return true;
        }
    }
    return false;
}

/* A tie adds to the other rules: each rank of a stage is tied to its like in the other stages. */
static void tie(fd_assembly *assembly, fd_holding *holding, size_t rule) {
    const fd_roster *roster = assembly->roster;
    const bool has_stages = roster->members.items[roster->members.count - 1]->stage > 0;
    const uint64_t key =
        fd_mix(fd_mix(rule, holding->layout->type_key), has_stages ? holding->member->seat : 0);
    fd_bind(assembly, holding, key, "--tied says so", FD_DECLARED);
}

void fd_apply_overrules(fd_assembly *assembly, const fd_holdings *newcomers) {
    const fd_options *options = assembly->roster->analysis->options;
    for (size_t i = 0; i < newcomers->count; i++) {
        fd_holding *holding = newcomers->items[i];
        const fd_rule *last = NULL;
        for (size_t k = 0; k < options->rules.count; k++) {
            const fd_rule *rule = &options->rules.items[k];
            if (applies(rule, holding) && rule->kind == FD_RULE_TIED) {
                tie(assembly, holding, k);
            } else if (applies(rule, holding)) {
                last = rule;
            }
        }
        if (!last) {
            FD_PUSH(assembly->scratch, assembly->open, holding);
            continue;
        }
        holding->is_declared_shard = true;
        const uint64_t group =
            last->groups.count ? fd_map_get(&last->groups, (uint64_t)fd_holder(holding)) : 1;
        if (last->kind == FD_RULE_REPLICATED && group) {
            fd_bind(assembly, holding, fd_mix(holding->key, group), "--replicated says so",
                    FD_DECLARED);
        }
    }
}

static bool takes_effect(const fd_roster *roster, const fd_rule *rule, const char *pattern) {
    for (size_t i = 0; i < roster->members.count; i++) {
        const fd_holdings *holdings = &roster->members.items[i]->holdings;
        for (size_t k = 0; k < holdings->count; k++) {
            if (matches(pattern, holdings->items[k]) &&
                (rule->kind == FD_RULE_SHARDED || holdings->items[k]->family)) {
                return true;
            }
        }
    }
    return false;
}

void fd_check_overrules(const fd_roster *roster) {
    const fd_options *options = roster->analysis->options;
    fd_report *report = roster->analysis->report;
    for (size_t i = 0; i < options->rules.count; i++) {
        const fd_rule *rule = &options->rules.items[i];
        const bool is_shard = rule->kind == FD_RULE_SHARDED;
        for (size_t k = 0; k < rule->patterns.count; k++) {
            if (!takes_effect(roster, rule, rule->patterns.items[k])) {
                fd_add_message(
                    report, is_shard ? &report->warnings : &report->lacking,
                    "%s '%s' matches no parameter%s. Names are those of the unwrapped model's "
                    "named_parameters().",
                    option_names[rule->kind], rule->patterns.items[k],
                    is_shard ? "" : " that two of those ranks hold in one shape");
            }
        }
    }
}
