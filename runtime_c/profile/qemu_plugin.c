/* A plugin for QEMU. For each region that traced.c marks, it counts the instructions, simulates the
 * memory accesses in a cache model, and samples evenly spaced windows of instructions for llvm-mca.
 * When a region's sample buffer fills, every second window is dropped and the spacing doubles.
 *
 * Arguments: regions=N, then cache=KIB:WAYS for each level, innermost first.
 * It writes counts.json and windows.bin in the working directory.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "caches.h"

#define UNUSED __attribute__((unused))

/* Distributions ship no qemu-plugin.h. Version 7 of the API drops the plugin's id from the
 * callbacks' parameters, and gives each one user data. */
typedef uint64_t plugin_id;
struct tb;
struct insn;
#if PLUGIN_VERSION >= 7
#define TRANSLATE_PARAMETERS struct tb *tb, UNUSED void *data
#define EXIT_PARAMETERS UNUSED void *data
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(TRANSLATE_PARAMETERS), void *);
#else
#define TRANSLATE_PARAMETERS UNUSED plugin_id id, struct tb *tb
#define EXIT_PARAMETERS UNUSED plugin_id id, UNUSED void *data
void qemu_plugin_register_vcpu_tb_trans_cb(plugin_id, void (*)(TRANSLATE_PARAMETERS));
#endif
void qemu_plugin_register_vcpu_tb_exec_cb(struct tb *, void (*)(unsigned, void *), int, void *);
void qemu_plugin_register_vcpu_mem_cb(struct insn *, void (*)(unsigned, uint32_t, uint64_t, void *),
                                      int, int, void *);
void qemu_plugin_register_atexit_cb(plugin_id, void (*)(EXIT_PARAMETERS), void *);
size_t qemu_plugin_tb_n_insns(const struct tb *);
struct insn *qemu_plugin_tb_get_insn(const struct tb *, size_t);
void *qemu_plugin_insn_haddr(const struct insn *);
int qemu_plugin_version = PLUGIN_VERSION;

enum { READS_AND_WRITES = 3, MARKER_LENGTH = 7 };
enum { WINDOW_LENGTH = 400, MAX_WINDOWS = 128, MAX_TIMELINE_LENGTH = 100000 };

/* The encodings of the last four instructions of nb_enter_region, in observer.h. */
static const uint32_t LOAD_BASE = 0x3940005F, LOAD_REGION = 0x3860685F, LOAD_TASK = 0x3861685F;
static const uint32_t ISB = 0xD5033FDF;

typedef struct block {
    size_t length;
    uint32_t words[];
} block;

typedef struct region {
    uint64_t call_count, instructions;
    uint64_t busiest_instructions; /* the sum over all invocations of the longest task */
    uint64_t misses[MAX_LEVELS];
    uint64_t next_sample;  /* the index of the next instruction to record */
    unsigned spacing_log2; /* one window in 2^spacing_log2 is recorded */
    size_t sample_count;
    uint32_t *samples;
} region;

static struct {
    size_t region;
    uint64_t instructions;
} timeline[MAX_TIMELINE_LENGTH];

static region *regions, *current;
static size_t region_count, timeline_length;
static uint64_t task_start, longest_task_length;

static void record_sample(region *region, uint32_t word)
{
    region->samples[region->sample_count++] = word;
    region->next_sample++;
    if (region->sample_count % WINDOW_LENGTH)
        return;
    region->next_sample += ((UINT64_C(1) << region->spacing_log2) - 1) * WINDOW_LENGTH;
    if (region->sample_count == MAX_WINDOWS * WINDOW_LENGTH) {
        for (size_t i = 1; i < MAX_WINDOWS / 2; i++)
            memcpy(region->samples + i * WINDOW_LENGTH, region->samples + 2 * i * WINDOW_LENGTH,
                   WINDOW_LENGTH * sizeof word);
        region->sample_count /= 2;
        region->spacing_log2++;
    }
}

static void on_block(unsigned cpu, void *data)
{
    const block *block = data;
    if (cpu || !current)
        return;
    uint64_t first = current->instructions;
    current->instructions += block->length;
    while (current->next_sample < current->instructions)
        record_sample(current, block->words[current->next_sample - first]);
}

static void on_memory(unsigned cpu, UNUSED uint32_t info, uint64_t address, UNUSED void *data)
{
    if (!cpu && current)
        access_memory(address, current->misses);
}

static void switch_region(uint64_t index, uint64_t task)
{
    if (current && current->instructions - task_start > longest_task_length)
        longest_task_length = current->instructions - task_start;
    if (current && task == 0) {
        current->call_count++;
        current->busiest_instructions += longest_task_length;
        if (timeline_length < MAX_TIMELINE_LENGTH) {
            timeline[timeline_length].region = (size_t)(current - regions);
            timeline[timeline_length++].instructions = longest_task_length;
        }
        longest_task_length = 0;
    }
    current = index < region_count ? &regions[index] : NULL;
    if (current && !current->samples)
        current->samples = malloc(MAX_WINDOWS * WINDOW_LENGTH * sizeof *current->samples);
    task_start = current ? current->instructions : 0;
}

/* `data` points to the encoding of the load. */
static void on_marker(UNUSED unsigned cpu, UNUSED uint32_t info, uint64_t address, void *data)
{
    static uint64_t base_address, region_index;
    const uint32_t *word = data;
    if (*word == LOAD_BASE)
        base_address = address;
    else if (*word == LOAD_REGION)
        region_index = address - base_address;
    else
        switch_region(region_index, address - base_address);
}

static void on_translate(TRANSLATE_PARAMETERS)
{
    size_t length = qemu_plugin_tb_n_insns(tb);
    block *block = malloc(sizeof *block + length * sizeof *block->words);
    for (size_t i = 0; i < length; i++) {
        struct insn *insn = qemu_plugin_tb_get_insn(tb, i);
        uint32_t *word = memcpy(&block->words[i], qemu_plugin_insn_haddr(insn), sizeof *word);
        bool is_marker = *word == LOAD_BASE || *word == LOAD_REGION || *word == LOAD_TASK;
        qemu_plugin_register_vcpu_mem_cb(insn, is_marker ? on_marker : on_memory, 0,
                                         READS_AND_WRITES, word);
    }
    if (length && block->words[length - 1] == ISB) /* a marker's instructions are not counted */
        length -= length < MARKER_LENGTH ? length : MARKER_LENGTH;
    block->length = length;
    qemu_plugin_register_vcpu_tb_exec_cb(tb, on_block, 0, block);
}

static void write_report(EXIT_PARAMETERS)
{
    subtract_cold_misses();
    FILE *counts = fopen("counts.json", "w"), *windows = fopen("windows.bin", "wb");
    if (!counts || !windows)
        exit(1);
    fprintf(counts, "{\"window_length\": %d, \"regions\": [", WINDOW_LENGTH);
    for (const region *region = regions; region < regions + region_count; region++) {
        fprintf(counts,
                "%s{\"call_count\": %" PRIu64 ", \"instructions\": %" PRIu64
                ", \"busiest_instructions\": %" PRIu64 ", \"sample_count\": %zu, \"misses\": [",
                region == regions ? "" : ",", region->call_count, region->instructions,
                region->busiest_instructions, region->sample_count);
        for (int level = 0; level < level_count; level++)
            fprintf(counts, "%s%" PRIu64, level ? "," : "", region->misses[level]);
        fputs("]}", counts);
        if (region->sample_count)
            fwrite(region->samples, sizeof *region->samples, region->sample_count, windows);
    }
    fputs("], \"timeline\": [", counts);
    for (size_t i = 0; i < timeline_length; i++)
        fprintf(counts, "%s[%zu,%" PRIu64 "]", i ? "," : "", timeline[i].region,
                timeline[i].instructions);
    fputs("]}\n", counts);
    if (fclose(counts) || fclose(windows))
        exit(1);
}

int qemu_plugin_install(plugin_id id, UNUSED const void *info, int argc, char **argv)
{
    for (int i = 0; i < argc; i++) {
        char *end = strchr(argv[i], '=');
        size_t number = end ? strtoul(end + 1, &end, 10) : 0;
        if (!strncmp(argv[i], "regions=", 8))
            regions = calloc(region_count = number, sizeof *regions);
        else if (!end || *end != ':' || !add_cache_level(number, strtoul(end + 1, NULL, 10)))
            return -1;
    }
#if PLUGIN_VERSION >= 7
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate, NULL);
#else
    qemu_plugin_register_vcpu_tb_trans_cb(id, on_translate);
#endif
    qemu_plugin_register_atexit_cb(id, write_report, NULL);
    return regions ? 0 : -1;
}
