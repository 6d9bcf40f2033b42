"""Operators whose output shape depends on the values of an input."""

from nbuild.frontend.common import data_dependent
from nbuild.frontend.common.axes import check_rank
from nbuild.frontend.onnx.node import OnnxNode, read_scalar
from nbuild.frontend.onnx.registry import register
from nbuild.ir.dtypes import F32, I64
from nbuild.ir.tensor import View, constant


@register("Compress")
def compress(node: OnnxNode, x: View, condition: View) -> View:
    return data_dependent.compress(node.shape_values, *_resolve_axis(node, x), condition)


@register("NonZero")
def find_nonzero(node: OnnxNode, x: View) -> View:
    return data_dependent.find_nonzero(node.shape_values, x)


@register("Unique", in_float32=True)
def find_unique(node: OnnxNode, x: View) -> data_dependent.UniqueResult:
    return data_dependent.find_unique(
        node.shape_values, *_resolve_axis(node, x), bool(node["sorted"])
    )


@register("NonMaxSuppression")
def suppress_non_maxima(
    node: OnnxNode,
    boxes: View,
    scores: View,
    max_count: View | None = None,
    iou_threshold: View | None = None,
    score_threshold: View | None = None,
) -> View:
    builder, iou_threshold = node.builder, iou_threshold or constant(0, F32)
    check_rank("boxes", boxes, 3)
    if boxes.shape[-1] != 4:
        raise ValueError(f"the last axis of boxes must have length 4; got {boxes.shape[-1]!r}")
    if (is_centered := node["center_point_box"]) not in (0, 1):
        raise ValueError(f"center_point_box must be 0 or 1; got {is_centered}")
    if (
        iou_threshold.is_constant
        and not 0 <= (x := read_scalar("iou_threshold", iou_threshold)) <= 1
    ):
        raise ValueError(f"iou_threshold must be in [0, 1]; got {x}")
    if is_centered:
        boxes = data_dependent.convert_centers_to_corners(builder, boxes)
    is_candidate = constant(True)
    if score_threshold:
        threshold = builder.reshape(score_threshold, ())
        is_candidate = builder.map(lambda score, threshold: score > threshold, scores, threshold)
    return data_dependent.suppress_non_maxima(
        node.shape_values, boxes, scores, is_candidate, max_count or constant(0, I64), iou_threshold
    )


def _resolve_axis(node: OnnxNode, x: View) -> tuple[View, int]:
    """Without the attribute `axis`, the input is flattened."""
    if "axis" in node.attributes:
        return x, node.get_axis(x.rank)
    return node.builder.reshape(x, (x.size,)), 0
