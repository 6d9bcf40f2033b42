"""Prepares a build's samples and self-test, concurrently with lowering."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from nbuild.data.arrays import NamedArrays
from nbuild.driver.pipeline import Compilation
from nbuild.driver.sampling import Samples
from nbuild.emit import SelfTest
from nbuild.verification.reference_runtime import ReferenceRuntime, ReferenceRuntimeError
from nbuild.verification.selftest import UnstableShapeError, compute_output_checks


@dataclass(frozen=True)
class PreparedSelfTest:
    samples: Samples
    selftest: SelfTest | None
    no_selftest_reason: str | None = None  # the reason if `selftest` is None


@contextmanager
def prepare_in_background(model: Compilation) -> Iterator[Callable[[], PreparedSelfTest]]:
    """Run the reference in the background during the block. Yield a function that waits for it."""
    sampler = model.sampler
    user_samples, user_input = sampler.user_samples, sampler.user_selftest_input
    arithmetic = model.arithmetic  # the background thread must not read the graph during lowering
    precision = model.request.options.precision
    if precision == "fp16":
        sampler.measure_ranges()  # both threads need the cached result

    def make_result(selftest: SelfTest | None, reason: str | None = None) -> PreparedSelfTest:
        return PreparedSelfTest(user_samples or sampler.get_seeded_samples(), selftest, reason)

    def make_selftest(runtime: ReferenceRuntime, tiles: NamedArrays, feed: NamedArrays) -> SelfTest:
        checks = compute_output_checks(
            runtime,
            model.interface.make_model_feed(feed),
            model.outputs,
            arithmetic,
            is_fp16="fp16" in (precision, arithmetic),
            is_seeded=user_input is None,
        )
        return SelfTest([x.shape for x in feed.values()], list(tiles.values()), checks)

    def compute_selftest(runtime: ReferenceRuntime) -> SelfTest:
        if user_input is not None:
            if not user_samples:
                with suppress(ReferenceRuntimeError):
                    sampler.select_seeded_inputs(runtime)  # they become the bundle's samples
            return make_selftest(runtime, user_input, user_input)
        errors = []
        for seeded in sampler.list_selftest_candidates(runtime):
            try:
                return make_selftest(runtime, seeded.tiles, seeded.expand_tiles())
            except UnstableShapeError as error:
                errors.append(error)
        raise errors[0]

    def compute_result(runtime: ReferenceRuntime) -> PreparedSelfTest:
        try:
            return make_result(compute_selftest(runtime))
        except ReferenceRuntimeError as error:
            remedy = " If it needs real inputs, name one with --selftest-input."
            return make_result(None, f"{error}{remedy if user_input is None else ''}")

    if not model.request.options.selftest:
        yield lambda: make_result(None, "It was turned off.")
        return
    with ThreadPoolExecutor(1) as pool, sampler.open_reference() as runtime:
        yield pool.submit(compute_result, runtime).result
