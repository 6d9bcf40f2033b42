"""Selects the operations that form cascades (see `cascade`).

It finds each maximal chain in which an operation is the only consumer of the previous one and can
read it row by row. Dynamic programming then partitions the chain for the fewest estimated cycles:
a cascade saves the memory traffic and the arena bytes of its intermediate tensors, but keeps all
its weights live at once, and recomputes rows at the boundaries between threads.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter

from nbuild.arithmetic import ceil_div
from nbuild.backends.neon.cost_model.cache import (
    estimate_stall_cycles,
    estimate_usable_bytes,
    get_cache_bytes,
)
from nbuild.backends.neon.kernels.base import TiledKernel
from nbuild.backends.neon.kernels.elementwise import describe_elementwise_by_rows
from nbuild.backends.neon.kernels.gemm import MatrixProduct
from nbuild.backends.neon.kernels.iteration_space import is_single_dynamic_row
from nbuild.backends.neon.kernels.selection import select_kernel
from nbuild.backends.neon.schedule.cascade import Cascade, plan_rolling_buffers
from nbuild.backends.neon.schedule.tiling import tile_kernel
from nbuild.backends.neon.settings import NeonSettings
from nbuild.backends.neon.sizes import LARGEST, SizeSample, select_samples
from nbuild.backends.neon.winograd_ops import WinogradOp
from nbuild.ir.dims import divide_exactly, get_upper_bound, is_always_less
from nbuild.ir.graph import GraphRewriter
from nbuild.ir.ops import Conv, Map, Op, Pool, Softmax, merge_sources
from nbuild.ir.shapes import compute_dense_strides
from nbuild.ir.tensor import View

_ROW_CONSUMERS = Conv | Pool | WinogradOp | MatrixProduct | Softmax
_MAX_CASCADE_LENGTH = 10
_CYCLES_PER_CALL = 25
_CYCLES_PER_ARENA_BYTE = 0.2  # the value of saving a byte of a large tensor


@dataclass(frozen=True)
class _ChainLink:
    op: Op
    row_kernel: TiledKernel  # its kernel inside a cascade
    standalone_kernel: TiledKernel


_Chain = list[_ChainLink]


def build_cascades(graph: GraphRewriter, kernels: Mapping[Op, TiledKernel]) -> None:
    """`kernels` holds the operations to consider, each with its standalone kernel."""
    for chain in list(_find_chains(graph, kernels)):
        for part in _partition_chain(chain):
            ops = [link.op for link in part]
            if len(ops) == 1 or not _can_delay(graph, ops):
                continue
            operands = (view for op in ops[1:] for view in op.inputs if view != op.inputs[0])
            cascade = Cascade(
                inputs=(*ops[0].inputs, *operands),
                outputs=ops[-1].outputs,
                sources=merge_sources(*ops),
                backend=ops[0].backend,
                kernels=tuple(link.row_kernel for link in part),
                model_multiply_adds=sum(op.run_time_multiply_adds for op in ops),
            )
            for op in ops[:-1]:
                graph.replace(op)
            graph.replace(ops[-1], cascade)


def _find_chains(graph: GraphRewriter, kernels: Mapping[Op, TiledKernel]) -> Iterator[_Chain]:
    consumers: dict[Op, Op] = {}
    for op, tiled in kernels.items():
        min_bytes = estimate_usable_bytes(tiled.kernel.settings.target.core.caches[0]) / 2
        is_large = isinstance(op, _ROW_CONSUMERS) and op.inputs[0].tensor.nbytes > min_bytes
        if is_large and (producer := _find_row_producer(graph, op)) and producer in kernels:
            consumers[producer] = op
    has_producer = set(consumers.values())
    for first in (op for op in consumers if op not in has_producer):
        ops = [first]
        while ops[-1] in consumers:
            ops.append(consumers[ops[-1]])
        chain: _Chain = []
        for op in ops:
            if row_kernel := _make_row_kernel(op, consumers.get(op), kernels[op].kernel.settings):
                chain.append(_ChainLink(op, row_kernel, kernels[op]))
            else:
                yield chain
                chain = []
        yield chain


def _find_row_producer(graph: GraphRewriter, op: Op) -> Op | None:
    """Return the writer of `op`'s first input, if it can produce that input row by row."""
    x = op.inputs[0]
    if isinstance(op, Conv | Pool | WinogradOp) and is_single_dynamic_row(x.shape):
        return None
    writers = graph.get_writers(x.tensor)
    is_sole_use = graph.get_sole_consumer(x.tensor) is op and op.reads_once(x.tensor)
    if not (len(writers) == 1 and is_sole_use and _has_contiguous_rows(x)):
        return None
    (producer,) = writers
    output = producer.outputs[0]
    if _has_folded_image(op, x) or _has_folded_image(producer, output):
        return None
    if isinstance(producer, Map):
        return producer if output.covers_tensor and x.covers_tensor else None
    has_same_rows = _has_contiguous_rows(output) and output.shape[:2] == x.shape[:2]
    return producer if has_same_rows and isinstance(producer, _ROW_CONSUMERS) else None


def _has_folded_image(op: Op, view: View) -> bool:
    """Whether `view` is the image of a folded Winograd transform, whose rows are not the calls'."""
    if not (isinstance(op, WinogradOp) and op.is_folded):
        return False
    return view.tensor in (op.conv.inputs[0].tensor, op.conv.output.tensor)


def _has_contiguous_rows(view: View) -> bool:
    """Whether the first two axes of `view` partition its tensor into consecutive ranges."""
    if view.rank != 4 or view.offset or any(n and get_upper_bound(n) <= 0 for n in view.strides):
        return False
    if (row_size := divide_exactly(view.tensor.size, math.prod(view.shape[:2]))) is None:
        return False
    inner_axes = zip(view.shape[2:], view.strides[2:], strict=True)
    last_offset = sum((length - 1) * stride for length, stride in inner_axes)
    dense_strides = compute_dense_strides((*view.shape[:2], row_size))
    return is_always_less(last_offset, row_size) and view.strides[:2] == dense_strides[:2]


def _make_row_kernel(op: Op, consumer: Op | None, settings: NeonSettings) -> TiledKernel | None:
    if isinstance(op, Map):
        elementwise = consumer and describe_elementwise_by_rows(op, consumer.inputs[0], settings)
        return tile_kernel(elementwise) if elementwise else None
    kernel = select_kernel(op, settings, keeps_rows=True)
    return tile_kernel(kernel) if len(kernel.call_shape) == 2 else None


def _can_delay(graph: GraphRewriter, ops: Sequence[Op]) -> bool:
    """Whether all `ops` can run at the last one's position. A loop may overwrite their inputs."""
    end = graph.get_position(ops[-1])
    return not any(
        graph.get_position(op) < graph.get_position(writer) <= end
        for op in ops
        for view in op.inputs
        for writer in graph.get_writers(view.tensor)
    )


def _partition_chain(chain: _Chain) -> list[_Chain]:
    weights = _weigh_samples(chain) if chain else {}
    best: list[tuple[float, list[_Chain]]] = [(0, [])]  # by prefix length: cycles, and parts
    for end in range(1, len(chain) + 1):
        options = []
        for start in range(max(0, end - _MAX_CASCADE_LENGTH), end):
            (cycles, parts), last = best[start], chain[start:end]
            options.append((cycles + _estimate_chain_cycles(last, weights), [*parts, last]))
        best.append(min(options, key=itemgetter(0)))
    return best[-1][1]


def _weigh_samples(chain: _Chain) -> dict[SizeSample, float]:
    """Return weights with which a relative gain on `chain` counts the same at every size.

    The costs of parts must add up. A sum of geometric means would favor splitting.
    """
    samples = select_samples(n for link in chain for view in link.op.operands for n in view.shape)
    totals = {each: sum(_estimate_stage_cycles([link], each) for link in chain) for each in samples}
    return {sample: totals[LARGEST] / total for sample, total in totals.items()}


def _estimate_chain_cycles(chain: _Chain, weights: Mapping[SizeSample, float]) -> float:
    return sum(weight * _estimate_stage_cycles(chain, sample) for sample, weight in weights.items())


def _estimate_stage_cycles(chain: _Chain, sample: SizeSample) -> float:
    """Return the cycles of `chain` as one stage, with the traffic of its input and output."""
    kernels = [link.row_kernel for link in chain]
    last = kernels[-1].kernel
    core, threads = last.settings.target.core, last.settings.threads
    io_bytes = sum(
        sample.count_bytes(view.tensor) for view in (*chain[0].op.inputs[:1], chain[-1].op.output)
    )
    weight_bytes = sum(tiled.weight_bytes for tiled in kernels)
    total = estimate_stall_cycles(core, io_bytes, io_bytes + weight_bytes)
    total += _CYCLES_PER_ARENA_BYTE * max(0, io_bytes - get_cache_bytes(core, 0) * 4)
    if len(chain) == 1:
        return total + chain[0].standalone_kernel.get_cycles(sample)
    buffer_bytes = sum(buffer.byte_count for buffer in plan_rolling_buffers(kernels, sample))
    output_call_count = sample.evaluate(last.call_count)
    footprint = weight_bytes + buffer_bytes + io_bytes // output_call_count
    row_count = ceil_div(output_call_count, threads) * last.rows_per_call  # of the busiest thread
    for tiled in reversed(kernels):
        kernel, window = tiled.kernel, tiled.kernel.space.window
        total_call_count = sample.evaluate(kernel.call_count)
        call_count = min(ceil_div(row_count, kernel.rows_per_call), total_call_count)
        weight_stalls = estimate_stall_cycles(core, tiled.weight_bytes, footprint)
        per_call = tiled.get_cycles(sample) / total_call_count + weight_stalls + _CYCLES_PER_CALL
        total += call_count * threads * per_call
        row_count = (call_count - 1) * window.strides[1] + window.get_extent(1)
    for tiled in kernels[:-1]:
        byte_count = sample.count_bytes(tiled.kernel.space.output.tensor)
        total += 2 * estimate_stall_cycles(core, byte_count, footprint)
    return total
