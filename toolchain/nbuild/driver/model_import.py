"""Imports the model of a request, and resolves the options that depend on the model."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from nbuild.bundle.build_options import BuildOptions
from nbuild.data.arrays import NamedArrays
from nbuild.data.schema import TensorSpec
from nbuild.driver.request import BuildRequest, SampleSource, merge_metadata_options
from nbuild.driver.sample_shapes import InputShapes, read_sample_shapes
from nbuild.driver.state_pairs import resolve_state_pairs
from nbuild.driver.tensor_specs import make_input_specs, make_output_specs
from nbuild.errors import NbuildError
from nbuild.frontend.base import import_model, summarize_model
from nbuild.frontend.model import DeclaredTensor, ImportedModel, OpenAxesError
from nbuild.globs import expand_keys, match_names
from nbuild.ir.shapes import AxisBounds


def import_request(request: BuildRequest) -> tuple[ImportedModel, BuildRequest]:
    """Also return the request with exact names for its globs, and the shapes of its samples.

    The bundle stores that request's options, so that they rebuild it without the samples.
    """
    model, options, constants = request.model, request.options, request.constants
    sample_shapes = infer_sample_shapes(model, options, constants, request.sample)
    imported, options, constants = import_with_options(model, options, constants, sample_shapes)
    return imported, replace(request, options=options, constants=constants)


def import_with_options(
    model: Path, options: BuildOptions, constants: NamedArrays, sample_shapes: list[InputShapes]
) -> tuple[ImportedModel, BuildOptions, NamedArrays]:
    """Also return `options` and `constants`, resolved as in `import_request`."""
    try:
        imported = import_model(
            model,
            options.shape,
            constants,
            options.outputs,
            dims=options.dim,
            max_extent=options.max_extent,
            inputs=options.inputs,
            sample_shapes=sample_shapes,
        )
    except OpenAxesError as error:
        raise NbuildError(error.describe(options.state.values())) from None
    inputs, outputs = make_input_specs(imported.graph), make_output_specs(imported.graph)
    options = replace(
        merge_metadata_options(options, imported.metadata),
        shape={spec.name: _get_bounds(spec) for spec in inputs} if sample_shapes else options.shape,
        inputs=tuple(imported.cut_inputs),
        outputs=tuple(spec.name for spec in outputs if options.outputs),
        state=resolve_state_pairs(options.state, inputs, outputs),
    )
    unused = imported.unused_inputs
    overridden_defaults = [key for key in constants if not match_names(key, unused)]
    return imported, options, expand_keys(constants, [*unused, *overridden_defaults])


def infer_sample_shapes(
    model: Path, options: BuildOptions, constants: NamedArrays, sample: SampleSource | None
) -> list[InputShapes]:
    """Return nothing if the model and --shape leave no axis open, except leading ones."""
    if sample is None:
        return []
    declared = summarize_model(model).inputs
    cut = (DeclaredTensor(name, "", None) for name in options.inputs)
    inputs = _exclude_tensors([*declared, *cut], constants)
    unshaped = _exclude_tensors(inputs, options.shape)
    if all(x.shape is not None and str not in map(type, x.shape[1:]) for x in unshaped):
        return []
    return read_sample_shapes(sample, _exclude_tensors(inputs, options.state.values()))


def _exclude_tensors(tensors: list[DeclaredTensor], globs: Iterable[str]) -> list[DeclaredTensor]:
    names = [tensor.name for tensor in tensors]
    excluded = {name for glob in globs for name in match_names(glob, names)}
    return [tensor for tensor in tensors if tensor.name not in excluded]


def _get_bounds(spec: TensorSpec) -> tuple[AxisBounds, ...]:
    return tuple(low if low == high else (low, high) for low, high in spec.bounds)
