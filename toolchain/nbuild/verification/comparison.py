"""Compares a bundle's outputs with the reference runtime's."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nbuild.bundle.bundle import Bundle, RemoteRunner
from nbuild.data.arrays import NamedArrays
from nbuild.data.schema import TensorSpec
from nbuild.errors import NbuildError
from nbuild.verification.reference_runtime import ReferenceOutput, ReferenceRuntime
from nbuild.verification.runtimes import describe_reference_model, open_reference_runtime
from nbuild.verification.tolerance import (
    NORM_RTOL,
    OutputComparison,
    compare_output,
    compute_tolerance,
    make_relative_tolerance,
    parse_fraction,
)


@dataclass(frozen=True)
class VerificationCriteria:
    against: Path | None = None  # the reference model; by default, the one in the bundle
    max_error: float | None = None  # replaces the default tolerance
    is_seeded: bool = False  # whether the samples are generated


def parse_tolerance(value: str | float | None) -> float | None:
    if value is None:
        return None
    text = str(value).strip()
    if not 0 <= (fraction := parse_fraction(text)) < 1:
        raise NbuildError(
            f"tolerance must be a fraction below 100%, such as 1% or 0.01, not {text!r:.40}."
        )
    return fraction


class ReferenceComparator:
    """Compares a bundle's outputs on `samples` with reference outputs that it computes once."""

    def __init__(
        self,
        bundle: Bundle,
        samples: Sequence[NamedArrays],
        criteria: VerificationCriteria = VerificationCriteria(),
        seeded_samples: Sequence[NamedArrays] = (),
    ) -> None:
        """`seeded_samples` are generated, and follow `samples` in the same session."""
        self.criteria = criteria
        self._bundle, self.samples = bundle, [*samples, *seeded_samples]
        self._is_seeded = [criteria.is_seeded] * len(samples) + [True] * len(seeded_samples)
        build_spec = bundle.build_spec
        self._model = describe_reference_model(
            criteria.against or build_spec.model, build_spec.options, bundle.interface
        )
        self._references: list[dict[str, ReferenceOutput]] = []
        if criteria.against:
            self._check_reference_interface()

    def open_runtime(self) -> ReferenceRuntime:
        return open_reference_runtime(self._model)

    def describe_reference(self) -> str:
        with self.open_runtime() as runtime:
            against = self.criteria.against
            return f"{runtime.name} on {against}" if against else runtime.name

    def run_bundle(self, bundle: Bundle, machine: RemoteRunner | None = None) -> list[NamedArrays]:
        """Return the outputs of `bundle`. The first call runs the reference concurrently."""
        if self._references:
            return bundle.run_many(self.samples, on=machine)
        with ThreadPoolExecutor(1) as pool, self.open_runtime() as runtime:
            references = pool.submit(
                self._compute_references, runtime, self._list_reference_feeds()
            )
            results = bundle.run_many(self.samples, on=machine)
            self._references = references.result()
        return results

    def compare_results(self, results: Sequence[NamedArrays]) -> list[list[OutputComparison]]:
        """Return a comparison for each sample and output of what `run_bundle` returned."""
        return self._compare_rows(results, self._references)

    def compare_with_pinned(
        self, results: Sequence[NamedArrays], pinned: Sequence[TensorSpec]
    ) -> list[list[OutputComparison]]:
        """Like `compare_results`, but the reference continues from the `pinned` tensors' results.

        It then takes the same side of each near-tie in them.
        """
        model = replace(self._model, outputs=list(results[0]), state={}, pinned=pinned)
        make_feed = self._bundle.interface.make_model_feed
        state_names = self._model.state.values()
        feeds = [
            make_feed(sample)
            | {name: sample[name] for name in state_names}
            | {spec.name: result[spec.name] for spec in pinned}
            for sample, result in zip(self.list_feeds_with_state(), results, strict=True)
        ]
        with open_reference_runtime(model) as runtime:
            return self._compare_rows(results, self._compute_references(runtime, feeds))

    def list_feeds_with_state(self) -> list[NamedArrays]:
        """Return each sample together with the state that the reference had before it."""
        states = [self._bundle.interface.initial_state] * len(self.samples)
        if state_names := self._bundle.build_spec.options.state:
            with self.open_runtime() as runtime:
                results = runtime.run(self._list_reference_feeds())
            states[1:] = (
                {input_name: result[output] for output, input_name in state_names.items()}
                for result in results[:-1]
            )
        return [sample | state for sample, state in zip(self.samples, states, strict=True)]

    def _check_reference_interface(self) -> None:
        """Raise NbuildError unless the `against` model has the bundle's inputs and outputs."""
        bundle, path = self._bundle, self.criteria.against
        with self.open_runtime() as runtime:
            topology = runtime.read_topology()
        remedy = "--against needs a model with the same inputs and outputs."
        options = bundle.build_spec.options
        for spec in bundle.report["onnx_inputs"]:
            is_cut = spec["name"] in options.inputs and spec["name"] in topology.producers
            if not is_cut and topology.input_types.get(spec["name"]) != spec["type"]:
                raise NbuildError(f"{path} has no {spec['type']} input {spec['name']!r}. {remedy}")
        if not options.outputs:
            for name in (*(output.name for output in bundle.outputs), *options.state):
                if name not in topology.output_names:
                    raise NbuildError(f"{path} has no output {name!r}. {remedy}")

    def _list_reference_feeds(self) -> list[NamedArrays]:
        return list(map(self._bundle.interface.make_model_feed, self.samples))

    def _compute_references(
        self, runtime: ReferenceRuntime, feeds: Sequence[NamedArrays]
    ) -> list[dict[str, ReferenceOutput]]:
        report = self._bundle.report
        is_fp16 = "fp16" in (report["precision"], report["arithmetic"])
        return runtime.compute_references(feeds, is_fp16, self._is_seeded)

    def _compare_rows(
        self, results: Sequence[NamedArrays], references: Sequence[dict[str, ReferenceOutput]]
    ) -> list[list[OutputComparison]]:
        return [
            [self._compare_output(name, x, row[name], is_seeded) for name, x in result.items()]
            for result, row, is_seeded in zip(results, references, self._is_seeded, strict=True)
        ]

    def _compare_output(
        self, name: str, actual: np.ndarray, original: ReferenceOutput, is_seeded: bool
    ) -> OutputComparison:
        reference = original.select_outcome(actual.shape)
        arithmetic, max_error = self._bundle.report["arithmetic"], self.criteria.max_error
        is_float_original = self.criteria.against and not reference.is_quantized
        if max_error is None and arithmetic == "int8" and is_float_original:
            max_error = NORM_RTOL["int8"]  # its perturbed runs show no quantization error
        if max_error is None:
            tolerance = compute_tolerance(reference, arithmetic, is_seeded)
        else:
            tolerance = make_relative_tolerance(reference, max_error)
        comparison = compare_output(name, actual, reference, tolerance)
        excess = abs(reference.expected.size - original.expected.size)
        return replace(comparison, excused_mismatches=comparison.excused_mismatches + excess)
