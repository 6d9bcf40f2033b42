"""Reads a model's inputs from the files and directories that users name."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbuild.data.arrays import NamedArrays, read_npy, read_npz
from nbuild.data.images import IMAGE_SUFFIXES, PixelNormalization, read_image
from nbuild.data.schema import InputSchema, TensorSpec
from nbuild.errors import NbuildError
from nbuild.tables import format_suggestion

_INPUT_SUFFIXES = (".npz", ".npy", *IMAGE_SUFFIXES)


def read_inputs(
    arguments: Sequence[str], specs: Sequence[TensorSpec], normalization: PixelNormalization
) -> NamedArrays:
    """Read the arguments of --input. Each is `FILE` or `NAME=FILE`."""
    inputs: NamedArrays = {}
    for name, path in map(_parse_input_argument, arguments):
        if name is not None and name not in (names := [spec.name for spec in specs]):
            raise NbuildError(f"the model has no input {name!r}. {format_suggestion(name, names)}")
        selected_specs = [spec for spec in specs if name in (None, spec.name)]
        arrays = _read_input_file(path, selected_specs, normalization)
        if duplicates := sorted(inputs.keys() & arrays.keys()):
            raise NbuildError(f"input {duplicates[0]!r} is specified twice.")
        inputs |= arrays
    return inputs


def read_samples(
    source: Path, schema: InputSchema, normalization: PixelNormalization
) -> Iterator[NamedArrays]:
    """Yield the samples in a file, or in all the files under a directory."""
    for path in list_sample_files(source):
        arrays = _read_input_file(path, schema.specs, normalization)
        try:
            yield from schema.convert_samples(arrays)
        except NbuildError as error:
            raise NbuildError(f"{path}: {error}") from None


def read_unvalidated_arrays(path: Path, input_names: Sequence[str]) -> NamedArrays:
    """Read an .npz or .npy file. An array without a name belongs to the only input."""
    if path.suffix.lower() not in _INPUT_SUFFIXES:
        raise NbuildError(f"{path} must be an .npz file, an .npy file or an image.")
    if path.suffix.lower() == ".npy":
        return {_get_only_name(path, input_names): read_npy(path)}
    arrays = read_npz(path)
    is_unnamed = len(input_names) == 1 and list(arrays) == ["arr_0"]
    return {input_names[0]: arrays["arr_0"]} if is_unnamed else arrays


def list_sample_files(source: Path) -> list[Path]:
    if not (paths := _expand_directory(source)):
        raise NbuildError(f"the directory {source} contains no .npz, .npy or image files.")
    return paths


def list_input_files(arguments: Sequence[str]) -> list[Path]:
    """Return the files that the arguments of --input refer to."""
    sources = (path for _, path in map(_parse_input_argument, arguments))
    return [path for source in sources for path in _expand_directory(source)]


def is_image_file(path: str | Path) -> bool:
    return Path(path).suffix.lower() in IMAGE_SUFFIXES


def _expand_directory(source: Path) -> list[Path]:
    """Return the input files under `source` that are not hidden, or `source` if it is a file."""
    if not source.is_dir():
        return [source]
    paths = (
        path
        for path in source.rglob("*")
        if path.suffix.lower() in _INPUT_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(source).parts)
    )
    return sorted(paths, key=_make_sort_key)


def _make_sort_key(path: Path) -> tuple[list[str], Path]:
    """Numbers sort by value, so that frame 2 precedes frame 10."""
    return [re.sub("[0-9]+", lambda match: match[0].zfill(20), part) for part in path.parts], path


def _parse_input_argument(argument: str) -> tuple[str | None, Path]:
    if "=" not in argument or Path(argument).exists():
        return None, Path(argument)
    name, _, path = argument.rpartition("=")
    return name, Path(path)


def _read_input_file(
    path: Path, specs: Sequence[TensorSpec], normalization: PixelNormalization
) -> NamedArrays:
    names = [spec.name for spec in specs]
    if is_image_file(path):
        return {_get_only_name(path, names): read_image(path, specs[0], normalization)}
    return read_unvalidated_arrays(path, names)


def _get_only_name(path: Path, input_names: Sequence[str]) -> str:
    if len(input_names) != 1:
        names = ", ".join(map(repr, input_names)) or "none"
        raise NbuildError(
            f"{path} contains one array, and the model's inputs are {names:.400}. "
            "Pass an .npz file with these keys, or --input NAME=FILE for each."
        )
    return input_names[0]
