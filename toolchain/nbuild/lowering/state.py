"""Reserves the start of the arena for state, at the same offsets in every plan.

Unless it is updated in place, a state is double-buffered: a run reads one buffer and writes the
other, and the runtime swaps them only if the run succeeds.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nbuild.arithmetic import align_up
from nbuild.backends.base import HOST
from nbuild.errors import NbuildError
from nbuild.ir.dims import get_bounds
from nbuild.ir.extent_checks import ExtentChecks
from nbuild.ir.ops import Op, Source
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import Tensor
from nbuild.lowering.program import Allocation, StateBuffer


def pair_states(
    state: Mapping[str, str], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[StateBuffer]:
    """`state` maps the name of an output to that of the input that it feeds."""
    inputs_by_name = {tensor.name: tensor for tensor in inputs}
    outputs_by_name = {tensor.name: tensor for tensor in outputs}
    return [StateBuffer(inputs_by_name[i], outputs_by_name[o]) for o, i in state.items()]


def allocate_states(
    states: Sequence[StateBuffer], storage: Mapping[Tensor, Tensor]
) -> tuple[StateBuffer, ...]:
    """`storage` has the buffer of each state that is updated in place, by its input."""
    buffers, offset = [], 0
    for state in states:
        size = align_up(state.input.nbytes, HOST.alignment)
        next_offset = offset if state.input in storage else offset + size
        buffers.append(
            replace(state, offsets=(offset, next_offset), storage=storage.get(state.input))
        )
        offset = next_offset + size
    return tuple(buffers)


def assert_state_bounds(state_input: Tensor, next_shape: Shape) -> list[Op]:
    """Operations that fail the run if `state_input` cannot have `next_shape`."""
    checks = ExtentChecks()
    checks.sources = (Source(state_input.name, "state"),)
    for axis, extent in enumerate(next_shape):
        low, high = get_bounds(state_input.shape[axis])
        too_large = f"axis {axis} would be {{}}, above its bound of {{}}"
        too_small = f"axis {axis} must be at least {{}}, and would be {{}}"
        try:
            checks.require_at_most(extent, high, too_large)
            checks.require_at_most(low, extent, too_small)
        except ValueError as error:
            raise NbuildError(f"--state {state_input.name!r}: {error}") from error
    return checks.ops


def list_state_allocations(states: Sequence[StateBuffer], step_count: int) -> Iterator[Allocation]:
    """The buffers of each state are live throughout a plan."""
    last_step = max(step_count - 1, 0)
    for state in states:
        tensors = [state.input] if state.storage else [state.input, state.output]
        for tensor, offset in zip(tensors, state.offsets, strict=False):
            yield Allocation(tensor.name, HOST.name, offset, state.input.nbytes, 0, last_step)
