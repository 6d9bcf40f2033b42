"""The result of `verify`. Its fields are also the keys of `verify --json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nbuild.verification.bisect import DivergentLayer
from nbuild.verification.tolerance import OutputComparison


@dataclass(frozen=True)
class Verdict:
    """True if no file has changed, the self-test passes, and every output is within tolerance."""

    samples: int
    outputs: tuple[OutputComparison, ...]  # each on its worst sample
    layer: DivergentLayer | None = None
    changed_files: tuple[str, ...] = ()
    plans: tuple[str, ...] = ()  # the backends of each plan that ran, up to the first that fails
    unchecked: str | None = None  # why the first plan did not run
    overflows_fp16: bool = False
    run_failure: str | None = None  # the program's message, if it overflowed
    selftest_failure: str | None = None
    reference: str = "the reference runtime"
    # For each dynamic axis of the inputs, its extents in the samples.
    extents: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # The tensors before data-dependent decisions, if a second build had to expose them.
    decision_inputs: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.outputs_pass and not self.changed_files and not self.selftest_failure

    @property
    def outputs_pass(self) -> bool:
        return all(output.passed for output in self.outputs)

    @property
    def cause(self) -> str | None:
        causes = []
        if self.changed_files:
            files = ", ".join(self.changed_files[:5])
            causes.append(
                f"Files have changed since the build ({files:.200}). "
                "Move or delete them, and build again."
            )
        if self.selftest_failure:
            causes.append(f"The self-test fails: {self.selftest_failure:.200}.")
        if self.run_failure:
            causes.append(f"The run fails: {self.run_failure.rstrip('.'):.400}.")
        elif not self.outputs_pass:
            failure = next(output for output in self.outputs if not output.passed)
            causes.append(f"It differs from {self.reference}.")
            causes.append(
                f"The first layer that differs is {self.layer}." if self.layer else f"{failure}."
            )
            if self.overflows_fp16:
                causes.append("If that is too large for fp16, build with these inputs as --sample.")
        if not self.outputs_pass and (self.unchecked or self.plans[1:]):
            causes.append(f"That is on its CPU plan, {self.plans[-1]}.")
        return " ".join(causes) or None
