"""Brings a bundle up to date.

The compiler is imported on demand: loading it takes longer than finding a bundle up to date.
"""

from collections.abc import Callable

from nbuild.bundle import atomic_directory
from nbuild.bundle.bundle import Bundle
from nbuild.driver import build_cache
from nbuild.driver.request import BuildRequest
from nbuild.errors import NbuildError


def build_bundle(
    request: BuildRequest, report_progress: Callable[[str], None] = lambda step: None
) -> tuple[Bundle, bool]:
    """Return the bundle, and whether it was rebuilt."""
    try:
        fingerprint = build_cache.compute_fingerprint(request)
        if bundle := build_cache.find_up_to_date_bundle(request, fingerprint):
            if request.dump_ir:
                from nbuild.driver.pipeline import Compilation

                Compilation(request).lower()
            return bundle, False
        atomic_directory.check_replaceable(request.out)
        from nbuild.driver.assemble import assemble_bundle

        assemble_bundle(request, fingerprint, report_progress)
    except BrokenPipeError:  # the reader of standard output has exited
        raise
    except OSError as error:
        raise NbuildError(f"cannot build {request.out}: {error}.") from error
    return Bundle(request.out), True
