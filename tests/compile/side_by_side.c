/* Runs two bundles with both sessions open, on threads. It compiles as C and as C++. */
#include <stdalign.h>
#include <stdio.h>

#include "first.h"
#include "second.h"

alignas(64) static unsigned char first_arena[FIRST_ARENA_BYTES];
alignas(64) static unsigned char second_arena[SECOND_ARENA_BYTES];
static float x[FIRST_INPUT_0_BYTES / sizeof(float)], y[2][FIRST_OUTPUT_0_BYTES / sizeof(float)];

int main(void)
{
    nb_session sessions[2];
    const void *inputs[] = {x};
    if (fread(x, sizeof x, 1, stdin) != 1 ||
        nb_open(&sessions[0], &first_model, first_arena, sizeof first_arena, NULL) ||
        nb_open(&sessions[1], &second_model, second_arena, sizeof second_arena, NULL))
        return 1;
    for (int i = 0; i < 2; i++) {
        void *outputs[] = {y[i]};
        if (nb_run(&sessions[i], inputs, outputs))
            return 1;
        printf("%u", nb_threads(&sessions[i]));
        for (size_t j = 0; j < sizeof y[i] / sizeof(float); j++)
            printf(" %.9g", y[i][j]);
        printf("\n");
    }
    return nb_close(&sessions[0]) || nb_close(&sessions[1]);
}
