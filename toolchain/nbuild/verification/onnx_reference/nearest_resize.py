"""Rewrites nearest Resize as gathers, because ONNX Runtime's float32 coordinates miss ties."""

import numpy as np
from onnx import NodeProto, TensorProto, helper

from nbuild.frontend.onnx import structure
from nbuild.frontend.onnx.node import decode_attribute
from nbuild.frontend.onnx.operators.resize import TIE_TOLERANCE
from nbuild.verification.onnx_reference.editing import NodeRewriter


def expand_nearest_resize(rewriter: NodeRewriter, node: NodeProto) -> bool:
    """Emit one Gather for each axis. The original node only supplies the output's shape."""
    if structure.get_operator_name(node) != "Resize" or rewriter.opset < 11:
        return False
    attributes = {attribute.name: decode_attribute(attribute) for attribute in node.attribute}
    transform = attributes.get("coordinate_transformation_mode", "half_pixel")
    source, _, scales, sizes = [*node.input, "", "", ""][:4]
    axes = attributes.get("axes") or range(_find_rank(rewriter, source, sizes or scales))
    if attributes.get("mode", "nearest") != "nearest" or transform == "tf_crop_and_resize":
        return False
    # From `scales`, the other transforms take one division, which is exact at a tie.
    if not axes or not (sizes or transform == "half_pixel_symmetric"):
        return False

    emit, dtype = rewriter.emit_node, np.dtype(np.float64 if sizes else np.float32)

    def emit_float(name: str) -> str:
        return emit("Cast", name, to=helper.np_dtype_to_tensor_dtype(dtype))

    def emit_gather(name: str, indices: object) -> str:
        return emit("Gather", name, rewriter.emit_constant(np.array(indices, np.int64)))

    output, node.output[0] = node.output[0], rewriter.make_name()
    rewriter.append_node(node)
    input_size, output_size = (
        emit_gather(emit_float(emit("Shape", x)), axes) for x in (source, node.output[0])
    )
    numerators, denominators = output_size, input_size
    if not sizes:
        numerators, denominators = scales, rewriter.emit_constant(np.ones(len(axes), dtype))
    elif (policy := attributes.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        ratios = emit("Div", emit_float(sizes), input_size)
        scale_axis = emit("ArgMin" if policy == "not_larger" else "ArgMax", ratios)
        scale_axis = emit("Expand", scale_axis, emit("Shape", input_size))
        numerators, denominators = (
            emit("Gather", x, scale_axis) for x in (emit_float(sizes), input_size)
        )
    rounding = attributes.get("nearest_mode", "round_prefer_floor")
    for index, axis in enumerate(axes):
        operands = (
            emit_gather(x, index) for x in (input_size, output_size, numerators, denominators)
        )
        indices = _emit_indices(rewriter, dtype, transform, rounding, *operands)
        source = emit("Gather", source, indices, axis=axis)
    emit("Identity", source, output=output)
    return True


def _find_rank(rewriter: NodeRewriter, source: str, per_axis_input: str) -> int:
    """Return the rank of `source`, or 0 if shape inference does not know it."""
    shape, lengths = (rewriter.get_type(name).shape for name in (source, per_axis_input))
    return len(shape) if shape else (lengths and lengths[0]) or 0


def _emit_indices(
    rewriter: NodeRewriter, dtype: np.dtype, transform: str, rounding: str,
    input_size: str, output_size: str, numerator: str, denominator: str,
) -> str:  # fmt: skip
    """Emit the input indices of an axis that is resized from `input_size` to `output_size`."""
    emit = rewriter.emit_node
    zero, half, one = (rewriter.emit_constant(np.array(x, dtype)) for x in (0, 0.5, 1))
    start, step = (rewriter.emit_constant(np.int64(x)) for x in (0, 1))
    positions = emit("Range", start, emit("Cast", output_size, to=TensorProto.INT64), step)
    positions = emit("Cast", positions, to=helper.np_dtype_to_tensor_dtype(dtype))
    last = emit("Sub", input_size, one)

    def emit_unscaled(name: str) -> str:
        return emit("Div", emit("Mul", name, denominator), numerator)

    match transform:
        case "asymmetric":
            x = emit_unscaled(positions)
        case "align_corners":
            x = emit(
                "Div", emit("Mul", positions, last), emit("Max", emit("Sub", output_size, one), one)
            )
        case "tf_half_pixel_for_nn":
            x = emit_unscaled(emit("Add", positions, half))
            x = emit("Where", emit("Equal", numerator, denominator), positions, x)
        case "half_pixel_symmetric":
            centered = emit("Sub", positions, emit("Mul", emit("Sub", output_size, one), half))
            x = emit("Add", emit_unscaled(centered), emit("Mul", last, half))
        case _:
            x = emit("Sub", emit_unscaled(emit("Add", positions, half)), half)
            if transform == "pytorch_half_pixel":
                x = emit("Where", emit("Equal", output_size, one), zero, x)
    lower, upper = emit("Floor", x), emit("Ceil", x)
    if rounding.startswith("round"):
        tolerance = np.array(TIE_TOLERANCE if dtype == np.float32 else 0, dtype)
        excess = emit("Sub", emit("Sub", x, lower), half)
        lower = emit("Where", emit("Less", rewriter.emit_constant(tolerance), excess), upper, lower)
        upper = emit(
            "Where", emit("Less", excess, rewriter.emit_constant(-tolerance)), lower, upper
        )
    x = upper if rounding.endswith("ceil") else lower
    return emit("Cast", emit("Min", emit("Max", x, zero), last), to=TensorProto.INT64)
