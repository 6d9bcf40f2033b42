"""Times the OpenCL backend on this machine's first device.

    python benchmarks/opencl.py MODEL.onnx...

For every model, it compares the GEMMs with CLBlast's SGEMM (libclblast-dev), and the startup time
with and without the program cache. Dynamic shapes come from MODEL.inputs.npz.
"""

import argparse
import math
import os
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import nbuild
import numpy as np
from nbuild import compile, emit, lowering, passes
from nbuild.backends.base import Settings
from nbuild.frontend.onnx.importer import convert_model
from nbuild.frontend.onnx.reader import read_model
from nbuild.ir import ops
from nbuild.ir.builder import Builder
from nbuild.ir.dtypes import F32
from nbuild.ir.shapes import Shape
from nbuild.ir.tensor import Tensor, constant
from nbuild.lowering.program import Program, RunStep
from nbuild.target import load_target

HOST_SETTINGS = Settings(load_target("host"))


@dataclass(frozen=True)
class GemmProblem:
    batch: int
    m: int
    n: int
    k: int
    b_layout: str  # "weights" for a constant; else the layout, "rows" or "transposed"


def read_input_shapes(model: Path) -> dict[str, Shape]:
    path = model.with_suffix(".inputs.npz")
    return {name: array.shape for name, array in np.load(path).items()} if path.exists() else {}


def collect_gemm_problems(model: Path) -> list[GemmProblem]:
    problems = []
    graph = convert_model(read_model(model), read_input_shapes(model))
    for op in passes.optimize(graph, HOST_SETTINGS).walk_ops():
        if isinstance(op, ops.Conv) and op.is_pointwise and op.groups == 1:
            *pixels, n = op.output.shape
            problems.append(GemmProblem(1, math.prod(pixels), n, op.inputs[0].shape[-1], "weights"))
        elif isinstance(op, ops.MatMul):
            *batch, m, n = op.output.shape
            b_layout = "rows" if op.inputs[1].has_dense_rows else "transposed"
            problems.append(GemmProblem(math.prod(batch), m, n, op.inputs[0].shape[-1], b_layout))
    return list(dict.fromkeys(problems))


def lower_problems(problems: list[GemmProblem]) -> Program:
    builder, outputs = Builder(), []
    inputs: list[Tensor] = []
    for index, problem in enumerate(problems):
        builder.sources = (ops.Source(str(index), "MatMul"),)
        inputs.append(Tensor(f"a{index}", (problem.batch, problem.m, problem.k), F32))
        a = inputs[-1].view()
        if problem.b_layout == "weights":
            b = constant(
                np.random.default_rng(0).standard_normal((problem.k, problem.n)) / problem.k, F32
            )
        else:
            order = (0, 1, 2) if problem.b_layout == "rows" else (0, 2, 1)
            shape = tuple((problem.batch, problem.k, problem.n)[axis] for axis in order)
            inputs.append(Tensor(f"b{index}", shape, F32))
            b = inputs[-1].view().permute(order)
        outputs.append(builder.matmul(a, b))
    graph = builder.build_graph(inputs, outputs, [f"c{index}" for index in range(len(outputs))])
    return lowering.lower(graph, HOST_SETTINGS, ["opencl"])


def compare_gemm_times(model: Path, directory: Path) -> None:
    problems = collect_gemm_problems(model)
    program = lower_problems(problems)
    compile.compile_bundle(
        emit.write_sources(program, "net", directory / "src"), HOST_SETTINGS.target, directory
    )
    sources = [Path(__file__).with_name("opencl_gemm.c"), directory / "lib/libnet.a"]
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", f"-I{directory}/include"]
    flags += [f"-I{directory}/src/runtime/include", "-lclblast", "-lOpenCL", "-ldl", "-pthread"]
    subprocess.run(["cc", *sources, *flags, "-o", directory / "gemm"], check=True)

    lines = []
    for index, problem in enumerate(problems):
        step_indices = [
            step_index
            for step_index, step in enumerate(program.plans[0].steps)
            if isinstance(step, RunStep) and ops.Source(str(index), "MatMul") in step.stage.sources
        ]
        fields = (step_indices[0], step_indices[-1], problem.batch, problem.m, problem.n, problem.k)
        lines.append(" ".join(map(str, fields)))
    output = subprocess.check_output([directory / "gemm"], input="\n".join(lines), text=True)
    device, *rows = output.splitlines()
    print(f"{model.stem} on {device}\n batch      M     N     K  B           nbuild CLBlast (us)")
    speedups = []
    for problem, row in zip(problems, rows, strict=True):
        nbuild_time, clblast_time = (float(seconds) * 1e6 for seconds in row.split())
        speedups.append(clblast_time / nbuild_time)
        sizes = f"{problem.batch:6} {problem.m:6} {problem.n:5} {problem.k:5}"
        times = f"{nbuild_time:7.0f} {clblast_time:7.0f}"
        print(f"{sizes}  {problem.b_layout:10} {times} {speedups[-1]:6.1f}x")
    mean = statistics.geometric_mean(speedups)
    print(f"lowest {min(speedups):.1f}x, geometric mean {mean:.1f}x")


def compare_startup_times(model: Path, directory: Path) -> None:
    """Startup time is that of a process that opens a session and runs once."""
    bundle = nbuild.build(
        model, "host", directory / "out", backends="opencl", shape=read_input_shapes(model)
    )
    # The drivers' own caches would hide the compilation time.
    environment = os.environ | {"POCL_KERNEL_CACHE": "0", "CUDA_CACHE_DISABLE": "1"}

    def time_startup(*options: str) -> str:
        before = os.times()
        command = [bundle.program, "--selftest", "--device=0", *options]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        *_, user, system, wall = np.subtract(os.times(), before)
        return f"{wall:.2f} s ({user + system:.2f} s of CPU)"

    uncached = time_startup()
    cold, warm = (time_startup(f"--cache-dir={directory}/cache") for _ in range(2))
    print(f"startup without a cache {uncached}; cold cache {cold}; warm cache {warm}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    for model in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as directory:
            compare_gemm_times(model, Path(directory))
            compare_startup_times(model, Path(directory))


if __name__ == "__main__":
    main()
