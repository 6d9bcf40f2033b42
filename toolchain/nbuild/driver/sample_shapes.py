"""Finds the input shapes that --sample shows, before the model is imported."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbuild.data.images import find_image_axes, fit_image_size, read_image_size
from nbuild.data.input_files import is_image_file, list_sample_files, read_unvalidated_arrays
from nbuild.driver.request import SampleSource, list_array_tables
from nbuild.frontend.model import DeclaredTensor

InputShapes = dict[str, tuple[int, ...]]

_UNNAMED = ""
_UNKNOWN_EXTENT = 2  # neither 1 nor 3, which `find_image_axes` takes for channels


def read_sample_shapes(source: SampleSource, inputs: Sequence[DeclaredTensor]) -> list[InputShapes]:
    """Return the distinct shapes of the samples. `inputs` are those that a sample must supply."""
    distinct = {tuple(shapes.items()): shapes for shapes in _iterate_shapes(source, inputs)}
    return list(distinct.values())


def _iterate_shapes(
    source: SampleSource, inputs: Sequence[DeclaredTensor]
) -> Iterator[InputShapes]:
    """An image or an unnamed array counts for each input, as the import may prune all but one."""
    for values in list_array_tables(source):
        yield _get_array_shapes(values, inputs)
    for path in list_sample_files(source) if isinstance(source, Path) else ():
        if is_image_file(path):
            size = read_image_size(path)
            yield {x.name: shape for x in inputs if (shape := _get_image_shape(size, x.shape))}
        else:
            arrays = read_unvalidated_arrays(path, [_UNNAMED])
            if _UNNAMED in arrays:
                arrays = {tensor.name: arrays[_UNNAMED] for tensor in inputs}
            yield _get_array_shapes(arrays, inputs)


def _get_array_shapes(values: Mapping[str, Any], inputs: Sequence[DeclaredTensor]) -> InputShapes:
    """An array may have an extra first axis of samples, or omit a batch axis of 1."""
    declared_shapes = {tensor.name: tensor.shape for tensor in inputs}
    shapes = {}
    for name, value in values.items():
        try:
            shape = np.shape(value)
        except ValueError:  # `InputSchema` reports it
            continue
        if (declared := declared_shapes.get(name)) is None or len(shape) == len(declared):
            is_batch_fixed = bool(declared and declared[0] == 1)
            shapes[name] = (1, *shape[1:]) if is_batch_fixed else shape
        elif abs(len(shape) - len(declared)) == 1:
            shapes[name] = shape[1:] if len(shape) > len(declared) else (1, *shape)
    return shapes


def _get_image_shape(
    size: tuple[int, int], declared: Sequence[int | str] | None
) -> tuple[int, ...] | None:
    shape = tuple(x if isinstance(x, int) else _UNKNOWN_EXTENT for x in declared or ())
    if (axes := find_image_axes(shape)) is None:
        return None
    bounds = [(x, x) if isinstance(x, int) else (1, sys.maxsize) for x in declared or ()]
    fitted = fit_image_size(size, [bounds[axis] for axis in axes[-3:-1]])
    extents = dict(zip(axes[-3:-1], fitted, strict=True))
    return tuple(extents.get(axis, low) for axis, (low, _) in enumerate(bounds))
