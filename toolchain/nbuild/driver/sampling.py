"""Supplies a build's samples and value ranges, from the user or from the reference runtime."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from nbuild.bundle.interface import ModelInterface
from nbuild.data.arrays import NamedArrays
from nbuild.data.schema import TensorSpec
from nbuild.driver.request import BuildRequest
from nbuild.errors import NbuildError
from nbuild.ir.graph import Graph
from nbuild.verification.extent_solver import Extents
from nbuild.verification.reference_runtime import ReferenceRuntime, ReferenceRuntimeError
from nbuild.verification.runtimes import describe_reference_model, open_reference_runtime
from nbuild.verification.seeded_inputs import InputGenerator, SeededInput

Samples = tuple[NamedArrays, ...]

# Magnitudes that any fp16 layer represents, whatever its samples' range: see `half_precision`.
_FP16_SAFE_MIN, _FP16_SAFE_MAX = 1e-3, 4096.0
_ATTEMPTS_PER_SIZE = 3


class Sampler:
    def __init__(
        self,
        request: BuildRequest,
        graph: Graph,
        interface: ModelInterface,
        outputs: Sequence[TensorSpec],
        max_shapes: Mapping[str, tuple[int, ...]],
        user_samples: Samples,
        user_selftest_input: NamedArrays | None,
    ) -> None:
        """`max_shapes` bounds the model's tensors whose shapes depend on the data."""
        self.user_samples, self.user_selftest_input = user_samples, user_selftest_input
        self._options, self._interface, self._outputs = request.options, interface, outputs
        model = describe_reference_model(request.model, request.options, interface)
        self._reference_model = replace(model, max_shapes=max_shapes)
        self._generator = InputGenerator(graph, request.options.state)
        self._seeded_inputs: list[SeededInput] = []
        self._ranges: dict[str, float] | None = None

    def open_reference(self) -> ReferenceRuntime:
        return open_reference_runtime(self._reference_model)

    def select_seeded_inputs(self, runtime: ReferenceRuntime) -> list[SeededInput]:
        """Return the seeded inputs that exercise the model, best first. They are selected once."""

        def run_reference(feed: NamedArrays) -> NamedArrays:
            (result,) = runtime.run([self._interface.make_model_feed(feed)])
            return {spec.name: result[spec.name] for spec in self._outputs if math.prod(spec.shape)}

        def accept_feed(feed: NamedArrays) -> bool:
            return self._fits_fp16_layers(runtime, self._interface.make_model_feed(feed))

        if not self._seeded_inputs:
            runtime.run([])  # raises if the model cannot be loaded
            count = 1 if self.user_samples else None  # with samples, only the self-test needs one
            self._seeded_inputs = self._generator.select_inputs(run_reference, accept_feed, count)
        return self._seeded_inputs

    def list_selftest_candidates(self, runtime: ReferenceRuntime) -> Iterator[SeededInput]:
        """Yield the best seeded input, and then smaller ones, which have fewer near-ties."""
        best = self.select_seeded_inputs(runtime)[0]
        yield best
        sizes = [frames[0] for frames in self._generator.planner.list_modest_sizes()]
        for seed, extents in enumerate([*sizes, *sizes[-1:] * 2], start=1):
            candidate = self._generator.resize_input(best, extents, seed)
            feed = self._interface.make_model_feed(candidate.expand_tiles())
            if self._try_frame(runtime, feed, 0) is not None:
                yield candidate

    def get_seeded_samples(self) -> Samples:
        """Return the selected inputs, or default ones if the reference has not run."""
        selected = tuple(seeded.expand_tiles() for seeded in self._seeded_inputs)
        return selected or next(self._generate_default_samples())

    def extend_samples(
        self, runtime: ReferenceRuntime, samples: Sequence[NamedArrays]
    ) -> tuple[list[NamedArrays], list[NamedArrays]]:
        """Return `samples`, and seeded ones at the bounds and between them, for one session.

        A seeded sample is left out if it does not suit its position in that session, as when other
        random draws make it exceed --max-extent.
        """
        planner, frames = self._generator.planner, list[NamedArrays]()
        state, state_extents = self._interface.initial_state, planner.solver.initial_state

        def append_frame(sample: NamedArrays, extents: Extents) -> bool:
            nonlocal state, state_extents
            feed = self._interface.make_model_feed(sample) | state
            if (next_state := self._try_frame(runtime, feed, len(frames))) is not None:
                frames.append(sample)
                state, state_extents = next_state, planner.solver.advance_state(extents)
            return next_state is not None

        def append_seeded_frame(targets: Extents) -> bool:
            examples = itertools.cycle(self.select_seeded_inputs(runtime))
            for extents in planner.list_nearby_sizes(targets, state_extents):
                for example in itertools.islice(examples, _ATTEMPTS_PER_SIZE):
                    seeded = self._generator.resize_input(example, extents, next(seeds))
                    if append_frame(seeded.expand_tiles(), extents):
                        return True
            return False

        if self.user_samples and not state:
            frames += samples
        for sample in samples[len(frames) :]:
            is_usable = append_frame(sample, state_extents | planner.solver.read_extents(sample))
            if self.user_samples and not is_usable:
                return list(samples), []  # the comparison reports the cause
        if not (sample_count := len(frames)):
            return list(samples), []
        seeds = itertools.count(sample_count)
        with suppress(ReferenceRuntimeError):  # the model may accept only the user's samples
            for targets in planner.list_verification_targets():
                append_seeded_frame(targets)
            for targets in planner.list_fill_targets():
                previous_extents = state_extents
                if not append_seeded_frame(targets) or state_extents == previous_extents:
                    break
        return frames[:sample_count], frames[sample_count:]

    def measure_ranges(self) -> dict[str, float]:
        """Return each layer's largest magnitude on the samples and the user's self-test input."""
        if self._ranges is not None:
            return self._ranges
        candidates = [self.user_samples] if self.user_samples else self._generate_default_samples()
        errors = []
        with self.open_reference() as runtime:
            for samples in candidates:
                sessions = [samples]
                if self.user_selftest_input is not None:
                    sessions.append((self.user_selftest_input,))
                try:
                    ranges = [
                        runtime.measure_ranges(list(map(self._interface.make_model_feed, frames)))
                        for frames in sessions
                    ]
                except ReferenceRuntimeError as error:
                    errors.append(error)
                    continue
                self._ranges = {name: max(x.get(name, 0) for x in ranges) for name in ranges[0]}
                return self._ranges
        raise NbuildError(
            f"--precision fp16 needs the range of each layer's values, and {errors[0]} "
            "Pass real inputs with --sample, or build in fp32."
        )

    def _try_frame(
        self, runtime: ReferenceRuntime, feed: NamedArrays, run_index: int
    ) -> NamedArrays | None:
        """Return the next state, or None if the reference or the bundle would refuse `feed`."""
        try:
            if not self._fits_fp16_layers(runtime, feed):
                return None
            (result,) = runtime.run([feed], run_index)
        except ReferenceRuntimeError:
            return None
        state = {name: result[output] for output, name in self._options.state.items()}
        specs = self._interface.state_inputs
        return state if all(spec.accepts_shape(state[spec.name].shape) for spec in specs) else None

    def _fits_fp16_layers(self, runtime: ReferenceRuntime, feed: NamedArrays) -> bool:
        if self._options.precision != "fp16":
            return True
        ranges = runtime.measure_ranges([feed])
        return all(
            min(limit, _FP16_SAFE_MIN) / 2 <= ranges[name] <= max(limit, _FP16_SAFE_MAX)
            for name, limit in self.measure_ranges().items()
            if ranges.get(name)
        )

    def _generate_default_samples(self) -> Iterator[Samples]:
        for inputs in self._generator.generate_defaults():
            yield tuple(seeded.expand_tiles() for seeded in inputs)
