"""Builds an IR graph into a library, and calls it through `strict_caller.c`."""

import math
import os
import subprocess
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
from nbuild import compile, emit, lowering, passes
from nbuild.backends.base import Settings
from nbuild.backends.opencl import gemm
from nbuild.ir.dims import is_static
from nbuild.lowering import transfers
from nbuild.target import load_target

THREADS = 3
STRICT_CALLER = Path(__file__).with_name("strict_caller.c")
CROSS_LIBC = "/usr/aarch64-linux-gnu"


class CallFailedError(Exception):
    def __init__(self, status, message):
        super().__init__(f"status {status}: {message}")
        self.status = status


def lower_graph(graph, target, backends, pins=(), precision="fp32", run_passes=True, state=None):
    settings = Settings(load_target(target), THREADS, precision)
    # However small a stage is, it is split over the threads, and gets the tiles of a large one.
    with (
        mock.patch.object(transfers, "_CYCLES_PER_TASK", 1e-9),
        mock.patch.object(gemm, "_MIN_WORK_ITEMS", 1),
    ):
        graph = passes.optimize(graph, settings) if run_passes else graph
        return lowering.lower(graph, settings, backends, pins, state=state or {})


class Library:
    """A program as the library `net`, in `folder`."""

    def __init__(self, program, folder):
        self.program, self.folder, self.target = program, Path(folder), program.settings.target
        self.emulated = self.target.name != "host"
        sources = emit.write_sources(program, "net", self.folder / "src", None)
        compile.compile_bundle(sources, self.target, self.folder)
        self.link_flags, self._caller = (), None

    def link(self, source, *flags):
        """The command that runs a C file, once linked with the library."""
        path = self.folder / source.stem
        compiler = "aarch64-linux-gnu-gcc" if self.emulated else "gcc"
        options = ["-O1", "-Wall", "-Wextra", "-Werror", f"-I{self.folder}/include", "-pthread"]
        library = self.folder / "lib/libnet.a"
        subprocess.run([compiler, *options, source, library, *flags, "-o", path], check=True)
        return ["qemu-aarch64", "-cpu", self.target.qemu_cpu, path] if self.emulated else [path]

    def run(self, feed, **environment):
        """The outputs by name. `plan` then holds the name of the plan that ran."""
        return self.run_all([feed], **environment)[0]

    def run_all(self, feeds, seed=0, **environment):
        """The outputs of successive runs in one session. Shapes come from the arrays."""
        results = self.try_run_all(feeds, seed, **environment)
        for result in results:
            if isinstance(result, CallFailedError):
                raise result
        return results

    def try_run_all(self, feeds, seed=0, **environment):
        """As `run_all`, but a failed run gives its `CallFailedError`, and the session goes on."""
        self._caller = self._caller or self.link(STRICT_CALLER, *self.link_flags)
        inputs, outputs = self.folder / "inputs", self.folder / "outputs"
        with inputs.open("wb") as file:
            for feed, tensor in product(feeds, self.program.inputs):
                array = feed[tensor.name]
                shape = tensor.shape if is_static(tensor.shape) else array.shape
                file.write(np.array(shape, np.uint64).tobytes() + array.tobytes())
        done = subprocess.run(
            [*self._caller, inputs, outputs, *map(str, (THREADS, len(feeds), seed))],
            env=os.environ | {"QEMU_LD_PREFIX": CROSS_LIBC} | environment,
            capture_output=True,
            text=True,
        )
        self.plan = done.stdout.strip()
        if done.returncode or done.stderr:  # Oclgrind only prints what it finds
            raise CallFailedError(done.returncode, done.stderr[:3000])
        with outputs.open("rb") as file:
            return [self._read_result(file) for _ in feeds]

    def _read_result(self, file):
        def read_array(dtype, shape):
            return np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)

        def read_sizes(count):
            return read_array(np.dtype(np.uint64), [count]).tolist()

        if status := read_sizes(1)[0]:
            return CallFailedError(status, file.readline().decode())
        return {x.name: read_array(x.dtype, read_sizes(len(x.shape))) for x in self.program.outputs}
