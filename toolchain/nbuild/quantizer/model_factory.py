"""Calibrates a float model once, and then quantizes any subset of its layers."""

from collections.abc import Collection, Sequence

import onnx

from nbuild.arithmetic import ceil_div
from nbuild.data.arrays import NamedArrays
from nbuild.errors import NbuildError
from nbuild.quantizer.accuracy import AccuracyEvaluator
from nbuild.quantizer.calibration import clip_ranges, collect_statistics
from nbuild.quantizer.layers import LayerGraph, QuantizableLayer
from nbuild.quantizer.qdq import make_qdq_model
from nbuild.quantizer.ranges import share_ranges
from nbuild.quantizer.weights import equalize_channels

_RANKING_SAMPLE_COUNT = 8


class QdqModelFactory:
    """It equalizes `model` in place, and reads only the calibration `samples`."""

    def __init__(
        self, model: onnx.ModelProto, samples: Sequence[NamedArrays], pinned: Sequence[str]
    ) -> None:
        self._model = model
        ranking_samples = samples[:: ceil_div(len(samples), _RANKING_SAMPLE_COUNT)]
        self._evaluator = AccuracyEvaluator(model, ranking_samples, pinned)
        equalize_channels(LayerGraph(model.graph, collect_statistics(model, samples)))
        self.graph = graph = LayerGraph(model.graph, collect_statistics(model, samples))
        if not graph.weighted:
            raise NbuildError(
                "the model has no float32 Conv, ConvTranspose, Gemm or MatMul outside of If and "
                "Loop whose values are finite on every sample, so there is nothing to quantize. "
                "Leave out samples with infinities. If an input selects a branch, use --const."
            )
        min_max_ranges = {name: entry.range for name, entry in graph.statistics.items()}
        clipped_ranges = clip_ranges(model, samples, min_max_ranges)
        self._ranges = min(
            (share_ranges(graph, ranges) for ranges in (min_max_ranges, clipped_ranges)),
            key=lambda ranges: self._evaluator.measure_max_error(
                make_qdq_model(model, graph, graph.weighted, ranges)
            ),
        )

    def make_model(self, weighted: Collection[QuantizableLayer]) -> onnx.ModelProto:
        return make_qdq_model(self._model, self.graph, weighted, self._ranges)

    def measure_sensitivity(self, layer: QuantizableLayer) -> float:
        """Return the largest output error when only `layer` is quantized."""
        return self._evaluator.measure_max_error(self.make_model([layer]))
