/* A model built with --state: the session keeps the state, and the caller passes only samples. */
#include <stdio.h>
#include <stdlib.h>

#include "smoother.h"

static _Alignas(NB_ARENA_ALIGNMENT) unsigned char arena[SMOOTHER_ARENA_BYTES];
static nb_session session;

static void check_status(nb_status status)
{
    if (status != NB_OK) {
        fprintf(stderr, "%s\n", nb_message(&session));
        exit(1);
    }
}

static void run_frames(int frame_count)
{
    const float samples[4] = {8, 8, 8, 8};
    float smooth[4];
    while (frame_count--) {
        check_status(nb_run(&session, (const void *[]){samples}, (void *[]){smooth}));
        printf("%g %g %g %g\n", smooth[0], smooth[1], smooth[2], smooth[3]);
    }
}

int main(void)
{
    check_status(nb_open(&session, &smoother_model, arena, sizeof arena, NULL));
    run_frames(3);
    check_status(nb_reset(&session));
    puts("reset");
    run_frames(1);
    check_status(nb_close(&session));
    return 0;
}
