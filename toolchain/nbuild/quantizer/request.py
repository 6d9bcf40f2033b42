"""Parses the options of `quantize`, and loads the model and samples that they name."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from nbuild.bundle.build_options import BuildOptions
from nbuild.bundle.interface import ModelInterface
from nbuild.data.arrays import NamedArrays
from nbuild.data.images import find_image_axes
from nbuild.data.input_files import (
    is_image_file,
    list_sample_files,
)
from nbuild.data.output_files import check_output_path
from nbuild.data.schema import InputSchema, TensorSpec
from nbuild.driver.model_import import import_with_options, infer_sample_shapes
from nbuild.driver.request import SampleSource, load_samples, parse_constants, parse_options
from nbuild.driver.tensor_specs import make_input_specs
from nbuild.errors import NbuildError
from nbuild.frontend.onnx.reader import read_model
from nbuild.quantizer.samples import check_samples, remove_duplicates
from nbuild.tables import format_suggestion
from nbuild.verification.onnx_reference.editing import detach_tensors
from nbuild.verification.runtimes import describe_reference_model
from nbuild.verification.tolerance import parse_fraction

QUANTIZE_OPTION_KEYS = (
    *("shape", "dim", "max_extent", "const", "inputs", "outputs"),
    *("mean", "scale", "channels"),
)
PRODUCER = "nbuild"


@dataclass(frozen=True)
class QuantizeInputs:
    model: onnx.ModelProto
    samples: list[NamedArrays]  # distinct
    options: BuildOptions  # with exact names, and the preprocessing to store
    constants: NamedArrays
    has_data_dependent_shapes: bool


@dataclass(frozen=True)
class QuantizeRequest:
    model: Path
    output_path: Path
    calibration: SampleSource
    options: BuildOptions
    constants: NamedArrays
    max_error: float | None
    keep_float: Sequence[str]  # globs over layer names and operators

    def load_inputs(self) -> QuantizeInputs:
        source = self.calibration
        files = list_sample_files(source) if isinstance(source, Path) else []
        check_output_path([self.model, *files], self.output_path)
        # Unless an option gives its extent, an array's leading axis indexes the samples.
        sample_shapes = [
            {name: (1, *shape[1:])[: len(shape)] for name, shape in shapes.items()}
            for shapes in infer_sample_shapes(self.model, self.options, self.constants, source)
        ]
        imported, options, constants = import_with_options(
            self.model, self.options, self.constants, sample_shapes
        )
        input_specs = make_input_specs(imported.graph)
        options = _resolve_preprocessing(options, input_specs, any(map(is_image_file, files)))
        schema = InputSchema(input_specs, constants, imported.unused_inputs)
        samples = load_samples(source, schema, options.model_normalization)
        check_samples(samples)
        model = read_model(self.model)
        interface = ModelInterface(options, input_specs, constants)
        detach_tensors(model, describe_reference_model(self.model, options, interface).inputs)
        return QuantizeInputs(
            model=model,
            samples=remove_duplicates(samples),
            options=options,
            constants=constants,
            has_data_dependent_shapes=bool(imported.max_shapes),
        )


def make_quantize_request(
    model: Path,
    calibration: SampleSource,
    output_path: Path | None,
    max_error: str | float | None,
    keep_float: Sequence[str],
    table: Mapping[str, Any],
) -> QuantizeRequest:
    """`table` holds options by their keys in nbuild.toml."""
    if unknown := [key for key in table if key not in QUANTIZE_OPTION_KEYS]:
        raise NbuildError(
            f"quantize has no option {unknown[0]!r}. "
            f"{format_suggestion(unknown[0], QUANTIZE_OPTION_KEYS)}"
        )
    return QuantizeRequest(
        model=model,
        output_path=output_path or _choose_output_path(model),
        calibration=calibration,
        options=parse_options({k: v for k, v in table.items() if k != "const"}, "the options"),
        constants=parse_constants(table.get("const", {})),
        max_error=None if max_error is None else _parse_max_error(max_error),
        keep_float=[keep_float] if isinstance(keep_float, str) else keep_float,
    )


def _choose_output_path(model: Path) -> Path:
    """Refuse to replace a file from another producer: models often ship with such a variant."""
    path = model.parent / f"{model.stem}_int8.onnx"
    if not path.exists():
        return path
    with suppress(NbuildError):
        if read_model(path).producer_name == PRODUCER:
            return path
    raise NbuildError(f"{path} exists, and nbuild did not write it. Name the result with -o.")


def _parse_max_error(value: str | float) -> float:
    text = str(value).strip()
    if not 0 < (fraction := parse_fraction(text)) < 1:
        raise NbuildError(
            "--max-error must be a fraction between 0 and 100%, such as 2% or 0.02, "
            f"not {text!r:.40}."
        )
    return fraction


def _resolve_preprocessing(
    options: BuildOptions, input_specs: Sequence[TensorSpec], has_images: bool
) -> BuildOptions:
    """Return `options` with the --mean, --scale and --channels to store in the written model."""
    if has_images:
        options = replace(options, channels=options.model_normalization.order)
    if not any(spec.is_real_valued and find_image_axes(spec.shape) for spec in input_specs):
        return replace(options, mean=None, scale=None)
    if has_images and (options.mean is None or options.scale is None):
        raise NbuildError(
            "calibrating on pictures requires both --mean and --scale: the model takes "
            "(pixel - mean) * scale, and other values than it was trained with ruin the result. "
            "For inputs from 0 to 1, give --mean 0 --scale 1/255; from -1 to 1, --mean 127.5 "
            "--scale 1/127.5; from 0 to 255, --mean 0 --scale 1."
        )
    return options
