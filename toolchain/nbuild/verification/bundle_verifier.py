"""Checks a bundle's files, its outputs on each plan, and its self-test."""

import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from nbuild.bundle import build_spec
from nbuild.bundle.bundle import NO_DEVICE, Bundle, RemoteRunner
from nbuild.data.arrays import NamedArrays
from nbuild.errors import NbuildError
from nbuild.verification.bisect import DivergentLayer, find_divergent_layer
from nbuild.verification.comparison import ReferenceComparator, VerificationCriteria
from nbuild.verification.selftest import run_selftest
from nbuild.verification.tolerance import OutputComparison
from nbuild.verification.verdict import Verdict

# Builds a bundle's model with other tensors as its outputs, on samples, into a directory.
CutBuilder = Callable[[Bundle, Sequence[str], Sequence[NamedArrays], Path], Bundle]
Comparisons = list[list[OutputComparison]]  # for each sample and output

_OVERFLOW_MESSAGE = "fp16 overflow"  # the runtime's text for NB_ERROR_OVERFLOW


@dataclass(frozen=True)
class BundleVerifier:
    criteria: VerificationCriteria
    machine: RemoteRunner | None  # None for this machine
    build_cut: CutBuilder
    announce: Callable[[str], None]

    def verify_bundle(
        self,
        bundle: Bundle,
        load_samples: Callable[[], tuple[Sequence[NamedArrays], Sequence[NamedArrays]]],
    ) -> Verdict:
        """`load_samples` returns the samples, and generated ones of other sizes to run next."""
        # A published bundle may omit its samples.
        optional_file = f"{build_spec.MODEL_DIRECTORY}/{build_spec.SAMPLES_FILE}"
        changed_files = tuple(name for name in bundle.list_changed_files() if name != optional_file)
        try:
            self.announce("Running the bundle and the reference")
            samples, seeded_samples = load_samples()
            comparator = ReferenceComparator(bundle, samples, self.criteria, seeded_samples)
            verdict = self._verify_plan(bundle, comparator, changed_files)
            if verdict and bundle.report["fallback_plans"] and not verdict.unchecked:
                cpu_verdict = self._verify_plan(Bundle(bundle.path, NO_DEVICE), comparator)
                plans = tuple(dict.fromkeys(verdict.plans + cpu_verdict.plans))
                verdict = verdict if cpu_verdict else cpu_verdict
                verdict = replace(verdict, plans=plans, unchecked=None)
        except NbuildError:
            if not changed_files:
                raise
            return Verdict(0, (), changed_files=changed_files)
        if verdict and bundle.report["selftest"] and not self.machine:
            self.announce("Running the self-test")
            verdict = replace(verdict, selftest_failure=run_selftest(bundle))
        return verdict

    def _verify_plan(
        self, bundle: Bundle, comparator: ReferenceComparator, changed_files: tuple[str, ...] = ()
    ) -> Verdict:
        is_fp16, run_failure = bundle.report["precision"] == "fp16", None
        decision_inputs: Sequence[str] = ()
        try:
            results = comparator.run_bundle(bundle, self.machine)
            comparisons = comparator.compare_results(results)
            if not changed_files and _depends_on_decisions(bundle, comparisons):
                with suppress(NbuildError):  # without the second build, the comparisons stand
                    if names := self._list_decision_inputs(bundle, comparator):
                        comparisons = self._compare_after_decisions(
                            bundle, comparator, results, names
                        )
                        decision_inputs = names
        except NbuildError as error:
            if not (is_fp16 and _OVERFLOW_MESSAGE in str(error)):
                raise
            run_failure = " ".join(str(error).split())
            failure = OutputComparison("", False, math.inf, math.inf, f"no {_OVERFLOW_MESSAGE}")
            comparisons = [[replace(failure, output=spec.name) for spec in bundle.outputs]]
        output_names = {spec.name for spec in bundle.outputs}
        worst = (max(column, key=_rank_comparison) for column in zip(*comparisons, strict=True))
        worst_outputs = tuple(x for x in worst if x.output in output_names or not x.passed)
        plan, unchecked = _identify_plan(bundle)
        verdict = Verdict(
            samples=len(comparator.samples),
            outputs=worst_outputs,
            changed_files=changed_files,
            plans=(plan,),
            unchecked=unchecked,
            overflows_fp16=is_fp16
            and any(not x.passed and math.isinf(x.largest_error) for x in worst_outputs)
            and not any(x.has_wrong_shape for x in worst_outputs),
            run_failure=run_failure,
            reference=comparator.describe_reference(),
            extents=_collect_extents(bundle, comparator),
            decision_inputs=tuple(decision_inputs),
        )
        # The runtime names the layer that overflows, a new build cannot reproduce a changed file,
        # and another model has other layers.
        if verdict.outputs_pass or run_failure or changed_files or self.criteria.against:
            return verdict
        return replace(verdict, layer=self._bisect_failure(bundle, comparator, comparisons))

    def _list_decision_inputs(self, bundle: Bundle, comparator: ReferenceComparator) -> list[str]:
        """Return those of the bundle's own model, unless the reference model lacks one."""
        with ReferenceComparator(bundle, []).open_runtime() as runtime:
            names = runtime.list_decision_inputs()
        with comparator.open_runtime() as runtime:
            return names if runtime.read_topology().producers.keys() >= set(names) else []

    def _compare_after_decisions(
        self,
        bundle: Bundle,
        comparator: ReferenceComparator,
        results: Sequence[NamedArrays],
        decision_inputs: Sequence[str],
    ) -> Comparisons:
        """Check the tensors that decide the shapes, and `results` given those tensors' values.

        A second build supplies them. A near-tie then excuses nothing, and an empty result does not
        hide the layers before it.
        """
        self.announce("Checking a build that returns the inputs of its data-dependent operators")
        feeds = comparator.list_feeds_with_state()
        names = list(dict.fromkeys([*decision_inputs, *results[0]]))
        with tempfile.TemporaryDirectory(prefix="nbuild-") as directory:
            range_samples = _choose_range_samples(bundle, feeds[0])
            cut = self.build_cut(bundle, names, range_samples, Path(directory, "cut"))
            cut_results, specs = cut.run_many(feeds, on=self.machine), cut.outputs
        merged = [x | result for x, result in zip(cut_results, results, strict=True)]
        return comparator.compare_with_pinned(merged, specs[: len(decision_inputs)])

    def _bisect_failure(
        self, bundle: Bundle, comparator: ReferenceComparator, comparisons: Comparisons
    ) -> DivergentLayer | None:
        feed, output = next(
            (feed, comparison.output)
            for feed, row in zip(comparator.list_feeds_with_state(), comparisons, strict=True)
            for comparison in row
            if not comparison.passed
        )
        range_samples = _choose_range_samples(bundle, feed)

        def compare_tensor(tensor: str) -> OutputComparison | None:
            self.announce(f"Checking a build cut at {tensor!r}")
            with tempfile.TemporaryDirectory(prefix="nbuild-") as directory:
                try:
                    cut = self.build_cut(bundle, [tensor], range_samples, Path(directory, "cut"))
                    return self._compare_single_output(cut, feed)
                except NbuildError:
                    return None

        with comparator.open_runtime() as runtime:
            topology, cut_inputs = runtime.read_topology(), bundle.build_spec.options.inputs
        return find_divergent_layer(topology, output, compare_tensor, cut_inputs)

    def _compare_single_output(self, bundle: Bundle, feed: NamedArrays) -> OutputComparison:
        comparator = ReferenceComparator(
            bundle, [bundle.input_schema.convert_sample(feed)], self.criteria
        )
        ((comparison,),) = comparator.compare_results(comparator.run_bundle(bundle, self.machine))
        return comparison


def _depends_on_decisions(bundle: Bundle, comparisons: Comparisons) -> bool:
    """Return whether a near-tie may explain a failure, or no sample really checks an output."""
    return bundle.report.get("has_data_dependent_shapes", False) and any(
        not all(x.passed for x in column) or all(x.only_empty or x.is_unstable for x in column)
        for column in zip(*comparisons, strict=True)
    )


def _rank_comparison(comparison: OutputComparison) -> tuple[bool, bool, float, int]:
    """The worst is a failure, or else the largest error among the informative samples."""
    is_informative = not (comparison.only_nan or comparison.only_empty)
    error, excused_count = comparison.relative_error, comparison.excused_mismatches
    return not comparison.passed, is_informative, error, excused_count


def _collect_extents(bundle: Bundle, comparator: ReferenceComparator) -> dict[str, list[int]]:
    specs, feeds = [*bundle.inputs, *bundle.interface.state_inputs], comparator.samples
    if any(spec.is_dynamic for spec in bundle.interface.state_inputs):
        feeds = comparator.list_feeds_with_state()
    return {
        axis.name: sorted({feed[spec.name].shape[axis.index] for feed in feeds})
        for spec in specs
        for axis in spec.dynamic_axes
    }


def _choose_range_samples(bundle: Bundle, feed: NamedArrays) -> list[NamedArrays]:
    """An fp16 build chooses its layers by the samples' ranges, and a cut must choose the same."""
    if bundle.report["precision"] == "fp16" and bundle.build_spec.samples_path.exists():
        return ReferenceComparator(bundle, bundle.samples).list_feeds_with_state()
    return [feed]


def _identify_plan(bundle: Bundle) -> tuple[str, str | None]:
    """Return the backends of the plan that ran last, and the reason if it is not the first plan."""
    first_plan = ",".join(bundle.report["backends"])
    if not bundle.fallback_reason:
        return first_plan, None
    message = f"The plan {first_plan} did not run, and is not checked: {bundle.fallback_reason}."
    if bundle.device not in (None, NO_DEVICE):
        raise NbuildError(message)
    return ",".join(bundle.report["fallback_plans"][-1]["backends"]), message
