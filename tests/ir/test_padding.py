from dataclasses import replace

import numpy as np
import pytest
from nbuild.ir import ops
from nbuild.ir.bound_expr import BoundExpr
from nbuild.ir.dtypes import I8
from nbuild.ir.expr import arg, const
from nbuild.ir.padding import materialize_padding
from support.batch import Batch
from support.interpreter import interpret
from support.neon import add_conv, make_random_window


@pytest.mark.parametrize("seed", range(40))
def test_zero_point_padding_preserves_the_sums(seed):
    batch = Batch(seed)
    x = batch.any_input((2, batch.between(1, 6), batch.between(1, 6), 3), I8)
    size, strides, dilations = ((batch.between(1, 3), batch.between(1, 3)) for _ in range(3))
    window, space = make_random_window(batch, x, size, strides, dilations)
    y = add_conv(batch, x, 2, window, space)
    conv, axes = batch.ops[-1], batch.pick(None, [0], [1])
    fill = BoundExpr(arg(0, I8), (batch.given(np.int8(conv.input_zero_point)),))
    steps, image, window = materialize_padding(
        x, window, space, fill, axes, batch.pick(None, (0, 3, 1, 2))
    )
    batch.expect("y", y)
    moved = replace(conv, inputs=(image, *conv.inputs[1:]), window=window)
    for axis in axes or (0, 1):
        assert window.get_padding(axis, image.shape[axis + 1], space[axis]) == (0, 0)
    assert not steps or sum(step.output.size for step in steps) == image.size
    graphs = batch.whole(), replace(batch.whole(), ops=(*steps, moved))
    np.testing.assert_array_equal(*(interpret(graph, batch.feed) for graph in graphs))


def test_window_without_padding_adds_no_operation():
    x, window = Batch().input((1, 4, 4, 2), I8), ops.Window((3, 3), (1, 1), (1, 1), (0, -1))
    assert materialize_padding(x, window, (2, 1), BoundExpr(const(0, I8), ())) == ([], x, window)
