"""If. One whose condition is known at build time is inlined."""

from collections.abc import Sequence

from nbuild.frontend.onnx.node import NotConstantError, read_scalar
from nbuild.frontend.onnx.registry import register
from nbuild.frontend.onnx.scope import InvalidNodeError, ScopedNode
from nbuild.frontend.onnx.values import OnnxValue, flatten_values, list_types, unflatten_values
from nbuild.ir.control_flow import build_branch
from nbuild.ir.dtypes import INTEGERS
from nbuild.ir.tensor import View


@register("If", restriction="both branches must give the same ranks, unless `cond` is constant")
def translate_if(node: ScopedNode, condition: View) -> Sequence[OnnxValue]:
    branches = node["then_branch"], node["else_branch"]
    if condition.is_constant:
        return node.scope.translate_subgraph(branches[not read_scalar("cond", condition)], [])
    scopes, results, errors = [node.scope.create_nested() for _ in branches], [], []
    for scope, branch in zip(scopes, branches, strict=True):
        try:
            with scope.translation.unwind_on_error():
                results.append(scope.translate_subgraph(branch, []))
        except InvalidNodeError as error:
            errors.append(error)
    if len(errors) == len(branches):
        raise errors[0]
    # One branch may be for other input shapes, such as another sample rate's. Then only a constant
    # condition can exclude it.
    if errors or list_types(results[0]) != list_types(results[1]):
        raise NotConstantError(condition)
    then_graph, else_graph = (
        scope.builder.build_graph((), flatten_values(outputs))
        for scope, outputs in zip(scopes, results, strict=True)
    )
    name, dataflow = node.shape_values.make_unique_name(), node.shape_values.dataflow
    tensors = build_branch(node.builder, condition, then_graph, else_graph, name)
    for tensor, *values in zip(tensors, then_graph.outputs, else_graph.outputs, strict=True):
        if tensor.dtype in INTEGERS and tensor.rank <= 1:  # it may be a size
            ends = [int(end) for value in values for end in dataflow.find_range(value)]
            dataflow.assume_range(tensor, min(ends), max(ends))
    return unflatten_values(results[0], iter(tensors))
