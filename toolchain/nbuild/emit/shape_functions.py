"""Renders the shape function of each dynamic step, and lays out the dynamic part of a session."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from nbuild.emit.templating import get_environment
from nbuild.ir.dims import Dim, Extent, Symbol
from nbuild.ir.shapes import get_min_shape
from nbuild.ir.tensor import Tensor
from nbuild.lowering.program import Program, RunStep, ShapeStep

_WORD_BYTES, _HEADER_WORD_COUNT = 8, 3  # of nb_dynamic_state


@dataclass(frozen=True)
class ShapeEntry:
    """One axis of an input, an output or a state, and its index in the session's shapes."""

    tensor: Tensor
    axis: int
    index: int

    @property
    def extent(self) -> Extent:
        return self.tensor.shape[self.axis]


class ShapeLayout:
    """The symbols' values, and then a row of `max_rank` extents for each of `tensors`."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._state_inputs = [state.input for state in program.states]
        self._state_outputs = [state.output for state in program.states]
        self.tensors = [
            *program.inputs,
            *program.outputs,
            *self._state_inputs,
            *self._state_outputs,
        ]
        self.max_rank = max((len(tensor.shape) for tensor in self.tensors), default=0)
        self.symbol_indices = {symbol: index for index, symbol in enumerate(program.symbols)}

    @property
    def extent_count(self) -> int:
        return len(self.symbol_indices) + len(self.tensors) * self.max_rank

    @property
    def nbytes(self) -> int:
        return (_HEADER_WORD_COUNT + self.extent_count) * _WORD_BYTES

    @property
    def initial_state_shapes(self) -> list[int]:
        shapes = (get_min_shape(x.shape) + (0,) * self.max_rank for x in self._state_inputs)
        return [extent for shape in shapes for extent in shape[: self.max_rank]]

    @cached_property
    def entries_by_symbol(self) -> dict[Symbol, list[ShapeEntry]]:
        """The axes of the inputs and states that each symbol stands for."""
        entries: dict[Symbol, list[ShapeEntry]] = {}
        for entry in self._list_entries([*self._program.inputs, *self._state_inputs]):
            if isinstance(entry.extent, Dim):
                (symbol,) = entry.extent.symbols
                entries.setdefault(symbol, []).append(entry)
        return entries

    @property
    def output_entries(self) -> list[ShapeEntry]:
        """The axes that a run must store: those of the next states, and the dynamic ones."""
        outputs = self._list_entries(list(self._program.outputs))
        dynamic = [entry for entry in outputs if isinstance(entry.extent, Dim)]
        return [*dynamic, *self._list_entries(self._state_outputs)]

    def _list_entries(self, selected: list[Tensor]) -> Iterator[ShapeEntry]:
        for tensor in selected:
            first_index = self.tensors.index(tensor) * self.max_rank
            yield from (ShapeEntry(tensor, i, first_index + i) for i in range(len(tensor.shape)))


class ShapeFunctionTable:
    """Steps with equal statements share one function."""

    def __init__(self, layout: ShapeLayout) -> None:
        self._layout = layout
        self._macros = get_environment().get_template("bundle/shape_functions.j2").module
        self.names_by_body: dict[str, str] = {}

    def add_step(self, step: RunStep | ShapeStep) -> str:
        """Return the name of the step's shape function."""
        kind = "launch_kernel" if isinstance(step, RunStep) else step.op.kind
        body = str(getattr(self._macros, kind)(step, self._layout)).strip()
        return self.names_by_body.setdefault(body, f"{kind}_{len(self.names_by_body)}")
