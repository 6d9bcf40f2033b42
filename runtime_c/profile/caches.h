/* Simulates a core's set-associative LRU data caches, and derives the misses of a warm run from one
 * cold run.
 *
 * Under LRU replacement, a second run can differ from the first only in the accesses that filled an
 * empty way. There are few of them, so they are recorded and replayed at the end.
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

enum { MAX_LEVELS = 4, LINE_BITS = 6, PAGE_BITS = 12 };

typedef struct cache_level {
    size_t set_count, way_count;
    uint64_t *lines; /* [set][way], most recently used first; zero marks an empty way */
} cache_level;

typedef struct cold_access {
    uint64_t line;
    uint64_t *misses; /* the counters that it incremented */
    int missed_levels;
    unsigned filled_mask; /* bit n is set if it filled an empty way of level n */
} cold_access;

typedef enum lookup_result { HIT, EVICTED, FILLED } lookup_result;

static cache_level levels[MAX_LEVELS];
static int level_count;
static cold_access *cold_accesses;
static size_t cold_access_count, total_line_count;

static bool add_cache_level(size_t kib, size_t way_count)
{
    size_t line_count = kib << 10 >> LINE_BITS;
    if (level_count == MAX_LEVELS || !way_count || way_count > line_count)
        return false;
    uint64_t *lines = calloc(line_count, sizeof *lines);
    levels[level_count++] = (cache_level){line_count / way_count, way_count, lines};
    total_line_count += line_count;
    cold_accesses = realloc(cold_accesses, total_line_count * sizeof *cold_accesses);
    return lines && cold_accesses;
}

/* Looks up `line`, and makes it the most recently used line of its set. */
static lookup_result access_line(const cache_level *level, uint64_t line)
{
    size_t mask = level->set_count - 1;
    size_t set_index = level->set_count & mask ? line % level->set_count : line & mask;
    uint64_t *set = level->lines + set_index * level->way_count, displaced = line;
    for (size_t way = 0; way < level->way_count; way++) {
        uint64_t resident = set[way];
        set[way] = displaced;
        if (resident == line)
            return HIT;
        displaced = resident;
    }
    return displaced ? EVICTED : FILLED;
}

/* The caches are physically indexed, so a hash scatters the pages as an operating system would. */
static uint64_t compute_physical_line(uint64_t address)
{
    uint64_t page = (address >> PAGE_BITS) * 0x9E3779B97F4A7C15u;
    page = ((page ^ page >> 29) * 0xBF58476D1CE4E5B9u) >> 24;
    return (page << PAGE_BITS | (address & ((1 << PAGE_BITS) - 1))) >> LINE_BITS;
}

/* Increments misses[n] for each level n that the access misses. */
static void access_memory(uint64_t address, uint64_t *misses)
{
    static uint64_t previous_line;
    if (address >> LINE_BITS == previous_line)
        return;
    previous_line = address >> LINE_BITS;
    cold_access access = {compute_physical_line(address), misses, 0, 0};
    for (int level = 0; level < level_count; level++) {
        lookup_result result = access_line(&levels[level], access.line);
        if (result == HIT)
            break;
        misses[level]++;
        access.missed_levels++;
        access.filled_mask |= (unsigned)(result == FILLED) << level;
    }
    if (access.filled_mask)
        cold_accesses[cold_access_count++] = access;
}

static void subtract_cold_misses(void)
{
    for (size_t i = 0; i < cold_access_count; i++) {
        const cold_access *access = &cold_accesses[i];
        bool is_hit = false;
        for (int level = 0; level < access->missed_levels; level++) {
            if (!is_hit && access->filled_mask >> level & 1)
                is_hit = access_line(&levels[level], access->line) == HIT;
            access->misses[level] -= is_hit;
        }
    }
}
