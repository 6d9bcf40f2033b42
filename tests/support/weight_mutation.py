"""Mutation testing of `verify`: corrupts one layer's weights at a time in a built program.

Only the comparison of outputs can detect a mutant: checksums are not used. Each MODEL.onnx has its
real input in MODEL.inputs.npz, or else in samples.npz beside it.
"""

import argparse
import itertools
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import nbuild
import numpy as np
from nbuild.verification.comparison import ReferenceComparator, VerificationCriteria

# They act on packed bytes of any type. Offsets are multiples of 4, so floats stay finite.
MUTATIONS = {
    "zero all": lambda data: bytes(len(data)),
    "zero half": lambda data: bytes(len(data) // 8 * 4) + data[len(data) // 8 * 4 :],
    "zero an eighth": lambda data: data[: len(data) * 7 // 32 * 4].ljust(len(data), b"\0"),
    "swap halves": lambda data: data[len(data) // 8 * 4 :] + data[: len(data) // 8 * 4],
}


@dataclass(frozen=True)
class WeightMutant:
    description: str
    fails_on_real_input: bool
    fails_on_seeded_inputs: bool


def changes_decision(outputs, original):
    """Return whether a top class, a label, or a probability's side of one half differs."""

    def get_decision(value, expected):
        if expected.ndim == 2 and expected.shape[1] > 1:
            return value.argmax(-1)
        if expected.dtype.kind != "f":
            return value
        return value > 0.5 if 0 <= expected.min() <= expected.max() <= 1 else None

    return any(
        not np.array_equal(get_decision(outputs[name], expected), get_decision(expected, expected))
        for name, expected in original.items()
    )


def list_weight_ranges(bundle):
    """Return the byte range of each constant that a stage reads."""
    source = (bundle.path / "src/model/model.c").read_text()
    offsets = {int(offset) for offset in re.findall(r"\{WEIGHTS, (\d+)\}", source)}
    return list(itertools.pairwise(sorted({*offsets, bundle.report["weight_bytes"]})))


def write_mutants(bundle):
    """Write each mutant over the bundle's program, and yield its description."""
    program = bundle.program.read_bytes()
    base = program.index((bundle.path / "src/model/weights.bin").read_bytes())
    try:
        for (start, end), name in itertools.product(list_weight_ranges(bundle), MUTATIONS):
            mutated = bytearray(program)
            mutated[base + start : base + end] = MUTATIONS[name](program[base + start : base + end])
            if mutated != program:
                bundle.program.write_bytes(mutated)
                yield f"{name} of bytes {start} to {end}"
    finally:
        bundle.program.write_bytes(program)


def run_mutants(bundle, real_input):
    """Yield each mutant that changes a decision. `bundle` must have seeded samples."""
    real = ReferenceComparator(bundle, [real_input])
    seeded = ReferenceComparator(bundle, bundle.samples, VerificationCriteria(is_seeded=True))

    def run_comparison(comparator):
        results = comparator.run_bundle(bundle)
        rows = comparator.compare_results(results)
        return results[0], not all(comparison.passed for row in rows for comparison in row)

    original, fails_on_real = run_comparison(real)
    assert not fails_on_real and not run_comparison(seeded)[1], "the correct build fails"
    for description in write_mutants(bundle):
        outputs, fails_on_real = run_comparison(real)
        if changes_decision(outputs, original):
            yield WeightMutant(description, fails_on_real, run_comparison(seeded)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--target", default="rpi5")
    parser.add_argument("--precision")
    options = vars(parser.parse_args())
    survivor_count = 0
    for model in options.pop("models"):
        bundle = nbuild.build(model, threads=1, **options)
        inputs = model.with_suffix(".inputs.npz")
        arrays = dict(np.load(inputs if inputs.exists() else model.with_name("samples.npz")))
        mutants = list(run_mutants(bundle, bundle.input_schema.convert_samples(arrays)[0]))
        for mutant in mutants:
            if not (mutant.fails_on_real_input and mutant.fails_on_seeded_inputs):
                print(f"SURVIVED  {mutant}")
                survivor_count += 1
        print(
            f"{model.name}: {len(mutants)} mutants change a decision. Of those, "
            f"{sum(x.fails_on_real_input for x in mutants)} fail on the real input, and "
            f"{sum(x.fails_on_seeded_inputs for x in mutants)} on the seeded inputs.",
            flush=True,
        )
    return survivor_count


if __name__ == "__main__":
    sys.exit(bool(main()))
