"""Pads the pixel stride of a tensor whose pixels would map to a few cache sets."""

from nbuild.backends.neon.cost_model.cache import CACHE_LINE_BYTES
from nbuild.backends.neon.settings import NeonSettings
from nbuild.ir.dims import Dim
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Op
from nbuild.ir.tensor import Tensor

_CRITICAL_STRIDE_BYTES = 1024  # its multiples map to at most four offsets within a page


def pad_channel_strides(graph: GraphRewriter, settings: NeonSettings) -> None:
    for tensor in [op.output.tensor for op in graph if isinstance(op, Conv)]:
        channel_count, itemsize = tensor.shape[-1] if tensor.shape else 1, tensor.dtype.itemsize
        if isinstance(channel_count, Dim):
            continue
        is_critical = channel_count * itemsize % _CRITICAL_STRIDE_BYTES == 0
        if not is_critical or tensor.size == channel_count or graph.is_externally_used(tensor):
            continue
        users = dict.fromkeys(graph.get_writers(tensor) + graph.get_readers(tensor))
        if all(op.backend == settings.backend_id and _accesses_pixels(op, tensor) for op in users):
            shape = (*tensor.shape[:-1], channel_count + CACHE_LINE_BYTES // itemsize)
            storage = Tensor(tensor.name, shape, tensor.dtype).view().slice(-1, 0, channel_count)
            for op in users:
                views = [
                    (view.tensor is tensor and view.rebase(storage)) or view for view in op.operands
                ]
                graph.replace(op, op.with_operands(views))


def _accesses_pixels(op: Op, tensor: Tensor) -> bool:
    """Whether `op` is a convolution whose channels are the last axis of `tensor`."""
    return isinstance(op, Conv) and all(
        view.is_dense and view.covers_tensor and view.shape[-1] == tensor.shape[-1]
        for view in op.operands
        if view.tensor is tensor
    )
