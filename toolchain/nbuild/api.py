"""The commands as Python functions. Their keywords are the keys of nbuild.toml."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from nbuild.bundle.bundle import Bundle, RemoteRunner
from nbuild.driver import build as build_driver
from nbuild.driver import verify as verify_driver
from nbuild.driver.request import BuildRequest, load_samples, make_request, parse_sample_source
from nbuild.errors import NbuildError
from nbuild.target import Target
from nbuild.verification.comparison import VerificationCriteria, parse_tolerance
from nbuild.verification.verdict import Verdict

if TYPE_CHECKING:
    from nbuild.quantizer.pipeline import QuantizationResult

AnyPath = str | os.PathLike[str]


@runtime_checkable
class InMemoryModel(Protocol):
    """An `onnx.ModelProto`."""

    def SerializeToString(self) -> bytes: ...


def build(
    model: AnyPath | InMemoryModel,
    target: AnyPath | Target = "aarch64",
    out: AnyPath | None = None,
    **options: Any,
) -> Bundle:
    """Compile a model. Without `out`, the bundle's directory is deleted with the object."""
    work_directory = Path(tempfile.mkdtemp(prefix="nbuild-"))
    try:
        options |= {"target": target, "out": out or work_directory / "out"}
        bundle, _ = build_driver.build_bundle(
            _make_api_request(model, options, work_directory, "nbuild.build")
        )
    except BaseException:
        shutil.rmtree(work_directory)
        raise
    remove_work_directory = weakref.finalize(
        bundle, shutil.rmtree, work_directory, ignore_errors=True
    )
    if out:
        remove_work_directory()
    return bundle


def inspect(
    model: AnyPath | InMemoryModel, target: AnyPath | Target = "aarch64", **options: Any
) -> dict[str, Any]:
    """Plan a model without compiling it. `Bundle.report` has the same keys for a built one."""
    from nbuild.driver.inspection import inspect_model

    options |= {"target": target}
    with tempfile.TemporaryDirectory(prefix="nbuild-") as directory:
        return inspect_model(_make_api_request(model, options, Path(directory), "nbuild.inspect"))


def quantize(
    model: AnyPath,
    calibration: AnyPath | Mapping[str, Any] | Sequence[Mapping[str, Any]],
    out: AnyPath | None = None,
    max_error: str | float | None = None,
    keep_float: Sequence[str] = (),
    **options: Any,
) -> "QuantizationResult":
    """Write an int8 model, by default beside the float one. `calibration` may be arrays."""
    from nbuild.quantizer.pipeline import quantize_model
    from nbuild.quantizer.request import make_quantize_request

    if (source := parse_sample_source(calibration, "calibration")) is None:
        raise NbuildError("calibration must be a path, or arrays.")
    model_path, output_path = _require_path(model, "model"), Path(out) if out else None
    return quantize_model(
        make_quantize_request(model_path, source, output_path, max_error, keep_float, options)
    )


def verify(
    bundle: Bundle | AnyPath,
    inputs: AnyPath | Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    on: RemoteRunner | None = None,
    against: AnyPath | None = None,
    tolerance: str | float | None = None,
) -> Verdict:
    """Check a bundle's files and self-test, and compare its outputs with ONNX Runtime.

    `inputs` default to the samples of the build. `against` is another reference model, and
    `tolerance` the largest relative error, such as "1%" or 0.01.
    """
    reference = None if against is None else _require_path(against, "against")
    criteria = VerificationCriteria(reference, parse_tolerance(tolerance))
    bundle = bundle if isinstance(bundle, Bundle) else Bundle(bundle)
    normalization = bundle.build_spec.options.input_normalization
    samples = load_samples(
        parse_sample_source(inputs, "inputs"), bundle.input_schema, normalization
    )
    return verify_driver.verify_bundle(bundle, samples, on, criteria=criteria)


def flash(
    bundle: Bundle | AnyPath | None,
    *destinations: AnyPath,
    rollback: bool = False,
    firmware: AnyPath | None = None,
    no_selftest: bool = False,
    dry_run: bool = False,
    yes: bool = False,
) -> dict[str, str]:
    """Return the result at each destination. If any fails, raise once the others have finished."""
    from nbuild.deploy.destination import FlashOptions
    from nbuild.deploy.flash import flash_destinations

    if not destinations or (bundle is None and not rollback):
        raise NbuildError("flash needs a bundle, and then at least one destination.")
    if rollback or bundle is None:
        bundle = None
    elif not isinstance(bundle, Bundle):
        bundle = Bundle(bundle)
    options = FlashOptions(dry_run, Path(firmware) if firmware else None, no_selftest)
    paths = [os.fspath(destination) for destination in destinations]
    results = list(flash_destinations(bundle, paths, options, lambda _: yes))
    if failures := [str(result) for result in results if not result]:
        raise NbuildError("\n".join(failures))
    return {result.destination: result.message for result in results}


def _make_api_request(
    model: AnyPath | InMemoryModel, options: Mapping[str, Any], work_directory: Path, origin: str
) -> BuildRequest:
    """An option that is None takes its default."""
    if isinstance(model, InMemoryModel):
        (path := work_directory / "net.onnx").write_bytes(model.SerializeToString())
    else:
        path = _require_path(model, "model")
    table = {key: value for key, value in options.items() if value is not None}
    return make_request({"target": "aarch64", **table, "model": path}, origin)


def _require_path(value: object, parameter: str, expected: str = "a path") -> Path:
    if not isinstance(value, str | os.PathLike):
        raise NbuildError(f"{parameter} must be {expected}, not a {type(value).__name__}.")
    return Path(value)
