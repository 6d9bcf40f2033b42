import numpy as np
import pytest
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dims import make_dim
from nbuild.ir.dtypes import F32
from nbuild.ir.tensor import Tensor, constant
from nbuild.ir.verifier import verify_graph
from support.interpreter import interpret


@pytest.mark.parametrize("length", [0, 1, 7])
def test_map_reads_extents_as_numbers(length):
    builder, count = Builder(), make_dim("count", 0, 9)
    x = Tensor("x", (count,), F32)
    scaled = builder.map(lambda v: v * count - (count // 2 + 1), x.view())
    shifted = builder.map(lambda v: v + count, constant([1, 2], F32))
    graph = builder.build_graph([x], [scaled, shifted])
    verify_graph(graph)
    values = np.arange(length, dtype=F32)
    results = interpret(graph, {"x": values})
    np.testing.assert_array_equal(results[0], values * length - (length // 2 + 1))
    np.testing.assert_array_equal(results[1], [1 + length, 2 + length])
    assert sum(isinstance(op, ops.EvaluateExtents) for op in graph.ops) == 2
