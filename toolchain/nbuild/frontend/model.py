"""What an importer returns, for any model format."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from nbuild.errors import NbuildError
from nbuild.ir.graph import Graph
from nbuild.ir.shapes import AxisBounds as AxisBounds

ShapeBounds = Sequence[AxisBounds]


class OpenAxesError(NbuildError):
    """Some axes have no size. `describe` takes the globs of the inputs that are states.

    A state starts at its lower bounds, so the range that the message suggests for it starts at 0.
    """

    def __init__(self, describe: Callable[[Collection[str]], str]) -> None:
        super().__init__(describe(()))
        self.describe = describe


@dataclass(frozen=True)
class ImportedModel:
    graph: Graph
    operator_counts: Mapping[str, int]  # of the whole file, most frequent first
    external_data_files: Sequence[str]  # relative to the directory of the model file
    unused_inputs: Sequence[str]  # declared by the file, but fixed to a constant or pruned
    metadata: Mapping[str, str]
    cut_inputs: Sequence[str] = ()  # the tensors that `inputs` selected
    # The upper bounds of the tensors in which data-dependent extents first appear, by name.
    max_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class DeclaredTensor:
    """An input or output as the file declares it."""

    name: str
    dtype_name: str
    shape: Sequence[int | str] | None  # a dynamic axis is a name; None is an unknown rank


@dataclass(frozen=True)
class ModelSummary:
    """What is known of a model without converting it."""

    operator_counts: Mapping[str, int]
    inputs: Sequence[DeclaredTensor]
    outputs: Sequence[DeclaredTensor]
