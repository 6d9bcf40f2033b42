"""Reads the arguments of --input for `run`, `verify` and `profile`.

`color_values` are the values of `params.color_options`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from nbuild.bundle.bundle import Bundle
from nbuild.cli.params import drop_unset
from nbuild.data.arrays import NamedArrays
from nbuild.data.images import PixelNormalization
from nbuild.data.input_files import is_image_file, list_input_files, read_inputs, read_samples
from nbuild.data.output_files import check_output_path
from nbuild.driver.request import override_options
from nbuild.errors import NbuildError


def check_command_output(bundle: Bundle, arguments: Sequence[str], output: Path | None) -> None:
    """Raise if `output` is an input file or a generated file of the bundle."""
    check_output_path([*bundle.files, *list_input_files(arguments)], output)


def read_input_arrays(
    bundle: Bundle, arguments: Sequence[str], color_values: Mapping[str, Any]
) -> NamedArrays:
    normalization = _resolve_normalization(bundle, color_values)
    arrays = read_inputs(arguments, bundle.inputs, normalization)
    is_default = normalization == PixelNormalization() and not drop_unset(color_values)
    has_floats = any(array.dtype.kind == "f" for array in arrays.values())
    if is_default and has_floats and any(map(is_image_file, arguments)):
        click.echo(f"The image is normalized as {normalization}: see --mean and --scale.", err=True)
    return arrays


def read_input_samples(
    bundle: Bundle, arguments: Sequence[str], color_values: Mapping[str, Any]
) -> list[NamedArrays]:
    """Like `read_input_arrays`, but accept a directory, or several samples in each array."""
    if not arguments:
        return []
    if is_sample_directory(arguments):
        normalization = _resolve_normalization(bundle, color_values)
        return list(read_samples(Path(arguments[0]), bundle.input_schema, normalization))
    return bundle.input_schema.convert_samples(read_input_arrays(bundle, arguments, color_values))


def is_sample_directory(arguments: Sequence[str]) -> bool:
    return len(arguments) == 1 and Path(arguments[0]).is_dir()


def _resolve_normalization(bundle: Bundle, color_values: Mapping[str, Any]) -> PixelNormalization:
    """Return the normalization of the build, overridden by the command line."""
    options, overrides = bundle.build_spec.options, drop_unset(color_values)
    if overrides and options.pixels:
        raise NbuildError(
            f"--{next(iter(overrides))} does not apply: a bundle built with --pixels has its "
            "mean, scale and channels built in."
        )
    return override_options(options, overrides, "the options").input_normalization
