"""What the plans of one program share."""

from dataclasses import dataclass, field

from nbuild.backends.base import Backend, Settings
from nbuild.ir.tensor import Tensor
from nbuild.lowering.program import StateBuffer
from nbuild.lowering.rollback import Rollback


@dataclass(frozen=True)
class LoweringContext:
    settings: Settings
    inputs: tuple[Tensor, ...]  # the graph's, states included
    outputs: tuple[Tensor, ...]
    states: tuple[StateBuffer, ...]
    rollback: Rollback
    backends: list[Backend] = field(default_factory=list)
    constant_indices: dict[Tensor, int] = field(default_factory=dict)

    @property
    def caller_inputs(self) -> tuple[Tensor, ...]:
        state_inputs = {state.input for state in self.states}
        return tuple(tensor for tensor in self.inputs if tensor not in state_inputs)

    @property
    def caller_outputs(self) -> tuple[Tensor, ...]:
        state_outputs = {state.output for state in self.states}
        return tuple(tensor for tensor in self.outputs if tensor not in state_outputs)

    @property
    def in_place_buffers(self) -> list[Tensor]:
        return [state.storage for state in self.states if state.storage]

    def register_constant(self, tensor: Tensor) -> int:
        return self.constant_indices.setdefault(tensor, len(self.constant_indices))
