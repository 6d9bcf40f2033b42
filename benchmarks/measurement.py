"""Measures one model on one target, and stores the results as JSON."""

import csv
import json
import os
import tempfile
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path

import nbuild
import numpy as np
import onnx
from nbuild.profile import profile

THREAD_COUNT = 4

_BASELINES_PATH = Path(__file__).with_name("baselines.csv")


@dataclass(frozen=True)
class BenchmarkResult:
    model: str
    target: str
    arithmetic: str
    cycles: int  # modelled, on one thread
    baselines: dict[str, int]  # the cycles of each other engine
    arena_bytes: int
    code_bytes: int
    build_seconds: float  # of CPU time
    open_instructions: int
    busiest_share: float | None  # the busiest of THREAD_COUNT threads, relative to a single thread

    @property
    def key(self) -> tuple[str, str, str]:
        return self.target, self.arithmetic, self.model

    @property
    def best_baseline(self) -> str | None:
        return min(self.baselines, key=self.baselines.__getitem__, default=None)

    @property
    def speedup(self) -> float | None:
        return min(self.baselines.values()) / self.cycles if self.baselines else None


def load_results(path: Path) -> list[BenchmarkResult]:
    return [BenchmarkResult(**row) for row in json.loads(path.read_text())]


def save_results(results: Iterable[BenchmarkResult], path: Path) -> None:
    """Write one result per line, for readable diffs."""
    path.write_text("[\n" + ",\n".join(json.dumps(asdict(result)) for result in results) + "\n]\n")


def group_results(
    results: Iterable[BenchmarkResult],
) -> dict[tuple[str, str], list[BenchmarkResult]]:
    """Group by (target, arithmetic). Targets keep their order; wider arithmetic comes first."""
    groups: dict[tuple[str, str], list[BenchmarkResult]] = {}
    for result in results:
        groups.setdefault((result.target, result.arithmetic), []).append(result)
    targets, arithmetics = [target for target, _ in groups], ["fp32", "fp16", "int8"]
    keys = sorted(groups, key=lambda key: (targets.index(key[0]), arithmetics.index(key[1])))
    return {key: groups[key] for key in keys}


def measure_model(model: Path, target: str, precision: str, is_threaded: bool) -> BenchmarkResult:
    """Raise NbuildError if the bundle does not match ONNX Runtime."""
    options = {"precision": precision, "name": "net", **_read_input_options(model)}
    with tempfile.TemporaryDirectory() as directory:
        start_time = _read_cpu_seconds()
        bundle = nbuild.build(model, target, Path(directory, "serial"), threads=1, **options)
        build_seconds = _read_cpu_seconds() - start_time
        if not (verdict := nbuild.verify(bundle, bundle.build_spec.samples[0])):
            raise nbuild.NbuildError(f"verification failed. {verdict.cause}")
        serial = profile(bundle, modelled=True)
        if serial.unit != "modelled cycles" or serial.open_instructions is None:
            raise nbuild.NbuildError(serial.method)
        busiest_share = None
        if is_threaded:
            out = Path(directory, "parallel")
            parallel_bundle = nbuild.build(model, target, out, threads=THREAD_COUNT, **options)
            parallel = profile(parallel_bundle, threads=THREAD_COUNT, modelled=True)
            busiest_share = parallel.busiest_instructions / serial.busiest_instructions
    report = bundle.report
    return BenchmarkResult(
        model=model.stem,
        target=target,
        arithmetic=report["arithmetic"],
        cycles=round(serial.total),
        baselines=_read_baseline_cycles(model.stem, target, report["arithmetic"]),
        arena_bytes=report["arena_bytes"],
        code_bytes=report["code_bytes"],
        build_seconds=round(build_seconds, 1),
        open_instructions=serial.open_instructions,
        busiest_share=busiest_share,
    )


def _read_cpu_seconds() -> float:
    """Of this process and its finished children. Unlike wall time, it hardly depends on load."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def _read_baseline_cycles(model: str, target: str, arithmetic: str) -> dict[str, int]:
    with _BASELINES_PATH.open(newline="") as file:
        for row in csv.DictReader(file):
            key = row.pop("model"), row.pop("target"), row.pop("arithmetic")
            if key == (model, target, arithmetic):
                return {engine: int(cycles) for engine, cycles in row.items() if cycles}
    return {}


def _read_input_options(model: Path) -> dict[str, object]:
    """Derive `sample`, `shape` and `const` (the scalar integers) from NAME.inputs.npz."""
    path = model.with_suffix(".inputs.npz")
    if not path.exists():
        return {}
    input_names = {value.name for value in onnx.load(model, load_external_data=False).graph.input}
    arrays = {name: array for name, array in np.load(path).items() if name in input_names}
    constants = {
        name: array.item()
        for name, array in arrays.items()
        if array.ndim == 0 and array.dtype.kind == "i"
    }
    sample = {name: array for name, array in arrays.items() if name not in constants}
    shapes = {name: list(array.shape) for name, array in sample.items() if array.ndim}
    return {"sample": sample, "shape": shapes, "const": constants}
