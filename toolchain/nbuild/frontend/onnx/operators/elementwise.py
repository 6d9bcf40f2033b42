"""Operators that are one expression of their broadcast inputs."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from nbuild.frontend.common import activations, elementwise
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.tensors import (
    check_supported_type,
    decode_element_type,
    widen_storage_type,
)
from nbuild.ir.dtypes import BOOL, get_compute_type
from nbuild.ir.expr import Expr, bitcast, call, clamp, where
from nbuild.ir.tensor import View, constant

# The operators that are one IR operator.
_PRIMITIVES = {
    **{name: name.lower() for name in ("Abs", "Neg", "Floor", "Ceil", "Round", "Sqrt", "Exp")},
    **{name: name.lower() for name in ("Expm1", "Log", "Log1p", "Tanh", "Sigmoid", "Sin", "Cos")},
    **{name: name.lower() for name in ("Atan", "Add", "Sub", "Mul", "Div")},
    **{name: name.lower() for name in ("Not", "And", "Or", "Xor")},
    **{f"Bitwise{name}": name.lower() for name in ("Not", "And", "Or", "Xor")},
    "Equal": "eq",
    "Less": "lt",
    "LessOrEqual": "le",
}
# A formula takes the operator's inputs, then the attributes that `FORMULA_ATTRIBUTES` lists.
FORMULAS: dict[str, Callable[..., Expr]] = {
    **{name: partial(call, op) for name, op in _PRIMITIVES.items()},
    "Greater": Expr.__gt__,
    "GreaterOrEqual": Expr.__ge__,
    "Where": where,
    "Reciprocal": lambda x: 1 / x,
    "Erf": elementwise.extend_to_integers(partial(call, "erf")),
    "Sign": elementwise.sign,
    "IsNaN": elementwise.is_nan,
    "Tan": elementwise.tan,
    "Asin": elementwise.asin,
    "Acos": elementwise.acos,
    "Sinh": elementwise.sinh,
    "Cosh": elementwise.cosh,
    "Asinh": elementwise.asinh,
    "Acosh": elementwise.acosh,
    "Atanh": elementwise.atanh,
    "Relu": activations.relu,
    "PRelu": activations.leaky_relu,
    "LeakyRelu": activations.leaky_relu,
    "ThresholdedRelu": activations.thresholded_relu,
    "Elu": activations.elu,
    "Celu": activations.celu,
    "Selu": activations.selu,
    "HardSigmoid": activations.hard_sigmoid,
    "HardSwish": activations.hard_swish,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Mish": activations.mish,
    "Swish": activations.swish,
}
FORMULA_ATTRIBUTES = {
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu", "Celu", "Swish"), ("alpha",)),
    "Selu": ("alpha", "gamma"),
    "HardSigmoid": ("alpha", "beta"),
}


@register(*FORMULAS)
def apply_formula(node: OnnxNode, *inputs: View) -> View:
    parameters = [node[name] for name in FORMULA_ATTRIBUTES.get(node.op_type, ())]
    formula = FORMULAS[node.op_type]
    return node.builder.map(lambda *xs: formula(*xs, *parameters), *node.align_inputs(*inputs))


@register("Gelu")
def translate_gelu(node: OnnxNode, x: View) -> View:
    is_approximate = node.get_choice("approximate", "none", "tanh") == "tanh"
    return node.builder.map(lambda v: activations.gelu(v, is_approximate), x)


@register("Sum", "Min", "Max", in_float32=True)
def combine_inputs(node: OnnxNode, first: View, *others: View) -> View:
    combine = partial(call, {"Sum": "add", "Min": "min", "Max": "max"}[node.op_type])
    return reduce(partial(node.builder.map, combine), node.align_inputs(first, *others))


@register("Mean", in_float32=True)
def translate_mean(node: OnnxNode, first: View, *others: View) -> View:
    return elementwise.average_all(node.builder, node.align_inputs(first, *others))


@register("Clip")
def translate_clip(
    node: OnnxNode, x: View, minimum: View | None = None, maximum: View | None = None
) -> View:
    if node.opset < 11:
        dtype = get_compute_type(x.dtype)
        minimum, maximum = constant(node["min"], dtype), constant(node["max"], dtype)
    if minimum and maximum:
        return node.builder.map(clamp, x, minimum, maximum)
    bound = minimum or maximum
    return node.builder.map(partial(call, "max" if minimum else "min"), x, bound) if bound else x


@register("Pow")
def translate_pow(node: OnnxNode, x: View, exponent: View) -> View:
    return node.builder.map(elementwise.power, *node.align_inputs(x, exponent))


@register("Mod")
def translate_mod(node: OnnxNode, a: View, b: View) -> View:
    formula = partial(call, "rem") if node["fmod"] else elementwise.floor_mod
    return node.builder.map(formula, *node.align_inputs(a, b))


@register("BitShift")
def bit_shift(node: OnnxNode, x: View, amount: View) -> View:
    op = "shl" if node.get_choice("direction", "LEFT", "RIGHT") == "LEFT" else "shr"
    return node.builder.map(partial(call, op), *node.align_inputs(x, amount))


@register("IsInf")
def is_inf(node: OnnxNode, x: View) -> View:
    positive = np.inf if node["detect_positive"] else np.nan  # nothing equals NaN
    negative = -np.inf if node["detect_negative"] else np.nan
    return node.builder.map(lambda v: call("eq", v, positive) | call("eq", v, negative), x)


@register("Shrink")
def translate_shrink(node: OnnxNode, x: View) -> View:
    threshold, bias = node["lambd"], node["bias"]

    def shrink_value(value: Expr) -> Expr:
        return where(value < -threshold, value + bias, where(value > threshold, value - bias, 0))

    return node.builder.map(elementwise.extend_to_integers(shrink_value), x)


@register(
    "Cast",
    "CastLike",
    accepts_storage_types=True,
    restriction="an input of a storage-only type must be constant",
)
def translate_cast(node: OnnxNode, x: View, target_type: View | None = None) -> View:
    dtype = target_type.dtype if target_type else decode_element_type(node["to"])
    check_supported_type(dtype)
    return node.builder.cast(widen_storage_type("input", x), dtype)


@register("BitCast", restriction="to or from a 16-bit float, the input must be constant")
def bit_cast(node: OnnxNode, x: View) -> View:
    dtype = decode_element_type(node["to"])
    if dtype.itemsize != x.dtype.itemsize:
        raise TypeError(f"to must have the width of the input's type, {x.dtype}; got {dtype}")
    if dtype in (x.dtype, BOOL) or x.dtype == BOOL:
        return node.builder.cast(x, dtype)
    if x.is_constant:
        return constant(x.unbroadcast().array.view(dtype)).broadcast(x.shape)
    if (get_compute_type(x.dtype), get_compute_type(dtype)) != (x.dtype, dtype):
        raise TypeError(
            f"input must be constant to convert {x.dtype} to {dtype}; got a run-time tensor"
        )
    return node.builder.map(lambda v: bitcast(v, dtype), x)
