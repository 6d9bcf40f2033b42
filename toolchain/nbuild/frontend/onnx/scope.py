"""Translates the nodes of a graph, subgraph or function body into IR.

A node is translated by the first of these that exists: a model-local function, a registered
handler, or the function body of its ONNX schema. Functions and bodies are inlined. A scope holds
the symbol table, which a subgraph extends and a function replaces.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import onnx

from nbuild.errors import NbuildError
from nbuild.frontend.common.loops import create_nested_builder
from nbuild.frontend.common.shape_values import ShapeValues
from nbuild.frontend.common.windows import ZeroPaddings
from nbuild.frontend.onnx import limits, structure
from nbuild.frontend.onnx.attributes import check_attributes
from nbuild.frontend.onnx.node import Attributes, NotConstantError, OnnxNode
from nbuild.frontend.onnx.registry import HANDLERS
from nbuild.frontend.onnx.schemas import OperatorSchema, find_schema
from nbuild.frontend.onnx.tensors import StoredTensor, decode_tensor
from nbuild.frontend.onnx.values import OnnxValue
from nbuild.ir.builder import Builder
from nbuild.ir.dims import Dim, UndecidableDimError
from nbuild.ir.ops import Source
from nbuild.ir.tensor import View, check_size


class UnsupportedOperatorError(Exception):
    """A required node has neither a handler nor a function body."""


class InvalidNodeError(NbuildError):
    """A node has invalid attributes or inputs."""


class UnrollLimitError(NbuildError):
    """The loops that are evaluated at build time exceed `MAX_UNROLLED_NODES`."""


@dataclass
class TranslationState:
    """The state that all scopes of one model share."""

    functions: structure.FunctionTable
    builders: list[Builder] = field(default_factory=list)  # in order of creation
    node_stack: list[onnx.NodeProto] = field(
        default_factory=list
    )  # nodes in progress, outermost first
    zero_paddings: ZeroPaddings = field(default_factory=dict)
    unrolled_node_count: int = 0
    random_key: View | None = None  # of the run; the first random operator draws it

    @contextmanager
    def unwind_on_error(self) -> Iterator[None]:
        """Pop the nodes of a failed translation, for a caller that recovers from the error."""
        depth = len(self.node_stack)
        try:
            yield
        except (InvalidNodeError, NotConstantError, UnrollLimitError):
            del self.node_stack[depth:]
            raise


@dataclass(frozen=True)
class ScopedNode(OnnxNode):
    """A node with the scope that contains it, for the handlers that translate subgraphs."""

    scope: GraphScope


@dataclass(frozen=True)
class GraphScope:
    translation: TranslationState
    shape_values: ShapeValues
    opsets: Mapping[str, int]
    # An initializer is decoded on its first use.
    symbols: ChainMap[str, OnnxValue | StoredTensor] = field(default_factory=ChainMap)
    caller_attributes: Attributes = field(default_factory=dict)  # inside a function
    expanded_source: Source | None = None  # inside a schema's body: the model's node
    is_unrolling: bool = False
    iterations: tuple[View, ...] = ()  # the indices of the enclosing loops, outermost first

    @property
    def builder(self) -> Builder:
        return self.shape_values.builder

    def for_unrolling(self) -> GraphScope:
        """Return this scope, with its nodes counted against `MAX_UNROLLED_NODES`."""
        return replace(self, is_unrolling=True)

    def for_iteration(self, index: View) -> GraphScope:
        return replace(self, iterations=(*self.iterations, index))

    def with_builder(self, builder: Builder) -> GraphScope:
        if builder is self.builder:
            return self
        self.translation.builders.append(builder)
        return replace(self, shape_values=self.shape_values.create_nested(builder))

    def create_nested(self) -> GraphScope:
        """Return a scope with the same symbols and a new builder, for a branch or a loop body."""
        return self.with_builder(create_nested_builder(self.builder))

    def translate_subgraph(
        self, graph: onnx.GraphProto, inputs: Sequence[OnnxValue]
    ) -> list[OnnxValue]:
        names = [value.name for value in graph.input]
        if len(inputs) > len(names) or set(names[len(inputs) :]) - structure.get_initializer_names(
            graph
        ):
            raise ValueError(f"the subgraph must declare {len(inputs)} inputs; got {len(names)}")
        outputs = [value.name for value in graph.output]
        return self.translate_graph(graph, dict(zip(names, inputs, strict=False)), outputs)

    def translate_graph(
        self, graph: onnx.GraphProto, inputs: Mapping[str, OnnxValue], outputs: Sequence[str]
    ) -> list[OnnxValue]:
        """Translate the nodes of `graph` that the values named in `outputs` need."""
        local: dict[str, OnnxValue | StoredTensor] = {x.name: x for x in graph.initializer}
        local |= {x.values.name: x for x in graph.sparse_initializer}
        inner = replace(self, symbols=self.symbols.new_child({**local, **inputs}))
        return inner._translate_nodes(graph.node, outputs)

    def _translate_nodes(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
    ) -> list[OnnxValue]:
        state, outer_sources = self.translation, self.builder.sources
        ordered = structure.sort_required_nodes(nodes, outputs, self.symbols)
        state.unrolled_node_count += self.is_unrolling * (len(ordered) + 1)
        if state.unrolled_node_count > limits.MAX_UNROLLED_NODES:
            name = structure.get_node_name(state.node_stack[0])
            raise UnrollLimitError(
                f"the loops in node {name!r} must be evaluated at build time, and exceed "
                f"the limit of {limits.MAX_UNROLLED_NODES:,} unrolled nodes"
            )
        for proto in ordered:
            source = self.expanded_source or _make_source(proto)
            self.builder.sources = (source,)
            state.node_stack.append(proto)
            inputs: list[OnnxValue] = []
            try:
                inputs = [self._get_value(name) if name else None for name in proto.input]
                self._bind_outputs(proto, self._translate_node(proto, inputs, source))
            except (ValueError, TypeError, IndexError, ArithmeticError) as error:
                raise InvalidNodeError(
                    f"node {source.name!r} ({source.operator}): {_describe_error(error, inputs)}"
                ) from error
            state.node_stack.pop()
        self.builder.sources = outer_sources
        return [self._get_value(name) for name in outputs]

    def _get_value(self, name: str) -> OnnxValue:
        symbols = next(each for each in self.symbols.maps if name in each)
        if isinstance(value := symbols[name], StoredTensor):
            value = symbols[name] = decode_tensor(value)
        return value

    def _bind_outputs(self, proto: onnx.NodeProto, outputs: Sequence[OnnxValue]) -> None:
        if any(proto.output[len(outputs) :]):
            raise ValueError(
                f"only the first {len(outputs)} outputs are supported; got {len(proto.output)}. "
                "Export the model without the others."
            )
        for name, value in zip(proto.output, outputs, strict=False):
            if isinstance(value, View):
                check_tensor_limits(name, value)
                value = self.shape_values.fold_value(value)
            self.symbols[name] = value

    def _translate_node(
        self, proto: onnx.NodeProto, inputs: list[OnnxValue], source: Source
    ) -> Sequence[OnnxValue]:
        domain, attributes = (
            structure.normalize_domain(proto.domain),
            self._resolve_attributes(proto),
        )
        if function := self.translation.functions.get(structure.get_function_key(proto)):
            defaults = {each.name: each for each in function.attribute_proto}
            return self._inline_function(function, proto, inputs, {**defaults, **attributes})
        opset = self.opsets.get(domain, 1)
        schema = find_schema(domain, proto.op_type, opset)
        if schema:
            if schema.is_outdated:
                raise _make_opset_error(opset)
            if not self.expanded_source:
                schema.check_attributes(attributes)
                schema.check_inputs(inputs)
            attributes = {**schema.defaults, **attributes}
        if (operator := structure.get_operator_name(proto)) in HANDLERS:
            node = ScopedNode(
                op_type=proto.op_type,
                opset=opset,
                attributes=attributes,
                outputs=proto.output,
                shape_values=self.shape_values,
                zero_paddings=self.translation.zero_paddings,
                scope=self,
            )
            check_attributes(operator, node, schema.defaults if schema else {})
            return HANDLERS[operator].translate(node, inputs)
        if not (schema and schema.has_body):
            raise UnsupportedOperatorError
        inner = replace(self, expanded_source=source)
        return inner._inline_schema_body(schema, proto, inputs, attributes)

    def _resolve_attributes(self, proto: onnx.NodeProto) -> Attributes:
        """Substitute the caller's attributes for references, and drop those that it omits."""
        resolved = (
            (x.name, self.caller_attributes.get(x.ref_attr_name) if x.ref_attr_name else x)
            for x in proto.attribute
        )
        return {name: attribute for name, attribute in resolved if attribute is not None}

    def _inline_schema_body(
        self,
        schema: OperatorSchema,
        proto: onnx.NodeProto,
        inputs: list[OnnxValue],
        attributes: Attributes,
    ) -> Sequence[OnnxValue]:
        names = [name if x is not None else "" for name, x in zip(proto.input, inputs, strict=True)]
        resolved = onnx.NodeProto(op_type=proto.op_type, input=names, output=proto.output)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        return self._inline_function(schema.build_body(resolved, inputs), proto, inputs, attributes)

    def _inline_function(
        self,
        function: onnx.FunctionProto,
        call: onnx.NodeProto,
        inputs: list[OnnxValue],
        attributes: Attributes,
    ) -> Sequence[OnnxValue]:
        if len(inputs) > len(function.input):
            raise ValueError(
                f"the input count must be at most {len(function.input)}; got {len(inputs)}"
            )
        symbols: dict[str, OnnxValue | StoredTensor] = dict.fromkeys(function.input)
        symbols.update(zip(function.input, inputs, strict=False))
        opsets = {**self.opsets, **get_opsets(function)}
        inner = replace(
            self, opsets=opsets, symbols=ChainMap(symbols), caller_attributes=attributes
        )
        used = [name for name, actual in zip(function.output, call.output, strict=False) if actual]
        results = dict(zip(used, inner._translate_nodes(function.node, used), strict=True))
        return [results.get(name) for name in function.output]


def get_opsets(proto: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """Map each imported domain to its opset version."""
    opsets = {structure.normalize_domain(each.domain): each.version for each in proto.opset_import}
    newest = limits.SUPPORTED_OPSETS[-1]
    if opsets.get("", 0) > newest:
        raise _make_opset_error(opsets[""])
    return {domain: min(max(version, 1), newest) for domain, version in opsets.items()}


def _describe_error(error: Exception, inputs: Sequence[OnnxValue]) -> str:
    """If the node needs a static extent where it has a run-time one, name the axes."""
    is_conversion = isinstance(error, TypeError) and repr(Dim.__name__) in str(error)
    axes = [
        f"axis {axis} of input {index} is {extent!r}"
        for index, value in enumerate(inputs)
        for axis, extent in enumerate(value.shape if isinstance(value, View) else ())
        if isinstance(extent, Dim)
    ]
    if not (is_conversion or isinstance(error, UndecidableDimError)):
        return f"{error!s:.500}"
    cause = "it needs a static extent" if is_conversion else f"{error!s:.200}"
    return (
        f"{'; '.join([cause, *axes]):.450}. Give the axis one size with --dim or --shape, or cut "
        "the graph with --outputs."
    )


def _make_opset_error(version: int) -> NbuildError:
    oldest, *_, newest = limits.SUPPORTED_OPSETS
    return NbuildError(
        f"the model uses opset {version}, and nbuild reads opsets {oldest} to {newest}. Export it "
        "again, or convert it with onnx.version_converter."
    )


def check_tensor_limits(name: str, value: View) -> None:
    """Check the size and the rank of tensor `name` against their limits."""
    check_size(name, value.shape, value.dtype)
    if value.rank > limits.MAX_RANK:
        raise NbuildError(
            f"tensor {name!r} has rank {value.rank}, and the limit is {limits.MAX_RANK}"
        )


def _make_source(proto: onnx.NodeProto) -> Source:
    is_recurrent = structure.get_operator_name(proto) in ("RNN", "GRU", "LSTM")
    name = structure.get_node_name(proto)
    return Source(name, str(proto.op_type), has_bounded_intermediates=is_recurrent)
