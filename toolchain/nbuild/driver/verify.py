"""Runs `verify`, and supplies the steps that need the compiler: default samples and cut builds."""

import glob
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nbuild.bundle.bundle import NO_DEVICE, Bundle, RemoteRunner
from nbuild.data.arrays import NamedArrays
from nbuild.driver.build import build_bundle
from nbuild.driver.request import BuildRequest
from nbuild.verification.bundle_verifier import BundleVerifier
from nbuild.verification.comparison import VerificationCriteria
from nbuild.verification.verdict import Verdict


def verify_bundle(
    bundle: Bundle,
    samples: Sequence[NamedArrays] = (),
    on: RemoteRunner | None = None,
    announce: Callable[[str], None] = lambda step: None,
    criteria: VerificationCriteria = VerificationCriteria(),  # noqa: B008
) -> Verdict:
    """Check each plan that can run here. Without `samples`, use those of the build."""
    criteria = replace(criteria, is_seeded=not samples and bundle.report["samples"] == "seeded")
    verifier = BundleVerifier(criteria, on, _build_cut, announce)
    return verifier.verify_bundle(
        bundle, lambda: (samples, []) if samples else _load_default_samples(bundle)
    )


def _load_default_samples(bundle: Bundle) -> tuple[list[NamedArrays], list[NamedArrays]]:
    """Return the samples of the build, and seeded ones of the other sizes that it accepts.

    If the build did not run the reference, its seeded samples are selected now.
    """
    report = bundle.report
    is_given = report["samples"] == "given"
    samples = bundle.samples if is_given or report["selftest"] else []
    has_dynamic_input = any(spec.is_dynamic for spec in bundle.interface.model_inputs)
    is_dynamic = has_dynamic_input or report.get("has_data_dependent_shapes")
    if samples and not is_dynamic:
        return samples, []
    from nbuild.driver.pipeline import Compilation

    request = replace(_recreate_request(bundle), sample=samples if is_given else None)
    sampler = Compilation(request).sampler
    with sampler.open_reference() as runtime:
        samples = samples or [x.expand_tiles() for x in sampler.select_seeded_inputs(runtime)]
        return sampler.extend_samples(runtime, samples) if is_dynamic else (samples, [])


def _build_cut(
    bundle: Bundle, tensors: Sequence[str], samples: Sequence[NamedArrays], output_directory: Path
) -> Bundle:
    """Build the model of `bundle` with `tensors` as its outputs, for the plan that ran last."""
    request = _recreate_request(bundle)
    pins = request.options.place | ({} if bundle.fallback_reason else _pin_nodes(bundle))
    options = replace(request.options, outputs=tuple(tensors), selftest=False, state={}, place=pins)
    cut, _ = build_bundle(
        replace(
            request,
            out=output_directory,
            options=options,
            sample=list(samples),
            allow_unmatched_pins=True,
        )
    )
    cut.device = NO_DEVICE if bundle.fallback_reason else bundle.device
    return cut


def _recreate_request(bundle: Bundle) -> BuildRequest:
    build_spec = bundle.build_spec
    return BuildRequest(
        build_spec.model,
        build_spec.target,
        bundle.path,
        build_spec.options,
        build_spec.constants,
        None,
    )


def _pin_nodes(bundle: Bundle) -> dict[str, str]:
    """Return each node's backend. A cut's smaller partitions would otherwise leave their device."""
    backends_by_node = defaultdict(set)
    for decision in bundle.report["placement"] if bundle.report["fallback_plans"] else ():
        for node in decision["nodes"]:
            backends_by_node[glob.escape(node["name"])].add(decision["backend"])
    return {name: names.pop() for name, names in backends_by_node.items() if len(names) == 1}
