"""The random operators."""

from nbuild.frontend.common import random
from nbuild.frontend.onnx.node import read_scalar
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.scope import ScopedNode
from nbuild.frontend.onnx.tensors import decode_element_type
from nbuild.ir.dtypes import BOOL, F32, FLOATS, I32, I64, DType
from nbuild.ir.expr import where
from nbuild.ir.random import derive_stream
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import View, constant


@register("RandomNormal", "RandomNormalLike")
def draw_normal(node: ScopedNode, template: View | None = None) -> View:
    shape, dtype = _get_result_type(node, template)
    return random.draw_normal(
        node.builder, shape, dtype, node["mean"], node["scale"], _get_stream(node)
    )


@register("RandomUniform", "RandomUniformLike")
def draw_uniform(node: ScopedNode, template: View | None = None) -> View:
    shape, dtype = _get_result_type(node, template)
    return random.draw_uniform(
        node.builder, shape, dtype, node["low"], node["high"], _get_stream(node)
    )


@register("Bernoulli")
def draw_bernoulli(node: ScopedNode, probabilities: View) -> View:
    dtype = _get_dtype(node, probabilities.dtype)
    return random.draw_bernoulli(node.builder, probabilities, dtype, _get_stream(node))


@register("Multinomial")
def draw_multinomial(node: ScopedNode, logits: View) -> View:
    if (dtype := _get_dtype(node, I32)) not in (I32, I64):
        raise TypeError(f"dtype must be int32 or int64; got {dtype}")
    sample_count = node.get_positive("sample_size")
    classes = random.draw_categorical(node.builder, logits, sample_count, _get_stream(node))
    return node.builder.cast(classes, dtype)


@register("Dropout")
def apply_dropout(
    node: ScopedNode, x: View, ratio: View | None = None, training_mode: View | None = None
) -> tuple[View, View]:
    builder, ratio = node.builder, ratio or constant(0.5, F32)
    if not training_mode or _is_constant_zero(training_mode) or _is_constant_zero(ratio):
        return x, constant(1, BOOL if node.opset >= 10 else x.dtype).broadcast(x.shape)
    if ratio.is_constant and not 0 <= (value := read_scalar("ratio", ratio)) < 1:
        raise ValueError(f"ratio must be in [0, 1); got {value}")
    scalars = (builder.reshape(each, ()) for each in (training_mode, ratio))
    ratio = builder.map(lambda is_training, ratio: where(is_training, ratio, 0), *scalars)
    return random.apply_dropout(builder, x, ratio, _get_stream(node))


def _get_stream(node: ScopedNode) -> random.RandomStream:
    """It depends on neither the order of the nodes nor on which others the model has."""
    translation = node.scope.translation
    key = translation.random_key = translation.random_key or random.draw_key(
        translation.builders[0]
    )
    for iteration in node.scope.iterations:
        key = random.derive_iteration_key(node.builder, key, iteration)
    names = [name for each in translation.node_stack for name in each.output[:1]]
    return random.RandomStream(key, derive_stream(names, node.get("seed", 0)))


def _get_dtype(node: ScopedNode, default: DType) -> DType:
    return decode_element_type(node["dtype"]) if "dtype" in node.attributes else default


def _get_result_type(node: ScopedNode, template: View | None) -> tuple[Shape, DType]:
    dtype = _get_dtype(node, template.dtype if template else F32)
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be a floating-point type; got {dtype}")
    return template.shape if template else tuple(node["shape"]), dtype


def _is_constant_zero(x: View) -> bool:
    return x.is_constant and not x.array.any()
