"""Portable scalar C for every primitive, type and layout: the fallback and reference backend."""

from collections.abc import Mapping
from typing import ClassVar

from nbuild.backends.base import Backend, Handler
from nbuild.backends.ref import accumulate, elementwise, random, rowwise, selection
from nbuild.ir import ops


class RefBackend(Backend):
    id = "ref"
    supports_dynamic_shapes = True
    handlers: ClassVar[Mapping[type[ops.Op], Handler]] = {
        ops.Map: elementwise.lower_map,
        ops.Gather: elementwise.lower_gather,
        ops.Scatter: elementwise.lower_scatter,
        ops.Conv: accumulate.lower_conv,
        ops.MatMul: accumulate.lower_matmul,
        ops.Pool: accumulate.lower_pool,
        ops.Reduce: accumulate.lower_reduce,
        ops.Resample: accumulate.lower_resample,
        ops.Softmax: rowwise.lower_softmax,
        ops.Normalize: rowwise.lower_normalize,
        ops.Cumulate: rowwise.lower_cumulate,
        ops.Sort: rowwise.lower_sort,
        ops.Compact: selection.lower_compact,
        ops.Suppress: selection.lower_suppress,
        ops.Random: random.lower_random,
    }


BACKEND = RefBackend()
