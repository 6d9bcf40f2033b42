"""Checks the invariants of the IR. A violation is a bug in nbuild, never in the model."""

from collections.abc import Collection, Iterator, Sequence
from weakref import WeakSet

from nbuild.ir import ops
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dims import is_always_less
from nbuild.ir.dtypes import BOOL, F32, I32, I64, U64, get_compute_type
from nbuild.ir.graph import Graph
from nbuild.ir.printer import format_op
from nbuild.ir.tensor import Tensor, View

_verified_ops: WeakSet[ops.Op] = WeakSet()  # operations are immutable


class InvalidGraphError(AssertionError):
    pass


def verify_graph(graph: Graph, outer: Collection[Tensor] | None = ()) -> None:
    """`outer` holds the tensors defined outside `graph`. With None, any tensor may be."""
    defined, read = {*graph.inputs, *(outer or ())}, set[Tensor]()

    def is_defined(view: View) -> bool:
        return outer is None or view.tensor.is_constant or view.tensor in defined or not view.size

    _check_symbol_order(graph)
    for op in graph.ops:
        faults = [] if op in _verified_ops else list(_check_op(op))
        faults += (
            f"{x.tensor} is read before it is written" for x in op.inputs if not is_defined(x)
        )
        read.update(view.tensor for view in op.inputs)
        for tensor in (view.tensor for view in op.outputs if view.size):
            if tensor.is_constant or tensor in graph.inputs:
                faults.append(f"it writes the constant or input {tensor}")
            elif tensor in read and not tensor.is_mutable:
                faults.append(f"it writes {tensor}, which is not mutable, after a read")
        if faults:
            raise InvalidGraphError(f"{'; '.join(faults)}, in: {format_op(op)}")
        _verified_ops.add(op)
        for nested in op.graphs if isinstance(op, ops.Control) else ():
            verify_graph(nested, {view.tensor for view in op.inputs})
        defined.update(view.tensor for view in op.outputs)
    for view in graph.outputs:
        if not (is_defined(view) and _is_in_bounds(view)):
            raise InvalidGraphError(f"the output {view.tensor} is undefined or out of bounds")


def _check_symbol_order(graph: Graph) -> None:
    pending = graph.find_defined_symbols()
    for op in graph.ops if pending else ():
        pending -= set(op.defined_symbols)
        if undefined := op.symbols & pending:
            raise InvalidGraphError(
                f"{min(map(str, undefined))} is not yet defined in: {format_op(op)}"
            )


def _is_in_bounds(view: View) -> bool:
    """With run-time extents: whether it can be."""
    spans = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
    low = view.offset + sum(span for span in spans if is_always_less(span, 1))
    high = view.offset + sum(span for span in spans if not is_always_less(span, 1))
    return not view.size or not (
        is_always_less(low, 0) or is_always_less(view.tensor.size - 1, high)
    )


def _check_op(op: ops.Op) -> Iterator[str]:
    for index, view in enumerate(op.operands):
        if not _is_in_bounds(view):
            yield f"operand {index} exceeds the bounds of {view.tensor}"
    if isinstance(op, ops.Map | ops.Fused):
        yield from _check_expression(op)
    for what, actual, expected in _list_requirements(op):
        if actual != expected:
            yield f"{what} is {actual}; expected {expected}"


def _check_expression(op: ops.Map | ops.Fused) -> Iterator[str]:
    bound = BoundExpr.from_op(op)
    dtypes = [view.dtype for view in bound.operands]
    dtypes[:0] = [op.accumulator] if isinstance(op, ops.Fused) else []
    for node in bound.expr.list_nodes():
        if node.op == "arg" and not 0 <= node.value < len(dtypes):
            yield f"argument {node.value} is outside [0, {len(dtypes) - 1}]"
        elif node.op == "arg" and node.dtype != get_compute_type(dtypes[node.value]):
            yield f"argument {node.value} is {node.dtype}; its operand is {dtypes[node.value]}"
    if bound.expr.dtype != get_compute_type(op.output.dtype):
        yield f"the expression gives {bound.expr.dtype}; the output is {op.output.dtype}"
    for view in bound.operands:
        if view.shape != op.output.shape:
            yield f"an elementwise operand has shape {view.shape}; expected {op.output.shape}"


def _list_requirements(op: ops.Op) -> Iterator[tuple[str, object, object]]:
    """For each property that the kind of `op` fixes: its name, value and expected value."""
    if isinstance(op, ops.Control):
        yield from _list_control_requirements(op)
        return
    if not op.outputs:
        return
    shapes = [view.shape for view in op.inputs]
    output, types = op.outputs[0].shape, _list_types(op.operands)
    match op:
        case ops.Conv():
            x, weights, bias = shapes[:3]
            yield "the batch size", output[0], x[0]
            yield "the weights' shape", weights, (output[-1], *op.window.size, x[-1] // op.groups)
            yield "the bias's shape", bias, output[-1:]
        case ops.Pool():
            yield (
                "the batch and channel counts",
                (output[0], output[-1]),
                (shapes[0][0], shapes[0][-1]),
            )
            yield "the window's rank", len(op.window.size), len(output) - 2
        case ops.MatMul():
            yield "the left shape", shapes[0][:-1], output[:-1]
            yield "the right shape", shapes[1], (*output[:-2], shapes[0][-1], output[-1])
        case ops.Reduce():
            yield "the output's shape", output, shapes[0][: len(output)]
        case ops.Softmax() | ops.Normalize() | ops.Cumulate():
            yield "the output's shape", output, shapes[0]
        case ops.Resample():
            expected = (*shapes[0][: op.axis], shapes[1][0], *shapes[0][op.axis + 1 :])
            yield "the output's shape", output, expected
            yield "the weights' shape", shapes[2], shapes[1]
        case ops.Gather() | ops.Scatter():
            table, values = (
                (shapes[0], output) if isinstance(op, ops.Gather) else (output, shapes[0])
            )
            yield (
                "the shapes of the table's rows and the indices",
                (table[:-1], shapes[1]),
                (values,) * 2,
            )
            yield "whether the indices are int32 or int64", op.inputs[1].dtype in (I32, I64), True
            yield "the output's type", op.output.dtype, op.inputs[0].dtype
        case ops.Sort():
            yield (
                "the output's rows and type",
                (output[:-1], op.output.dtype),
                (shapes[0][:-1], I64),
            )
        case ops.Compact():
            vector = (op.inputs[0].size,)
            yield "the signature", types, [(BOOL, vector), (I64, vector), (I64, ())]
        case ops.Suppress():
            rows, selected = shapes[1], (*shapes[1][:-1], output[-1])
            inputs = [(F32, (*rows, 4)), (F32, rows), (BOOL, rows), (F32, ())]
            yield "the signature", types, [*inputs, (I32, selected)]
        case ops.Random():
            yield "the signature", types, [(U64, ()), (F32, (op.output.size,))]


def _list_types(values: Collection[View]) -> list[tuple]:
    return [(value.dtype, value.shape) for value in values]


def _list_control_requirements(op: ops.Control) -> Iterator[tuple[str, object, object]]:
    defined = [symbol.as_extent() for symbol in op.defined_symbols]

    def pair_types(values: Sequence[View], variables: Sequence[View]) -> tuple[list, list]:
        """A value may have any extent where its variable has one that `op` defines."""
        for_variables = list(variables)
        for index, (value, variable) in enumerate(zip(values, variables, strict=False)):
            for axis, extent in enumerate(variable.shape[: value.rank]):
                if extent in defined:
                    for_variables[index] = for_variables[index].with_extent(axis, value.shape[axis])
        return _list_types(values), _list_types(for_variables)

    if isinstance(op, ops.If):
        yield "the condition", _list_types(op.inputs[:1]), [(BOOL, ())]
        for branch in op.graphs:
            yield "a branch's results", *pair_types(branch.outputs, op.outputs)
        return
    (body,) = op.graphs
    carried = [tensor.view() for tensor in body.inputs[1:]]
    yield "the iteration count and condition", _list_types(op.inputs[:2]), [(I64, ()), (BOOL, ())]
    yield "the initial values", *pair_types(op.inputs[2 : 2 + len(carried)], carried)
    yield "the next values", *pair_types(body.outputs[1 : 1 + len(carried)], carried)
