"""Splits the queries of MatMul, Softmax, MatMul into blocks, so that the three can form a cascade.

A block is a row of that cascade, so only one block's scores exist at a time. A run-time number of
queries gets two such chains: one for the full blocks, and one for the queries that remain.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from itertools import pairwise

from nbuild.backends.neon.kernels.gemm import MatrixProduct
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.sizes import TYPICAL
from nbuild.ir.dims import Dim, Extent, get_upper_bound, minimum
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Op, Softmax
from nbuild.ir.tensor import Tensor, View, coalesce_axes

_BLOCK_SIZES = range(64, 7, -1)  # in queries
_DYNAMIC_BLOCK_SIZES = (60, 40, 20)  # multiples of the pixel counts of the best GEMM tiles
_MAX_BLOCK_BYTES = 48 << 10


def block_attention(graph: GraphRewriter, settings: NeonSettings) -> None:
    for softmax in graph:
        ops = _match_attention(graph, softmax)
        if ops and all(op.backend == settings.backend_id for op in ops):
            for old, *new in zip(ops, *_block_queries(graph, ops), strict=True):
                graph.replace(old, *new)


def _match_attention(graph: GraphRewriter, softmax: Op) -> list[Op] | None:
    if not isinstance(softmax, Softmax) or softmax.output.rank < 2:
        return None
    producer = graph.get_sole_producer(softmax.inputs[0].tensor)
    consumer = graph.get_sole_consumer(softmax.output.tensor)
    if not (isinstance(producer, MatrixProduct) and isinstance(consumer, MatrixProduct)):
        return None
    ops: list[Op] = [producer, softmax, consumer]
    is_chain = (producer.output, softmax.output) == (softmax.inputs[0], consumer.inputs[0])
    return ops if is_chain else None


def _block_queries(graph: GraphRewriter, ops: list[Op]) -> list[list[Op]]:
    """Return chains with operands `[heads, blocks, queries, columns]`, if the heads coalesce."""
    scores = ops[0].output
    views = coalesce_axes((view for op in ops for view in op.operands), scores.rank - 2)
    if views[0].rank > 3:
        return [ops]
    query_count, block_size = scores.shape[-2], _select_block_size(scores)
    block_count, remainder = query_count // block_size, query_count % block_size
    if remainder == 0:
        return [_slice_queries(ops, views, 0, block_count, block_size)]
    chains = (
        _slice_queries(ops, views, 0, block_count, block_size),
        _slice_queries(ops, views, block_count * block_size, 1, minimum(remainder, block_size - 1)),
    )
    private_tensors = {
        tensor
        for writer, reader in pairwise(ops)
        if graph.get_sole_consumer(tensor := writer.output.tensor) and reader.reads_once(tensor)
    }
    return [_allocate_scores(chain, private_tensors) for chain in chains]


def _select_block_size(scores: View) -> Extent:
    query_count, key_count = scores.shape[-2:]
    if not isinstance(query_count, Dim):
        sizes: Sequence[int] = [size for size in _BLOCK_SIZES if query_count % size == 0]
    else:
        sizes = _DYNAMIC_BLOCK_SIZES if get_upper_bound(query_count) > _BLOCK_SIZES[0] else ()
    if not sizes:
        return query_count
    row_bytes = TYPICAL.evaluate(key_count) * scores.dtype.itemsize
    return next((size for size in sizes if size * row_bytes <= _MAX_BLOCK_BYTES), sizes[-1])


def _slice_queries(
    ops: list[Op], views: list[View], start: Extent, block_count: Extent, block_size: Extent
) -> list[Op]:
    """`views` holds the operands of `ops` in order, with at most one batch axis."""

    def add_block_axis(view: View, is_shared: bool) -> View:
        view = view if view.rank == 3 else view.unsqueeze(0)
        (heads, rows, columns), (head_stride, row_stride, column_stride) = view.shape, view.strides
        query_stride = 0 if is_shared else row_stride
        return replace(
            view,
            shape=(heads, block_count, rows if is_shared else block_size, columns),
            strides=(head_stride, query_stride * block_size, row_stride, column_stride),
            offset=view.offset + start * query_stride,
        )

    remaining = iter(views)
    return [
        op.with_operands(
            [
                add_block_axis(
                    next(remaining), is_shared=isinstance(op, MatrixProduct) and index == 1
                )
                for index in range(len(op.operands))
            ]
        )
        for op in ops
    ]


def _allocate_scores(chain: list[Op], private_tensors: Container[Tensor]) -> list[Op]:
    """Give `chain` a dense tensor of its own for each view of `private_tensors`."""
    scores = (op.output for op in chain if op.output.tensor in private_tensors)
    new = {view: Tensor(view.tensor.name, view.shape, view.dtype).view() for view in scores}
    return [op.with_operands([new.get(view, view) for view in op.operands]) for op in chain]
