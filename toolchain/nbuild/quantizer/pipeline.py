"""The quantizer's pipeline: calibration, sensitivity analysis, mixed precision and error limits."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from nbuild.data.output_files import write_atomically
from nbuild.errors import NbuildError
from nbuild.frontend.onnx.structure import walk_nodes
from nbuild.quantizer.accuracy import AccuracyEvaluator, OutputAccuracy
from nbuild.quantizer.layers import LayerGraph, QuantizableLayer
from nbuild.quantizer.model_factory import QdqModelFactory
from nbuild.quantizer.model_metadata import store_preprocessing
from nbuild.quantizer.prepare import prepare_model
from nbuild.quantizer.request import PRODUCER, QuantizeRequest
from nbuild.quantizer.runner import expose_decision_inputs
from nbuild.quantizer.samples import DEGENERATE_DATA_REMEDY, split_samples
from nbuild.quantizer.search import find_minimal_subset
from nbuild.quantizer.variation import VariationBaseline
from nbuild.version import VERSION

_DEFAULT_MAX_ERROR = 0.2
_VARIATION_FACTOR = 2  # the limit on `variation_error`, as a multiple of the limit on `error`


@dataclass(frozen=True)
class LayerSensitivity:
    name: str
    operator: str
    error: float  # the largest output error when only this layer is quantized
    precision: str  # in the file that was written


@dataclass(frozen=True)
class QuantizationResult:
    path: Path
    calibration_samples: int
    held_out_samples: int  # with none, errors are measured on the one calibration sample
    outputs: tuple[OutputAccuracy, ...]
    layers: tuple[LayerSensitivity, ...]  # those with weights, the most sensitive first

    @property
    def error(self) -> float:
        return max(output.error for output in self.outputs)


def quantize_model(
    request: QuantizeRequest, announce: Callable[[str], None] = lambda step: None
) -> QuantizationResult:
    """Write the int8 model to `request.output_path`, unless its error exceeds the limits."""
    announce("Reading the model and the samples")
    inputs = request.load_inputs()
    model, options = inputs.model, inputs.options
    operators = {node.op_type for node in walk_nodes(model.graph.node)}
    if any("Quantize" in operator or "QLinear" in operator for operator in operators):
        raise NbuildError(f"{request.model} is quantized already. Start from the float model.")
    calibration_samples, held_out_samples = split_samples(inputs.samples)
    # With explicit outputs, the inputs that a cut has left unused are removed.
    output_names = [value.name for value in model.graph.output if options.inputs]
    with _wrap_onnx_runtime():
        announce("Calibrating")
        model = prepare_model(model, inputs.constants, options.outputs or output_names)
        output_count = len(model.graph.output)
        pinned = expose_decision_inputs(model) if inputs.has_data_dependent_shapes else []
        evaluator = AccuracyEvaluator(model, held_out_samples or calibration_samples, pinned)
        factory = QdqModelFactory(model, calibration_samples, pinned)
        weighted = factory.graph.weighted
        float_layers = _match_layers(weighted, request.keep_float)
        _check_input_ranges(factory.graph, float_layers)
        baseline = None
        if held_out_samples:
            baseline = VariationBaseline(model, calibration_samples, held_out_samples, pinned)

        announce(f"Measuring the sensitivity of {len(weighted)} layers")
        sensitivities = {layer: factory.measure_sensitivity(layer) for layer in weighted}
        ranked = sorted(weighted, key=sensitivities.__getitem__, reverse=True)
        if (budget := request.max_error) is not None:
            announce("Searching for the fewest layers to leave in float")
            candidates = [layer for layer in ranked if layer not in float_layers]

            def meets_budget(excluded: frozenset[QuantizableLayer]) -> bool:
                candidate_model = factory.make_model(set(candidates) - excluded)
                return evaluator.measure_max_error(candidate_model) <= budget

            float_layers |= find_minimal_subset(candidates, meets_budget)
        if not (int8_layers := [layer for layer in ranked if layer not in float_layers]):
            raise NbuildError(
                "no layer is left for int8: the least sensitive one alone has an error of about "
                f"{min(sensitivities.values()):.2%}. Raise --max-error, narrow --keep-float, or "
                "use the float model."
            )
        quantized = factory.make_model(set(int8_layers))
        variation_errors = baseline.measure_errors(quantized) if baseline else {}
        outputs = tuple(
            replace(output, variation_error=variation_errors.get(output.output))
            for output in evaluator.measure_outputs(quantized)
        )
    _check_errors(outputs, request.max_error, int8_layers[0])
    del quantized.graph.output[output_count:]
    store_preprocessing(options, quantized)
    quantized.producer_name, quantized.producer_version = PRODUCER, VERSION
    with write_atomically(request.output_path) as temporary_path:
        temporary_path.write_bytes(quantized.SerializeToString())
    layers = tuple(
        LayerSensitivity(
            name=layer.name,
            operator=layer.first_node.op_type,
            error=sensitivities[layer],
            precision="fp32" if layer in float_layers else "int8",
        )
        for layer in ranked
    )
    sample_counts = len(calibration_samples), len(held_out_samples)
    return QuantizationResult(request.output_path, *sample_counts, outputs, layers)


def _check_input_ranges(graph: LayerGraph, float_layers: Collection[QuantizableLayer]) -> None:
    """Raise NbuildError for an int8 layer whose input is always zero, such as unused state."""
    for layer in (layer for layer in graph.weighted if layer not in float_layers):
        if names := [name for name in layer.inputs if not any(graph.statistics[name].range)]:
            raise NbuildError(
                f"the calibration data is degenerate: the input {names[0]!r:.120} of layer "
                f"{layer.name!r:.120} is zero on every sample, so its range is unknown. "
                f"{DEGENERATE_DATA_REMEDY} Or leave that layer in float with --keep-float."
            )


def _check_errors(
    outputs: Sequence[OutputAccuracy], budget: float | None, worst_layer: QuantizableLayer
) -> None:
    """Raise NbuildError if an output's error is above the default limits and the `budget`."""
    limit = max(budget or 0, _DEFAULT_MAX_ERROR)
    if (worst := max(outputs, key=lambda output: output.error)).error > limit:
        raise NbuildError(
            f"in int8, output {worst.output!r:.120} has an error of {worst.error:.1%}, above the "
            f"limit of {limit:.0%}, so nothing was written. Layer {worst_layer.name!r:.120} causes "
            "the most. Give a budget: --max-error 5% leaves such layers in float, and a budget "
            "above the error accepts it."
        )
    worst = max(outputs, key=lambda output: output.variation_error or 0)
    if (ratio := worst.variation_error or 0) > _VARIATION_FACTOR * limit:
        raise NbuildError(
            f"in int8, the error of output {worst.output!r:.120} is {ratio:.0%} of its variation "
            f"over the samples ({worst.error:.2%} of its norm), above the limit of "
            f"{_VARIATION_FACTOR * limit:.0%}, so nothing was written. Either the samples are too "
            "alike, or wrongly scaled: check them, --mean and --scale. Or the output needs more "
            f"precision: give a --max-error well below {worst.error:.2%}."
        )


def _match_layers(
    layers: Sequence[QuantizableLayer], globs: Sequence[str]
) -> set[QuantizableLayer]:
    """Return the layers whose name or operator matches one of `globs`."""
    matched = set()
    for glob in globs:
        matches = {
            layer
            for layer in layers
            if glob == layer.name
            or fnmatchcase(layer.name, glob)
            or fnmatchcase(layer.first_node.op_type, glob)
        }
        if not matches:
            raise NbuildError(
                f"--keep-float {glob!r} matches no layer with weights, "
                f"such as {layers[0].name!r}. --json lists them all."
            )
        matched |= matches
    return matched


@contextmanager
def _wrap_onnx_runtime() -> Iterator[None]:
    """Silence its quantizer's root logging, and convert its errors, which share no base class."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    except Exception as error:
        if not type(error).__module__.startswith("onnx"):
            raise
        cause = " ".join(str(error).split())
        raise NbuildError(f"ONNX Runtime cannot quantize this model: {cause:.400}") from error
    finally:
        logging.disable(previous_level)
