"""The frontend's entry points. Each selects the importer for a file; today that is ONNX's."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nbuild.frontend.model import AxisBounds, ImportedModel, ModelSummary, ShapeBounds
from nbuild.frontend.onnx.importer import import_onnx_model, summarize_onnx_model


def import_model(
    path: Path,
    shapes: Mapping[str, ShapeBounds] = {},
    constants: Mapping[str, np.ndarray] = {},
    outputs: Sequence[str] = (),
    *,
    dims: Mapping[str, AxisBounds] = {},
    max_extent: int | None = None,
    inputs: Sequence[str] = (),
    sample_shapes: Sequence[Mapping[str, Sequence[int]]] = (),
) -> ImportedModel:
    """Convert the model at `path` to the IR, or raise NbuildError.

    `shapes` and `constants` fix inputs by name, and `dims` the axes of a name. `sample_shapes`
    supplies the axes that they leave open. `max_extent` bounds the data-dependent extents that the
    graph does not. `outputs` replaces the declared outputs, and `inputs` turns tensors into inputs;
    both prune the nodes and inputs that become unused. A name may be a glob.
    """
    return import_onnx_model(
        path,
        shapes,
        constants,
        outputs,
        dims=dims,
        max_extent=max_extent,
        inputs=inputs,
        sample_shapes=sample_shapes,
    )


def summarize_model(path: Path) -> ModelSummary:
    """Describe any readable model, including one that `import_model` refuses."""
    return summarize_onnx_model(path)
