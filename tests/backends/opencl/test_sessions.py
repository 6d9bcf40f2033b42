"""Tests the backend's C on PoCL, with every OpenCL call intercepted by spy.h."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from nbuild.ir.builder import Builder
from nbuild.ir.dtypes import F32, I64
from nbuild.ir.ops import Source
from nbuild.ir.tensor import Tensor, constant
from support.commands import ROOT
from support.harness import Library, lower_graph

HERE = Path(__file__).parent
INCLUDES = [f"-I{ROOT}/runtime_c/{directory}" for directory in ("include", "backends")]


@pytest.fixture(scope="module")
def run_scenario(tmp_path_factory):
    builder = Builder()
    inputs = Tensor("x", (6, 8), F32), Tensor("indices", (6, 1), I64), Tensor("z", (6, 8), F32)
    x, indices, z = (tensor.view() for tensor in inputs)
    doubled = builder.matmul(x, constant(2 * np.eye(8), F32))
    builder.sources = (Source("pick", "Gather"),)
    y = builder.map(lambda a, b: a + b, builder.gather(doubled, 0, indices), z)
    program = lower_graph(builder.build_graph(inputs, [y], ["y"]), "host", ["opencl"])
    library = Library(program, tmp_path_factory.mktemp("sessions"))
    wrap = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=free"
    command = library.link(HERE / "sessions.c", *INCLUDES, "-rdynamic", wrap)

    def run_scenario(*arguments, **environment):
        result = subprocess.run(
            [*command, *arguments], env=os.environ | environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()

    return run_scenario


def test_declarations_match_khronos_headers():
    command = ["gcc", "-fsyntax-only", "-Werror", *INCLUDES, HERE / "declarations.c"]
    subprocess.run(command, check=True)


@pytest.mark.parametrize("scenario", ["cycles", "threads"])
def test_overlapping_sessions_share_a_context_and_leak_nothing(run_scenario, scenario, tmp_path):
    run_scenario(scenario, tmp_path)


def test_failure_of_any_call_leaves_other_sessions_working(run_scenario, tmp_path):
    outcomes = [line.split("\t") for line in run_scenario("failures", tmp_path)[1:]]
    failed = {(phase, call) for phase, call, status, _ in outcomes if status != "0"}
    assert failed >= {
        ("open", "clGetPlatformIDs"),  # finding the device
        ("open", "clCreateCommandQueue"),  # creating the context
        ("open", "clBuildProgram"),  # before the load
        ("open", "clSetKernelArg"),  # after the load
        ("run", "clEnqueueNDRangeKernel"),
        ("run", "clEnqueueCopyBuffer"),
        ("run", "clEnqueueReadBuffer"),
        ("close", "clReleaseKernel"),  # before the unload
        ("close", "clReleaseProgram"),  # after the unload
    }
    # A rejected cached program is recompiled, and destroy_context cannot return an error.
    harmless = {"clCreateProgramWithBinary", "clBuildProgram"}
    harmless |= {"clReleaseCommandQueue", "clReleaseContext"}
    for _, call, status, message in outcomes:
        if status == "0":
            assert call in harmless
        else:
            assert message.startswith("opencl: ") and message.endswith("CL_OUT_OF_RESOURCES")
            assert call in message or call.startswith("clRelease")


def test_out_of_range_index_fails_only_that_run(run_scenario):
    assert run_scenario("bad_index") == ["Gather pick: an index is out of range"] * 2


def test_host_blocks_only_for_results(run_scenario):
    # The first upload, on an idle queue; the output; and the `failed_step` word.
    assert run_scenario("waits") == ["3"]


def test_cache_entry_is_replaced_after_driver_update(run_scenario, tmp_path):
    cache = tmp_path / "not" / "yet there"
    assert run_scenario("once", cache) + run_scenario("once", cache) == ["compiled", "cached"]
    assert run_scenario("once", cache, SPY_UPDATE="1") == ["compiled"]
    assert run_scenario("once", cache, SPY_UPDATE="1") == ["cached"]
    assert len(list(cache.iterdir())) == 1


def test_corrupt_cache_entry_is_rebuilt(run_scenario, tmp_path):
    run_scenario("once", tmp_path)
    (entry,) = tmp_path.iterdir()
    intact = entry.read_bytes()
    flipped = intact[:-99] + bytes([intact[-99] ^ 1]) + intact[-98:]
    for damaged in (b"", intact[:30], intact[:-1], intact + b"\0", flipped):
        entry.write_bytes(damaged)
        assert run_scenario("once", tmp_path) == ["compiled"]
    assert run_scenario("once", tmp_path) == ["cached"]


def test_unwritable_cache_is_ignored(run_scenario, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert run_scenario("once", tmp_path / "file") == ["compiled"]
    assert (tmp_path / "file").read_text() == "mine"
