import json
import re
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import nbuild
import numpy as np
import pytest
from click.testing import CliRunner
from nbuild.cli import cli
from nbuild.profile import llvm_mca, profile
from nbuild.target import CacheSpec, load_target
from support import networks
from support.tools import require_llvm_mca


@pytest.fixture(scope="module")
def bundle():
    return nbuild.build(networks.make_conv_network(), "rpi5")


@pytest.fixture(scope="module")
def serial_profile(bundle):
    require_llvm_mca()
    return profile(bundle, modelled=True)


def test_modelled_cycles_are_consistent_and_below_peak(serial_profile):
    assert serial_profile.unit == "modelled cycles"
    assert 0.99 < sum(stage.share for stage in serial_profile.stages) <= 1
    for stage in serial_profile.stages:
        assert stage.cost == pytest.approx(stage.counts.core_cycles + stage.counts.miss_cycles)
        assert stage.counts.core_cycles >= stage.counts.instructions / 8
    stem = serial_profile.stages[
        [stage.multiply_adds > 0 for stage in serial_profile.stages].index(True)
    ]
    assert stem.multiply_adds >= 33 * 31 * 24 * 27
    assert 0 < stem.share_of_peak <= 1


def test_open_takes_under_ten_thousand_instructions(serial_profile):
    assert 0 < serial_profile.open_instructions < 10_000


def test_four_threads_divide_instructions(bundle, serial_profile):
    parallel_profile = profile(bundle, threads=4, modelled=True)
    assert 0.25 <= parallel_profile.busiest_instructions / serial_profile.busiest_instructions < 0.5


def test_warm_run_misses_only_caches_smaller_than_working_set():
    """With 128 KiB read and 128 KiB written, each line misses a small cache once."""
    target = load_target("rpi5")
    core = replace(target.core, caches=(CacheSpec(16, 3, 4), CacheSpec(4096, 5, 16)))
    model = networks.parse_network("net (float[32768] x) => (float[32768] y) { y = Neg (x) }")
    (stage,) = profile(nbuild.build(model, replace(target, core=core)), modelled=True).stages
    l1_misses, l2_misses = stage.counts.misses
    assert (l1_misses, l2_misses) == (pytest.approx(4096, rel=0.01), 0)
    assert stage.counts.miss_cycles == 3 * l1_misses


def test_pipeline_model_distinguishes_latency_from_throughput():
    require_llvm_mca()
    model = llvm_mca.find_pipeline_model(load_target("rpi5"))
    dependent = np.full(800, 0x4E3ECFE0, np.uint32)  # fmla v0.4s, v31.4s, v30.4s
    independent = dependent + np.arange(800, dtype=np.uint32) % 16
    scalar = np.full(800, 0x91000400, np.uint32)  # add x0, x0, #1
    statistics = model.simulate_streams([dependent, independent, scalar])
    assert statistics[0].cycles_per_instruction >= 2
    assert statistics[1].cycles_per_instruction == pytest.approx(0.5, rel=0.05)
    assert [entry.vector_share for entry in statistics] == [1, 1, 0]


def test_instructions_are_counted_without_llvm_mca(bundle, serial_profile, monkeypatch):
    monkeypatch.setattr(llvm_mca, "_LLVM_VERSIONS", ())
    counted = profile(bundle, modelled=True)
    assert (counted.unit, counted.milliseconds) == ("instructions", None)
    assert "apt install llvm" in counted.method
    expected = [stage.counts.instructions for stage in serial_profile.stages]
    assert [stage.cost for stage in counted.stages] == expected


@pytest.mark.parametrize(("target", "unit"), [("host", "nanoseconds"), ("qemu-virt", "cycles")])
def test_loop_iterations_appear_in_json_trace_and_table(target, unit, tmp_path):
    if unit == "cycles":
        require_llvm_mca()
    looping = nbuild.build(networks.make_loop_network(), target)
    np.savez(tmp_path / "in.npz", x=np.ones((1, 16)), trips=17)
    arguments = ["profile", str(looping.path), "-i", str(tmp_path / "in.npz")]
    result = CliRunner().invoke(cli, [*arguments, "--json", "--trace", str(tmp_path / "trace")])
    report = json.loads(result.stdout)
    assert report["unit"].endswith(unit)
    (matmul,) = (stage for stage in report["stages"] if stage["multiply_adds"])
    assert (matmul["calls"], matmul["multiply_adds"]) == (17, 17 * 256)

    trace = json.loads((tmp_path / "trace").read_text())
    events = [event for event in trace["traceEvents"] if "ts" in event]
    calls = {stage["index"]: stage["calls"] for stage in report["stages"] if stage["calls"]}
    assert Counter(event["args"]["stage"] for event in events) == calls
    assert all(a["ts"] + a["dur"] == pytest.approx(b["ts"]) for a, b in pairwise(events))

    table = CliRunner().invoke(cli, arguments).stdout
    assert re.search(r"17 +[\d.]+% .*MatMul\S* product", table)
    assert ("Real time" if target == "host" else "Modelled, not measured") in table
