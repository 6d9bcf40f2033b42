"""Builds models' sources with GCC's ASan and UBSan, and runs them on aarch64 under QEMU."""

import argparse
import sys
import tempfile
from pathlib import Path

import nbuild
import numpy as np
from nbuild.execute.program import save_inputs

from support.c_tools import SANITIZER_FLAGS, build_with_cmake, run_on_arm


def inject_special_values(sample):
    """Return `sample` with NaN, infinities and the largest finite values among its floats."""
    rng = np.random.default_rng(0)

    def inject(array):
        if array.dtype.kind != "f":
            return array
        largest = np.finfo(array.dtype).max
        special = rng.choice(
            np.array([np.nan, np.inf, -np.inf, largest, -largest], array.dtype), array.shape
        )
        return np.where(rng.random(array.shape) < 0.3, special, array)

    return {name: inject(array) for name, array in sample.items()}


def check_bundle(bundle, directory):
    build_with_cmake(bundle.path / "src", directory, flags=SANITIZER_FLAGS)
    program, cpu = directory / "bin" / bundle.name, bundle.target.qemu_cpu
    if bundle.report["selftest"]:
        assert run_on_arm(program, "--selftest", cpu=cpu).startswith("PASS")
    sample = inject_special_values(bundle.build_spec.samples[0])
    files = save_inputs([sample[spec.name] for spec in bundle.inputs], directory)
    try:
        run_on_arm(program, *files, *["/dev/null"] * len(bundle.outputs), cpu=cpu, cwd=directory)
    except AssertionError as error:
        if not str(error).strip().endswith("an index is out of range"):  # an expected error
            raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="rpi5")
    parser.add_argument("--precision")
    parser.add_argument("--backends")
    options = vars(parser.parse_args())
    models, failure_count = options.pop("models"), 0
    for model in models:
        with tempfile.TemporaryDirectory() as directory:
            try:
                check_bundle(nbuild.build(model, **options), Path(directory))
                print(f"clean  {model}", flush=True)
            except (AssertionError, nbuild.NbuildError) as error:
                print(f"FAILED {model}: {error}", flush=True)
                failure_count += 1
    print(f"{len(models) - failure_count} of {len(models)} are clean")
    return failure_count


if __name__ == "__main__":
    sys.exit(bool(main()))
