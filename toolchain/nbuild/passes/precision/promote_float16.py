"""In an fp32 build, keeps the intermediate results of a float16 model in float32.

ONNX Runtime does so too. A Cast to float16 still rounds, since its expression does.
"""

from dataclasses import replace

from nbuild.ir.dtypes import F16, F32
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Fused, Map
from nbuild.ir.tensor import Tensor


def run(graph: GraphRewriter) -> None:
    def can_promote(tensor: Tensor) -> bool:
        users = graph.get_writers(tensor) + graph.get_readers(tensor)
        return not graph.is_externally_used(tensor) and all(
            isinstance(op, Map | Fused) for op in users
        )

    fp16_tensors = {view.tensor for op in graph for view in op.outputs if view.dtype == F16}
    promoted = {
        each: Tensor(each.name, each.shape, F32) for each in filter(can_promote, fp16_tensors)
    }
    for op in graph:
        if any(view.tensor in promoted for view in op.operands):
            views = [replace(x, tensor=promoted.get(x.tensor, x.tensor)) for x in op.operands]
            graph.replace(op, op.with_operands(views))
