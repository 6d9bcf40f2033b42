/* Two builds of one model in one program: it selects the faster one if the CPU supports it. */
#include <stdio.h>

#include "portable.h"
#include "tuned.h"

enum {
    ARENA_BYTES = TUNED_ARENA_BYTES > PORTABLE_ARENA_BYTES ? TUNED_ARENA_BYTES : PORTABLE_ARENA_BYTES
};

static _Alignas(NB_ARENA_ALIGNMENT) unsigned char arena[ARENA_BYTES];

static const char seven[8][9] = {
    " ###### ",
    " ###### ",
    "     ## ",
    "    ##  ",
    "  ##### ",
    "   ##   ",
    "   ##   ",
    "  ##    ",
};

int main(void)
{
    float image[8][8], probabilities[10];
    for (int y = 0; y < 8; y++)
        for (int x = 0; x < 8; x++)
            image[y][x] = seven[y][x] == '#';

    nb_session session;
    const nb_model *model = &tuned_model;
    nb_status status = nb_open(&session, model, arena, sizeof arena, NULL);
    if (status == NB_ERROR_CPU) {
        model = &portable_model;
        status = nb_open(&session, model, arena, sizeof arena, NULL);
    }
    if (status == NB_OK)
        status = nb_run(&session, (const void *[]){image}, (void *[]){probabilities});
    if (status != NB_OK) {
        fprintf(stderr, "%s\n", nb_message(&session));
        nb_close(&session);
        return 1;
    }

    int digit = 0;
    for (int i = 1; i < 10; i++)
        digit = probabilities[i] > probabilities[digit] ? i : digit;
    printf("The build for %s predicts %d.\n", model->target, digit);
    nb_close(&session);
    return 0;
}
