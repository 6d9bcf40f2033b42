"""A lowered model: plans of steps, with every operand at a fixed address."""

import math
from dataclasses import dataclass
from typing import Literal

from nbuild.backends.base import HOST, Backend, Settings
from nbuild.backends.stage import Stage
from nbuild.ir.dims import Extent, Symbol
from nbuild.ir.ops import RuntimeOp, Source
from nbuild.ir.shapes import get_min_shape
from nbuild.ir.tensor import Tensor

AddressSpace = Literal["arena", "constant", "input", "output", "state", "next_state", "device"]


@dataclass(frozen=True)
class Address:
    """A byte `offset` into an address space.

    `index` selects an entry of the program's inputs, outputs, states or constants. For "device" it
    selects the backend that owns the memory.
    """

    space: AddressSpace
    index: int
    offset: int
    run_time_offset: Extent = 0  # added by the step's shape function


@dataclass(frozen=True)
class RunStep:
    backend: Backend
    stage: Stage
    operands: tuple[Address, ...]  # the stage's inputs, then its outputs
    task_count: int  # the maximum number of threads that it benefits from
    run_time_task_count: Extent  # may be lower, for a dynamic stage
    scratch_offset: int  # in the backend's memory
    scratch_stride: int  # between the scratch buffers of consecutive tasks


@dataclass(frozen=True)
class ShapeStep:
    op: RuntimeOp
    operands: tuple[Address, ...]


@dataclass(frozen=True)
class TransferStep:
    """A copy between host memory and the memory of `backend`."""

    backend: Backend
    source: Address
    destination: Address
    nbytes: int
    tensor_name: str


@dataclass(frozen=True)
class JumpStep:
    """Continue at `target_step`: always, or if the bool at `condition` in host memory is false."""

    target_step: int
    condition: Address | None


PlanStep = RunStep | ShapeStep | TransferStep | JumpStep


@dataclass(frozen=True)
class Allocation:
    """A range of a memory that is live from `first_step` to `last_step`, inclusive."""

    name: str
    memory: str
    offset: int
    nbytes: int
    first_step: int
    last_step: int


@dataclass(frozen=True)
class StateBuffer:
    """An output that is the next run's input. The two alternate between two arena offsets."""

    input: Tensor
    output: Tensor
    offsets: tuple[int, int] = (0, 0)
    storage: Tensor | None = None  # the one buffer of a state that is updated in place

    @property
    def initial_bytes(self) -> int:
        """The bytes that a reset must zero."""
        nbytes = math.prod(get_min_shape(self.input.shape)) * self.input.dtype.itemsize
        return self.storage.nbytes if self.storage and nbytes else nbytes


@dataclass(frozen=True)
class PlacementDecision:
    """The backend of an operation, and why each preferred backend refused it."""

    kind: str
    sources: tuple[Source, ...]
    backend: str
    refusals: tuple[tuple[str, str], ...]  # backend id and reason
    notes: tuple[str, ...] = ()  # for users, such as why it stays in fp32


@dataclass(frozen=True)
class Plan:
    backends: tuple[Backend, ...]  # those that its steps use
    steps: tuple[PlanStep, ...]
    memory_bytes: dict[str, int]  # by the memory's name; "host" is the arena
    allocations: tuple[Allocation, ...]
    decisions: tuple[PlacementDecision, ...]
    rollback_steps: tuple[PlanStep, ...] = ()  # run after a failure; their indices follow `steps`


@dataclass(frozen=True)
class Program:
    settings: Settings
    inputs: tuple[Tensor, ...]  # those that the caller passes
    outputs: tuple[Tensor, ...]
    states: tuple[StateBuffer, ...]
    backends: tuple[Backend, ...]  # the static registry, in order of preference
    constants: tuple[Tensor, ...]
    plans: tuple[Plan, ...]  # in order of preference
    symbols: tuple[Symbol, ...] = ()  # the variables of its run-time extents

    @property
    def is_dynamic(self) -> bool:
        """Whether it has run-time extents or random operators."""
        return any(isinstance(step, ShapeStep) for step in self.plans[0].steps)

    @property
    def arena_bytes(self) -> int:
        """For states, tensors and scratch buffers. The runtime's workspace is additional."""
        return max(plan.memory_bytes[HOST.name] for plan in self.plans)
