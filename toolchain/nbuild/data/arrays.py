"""Named arrays, and their .npy and .npz files."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from nbuild.errors import NbuildError

NamedArrays = dict[str, np.ndarray]

# What NumPy and zipfile raise on a corrupt file.
_CORRUPTION_ERRORS = (
    EOFError,
    MemoryError,
    RuntimeError,
    SyntaxError,
    TokenError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


def stack_samples(samples: Sequence[NamedArrays]) -> NamedArrays:
    """Stack the arrays of each name along a new first axis.

    Arrays of one name that differ in shape stay separate, as `NAME[0]`, `NAME[1]` and so on.
    """
    ragged_names = list_ragged_names(samples)
    stacked: NamedArrays = {}
    for name in samples[0]:
        arrays = [sample[name] for sample in samples]
        if name in ragged_names:
            stacked |= {f"{name}[{index}]": array for index, array in enumerate(arrays)}
        else:
            stacked[name] = np.stack(arrays)
    return stacked


def list_ragged_names(samples: Sequence[NamedArrays]) -> list[str]:
    """Return the names whose shape differs between samples."""
    return [name for name in samples[0] if len({sample[name].shape for sample in samples}) > 1]


def unstack_samples(
    arrays: NamedArrays, count: int, ragged_names: Sequence[str] = ()
) -> list[NamedArrays]:
    """The inverse of `stack_samples`."""
    stacked = dict(arrays)
    samples = [{x: stacked.pop(f"{x}[{index}]") for x in ragged_names} for index in range(count)]
    return [
        {name: array[index, ...] for name, array in stacked.items()} | sample
        for index, sample in enumerate(samples)
    ]


def read_npy(path: Path) -> np.ndarray:
    with _translate_read_errors(path, ".npy"), path.open("rb") as file:
        return np.lib.format.read_array(file)


def read_npz(path: Path) -> NamedArrays:
    with _translate_read_errors(path, ".npz"), zipfile.ZipFile(path) as archive:
        return {
            member.removesuffix(".npy"): np.lib.format.read_array(archive.open(member))
            for member in archive.namelist()
        }


def write_npz(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Unlike `np.savez`, accept any name as a key, and store no timestamp."""
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


@contextmanager
def _translate_read_errors(path: Path, suffix: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NbuildError(f"cannot read {path}: {error.strerror or error}.") from None
    except _CORRUPTION_ERRORS as error:
        function = "numpy.savez" if suffix == ".npz" else "numpy.save"
        raise NbuildError(
            f"{path} is corrupt, or is not a numeric {suffix} file ({error!s:.200}). "
            f"Save it again with {function}."
        ) from None
