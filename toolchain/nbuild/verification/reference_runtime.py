"""The interface to a runtime that supplies the expected outputs of a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, Protocol, Self

import numpy as np

from nbuild.data.arrays import NamedArrays
from nbuild.data.schema import TensorSpec
from nbuild.errors import NbuildError

# "discrete" holds labels or masks. "piecewise" holds magnitudes that depend on a discontinuous
# operator, such as boxes that TopK selects, or pixels that Cast truncates.
OutputKind = Literal["continuous", "piecewise", "discrete"]


class ReferenceRuntimeError(NbuildError):
    """The reference runtime cannot run this model on these inputs."""


class ExtentExceededError(ReferenceRuntimeError):
    """On these inputs, a tensor exceeds its entry in `ReferenceModel.max_shapes`."""


@dataclass(frozen=True)
class ReferenceModel:
    """A model file, and how to run it. Its random operators draw as a bundle does with seed 0."""

    path: Path
    outputs: Sequence[str] = ()  # cuts the graph from the back
    inputs: Sequence[TensorSpec] = ()  # cuts it from the front
    state: Mapping[str, str] = field(default_factory=dict)  # outputs to the next frame's inputs
    max_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by tensor name
    # These are computed and returned, but their consumers read the values in the feed.
    pinned: Sequence[TensorSpec] = ()


@dataclass(frozen=True)
class ReferenceOutput:
    """The reference runtime's value of one output on one input."""

    expected: np.ndarray
    kind: OutputKind = "continuous"
    noise_runs: Sequence[np.ndarray] = ()  # its values with injected rounding error
    scale_runs: Sequence[np.ndarray] = ()  # with quantization scales moved by a millionth
    is_quantized: bool = False  # whether the reference model quantizes its activations
    noise_only_tightens: bool = False  # whether `noise_runs` must not widen any limit
    has_absolute_error: bool = False  # whether its error may exceed what `noise_runs` show near 0
    other_outcomes: Sequence[np.ndarray] = ()  # the perturbed runs' values with another shape

    def select_outcome(self, shape: tuple[int, ...]) -> Self:
        """Return the reference for a result of `shape`, if rounding alone can lead to that."""
        matches = [x for x in self.other_outcomes if x.shape == shape]
        if not matches:
            return self
        return replace(self, expected=matches[0], noise_runs=matches[1:], scale_runs=())


@dataclass(frozen=True)
class TopologyNode:
    name: str
    operator: str
    inputs: Sequence[str]  # with the tensors that its subgraphs capture
    converted_input: str | None  # the tensor that it quantizes or dequantizes


@dataclass(frozen=True)
class ModelTopology:
    """A model's graph as its file declares it, independent of the file format."""

    input_types: Mapping[str, str | None]  # NumPy dtype names, by input name
    constant_names: frozenset[str]  # an input with a default value is among them
    output_names: Sequence[str]
    producers: Mapping[str, TopologyNode]  # by tensor name


class ReferenceRuntime(Protocol):
    """Runs one model. The feeds of one call are consecutive frames, if the model has state.

    Leaving the `with` block interrupts a call in another thread.
    """

    name: str

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def read_topology(self) -> ModelTopology:
        """Return the graph of the whole model, even if the runtime cannot run it."""

    def list_decision_inputs(self) -> list[str]:
        """Return the computed tensors that discontinuous operators read, in topological order."""

    def run(self, feeds: Sequence[NamedArrays], first_run: int = 0) -> list[NamedArrays]:
        """Return the outputs for each feed. `first_run` counts the session's earlier runs."""

    def measure_ranges(self, feeds: Sequence[NamedArrays]) -> dict[str, float]:
        """Return the largest finite magnitude of each float input and node, over all feeds."""

    def compute_references(
        self, feeds: Sequence[NamedArrays], is_fp16: bool, is_seeded: Sequence[bool]
    ) -> list[dict[str, ReferenceOutput]]:
        """Return the outputs for each feed, with their variation under rounding error.

        `is_seeded` says which feeds are generated.
        """
