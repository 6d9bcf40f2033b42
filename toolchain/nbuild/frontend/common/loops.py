"""Counted loops that stay loops in the generated code."""

from collections.abc import Callable, Sequence

from nbuild.frontend.common.axes import extend_rank, require_shape
from nbuild.ir.builder import Builder
from nbuild.ir.control_flow import build_loop
from nbuild.ir.dims import Extent, collect_symbols
from nbuild.ir.dtypes import I64
from nbuild.ir.tensor import View, constant

TRUE = constant(True)

# The loop-carried values, and the scan outputs, which are stacked over the iterations.
LoopResults = tuple[Sequence[View], Sequence[View]]
# Emits one iteration, from the iteration index and the loop-carried values.
LoopBody = Callable[[Builder, View, list[View]], LoopResults]


def create_nested_builder(parent: Builder) -> Builder:
    """Return a builder for a branch or a loop body inside the graph of `parent`."""
    builder = Builder(parent.folding_budget)
    builder.sources = parent.sources
    return builder


def create_body_inputs(builder: Builder, initial: Sequence[View]) -> tuple[View, list[View]]:
    """Return a loop body's iteration index and loop-carried values."""
    return builder.empty((), I64), [builder.empty(x.shape, x.dtype) for x in initial]


def select_row(builder: Builder, x: View, index: View) -> View:
    """Return `x[index]` for a scalar `index`."""
    if index.is_constant:
        return x.index(0, int(index.array))
    if not x.shape[0]:  # the loop has no iterations
        return constant(0, x.dtype).broadcast(x.shape[1:])
    return builder.gather(x, 0, extend_rank(index, x.rank)).index(0, 0)


def emit_loop(
    builder: Builder, iteration_count: Extent, initial: Sequence[View], body: LoopBody
) -> LoopResults:
    """Return the final loop-carried values and the scan outputs. One iteration is inlined."""
    if iteration_count == 1:
        final, scan_outputs = body(builder, constant(0, I64), list(initial))
        return final, [x.unsqueeze(0) for x in scan_outputs]
    nested = create_nested_builder(builder)
    iteration, carried = create_body_inputs(nested, initial)
    updated, scan_outputs = body(nested, iteration, carried)
    updated = [
        new
        if new.is_static and old.is_static
        else require_shape(nested, "a loop-carried value", new, old.shape)
        for old, new in zip(carried, updated, strict=True)
    ]
    graph = nested.build_graph(
        [x.tensor for x in (iteration, *carried)], [TRUE, *updated, *scan_outputs]
    )
    for index, x in enumerate(scan_outputs):
        if collect_symbols(x.shape) & graph.find_defined_symbols():
            raise ValueError(
                f"scan output {index} must have one shape in all iterations; got {list(x.shape)}"
            )
    count = builder.evaluate_extents([iteration_count])
    results = build_loop(builder, count, TRUE, initial, graph, iteration_count)
    return results[: len(initial)], results[len(initial) :]
