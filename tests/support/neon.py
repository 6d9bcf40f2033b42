"""Builds small layers, and forces the algorithms that the cost model selects for large ones."""

import math
import os
from contextlib import ExitStack
from unittest import mock

import numpy as np
from layers.helpers import add_integer_op
from nbuild.backends.neon.kernels.winograd import WinogradInputKernel
from nbuild.backends.neon.schedule import cascade_builder
from nbuild.backends.neon.transforms import algorithms
from nbuild.ir import ops
from nbuild.ir.dtypes import F32, I8, I32
from nbuild.ir.expr import cast, const, quantize
from nbuild.ir.tensor import constant
from nbuild.lowering.program import RunStep

from support import harness
from support.batch import Batch

TARGETS = ("aarch64", "rpi5")
_TINY_CACHES = "[core]\ncaches = [{ kib = 1, miss_cycles = 1 }, { kib = 4, miss_cycles = 9 }]"


def make_batch(target):
    """The shapes are seeded by `target` and by LAYER_SEED."""
    return Batch([int(os.environ.get("LAYER_SEED", 0)), *target.encode()])


def write_tiny_cache_target(target, directory):
    path = directory / "tiny.toml"
    path.write_text(f'extends = "{target}"\n{_TINY_CACHES}')
    return path


def _patch_candidate_cost(estimate_cycles):
    return mock.patch.object(algorithms, "_estimate_cost", estimate_cycles)


def _is_winograd(kernels):
    return isinstance(kernels[0].kernel, WinogradInputKernel)


def force_direct():
    return _patch_candidate_cost(len)


def force_most_kernels():
    """Select split-K for convolutions, and separable pooling."""
    return _patch_candidate_cost(
        lambda kernels: math.inf if _is_winograd(kernels) else -len(kernels)
    )


def force_winograd(batch):
    """Select one of the applicable transforms at random."""
    return _patch_candidate_cost(
        lambda kernels: batch.rng.random() if _is_winograd(kernels) else math.inf
    )


def force_cascades():
    return mock.patch.object(cascade_builder, "_estimate_chain_cycles", lambda *_: 1)


def use_threads(count):
    return mock.patch.object(harness, "THREADS", count)


def build_and_check(batch, target, directory, *patches, **options):
    """Compare each layer with the IR interpreter, and return the names of the stages."""
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        program = harness.lower_graph(batch.whole(), target, ["neon"], **options)
        batch.check(harness.Library(program, directory).run(batch.feed))
    stages = (step.stage for step in program.plans[0].steps if isinstance(step, RunStep))
    return [stage.code.name for stage in stages if not stage.is_outlier_fallback]


def make_random_window(batch, x, size, strides=(1, 1), dilations=(1, 1)):
    """Return a window and its output extents. Pads may be negative, or exceed the window."""
    pads, extents = [], []
    for length, taps, stride, dilation in zip(x.shape[1:-1], size, strides, dilations, strict=True):
        span = (taps - 1) * dilation + 1
        leading, trailing = (batch.pick(0, span // 2, batch.between(-1, span)) for _ in range(2))
        pads.append(leading)
        extents.append(max(1, (length + leading + trailing - span) // stride + 1))
    return ops.Window(size, strides, dilations, tuple(pads)), tuple(extents)


def add_conv(batch, x, filter_count, window, extents, groups=1):
    """Float outputs have a magnitude leading one. An int8 input gives int32 accumulators."""
    shape = (filter_count, *window.size, x.shape[-1] // groups)
    if x.dtype != I8:
        weights = constant(batch.random(shape) / math.sqrt(math.prod(shape[1:])), x.dtype)
        bias = batch.pick(None, batch.weights((filter_count,), x.dtype))
        return batch.conv(x, weights, bias, window, extents, groups)
    bias = constant(batch.rng.integers(-9999, 9999, filter_count), I32)
    options = {"window": window, "groups": groups, "input_zero_point": int(batch.random((), I8))}
    inputs = (x, batch.weights(shape, I8), bias)
    return add_integer_op(batch, ops.Conv, inputs, (x.shape[0], *extents, filter_count), **options)


def requantize(batch, accumulators, term_count):
    """Each channel's scale is a power of two, so the result is exact."""
    shifts = batch.rng.integers(0, 2, accumulators.shape[-1]) + round(
        math.log2(100 * math.sqrt(term_count))
    )
    zero_point = const(batch.random((), I8), I8)
    return batch.map(
        lambda accumulator, scale: quantize(
            cast(accumulator, F32) * scale, const(1, F32), zero_point
        ),
        accumulators,
        constant(np.exp2(-shifts), F32),
    )
