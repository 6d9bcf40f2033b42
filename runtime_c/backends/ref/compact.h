/* Stream compaction. */
#ifndef NB_REF_COMPACT_H
#define NB_REF_COMPACT_H

#include <stddef.h>
#include <stdint.h>

/* Writes the indices of the nonzero elements of `mask`, and returns their number. It may write any
 * of the first `length` elements of `indices`. */
static inline ptrdiff_t nb_compact(const uint8_t *mask, ptrdiff_t mask_stride, ptrdiff_t length,
                                   int64_t *indices, ptrdiff_t index_stride) {
    uint64_t word;
    const ptrdiff_t word_size = sizeof word;
    ptrdiff_t count = 0;
    for (ptrdiff_t start = 0; start < length; start += word_size) {
        const ptrdiff_t stop = start + word_size < length ? start + word_size : length;
        if (mask_stride == 1 && stop - start == word_size) {
            __builtin_memcpy(&word, mask + start, sizeof word);
            if (word == 0) continue;
        }
        for (ptrdiff_t index = start; index < stop; ++index) {
            indices[count * index_stride] = index;
            count += mask[index * mask_stride] != 0;
        }
    }
    return count;
}

#endif
