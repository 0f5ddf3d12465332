#include "atlas/survey.h"

enum { LONGEST_WORD = 240 };

void fd_survey_move(fd_survey *survey, fd_stop stop, fd_track *tracks[2]) {
    fd_arena_free(&survey->scratch);
    for (int side = 0; side < 2; side++) {
        fd_cohort_close(&survey->cohorts[side]);
        tracks[side] = fd_find_rank(&survey->cohorts[side].tracks, stop.ranks[side]);
    }
    for (int side = 0; side < 2; side++) {
        if (tracks[side]) {
            tracks[side]->partner = tracks[1 - side];
        }
    }
}

const char *fd_survey_word(fd_survey *survey, const char *text) {
    const uint64_t key = fd_hash_string(text);
    if (!fd_map_get(&survey->words, key)) {
        const char *cut = strlen(text) > LONGEST_WORD ? "..." : "";
        FD_PUSH(&survey->arena, survey->kept_words,
                fd_say(survey->report, "%.*s%s", LONGEST_WORD, text, cut));
        fd_map_put(&survey->arena, &survey->words, key, survey->kept_words.count);
    }
    return survey->kept_words.items[fd_map_get(&survey->words, key) - 1];
}
