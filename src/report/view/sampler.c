#include "report/view/sampler.h"

enum { LONGEST_WORD = 240 };

void fd_sampler_move(fd_sampler *sampler, fd_stop stop, fd_rank_trace *traces[2]) {
    fd_arena_free(&sampler->scratch);
    for (int side = 0; side < 2; side++) {
        fd_run_view_close(&sampler->run_views[side]);
        traces[side] = fd_find_rank(&sampler->run_views[side].traces, stop.ranks[side]);
    }
    for (int side = 0; side < 2; side++) {
        if (traces[side]) {
            traces[side]->partner = traces[1 - side];
        }
    }
}

const char *fd_sampler_word(fd_sampler *sampler, const char *text) {
    const uint64_t key = fd_hash_string(text);
    if (!fd_map_get(&sampler->words, key)) {
        const char *cut = strlen(text) > LONGEST_WORD ? "..." : "";
        FD_PUSH(&sampler->arena, sampler->kept_words,
                fd_report_format(sampler->report, "%.*s%s", LONGEST_WORD, text, cut));
        fd_map_put(&sampler->arena, &sampler->words, key, sampler->kept_words.count);
    }
    return sampler->kept_words.items[fd_map_get(&sampler->words, key) - 1];
}
