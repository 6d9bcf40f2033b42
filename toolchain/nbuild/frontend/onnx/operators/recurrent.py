"""RNN, GRU and LSTM, and ONNX Runtime's dynamically quantized LSTM."""

from collections.abc import Callable
from functools import partial

from nbuild.frontend.common.axes import broadcast_to, check_rank, require_shape
from nbuild.frontend.common.movement import stack
from nbuild.frontend.common.recurrent import (
    Activation,
    GateWeights,
    GruCell,
    LstmCell,
    RnnCell,
    run_sequence,
)
from nbuild.frontend.onnx.node import OnnxNode
from nbuild.frontend.onnx.operators.elementwise import FORMULAS
from nbuild.frontend.onnx.registry import register
from nbuild.ir.expr import Expr, call
from nbuild.ir.shapes import require_static_shape
from nbuild.ir.tensor import View, constant

# Each activation, with the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    **{x.lower(): (FORMULAS[x], ()) for x in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "scaledtanh": (lambda x, alpha, beta: call("tanh", x * beta) * alpha, (1, 1)),
    "leakyrelu": (FORMULAS["LeakyRelu"], (0.01,)),
    "thresholdedrelu": (FORMULAS["ThresholdedRelu"], (1,)),
    "hardsigmoid": (FORMULAS["HardSigmoid"], (0.2, 0.5)),
    "elu": (FORMULAS["Elu"], (1,)),
}
_GATE_COUNTS = {"RNN": 1, "GRU": 3, "LSTM": 4}
_DEFAULT_ACTIVATIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}


@register(*_GATE_COUNTS, in_float32=True)
def recurrent_layer(
    node: OnnxNode, x: View, w: View, r: View, *optional_inputs: View | None
) -> list[View]:
    return _emit_layer(node, x, GateWeights(w), GateWeights(r), *optional_inputs)


@register("com.microsoft.DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    node: OnnxNode, x: View, w: View, r: View, bias: View | None, lengths: View | None,
    initial_h: View | None, initial_c: View | None, peepholes: View | None, w_scale: View,
    w_zero_point: View, r_scale: View, r_zero_point: View,
) -> list[View]:  # fmt: skip
    input_weights = GateWeights(w.move_axis(2, 1), w_scale, w_zero_point)
    recurrent_weights = GateWeights(r.move_axis(2, 1), r_scale, r_zero_point)
    optional_inputs = bias, lengths, initial_h, initial_c, peepholes
    lstm = node.as_operator("LSTM")
    return _emit_layer(lstm, x, input_weights, recurrent_weights, *optional_inputs)


def _emit_layer(
    node: OnnxNode, x: View, input_weights: GateWeights, recurrent_weights: GateWeights,
    bias: View | None = None, lengths: View | None = None, initial_h: View | None = None,
    initial_c: View | None = None, peepholes: View | None = None,
) -> list[View]:  # fmt: skip
    """Every operand but `x` and `lengths` has an axis of directions."""
    builder, zero = node.builder, constant(0, x.dtype)
    direction = node.get_choice("direction", "forward", "reverse", "bidirectional")
    direction_count = 2 if direction == "bidirectional" else 1
    _check_weights(node, input_weights.values, recurrent_weights.values, direction_count)
    check_rank("X", x, 3)
    x = require_shape(builder, "X", x, (*x.shape[:2], input_weights.values.shape[2]))
    _, gates_size, hidden_size = recurrent_weights.values.shape
    time_axis = 1 if node.get("layout") else 0
    x = x.move_axis(time_axis, 0)
    state_shape = direction_count, x.shape[1], hidden_size
    initial_state = [
        broadcast_to(
            builder,
            "the initial state",
            each.move_axis(time_axis, 0) if each else zero,
            state_shape,
        )
        for each in ([initial_h, initial_c] if node.op_type == "LSTM" else [initial_h])
    ]
    biases = (bias or zero).broadcast((direction_count, 2 * gates_size))
    biases = builder.reshape(biases, (direction_count, 2, gates_size))
    if peepholes:
        is_zero = peepholes.is_constant and not peepholes.unbroadcast().array.any()
        peepholes = None if is_zero else peepholes.broadcast((direction_count, 3 * hidden_size))
    if lengths and lengths.is_constant and set(lengths.unbroadcast().array.flat) <= {x.shape[0]}:
        lengths = None
    results = []
    for index, activations in enumerate(_decode_activations(node, direction_count)):
        cell = _decode_cell_type(node, peepholes and peepholes.index(0, index))(
            input_weights=_select_direction(input_weights, index),
            recurrent_weights=_select_direction(recurrent_weights, index),
            input_bias=biases.index(0, index).index(0, 0),
            recurrent_bias=biases.index(0, index).index(0, 1),
            activations=activations,
            clip=node.get("clip"),
        )
        state = [each.index(0, index) for each in initial_state]
        is_reversed = direction == "reverse" or index == 1
        results.append(run_sequence(builder, cell, x, state, lengths, is_reversed))
    outputs, *final_states = zip(*results, strict=True)
    # Exporters then merge the directions into the features, which is a view in this memory order.
    y = stack(builder, outputs, 2)
    final_state = [stack(builder, each, time_axis) for each in final_states]
    return [y.move_axis(1, 0) if time_axis else y.move_axis(2, 1), *final_state]


def _check_weights(node: OnnxNode, w: View, r: View, direction_count: int) -> None:
    check_rank("W", w, 3)
    check_rank("R", r, 3)
    hidden_size = require_static_shape(r.shape)[2]
    if not hidden_size:
        raise ValueError(f"the last axis of R must not be empty; got shape {list(r.shape)}")
    gates_size = _GATE_COUNTS[node.op_type] * hidden_size
    require_shape(
        node.builder, "W", w, (direction_count, gates_size, require_static_shape(w.shape)[2])
    )
    require_shape(node.builder, "R", r, (direction_count, gates_size, hidden_size))
    if node.get("hidden_size", hidden_size) != hidden_size:
        raise ValueError(f"hidden_size must be {hidden_size}, as in R; got {node['hidden_size']}")


def _select_direction(weights: GateWeights, index: int) -> GateWeights:
    scale, zero_point = (x and x.index(0, index) for x in (weights.scale, weights.zero_point))
    return GateWeights(weights.values.index(0, index), scale, zero_point)


def _decode_cell_type(node: OnnxNode, peepholes: View | None) -> Callable[..., RnnCell]:
    if node.op_type == "GRU":
        return partial(GruCell, linear_before_reset=bool(node.get("linear_before_reset")))
    if node.op_type == "LSTM":
        is_coupled = bool(node.get("input_forget"))
        return partial(LstmCell, peepholes=peepholes, couples_input_forget=is_coupled)
    return RnnCell


def _decode_activations(node: OnnxNode, direction_count: int) -> list[list[Activation]]:
    """Return each direction's activations. One that takes an alpha or a beta consumes the next."""
    defaults = _DEFAULT_ACTIVATIONS[node.op_type]
    names, expected_count = node.get("activations"), len(defaults) * direction_count
    if names and len(names) < expected_count:
        raise ValueError(f"activations must have {expected_count} names; got {names}")
    supplied = [iter(node.get(f"activation_{name}", ())) for name in ("alpha", "beta")]

    def bind_parameters(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"activations must be among {', '.join(_ACTIVATIONS)}; got {name!r}")
        function, fallbacks = _ACTIVATIONS[name.lower()]
        parameters = list(map(next, supplied, fallbacks))
        return lambda x: function(x, *parameters)

    activations = list(map(bind_parameters, names or defaults * direction_count))
    starts = range(0, expected_count, len(defaults))
    return [activations[start : start + len(defaults)] for start in starts]
