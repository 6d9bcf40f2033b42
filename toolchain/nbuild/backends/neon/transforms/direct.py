"""The direct algorithm: one microkernel, after the copies that it needs."""

from collections.abc import Iterator

from nbuild.backends.neon.kernels.im2col import needs_im2col
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.transforms.split_k import requires_split_k
from nbuild.backends.neon.transforms.window_padding import pad_input_rows
from nbuild.ir.ops import Conv, Op, Pool


def propose_direct(op: Op, settings: NeonSettings) -> Iterator[list[Op]]:
    if isinstance(op, Conv | Pool) and needs_im2col(op):
        yield pad_input_rows(op)
    elif not requires_split_k(op):
        yield [op]
