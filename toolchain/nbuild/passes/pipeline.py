"""The order of the passes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from nbuild.ir.graph import Graph, GraphRewriter
from nbuild.ir.instrumentation import record_checkpoint
from nbuild.ir.ops import Control
from nbuild.passes.canonicalize import (
    dead_channels,
    dead_code,
    defer_bias,
    fold_affine,
    fold_into_weights,
    reciprocals,
    recognize_norms,
    recognize_softmax,
    simplify,
)
from nbuild.passes.fusion import distribute_over_concat, fuse_epilogues, fuse_maps
from nbuild.passes.layout import channels_last
from nbuild.passes.precision import annotate_fast_math, half_precision, promote_float16
from nbuild.passes.quantization import (
    convert_to_signed,
    hoist_quantize,
    integer_conv,
    integer_matmul,
    integer_reduction,
    sink_dequantize,
)
from nbuild.passes.unify_extents import unify_extents

Pass = Callable[[GraphRewriter], None]


class PassSettings(Protocol):
    """The part of a build's settings that the passes read."""

    @property
    def precision(self) -> str: ...

    @property
    def ranges(self) -> Mapping[str, float]: ...


def optimize(graph: Graph, settings: PassSettings) -> Graph:
    record_checkpoint("import", GraphRewriter(graph))
    rewriter = GraphRewriter(unify_extents(graph))
    return _run_passes(rewriter, _list_passes(settings.precision, settings.ranges))


def _list_passes(precision: str, ranges: Mapping[str, float]) -> list[Pass]:
    fuse_up_to_quantize = partial(fuse_maps.run, crosses_quantize=False)
    return [
        dead_code.run,
        *([promote_float16.run] if precision == "fp32" else []),
        recognize_norms.run,
        recognize_softmax.run,
        reciprocals.run,
        fold_affine.run,
        convert_to_signed.run,
        sink_dequantize.run,
        integer_conv.run,
        integer_matmul.run,
        integer_reduction.run,
        dead_code.run,
        fuse_up_to_quantize,
        distribute_over_concat.run,
        fuse_up_to_quantize,
        simplify.run,
        fuse_epilogues.run,
        hoist_quantize.run,
        fuse_maps.run,
        simplify.run,
        fuse_epilogues.run,
        simplify.run,
        dead_code.run,
        dead_channels.run,
        channels_last.run,
        defer_bias.run,
        *([partial(half_precision.run, ranges=ranges)] if precision == "fp16" else []),
        fold_into_weights.run,
        annotate_fast_math.run,
    ]


def _run_passes(graph: GraphRewriter, passes: Sequence[Pass]) -> Graph:
    for op in graph:
        if isinstance(op, Control):
            nested = (
                _run_passes(GraphRewriter(each, is_nested=True), passes) for each in op.graphs
            )
            graph.replace(op, replace(op, graphs=tuple(nested)))
    for run_pass in passes:
        run_pass(graph)
        module = (run_pass.func if isinstance(run_pass, partial) else run_pass).__module__
        record_checkpoint(module.removeprefix("nbuild.passes."), graph)
    return graph.to_graph()
