"""Builds `If` and `Loop` operations, and the symbols for the extents that they define."""

from collections.abc import Sequence

from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Extent, collect_symbols, get_bounds, get_upper_bound, make_dim
from nbuild.ir.graph import Graph
from nbuild.ir.tensor import View


def build_branch(
    builder: Builder, condition: View, then: Graph, otherwise: Graph, name: str = "if"
) -> list[View]:
    """Build each nested graph with a builder of its own; it may read the views of `builder`.

    Extents that differ between the branches become symbols, named after the unique `name`.
    """
    _check_same_types("the results of the branches", then.outputs, otherwise.outputs)
    merged: dict[tuple[Extent, Extent], Extent] = {}

    def merge_extents(a: Extent, b: Extent) -> Extent:
        ends = [max(end, 0) for end in (*get_bounds(a), *get_bounds(b))]
        symbol_name = f"{name}:{len(merged)}"
        return merged.setdefault((a, b), make_dim(symbol_name, min(ends), max(ends)))

    results = []
    for first, second in zip(then.outputs, otherwise.outputs, strict=True):
        pairs = zip(first.shape, second.shape, strict=True)
        shape = [a if a == b else merge_extents(a, b) for a, b in pairs]
        results.append(builder.empty(shape, first.dtype))
    inputs = (builder.reshape(condition, ()),)
    return _add_control_op(builder, ops.If, inputs, (then, otherwise), results, [*merged.values()])


def build_loop(
    builder: Builder,
    iteration_count: View,
    condition: View,
    first: Sequence[View],
    body: Graph,
    row_count: Extent,
    may_stop_early: bool = False,
    name: str = "loop",
) -> list[View]:
    """As for `ops.Loop`. `row_count` is the number of iterations, if it stacks any values.

    With `may_stop_early` it is their upper bound. `name` is as for `build_branch`.
    """
    carried, rows = body.outputs[1 : 1 + len(first)], body.outputs[1 + len(first) :]
    _check_same_types("the initial and the next loop-carried values", first, carried)
    results, defined = [], list[Extent]()
    for x, tensor in zip(first, body.inputs[1:], strict=True):
        results.append(builder.empty(tensor.shape, tensor.dtype))
        defined += (b for a, b in zip(x.shape, tensor.shape, strict=True) if a != b)
    local_symbols = body.find_defined_symbols() | collect_symbols(defined)
    row_extents = {
        extent: make_dim(f"{name}:{index}", 0, get_upper_bound(extent))
        for index, extent in enumerate(dict.fromkeys(n for x in rows for n in x.shape))
        if collect_symbols([extent]) & local_symbols
    }
    if rows and may_stop_early:
        row_count = make_dim(name, 0, get_upper_bound(row_count))
        defined.append(row_count)
    for x in rows:
        results.append(
            builder.empty((row_count, *(row_extents.get(n, n) for n in x.shape)), x.dtype)
        )
    for tensor in body.inputs:
        tensor.is_mutable = True
    inputs = (builder.reshape(iteration_count, ()), builder.reshape(condition, ()), *first)
    defined += row_extents.values()
    return _add_control_op(builder, ops.Loop, inputs, (body,), results, defined)


def _add_control_op(
    builder: Builder,
    kind: type[ops.Control],
    inputs: tuple[View, ...],
    graphs: tuple[Graph, ...],
    results: list[View],
    defined_extents: Sequence[Extent],
) -> list[View]:
    captured = dict.fromkeys(t.view() for graph in graphs for t in graph.find_captured_tensors())
    symbols = tuple(sorted(collect_symbols(defined_extents), key=str))
    inputs = (*inputs, *captured)
    builder.add_op(kind(inputs=inputs, outputs=tuple(results), graphs=graphs, new_symbols=symbols))
    return results


def _check_same_types(subject: str, first: Sequence[View], second: Sequence[View]) -> None:
    if [(x.rank, x.dtype) for x in first] != [(x.rank, x.dtype) for x in second]:
        raise ValueError(
            f"{subject} must have the same ranks and types; "
            f"got {_format_types(first)} and {_format_types(second)}"
        )


def _format_types(views: Sequence[View]) -> str:
    return ", ".join(f"{view.dtype}{list(view.shape)}" for view in views)
