"""Prints the IR as text, one operation a line:

    %2:f32[1,6,6,8] = conv(%0:f32[1,6,6,3]<108,6,1,36>, @1:f32[8,3,3,3], ...) {window=...}  # Conv c

`%` marks a run-time tensor and `@` a constant. A view that is not its whole tensor in row-major
order shows its strides and offset in angle brackets.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Flag

from nbuild.ir.dtypes import get_short_name
from nbuild.ir.expr import Expr
from nbuild.ir.graph import Graph
from nbuild.ir.ops import Control, Fused, Op, Window
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import Tensor, View

_NOT_ATTRIBUTES = frozenset({"inputs", "outputs", "sources", "graphs", "refusals", "notes"})


def format_graph(graph: Graph) -> str:
    return "\n".join(_Printer().print_graph(graph))


def format_op(op: Op) -> str:
    return _Printer().format_op(op)


def format_expr(expr: Expr) -> str:
    """A node that is used more than once is named, so that the text stays linear in the DAG."""
    nodes = expr.list_nodes()
    use_counts = Counter(operand for node in nodes for operand in node.args)
    texts: dict[Expr, str] = {}
    bindings: list[str] = []
    for node in nodes:
        name = f"{node.op}<{get_short_name(node.dtype)}>" if "cast" in node.op else node.op
        operands = ", ".join(texts[operand] for operand in node.args)
        texts[node] = f"{name}({operands})" if node.args else repr(node)
        if node.args and use_counts[node] > 1:
            bindings.append(f"t{len(bindings)} = {texts[node]}; ")
            texts[node] = f"t{len(bindings) - 1}"
    return "".join(bindings) + texts[expr]


class _Printer:
    def __init__(self) -> None:
        self._numbers: dict[Tensor, int] = {}

    def print_graph(self, graph: Graph) -> Iterator[str]:
        yield f"graph({', '.join(self._format_view(each.view()) for each in graph.inputs)}) {{"
        for op in graph.ops:
            yield f"  {self.format_op(op)}"
            for nested in op.graphs if isinstance(op, Control) else ():
                yield from (f"    {line}" for line in self.print_graph(nested))
        yield f"  return {', '.join(map(self._format_view, graph.outputs))}"
        yield "}"

    def format_op(self, op: Op) -> str:
        inputs = ", ".join(map(self._format_view, op.inputs))
        outputs = ", ".join(map(self._format_view, op.outputs))
        attributes = ", ".join(_list_attributes(op))
        sources = ", ".join(f"{each.operator} {each.name!a}" for each in op.sources)
        text = f"{outputs}{' = ' * bool(outputs)}{op.kind}({inputs})" + (
            f" {{{attributes}}}" if attributes else ""
        )
        return f"{text}  # {sources}" if sources else text

    def _format_view(self, view: View) -> str:
        number = self._numbers.setdefault(view.tensor, len(self._numbers))
        sigil, dtype = "@" if view.tensor.is_constant else "%", get_short_name(view.dtype)
        text = f"{sigil}{number}:{dtype}[{_join_integers(view.shape)}]"
        if view.is_dense and view.size == view.tensor.size:
            return text
        return f"{text}<{_join_integers(view.strides)}{f' +{view.offset}' if view.offset else ''}>"


def _list_attributes(op: Op) -> Iterator[str]:
    """Those that differ from their defaults."""
    for field in fields(op):
        value = getattr(op, field.name)
        is_identity = field.name == "epilogue" and isinstance(op, Fused) and not op.has_epilogue
        is_default = type(value) is type(field.default) and value == field.default
        if not (field.name in _NOT_ATTRIBUTES or is_default or is_identity):
            yield f"{field.name}={_format_value(value)}"


def _format_value(value: object) -> str:
    match value:
        case Expr():
            return format_expr(value)
        case Flag():
            return str(value.name).lower()
        case Window():
            point = Window.make_pointwise(len(value.size))
            changed = [
                f.name
                for f in fields(value)[1:]
                if getattr(value, f.name) != getattr(point, f.name)
            ]
            details = (f" {name} {_join_integers(getattr(value, name))}" for name in changed)
            return "x".join(map(str, value.size)) + "".join(details)
        case tuple():
            return f"[{', '.join(map(_format_value, value))}]"
    has_own_text = not is_dataclass(value) or "__str__" in vars(type(value))
    return str(value) if has_own_text else type(value).__name__


def _join_integers(values: Shape) -> str:
    return ",".join(map(str, values))
