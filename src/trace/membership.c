#include "trace/launch.h"

#include <stdlib.h>

#include "base/text.h"

/* Slurm gives numbers from here up to steps that run no tasks, such as an interactive shell. */
#define FIRST_SPECIAL_STEP 0xfffffff0L

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *or_else(const char *text, const char *otherwise) {
    return text ? text : otherwise;
}

/* -1 if the text is absent, or is no plain number. */
static long number_in(const char *text) {
    char *end = NULL;
    const long number = text ? strtol(text, &end, 10) : -1;
    return text && end != text && !*end && number >= 0 ? number : -1;
}

/* Also those inside a word, as in `sh -c 'torchrun --nnodes 2 train.py'`. */
static fd_strings split_words(fd_arena *arena, const char *const *command) {
    fd_strings words = {0};
    for (; command && *command; command++) {
        for (char *rest = fd_format(arena, "%s", *command); rest;) {
            char *word = strsep(&rest, " \t\n\\=");
            for (char *c = word; fd_starts_with(word, "--") && *c; c++) {
                *c = (char)(*c == '_' ? '-' : *c);
            }
            if (*word) {
                FD_PUSH(arena, words, word);
            }
        }
    }
    return words;
}

/* `names` are what torchrun, accelerate and deepspeed call it. torchrun also reads a variable. */
static const char *option(const fd_strings *words, const char *names, const char *variable_name) {
    for (size_t i = 0; i + 1 < words->count; i++) {
        if (fd_is_one_of(words->items[i], names)) {
            return words->items[i + 1];
        }
    }
    return variable(variable_name);
}

/* The host is left out, since the node that has it often calls it localhost. */
static const char *rendezvous_of(fd_arena *arena, const fd_strings *words) {
    const char *endpoint = option(words, "--rdzv-endpoint", "PET_RDZV_ENDPOINT");
    const char *port = endpoint
                           ? strrchr(endpoint, ':')
                           : option(words, "--master-port --main-process-port", "PET_MASTER_PORT");
    return fd_format(arena, "%s %s", or_else(option(words, "--rdzv-id", "PET_RDZV_ID"), ""),
                     or_else(port, ""));
}

/* One launch for each rank or node, which an outer launcher tells who it is. */
static fd_membership from_variables(fd_arena *arena) {
    const bool has_rank = variable("RANK") && number_in(variable("WORLD_SIZE")) > 1;
    if (!variable("MASTER_ADDR") || !(has_rank || variable("NODE_RANK"))) {
        return (fd_membership){0};
    }
    const long restart = number_in(variable("TORCHELASTIC_RESTART_COUNT"));
    const char *run_id = variable("TORCHELASTIC_RUN_ID");
    return (fd_membership){
        /* torchrun may choose another port for each restart. */
        .key = fd_format(arena, "ranks %s", or_else(run_id, or_else(variable("MASTER_PORT"), ""))),
        .is_reusable = restart <= 0,
        .slot = fd_format(arena, "restart %ld node %s rank %s", restart,
                          or_else(variable("NODE_RANK"), ""), or_else(variable("RANK"), ""))};
}

/* One launch for each node, around a launcher that starts the node's ranks. */
static fd_membership from_options(fd_arena *arena, const fd_strings *words) {
    const char *nodes = option(words, "--nnodes --num-machines --num-nodes", "PET_NNODES");
    if (!nodes || fd_is_one_of(nodes, "1 1:1")) {
        return (fd_membership){0};
    }
    const long node = number_in(option(words, "--node-rank --machine-rank", "PET_NODE_RANK"));
    const bool may_replace_nodes =
        number_in(nodes) < 0 || number_in(option(words, "--max-restarts", "PET_MAX_RESTARTS")) > 0;
    return (fd_membership){.key =
                               fd_format(arena, "nodes %s %s", nodes, rendezvous_of(arena, words)),
                           .is_reusable = true,
                           .slot = node >= 0 ? fd_format(arena, "node %ld", node) : NULL,
                           .slot_count = may_replace_nodes ? 0 : number_in(nodes)};
}

static fd_membership from_launcher(fd_arena *arena, const char *const *command) {
    const fd_strings words = split_words(arena, command);
    fd_membership found = from_options(arena, &words);
    const fd_membership told = from_variables(arena);
    if (found.key && told.key) {
        /* A script's own --num-nodes does not count ranks, and a RANK may be left over. */
        found.slot = fd_format(arena, "%s %s", told.slot, or_else(found.slot, ""));
    }
    return found.key ? found : told;
}

static void add_slurm(fd_arena *arena, fd_membership *found) {
    const long step = number_in(variable("SLURM_STEP_ID"));
    const bool is_task = step >= 0 && step < FIRST_SPECIAL_STEP;
    const long requeue = number_in(variable("SLURM_RESTART_COUNT"));
    /* A step of one task may be one of several that start a node each. */
    if (!found->key || (is_task && number_in(variable("SLURM_STEP_NUM_TASKS")) > 1 &&
                        !variable("TORCHELASTIC_RUN_ID"))) {
        *found = (fd_membership){
            .slot = fd_format(arena, "task %s", or_else(variable("SLURM_PROCID"), "0"))};
    }
    found->key = found->job =
        fd_format(arena, "slurm %s:%s", or_else(variable("SLURM_CLUSTER_NAME"), ""),
                  variable("SLURM_JOB_ID"));
    found->step = is_task ? fd_format(arena, "%ld", step) : NULL;
    found->requeue = requeue > 0 ? fd_format(arena, "%ld", requeue) : NULL;
}

fd_membership fd_find_membership(fd_arena *arena, const char *const *command) {
    fd_membership found = from_launcher(arena, command);
    if (variable("SLURM_JOB_ID")) {
        add_slurm(arena, &found);
    }
    if (variable("FIRSTDIFF_JOB")) {
        const char *name = fd_format(arena, "named %s", variable("FIRSTDIFF_JOB"));
        return (fd_membership){.key = name, .job = name, .step = "any", .requeue = found.requeue};
    }
    return found;
}
