/* Greedy non-maximum suppression.
 *
 * Candidates come from a heap, so only those that are examined get sorted. The selected boxes form
 * a bounding volume hierarchy, so a candidate is compared only with those near it. The hierarchy is
 * a digital search tree on the bits of the centers: its depth is bounded without rebalancing. */
#ifndef NB_REF_SUPPRESS_H
#define NB_REF_SUPPRESS_H

#include "ref/math.h"
#include "ref/sort.h"

#define NB_BOX_KEY_BITS 64

typedef struct {
    float low[2], high[2];
} nb_box;

typedef struct {
    nb_box box;
    nb_box bounds;       /* of the subtree */
    int32_t children[2]; /* indices of nodes; 0, the root, means none */
} nb_box_node;

typedef struct {
    const float *boxes, *scores;
    ptrdiff_t box_stride, coordinate_stride, score_stride;
    float iou_threshold;
    int64_t *candidates; /* indices of boxes; overwritten */
    nb_box_node *nodes;  /* one for each element of `selected` */
    int32_t *selected;
    ptrdiff_t selected_stride;
} nb_suppressor;

/* An integer with the order of `x`. The two zeros are equal, and NaN is the largest. */
static inline uint32_t nb_get_ordered_bits(float x) {
    const uint32_t bits = nb_bits_f32(x + 0.0f);
    return x != x ? UINT32_MAX : bits >> 31 ? ~bits : bits | 1u << 31;
}

static inline float nb_select_lower(float a, float b) { return a < b ? a : b; }
static inline float nb_select_higher(float a, float b) { return a < b ? b : a; }

static inline float nb_compute_area(const nb_box *box) {
    return (box->high[0] - box->low[0]) * (box->high[1] - box->low[1]);
}

static inline bool nb_boxes_overlap(const nb_box *a, const nb_box *b) {
    return a->low[0] < b->high[0] && b->low[0] < a->high[0] && a->low[1] < b->high[1] &&
           b->low[1] < a->high[1];
}

static inline float nb_compute_iou(const nb_box *a, const nb_box *b) {
    nb_box common;
    for (int axis = 0; axis < 2; ++axis) {
        common.low[axis] = nb_select_higher(a->low[axis], b->low[axis]);
        common.high[axis] = nb_select_lower(a->high[axis], b->high[axis]);
    }
    const float common_area = nb_compute_area(&common);
    return common_area / (nb_compute_area(a) + nb_compute_area(b) - common_area);
}

/* `nodes` is not empty. */
static inline bool nb_is_suppressed(const nb_box_node *nodes, const nb_box *box, float threshold) {
    int32_t pending[NB_BOX_KEY_BITS + 1];
    pending[0] = 0;
    for (int count = 1; count > 0;) {
        const nb_box_node *const node = &nodes[pending[--count]];
        if (!nb_boxes_overlap(&node->bounds, box)) continue;
        if (nb_boxes_overlap(&node->box, box) && nb_compute_iou(&node->box, box) > threshold)
            return true;
        if (node->children[0]) pending[count++] = node->children[0];
        if (node->children[1]) pending[count++] = node->children[1];
    }
    return false;
}

/* Adds node `index`. Below depth NB_BOX_KEY_BITS, boxes with one center form a list. */
static inline void nb_insert_box(nb_box_node *nodes, int32_t index, const nb_box *box) {
    nodes[index].box = nodes[index].bounds = *box;
    nodes[index].children[0] = nodes[index].children[1] = 0;
    uint32_t center[2] = {nb_get_ordered_bits(box->low[0] + box->high[0]),
                          nb_get_ordered_bits(box->low[1] + box->high[1])};
    for (int32_t parent = 0, split = 0; parent != index; center[split] <<= 1, split ^= 1) {
        nb_box *const bounds = &nodes[parent].bounds;
        for (int axis = 0; axis < 2; ++axis) {
            bounds->low[axis] = nb_select_lower(bounds->low[axis], box->low[axis]);
            bounds->high[axis] = nb_select_higher(bounds->high[axis], box->high[axis]);
        }
        int32_t *const child = &nodes[parent].children[center[split] >> 31];
        parent = *child = *child ? *child : index;
    }
}

static inline nb_box nb_load_box(const float *corners, ptrdiff_t stride) {
    nb_box box;
    for (int axis = 0; axis < 2; ++axis) {
        box.low[axis] = nb_select_lower(corners[axis * stride], corners[(axis + 2) * stride]);
        box.high[axis] = nb_select_higher(corners[axis * stride], corners[(axis + 2) * stride]);
    }
    return box;
}

static inline bool nb_key_precedes(const void *row, int64_t a, int64_t b) {
    (void)row;
    return a < b;
}

/* Writes `max_count` elements of `selected`: the indices of the selected boxes, then -1. */
static inline void nb_suppress(const nb_suppressor *task, ptrdiff_t candidate_count,
                               ptrdiff_t max_count) {
    /* The largest key has the highest score, and of those the lowest index. */
    int64_t *const keys = task->candidates;
    const nb_sorter heap = {NULL, 1, nb_key_precedes, keys, 1};
    for (ptrdiff_t slot = candidate_count - 1; slot >= 0; --slot) {
        const int64_t score = nb_get_ordered_bits(task->scores[keys[slot] * task->score_stride]);
        nb_sift_down(&heap, candidate_count, slot, score << 31 | (INT32_MAX - keys[slot]));
    }
    ptrdiff_t count = 0;
    for (int32_t node_count = 0; candidate_count > 0 && count < max_count;) {
        const int32_t index = INT32_MAX - (int32_t)(keys[0] & INT32_MAX);
        --candidate_count;
        nb_sift_down(&heap, candidate_count, 0, keys[candidate_count]);
        const nb_box box =
            nb_load_box(task->boxes + index * task->box_stride, task->coordinate_stride);
        if (nb_compute_area(&box) > 0) { /* false for NaN */
            if (node_count && nb_is_suppressed(task->nodes, &box, task->iou_threshold)) continue;
            nb_insert_box(task->nodes, node_count++, &box);
        }
        task->selected[count++ * task->selected_stride] = index;
    }
    for (; count < max_count; ++count) task->selected[count * task->selected_stride] = -1;
}

#endif
