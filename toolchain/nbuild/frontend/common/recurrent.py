"""RNN, GRU and LSTM cells, and the loop that runs one over a sequence.

The input's contribution to the gates does not depend on the state, so one matrix multiplication
before the loop computes it for all steps. The loop multiplies only the hidden state.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nbuild.frontend.common.axes import broadcast_to
from nbuild.frontend.common.indexing import reverse_sequence
from nbuild.frontend.common.loops import LoopResults, emit_loop, select_row
from nbuild.frontend.common.movement import split
from nbuild.frontend.common.quantization import matmul_dynamic
from nbuild.ir.builder import Builder
from nbuild.ir.dims import require_static
from nbuild.ir.dtypes import I64
from nbuild.ir.expr import Expr, cast, clamp, where
from nbuild.ir.tensor import View, constant

Activation = Callable[[Expr], Expr]


@dataclass(frozen=True)
class GateWeights:
    """The weights of all gates. With a `scale`, their operand is quantized at run time."""

    values: View  # [gate count * hidden size, operand size]
    scale: View | None = None
    zero_point: View | None = None

    def multiply_add(self, builder: Builder, x: View, addend: View) -> View:
        matrix = self.values.move_axis(1, 0)
        if self.scale:
            return matmul_dynamic(builder, x, matrix, self.scale, self.zero_point, addend)
        return builder.map(Expr.__add__, builder.matmul(x, matrix), addend)


@dataclass(frozen=True)
class RnnCell:
    """One gate with one activation. The state is the hidden vector."""

    input_weights: GateWeights
    recurrent_weights: GateWeights
    input_bias: View
    recurrent_bias: View
    activations: Sequence[Activation]
    clip: float | None = None  # bounds the magnitude of each gate's pre-activation

    @property
    def hidden_size(self) -> int:
        return require_static(self.recurrent_weights.values.shape[-1])

    def project_input(self, builder: Builder, x: View) -> View:
        """Return the part of the pre-activations that does not depend on the state."""
        bias = builder.map(Expr.__add__, self.input_bias, self.recurrent_bias)
        return self.input_weights.multiply_add(builder, x, bias)

    def update_state(self, builder: Builder, projection: View, state: Sequence[View]) -> list[View]:
        """Return the next state, whose first element is the step's output."""
        total = self.recurrent_weights.multiply_add(builder, state[0], projection)
        return [builder.map(lambda v: self._apply_activation(0, v), total)]

    def _split_gates(self, x: View) -> list[View]:
        return split(
            x, x.rank - 1, [self.hidden_size] * require_static(x.shape[-1] // self.hidden_size)
        )

    def _apply_activation(self, index: int, x: Expr) -> Expr:
        return self.activations[index](x if self.clip is None else clamp(x, -self.clip, self.clip))


@dataclass(frozen=True)
class GruCell(RnnCell):
    """Gate order: update, reset, candidate. Activations: of the gates, of the candidate."""

    linear_before_reset: bool = False  # the reset gate scales the product, not the hidden state

    def project_input(self, builder: Builder, x: View) -> View:
        if self.linear_before_reset:
            return self.input_weights.multiply_add(builder, x, self.input_bias)
        return super().project_input(builder, x)

    def update_state(self, builder: Builder, projection: View, state: Sequence[View]) -> list[View]:
        (hidden,) = state
        if self.linear_before_reset:
            recurrent = self.recurrent_weights.multiply_add(builder, hidden, self.recurrent_bias)
            gates = *self._split_gates(projection), *self._split_gates(recurrent)
            return [builder.map(self._reset_and_interpolate, hidden, *gates)]
        sizes = [2 * self.hidden_size, self.hidden_size]
        gate_weights, candidate_weights = map(
            GateWeights, split(self.recurrent_weights.values, 0, sizes)
        )
        gate_input, candidate_input = split(projection, 1, sizes)
        update, reset = self._split_gates(gate_weights.multiply_add(builder, hidden, gate_input))
        reset_hidden = builder.map(lambda h, r: h * self._apply_activation(0, r), hidden, reset)
        candidate = candidate_weights.multiply_add(builder, reset_hidden, candidate_input)
        return [builder.map(self._interpolate, hidden, update, candidate)]

    def _interpolate(self, hidden: Expr, update: Expr, candidate: Expr) -> Expr:
        gate = self._apply_activation(0, update)
        return (1 - gate) * self._apply_activation(1, candidate) + gate * hidden

    def _reset_and_interpolate(self, hidden: Expr, *gates: Expr) -> Expr:
        x_update, x_reset, x_candidate, h_update, h_reset, h_candidate = gates
        candidate = x_candidate + self._apply_activation(0, x_reset + h_reset) * h_candidate
        return self._interpolate(hidden, x_update + h_update, candidate)


@dataclass(frozen=True)
class LstmCell(RnnCell):
    """Gate order: input, output, forget, candidate. The state is the hidden and the cell vector.

    Activations: of the gates, of the candidate, of the cell vector.
    """

    peepholes: View | None = None  # of the input, output and forget gates
    couples_input_forget: bool = False  # the forget gate is one minus the input gate

    def update_state(self, builder: Builder, projection: View, state: Sequence[View]) -> list[View]:
        hidden, cell = state
        total = self.recurrent_weights.multiply_add(builder, hidden, projection)
        input_gate, output_gate, forget_gate, candidate = self._split_gates(total)
        peepholes = self._split_gates(self.peepholes) if self.peepholes else []
        cell = builder.map(
            self._update_cell, cell, input_gate, forget_gate, candidate, *peepholes[::2]
        )
        return [builder.map(self._compute_hidden, cell, output_gate, *peepholes[1:2]), cell]

    def _activate_gate(self, gate: Expr, cell: Expr, peephole: Expr | None = None) -> Expr:
        return self._apply_activation(0, gate if peephole is None else gate + peephole * cell)

    def _update_cell(
        self, cell: Expr, input_gate: Expr, forget_gate: Expr, candidate: Expr, *peepholes: Expr
    ) -> Expr:
        input_gate = self._activate_gate(input_gate, cell, *peepholes[:1])
        if self.couples_input_forget:
            forget_gate = 1 - input_gate
        else:
            forget_gate = self._activate_gate(forget_gate, cell, *peepholes[1:])
        return forget_gate * cell + input_gate * self._apply_activation(1, candidate)

    def _compute_hidden(self, cell: Expr, output_gate: Expr, peephole: Expr | None = None) -> Expr:
        return self._activate_gate(output_gate, cell, peephole) * self.activations[2](cell)


def run_sequence(
    builder: Builder,
    cell: RnnCell,
    x: View,
    initial_state: Sequence[View],
    lengths: View | None,
    is_reversed: bool,
) -> list[View]:
    """Run `cell` over `x` `[steps, batch, features]`. Return all outputs, then the final state.

    From step `lengths[b]` on, sequence `b` outputs zeros and keeps its state.
    """

    def order_steps(steps: View) -> View:
        if not is_reversed:
            return steps
        return reverse_sequence(builder, steps, 0, 1, lengths) if lengths else steps.flip(0)

    def mask_finished(builder: Builder, step: View, value: View, fill: View | None = None) -> View:
        if lengths is None:
            return value
        operands = step, lengths.unsqueeze(1), value, fill or constant(0, value.dtype)
        return builder.map(lambda t, end, a, b: where(t < cast(end, I64), a, b), *operands)

    def emit_step(builder: Builder, step: View, state: list[View]) -> LoopResults:
        updated = cell.update_state(builder, select_row(builder, projection, step), state)
        masked = [mask_finished(builder, step, *pair) for pair in zip(updated, state, strict=True)]
        return masked, [mask_finished(builder, step, updated[0])]

    lengths = lengths and broadcast_to(builder, "sequence_lens", lengths, x.shape[1:2])
    projection = order_steps(cell.project_input(builder, x))
    initial_state = [mask_finished(builder, constant(0, I64), each) for each in initial_state]
    final_state, (outputs,) = emit_loop(builder, x.shape[0], initial_state, emit_step)
    return [order_steps(outputs), *final_state]
