"""Unifies quantization ranges across data movement, so that it needs no requantization."""

from collections.abc import Collection, Mapping
from itertools import product

from nbuild.quantizer.calibration import MIN_RANGE_WIDTH, ValueRange
from nbuild.quantizer.layers import LayerGraph

_MAX_WIDENING = 4  # losing more than two bits costs more than requantizing
_DEFAULT_RANGE = (0, 1)  # for a tensor that is zero on every sample


def share_ranges(graph: LayerGraph, ranges: Mapping[str, ValueRange]) -> dict[str, ValueRange]:
    """Return `ranges`, with one range for the inputs and outputs of each data movement layer."""
    groups = {name: {name} for name in ranges}

    def unite_ranges(names: Collection[str]) -> ValueRange:
        return min(ranges[name][0] for name in names), max(ranges[name][1] for name in names)

    def compute_width(names: Collection[str]) -> float:
        low, high = unite_ranges(names)
        return high - low

    for layer in graph.select_int8_layers(graph.weighted):
        if layer.kind == "data_movement":
            for output, source in product(layer.outputs, layer.inputs):
                merged = groups[source] | groups[output]
                if compute_width(merged) <= _MAX_WIDENING * compute_width(groups[source]):
                    groups.update(dict.fromkeys(merged, merged))
    return {
        name: unite_ranges(group) if compute_width(group) > MIN_RANGE_WIDTH else _DEFAULT_RANGE
        for name, group in groups.items()
    }
