"""Converts an ONNX model to an IR graph, and diagnoses the models that cannot be converted."""

import shlex
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from nbuild.errors import NbuildError
from nbuild.frontend.common.shape_values import ShapeValues
from nbuild.frontend.model import (
    AxisBounds,
    DeclaredTensor,
    ImportedModel,
    ModelSummary,
    ShapeBounds,
)
from nbuild.frontend.onnx import (
    limits,
    model_checks,
    operators,  # noqa: F401 (importing it registers the handlers)
    structure,
)
from nbuild.frontend.onnx.cutting import cut_at_inputs, select_tensors
from nbuild.frontend.onnx.inputs import bind_inputs, format_names, list_unused_inputs
from nbuild.frontend.onnx.node import NotConstantError, UnboundedSizeError
from nbuild.frontend.onnx.reader import count_stored_elements, load_external_data, parse_model
from nbuild.frontend.onnx.scope import (
    GraphScope,
    TranslationState,
    UnsupportedOperatorError,
    get_opsets,
)
from nbuild.globs import expand_keys
from nbuild.ir import dtypes
from nbuild.ir.builder import Builder
from nbuild.ir.constant_folding import FoldingBudget
from nbuild.ir.dims import Symbol, collect_symbols
from nbuild.ir.graph import Graph
from nbuild.ir.ops import DefineSymbol
from nbuild.ir.shapes import get_max_shape
from nbuild.ir.tensor import Tensor, View

_MAX_CUT_LENGTH = 400


class InputDependentShapeError(NbuildError):
    """A size or an axis depends on the values of `inputs`, which `constants` can fix."""

    def __init__(self, message: str, inputs: Sequence[str]) -> None:
        super().__init__(message)
        self.inputs = inputs


def import_onnx_model(
    path: Path,
    shapes: Mapping[str, ShapeBounds],
    constants: Mapping[str, np.ndarray],
    outputs: Sequence[str],
    *,
    dims: Mapping[str, AxisBounds],
    max_extent: int | None,
    inputs: Sequence[str],
    sample_shapes: Sequence[Mapping[str, Sequence[int]]],
) -> ImportedModel:
    model = parse_model(path)
    external_data_files = load_external_data(model, path)
    max_shapes: dict[str, tuple[int, ...]] = {}
    graph = convert_model(
        model,
        shapes,
        constants,
        outputs,
        dims=dims,
        max_extent=max_extent,
        inputs=inputs,
        sample_shapes=sample_shapes,
        max_shapes=max_shapes,
    )
    return ImportedModel(
        graph=graph,
        operator_counts=_count_operators(model.graph),
        external_data_files=external_data_files,
        unused_inputs=list_unused_inputs(model.graph, graph),
        metadata={entry.key: entry.value for entry in model.metadata_props},
        cut_inputs=select_tensors(model.graph, "--inputs", inputs),
        max_shapes=max_shapes,
    )


def summarize_onnx_model(path: Path) -> ModelSummary:
    model = parse_model(path)
    load_external_data(model, path)  # a missing file is an error, not a refusal of the model
    graph = model.graph
    initializers = structure.get_initializer_names(graph)
    return ModelSummary(
        operator_counts=_count_operators(graph),
        inputs=[_describe_value(value) for value in graph.input if value.name not in initializers],
        outputs=[_describe_value(value) for value in graph.output],
    )


def convert_model(
    model: onnx.ModelProto,
    shapes: Mapping[str, ShapeBounds] = {},
    constants: Mapping[str, np.ndarray] = {},
    outputs: Sequence[str] = (),
    *,
    dims: Mapping[str, AxisBounds] = {},
    max_extent: int | None = None,
    inputs: Sequence[str] = (),
    sample_shapes: Sequence[Mapping[str, Sequence[int]]] = (),
    max_shapes: dict[str, tuple[int, ...]] | None = None,
) -> Graph:
    """Convert a model in memory. The parameters are those of `frontend.base.import_model`.

    `max_shapes` receives the entries of `ImportedModel.max_shapes`.
    """
    output_names = _resolve_output_names(model.graph, outputs)
    if inputs:
        declared = [value.name for value in model.graph.input]
        convert_front = partial(
            convert_model,
            model,
            expand_keys(shapes, declared),
            expand_keys(constants, declared),
            dims=dims,
            max_extent=max_extent,
        )
        cut_names = select_tensors(model.graph, "--inputs", inputs)
        model = cut_at_inputs(
            model, cut_names, shapes, lambda name: convert_front([name]).outputs[0]
        )
    graph, opsets = model.graph, get_opsets(model)
    functions = {structure.get_function_key(function): function for function in model.functions}
    model_checks.check_graph_limits(graph, functions)
    predefined = structure.get_initializer_names(graph) | {value.name for value in graph.input}
    nodes = structure.sort_required_nodes(graph.node, output_names, predefined)
    used_names = {
        *output_names,
        *(name for node in nodes for name in structure.list_operand_names(node)),
    }
    element_count = count_stored_elements(model)
    builder = Builder(
        FoldingBudget(
            limits.BASE_FOLDING_BUDGET + limits.FOLDING_BUDGET_PER_ELEMENT * element_count
        )
    )
    translation = TranslationState(functions, [builder])
    input_views = bind_inputs(
        graph, shapes, constants, used_names if outputs or inputs else None, dims, sample_shapes
    )
    shape_values = ShapeValues(builder, max_extent)
    shape_values.reserve_names(x.name for view in input_views.values() for x in view.symbols)
    names = [*output_names, *(name for node in nodes for name in node.output if name)]
    try:
        results = GraphScope(translation, shape_values, opsets).translate_graph(
            graph, input_views, names
        )
    except UnsupportedOperatorError:
        unsupported = (
            model_checks.find_unsupported_nodes(nodes, functions) or translation.node_stack[-1:]
        )
        raise NbuildError(
            f"the model has {model_checks.describe_unsupported(unsupported, 560)}. "
            "Export it without them, or cut the graph before them with --outputs."
        ) from None
    except NotConstantError as error:
        raise _diagnose_dynamic_value(
            error, translation, input_views, nodes, output_names
        ) from None
    if max_shapes is not None:
        max_shapes |= _find_max_shapes(nodes, dict(zip(names, results, strict=True)), input_views)
    output_views = list(map(_require_tensor_output, output_names, results))
    input_tensors = [view.tensor for view in input_views.values() if not view.is_constant]
    converted = builder.build_graph(input_tensors, output_views, output_names)
    model_checks.check_weight_size(converted)
    return converted


def _find_max_shapes(
    nodes: Sequence[onnx.NodeProto], values: Mapping[str, object], inputs: Mapping[str, View]
) -> dict[str, tuple[int, ...]]:
    """Return the bounds of each result with a data-dependent extent that no operand has."""
    shapes = {name: x.shape for name, x in values.items() if isinstance(x, View)}
    input_symbols = collect_symbols(extent for x in inputs.values() for extent in x.shape)
    max_shapes = {}
    for node in nodes:
        known = input_symbols | collect_symbols(n for x in node.input for n in shapes.get(x, ()))
        for name in node.output:
            if collect_symbols(shapes.get(name, ())) - known:
                max_shapes[name] = get_max_shape(shapes[name])
    return max_shapes


def _count_operators(graph: onnx.GraphProto) -> dict[str, int]:
    return dict(
        Counter(map(structure.get_operator_name, structure.walk_nodes(graph.node))).most_common()
    )


def _describe_value(value: onnx.ValueInfoProto) -> DeclaredTensor:
    tensor_type, dtype_name = value.type.tensor_type, "other"
    if tensor_type.elem_type in onnx.helper.get_all_tensor_dtypes():
        dtype_name = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type).name
    shape = [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?"
        for dim in tensor_type.shape.dim
    ]
    return DeclaredTensor(value.name, dtype_name, shape if tensor_type.HasField("shape") else None)


def _resolve_output_names(graph: onnx.GraphProto, requested: Sequence[str]) -> list[str]:
    names = select_tensors(graph, "--outputs", requested) or [value.name for value in graph.output]
    if not names:
        raise NbuildError("the model declares no outputs. Select tensors with --outputs.")
    for name in (*names, *(value.name for value in graph.input)):
        if not isinstance(name, str) or "\0" in name:  # invalid in a C string and in an .npz key
            raise NbuildError(
                f"the name of the input or output {name!r:.80} is not UTF-8, or contains a NUL. "
                "Rename it, or export the model again."
            )
    return names


def _require_tensor_output(name: str, value: object) -> View:
    if not isinstance(value, View):
        raise NbuildError(f"output {name!r} has the unsupported sequence or optional type")
    if value.dtype not in dtypes.ALL_TYPES:
        raise NbuildError(f"output {name!r} has the unsupported type {value.dtype}")
    return value


def _diagnose_dynamic_value(
    error: NotConstantError,
    translation: TranslationState,
    inputs: Mapping[str, View],
    nodes: Sequence[onnx.NodeProto],
    output_names: Sequence[str],
) -> NbuildError:
    """Return an error that names the failed node, and the --const or --outputs that avoids it."""
    failed_node = translation.node_stack[0]
    subject = f"node {structure.get_node_name(failed_node)!r} ({failed_node.op_type})"
    runtime_inputs = [name for name, view in inputs.items() if not view.is_constant]
    cut = shlex.quote(",".join(_find_static_cut(failed_node, nodes, runtime_inputs, output_names)))
    dependencies, symbols = _find_dependencies(error.value, translation.builders)
    causes = [name for name in runtime_inputs if inputs[name].tensor in dependencies]
    if isinstance(error, UnboundedSizeError):
        alternative = f", or fix {format_names(causes)} with --const NAME=VALUE"
        return InputDependentShapeError(
            f"{subject} has a size that depends on the data, and the graph does not bound it. Give "
            f"an upper bound, such as --max-extent 1024"
            f"{alternative if 0 < len(causes) < len(runtime_inputs) else ''}",
            causes,
        )
    axes = sorted({x.name for view in inputs.values() for x in view.symbols & symbols})
    if axes and not causes:
        return NbuildError(
            f"{subject} has a setting that depends on the run-time extent of {format_names(axes)}, "
            "and nbuild needs it at build time. Give that axis one size with --dim or --shape."
        )
    remedy, cut = "Cut", cut if len(cut) <= _MAX_CUT_LENGTH else "and the names of its inputs"
    if 0 < len(causes) < len(runtime_inputs):  # fixing them must leave the model an input
        remedy = f"Fix {format_names(causes)} with --const NAME=VALUE, or cut"
    return InputDependentShapeError(
        f"{subject} has a dynamic size or setting that depends on the data, and nbuild needs it "
        f"at build time. {remedy} the graph just before it with --outputs {cut}",
        causes,
    )


def _find_dependencies(value: View, builders: Sequence[Builder]) -> tuple[set[Tensor], set[Symbol]]:
    """Return the tensors and the run-time extents that the elements of `value` depend on."""
    tensors, symbols = {value.tensor}, set(value.symbols)
    for op in (op for builder in reversed(builders) for op in reversed(builder.ops)):
        defines_symbol = isinstance(op, DefineSymbol) and op.symbol in symbols
        if defines_symbol or any(view.tensor in tensors for view in op.outputs):
            tensors.update(view.tensor for view in op.inputs)
            symbols.update(op.symbols)
    return tensors, symbols


def _find_static_cut(
    failed_node: onnx.NodeProto,
    nodes: Sequence[onnx.NodeProto],
    runtime_inputs: Collection[str],
    output_names: Sequence[str],
) -> list[str]:
    """Return outputs that exclude `failed_node`.

    They are its run-time operands, and the outputs that do not depend on it.
    """
    runtime_values, excluded, cut = set(runtime_inputs), set[str](), []
    for node in nodes:
        operands = structure.list_operand_names(node)
        runtime_operands = [name for name in operands if name in runtime_values]
        if excluded.intersection(operands):
            excluded.update(node.output)
        elif runtime_operands and node is failed_node:
            excluded.update(node.output)
            cut += runtime_operands
        elif runtime_operands and node.op_type not in ("Shape", "Size"):
            runtime_values.update(node.output)
    return list(dict.fromkeys([*cut, *(name for name in output_names if name not in excluded)]))
