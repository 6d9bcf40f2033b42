/* A stable partial heapsort of indices: O(n log k) time, and no memory but its output. */
#ifndef NB_REF_SORT_H
#define NB_REF_SORT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    const void *row;
    ptrdiff_t row_stride;
    bool (*precedes)(const void *row, int64_t a, int64_t b); /* strictly, by the values at offsets */
    int64_t *indices;
    ptrdiff_t stride; /* of `indices` */
} nb_sorter;

static inline bool nb_sorts_after(const nb_sorter *sorter, int64_t a, int64_t b) {
    const int64_t offset_a = a * sorter->row_stride, offset_b = b * sorter->row_stride;
    return a > b ? !sorter->precedes(sorter->row, offset_a, offset_b)
                 : sorter->precedes(sorter->row, offset_b, offset_a);
}

/* Inserts `index` at or below `slot`. The root of the heap is the element that sorts last. */
static inline void nb_sift_down(const nb_sorter *sorter, ptrdiff_t size, ptrdiff_t slot,
                                int64_t index) {
    int64_t *const heap = sorter->indices;
    const ptrdiff_t stride = sorter->stride;
    for (ptrdiff_t child = 2 * slot + 1; child < size; slot = child, child = 2 * slot + 1) {
        if (child + 1 < size) {
            child += nb_sorts_after(sorter, heap[(child + 1) * stride], heap[child * stride]);
        }
        if (nb_sorts_after(sorter, index, heap[child * stride])) break;
        heap[slot * stride] = heap[child * stride];
    }
    heap[slot * stride] = index;
}

/* Writes the indices of the first `output_count` of `count` elements, in sorted order. */
static inline void nb_sort(const nb_sorter *sorter, ptrdiff_t count, ptrdiff_t output_count) {
    int64_t *const heap = sorter->indices;
    for (ptrdiff_t slot = output_count - 1; slot >= 0; --slot)
        nb_sift_down(sorter, output_count, slot, slot);
    for (ptrdiff_t next = output_count; next < count; ++next) {
        if (nb_sorts_after(sorter, heap[0], next)) nb_sift_down(sorter, output_count, 0, next);
    }
    for (ptrdiff_t size = output_count - 1; size > 0; --size) {
        const int64_t last_index = heap[size * sorter->stride];
        heap[size * sorter->stride] = heap[0];
        nb_sift_down(sorter, size, 0, last_index);
    }
}

#endif
