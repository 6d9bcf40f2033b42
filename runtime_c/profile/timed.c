/* The observer for real machines. At exit it prints one line of JSON: the plan, the nanoseconds of
 * each region in the most recent runs, and the timeline of the last run. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "observer.h"

enum { MAX_RECORDED_RUNS = 31, MAX_TIMELINE_LENGTH = 100000 };

static struct {
    long region;
    uint64_t nanoseconds;
} timeline[MAX_TIMELINE_LENGTH];

static size_t plan_index, region_count, timeline_length, run_count;
static unsigned thread_count;
static uint64_t *durations;   /* [run % MAX_RECORDED_RUNS][region], in nanoseconds */
static uint64_t *call_counts; /* [region] */
static long current_region = NB_REGION_NONE;
static uint64_t region_start_time, device_nanoseconds;

static uint64_t read_clock(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static uint64_t *get_current_durations(void)
{
    return durations + run_count % MAX_RECORDED_RUNS * region_count;
}

void nb_enter_region(long region, long task)
{
    (void)task;
    uint64_t time = read_clock();
    uint64_t nanoseconds = device_nanoseconds ? device_nanoseconds : time - region_start_time;
    if (current_region != NB_REGION_NONE) {
        get_current_durations()[current_region] += nanoseconds;
        call_counts[current_region]++;
        if (timeline_length < MAX_TIMELINE_LENGTH) {
            timeline[timeline_length].region = current_region;
            timeline[timeline_length++].nanoseconds = nanoseconds;
        }
    }
    current_region = region;
    region_start_time = time;
    device_nanoseconds = 0;
}

nb_status nb_observed_device_run(nb_binding *binding, const nb_step *step)
{
    const nb_backend *backend = binding->share->backend;
    return backend->timed_run ? backend->timed_run(binding, step, &device_nanoseconds)
                              : backend->run(binding, step);
}

static void print_region_values(const uint64_t *values)
{
    for (size_t i = 0; i < region_count; i++)
        printf("%s%" PRIu64, i ? "," : "[", values[i]);
    printf("]");
}

static void print_report(void)
{
    printf("{\"plan_index\": %zu, \"thread_count\": %u, \"call_counts\": ", plan_index,
           thread_count);
    print_region_values(call_counts);
    printf(", \"runs\": [");
    for (size_t run = 0; run < run_count && run < MAX_RECORDED_RUNS; run++) {
        printf(run ? "," : "");
        print_region_values(durations + run * region_count);
    }
    printf("], \"timeline\": [");
    for (size_t i = 0; i < timeline_length; i++)
        printf("%s[%ld,%" PRIu64 "]", i ? "," : "", timeline[i].region, timeline[i].nanoseconds);
    printf("]}\n");
}

nb_status nb_observed_open(nb_session *session, const nb_model *model, void *arena,
                           size_t arena_bytes, const nb_options *options)
{
    nb_status status = nb_open(session, model, arena, arena_bytes, options);
    if (status != NB_OK)
        return status;
    plan_index = (size_t)(session->plan - model->program->plans);
    thread_count = nb_threads(session);
    region_count = NB_REGION_FIRST_STEP + session->plan->step_count;
    call_counts = calloc((MAX_RECORDED_RUNS + 1) * region_count, sizeof *call_counts);
    if (!call_counts)
        return nb_fail(session, NB_ERROR_ARENA, "cannot allocate the profile's counters", NULL);
    durations = call_counts + region_count;
    atexit(print_report);
    return NB_OK;
}

nb_status nb_observed_run(nb_session *session, const void *const *inputs, void *const *outputs)
{
    for (size_t region = 0; region < region_count; region++)
        call_counts[region] = get_current_durations()[region] = 0;
    timeline_length = 0;
    nb_enter_region(NB_REGION_BINDING, 0);
    nb_status status = nb_run(session, inputs, outputs);
    nb_enter_region(NB_REGION_NONE, 0);
    run_count++;
    return status;
}
