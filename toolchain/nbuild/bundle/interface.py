"""Maps a bundle's inputs to its model file's. They differ by --const, --pixels and --state."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nbuild.bundle.build_options import BuildOptions
from nbuild.data.arrays import NamedArrays
from nbuild.data.preprocessing import ImagePreprocessing
from nbuild.data.schema import InputSchema, TensorSpec
from nbuild.errors import NbuildError


class ModelInterface:
    def __init__(
        self, options: BuildOptions, model_inputs: Sequence[TensorSpec], constants: NamedArrays
    ) -> None:
        """`model_inputs` are the run-time inputs of the model file."""
        self.model_inputs, self.constants = model_inputs, constants
        self.state_inputs = [spec for spec in model_inputs if spec.name in options.state.values()]
        self.preprocessing: ImagePreprocessing | None = None
        if options.pixels is not None:
            candidates = [spec for spec in model_inputs if spec not in self.state_inputs]
            self.preprocessing = ImagePreprocessing.from_option(
                options.pixels, options.model_normalization, candidates
            )

    @property
    def initial_state(self) -> NamedArrays:
        return {spec.name: np.zeros(spec.min_shape, spec.dtype) for spec in self.state_inputs}

    def make_input_schema(
        self, bundle_inputs: Sequence[TensorSpec], ignored_names: Collection[str]
    ) -> InputSchema:
        adapt_samples = self.preprocessing.invert if self.preprocessing else None
        return InputSchema(bundle_inputs, self.constants, ignored_names, adapt_samples)

    def make_model_feed(self, bundle_feed: NamedArrays) -> NamedArrays:
        """Return the model file's inputs that correspond to `bundle_feed` in a new session."""
        feed = self.preprocessing.apply(bundle_feed) if self.preprocessing else bundle_feed
        return feed | self.initial_state | self.constants

    def check_state_is_zero(self, inputs: Mapping[str, Any]) -> None:
        if any(np.any(inputs[spec.name]) for spec in self.state_inputs if spec.name in inputs):
            names = ", ".join(repr(spec.name) for spec in self.state_inputs)
            raise NbuildError(f"with --state, {names} starts at zero. Omit it from the inputs.")
