"""A large pooling window as a vertical pass and a horizontal pass."""

from collections.abc import Iterator
from dataclasses import replace

from nbuild.backends.neon.kernels.im2col import needs_im2col
from nbuild.backends.neon.kernels.iteration_space import concatenate_windows, select_window_axes
from nbuild.backends.neon.settings import NeonSettings
from nbuild.ir.dtypes import F16, get_compute_type
from nbuild.ir.expr import arg
from nbuild.ir.ops import Op, Pool, Window
from nbuild.ir.tensor import Tensor


def propose_separable_pool(op: Op, settings: NeonSettings) -> Iterator[list[Op]]:
    if not (isinstance(op, Pool) and _is_separable(op)):
        return
    x, pointwise = op.inputs[0], Window.make_pointwise(1)
    columns = Tensor(x.tensor.name, (*op.output.shape[:2], *x.shape[2:]), x.dtype).view()
    vertical = concatenate_windows(select_window_axes(op.window, [0]), pointwise)
    horizontal = concatenate_windows(pointwise, select_window_axes(op.window, [1]))
    identity = arg(0, op.accumulator)
    yield [
        replace(op, inputs=(x,), outputs=(columns,), epilogue=identity, window=vertical),
        replace(op, inputs=(columns, *op.epilogue_operands), window=horizontal),
    ]


def _is_separable(op: Pool) -> bool:
    x = op.inputs[0]
    # The first pass stores its result in the input's type.
    is_lossless = (
        get_compute_type(x.dtype) == op.accumulator
        and not op.input_zero_point
        and (op.combine == "max" or x.dtype != F16)
    )
    return is_lossless and x.rank == 4 and min(op.window.size) > 3 and not needs_im2col(op)
