"""Schedules the operations that the runtime executes itself: those on extents and random keys."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from nbuild.ir import ops
from nbuild.ir.dims import Symbol, collect_symbols
from nbuild.ir.tensor import Tensor
from nbuild.lowering.control_flow import LinearItem


class ReadInputShapes(ops.RuntimeOp):
    """Starts a run: sets the symbols of the inputs and states, and checks that they agree."""


class WriteOutputShapes(ops.RuntimeOp):
    """Ends a run: stores the shapes of the outputs and of the next states."""


def list_symbols(inputs: Sequence[Tensor], items: Sequence[LinearItem]) -> tuple[Symbol, ...]:
    """Those of `inputs`, and those that `items` define."""
    defined = (item.symbol for item in items if isinstance(item, ops.DefineSymbol))
    symbols = collect_symbols(extent for tensor in inputs for extent in tensor.shape).union(defined)
    return tuple(sorted(symbols, key=str))


def hoist_runtime_ops(items: Sequence[LinearItem]) -> Iterator[LinearItem]:
    """Move each one that reads no tensor up to the definition of its symbols.

    An assertion then precedes all work that it could waste, and splits no basic block.
    """
    for _, region in groupby(items, key=lambda item: isinstance(item, ops.Op)):
        # Segment 0 starts the region, and each other one follows a definition.
        segments: list[tuple[list[LinearItem], list[LinearItem]]] = [([], [])]
        segment_indices: dict[Symbol, int] = {}
        for item in region:
            if isinstance(item, ops.RuntimeOp) and not item.inputs:
                index = max((segment_indices.get(each, 0) for each in item.symbols), default=0)
                segments[index][0].append(item)
                continue
            segments[-1][1].append(item)
            if isinstance(item, ops.DefineSymbol):
                segment_indices[item.symbol] = len(segments)
                segments.append(([], []))
        for hoisted, others in segments:
            yield from (*hoisted, *others)
