"""bin/NAME, as users call it on a board."""

import re

import nbuild
import numpy as np
import pytest
from nbuild import NbuildError
from support import networks, sanitize
from support.c_tools import run_on_arm


@pytest.fixture(scope="module")
def lookup():
    return nbuild.build(networks.make_gather_network(), "aarch64", name="net")


@pytest.fixture(scope="module")
def network():
    return nbuild.build(networks.make_conv_network(), "rpi5", name="net", threads=7)


def test_any_number_of_threads_gives_the_same_bits(network):
    assert max(stage["tasks"] for stage in network.report["stages"]) > 2
    feed = network.build_spec.samples[0]
    assert len({network.run(feed, threads)["y"].tobytes() for threads in (1, 2, 3, 7, 64)}) == 1


def test_nan_and_infinity_pass_through(network):
    assert np.isnan(
        network.run(sanitize.inject_special_values(network.build_spec.samples[0]))["y"]
    ).all()


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a72"])
def test_older_core_reports_missing_features(network, cpu):
    output = run_on_arm(network.program, "--selftest", cpu=cpu, status=1)
    assert re.search("lacks dotprod, fp16.* rpi5 .*--target aarch64", output)


def test_selftest_fails_on_damaged_weights(lookup, tmp_path):
    assert run_on_arm(lookup.program, "--selftest").startswith("PASS in ")
    weights, damaged = (lookup.path / "src/model/weights.bin").read_bytes(), tmp_path / "net"
    damaged.write_bytes(lookup.program.read_bytes().replace(weights, bytes(len(weights))))
    damaged.chmod(0o755)
    assert re.match("output y differs.*FAIL", run_on_arm(damaged, "--selftest", status=1), re.S)


def test_bench_counts_its_runs(lookup):
    output = run_on_arm(lookup.program, "--bench", "--runs=3", "--threads=2")
    assert re.match(r"median [\d.]+ ms.* of 3 runs on \S+ with 2 threads", output)


def test_out_of_range_index_error_names_node(lookup):
    with pytest.raises(NbuildError, match="Gather pick: an index is out of range"):
        lookup.run({"rows": [0, 7, 1], "scale": 1})


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("rows.npy", 2, "expected 5 files and got 1"),
        ("--threads 0", 2, "--threads takes a number"),
        ("--fast", 2, "see --help"),
        ("none.npy scale.npy a b c", 1, "none.npy: No such file"),
        ("scale.npy rows.npy a b c", 1, "The input rows is int64 of shape (3,)"),
        ("rows.npy scale.npy a b /dev/full", 1, "No space left"),
        ("rows.npy scale.npy a b rows.npy", 2, "rows.npy is also an input"),
    ],
)
def test_invalid_arguments_report_error(lookup, arguments, status, message, tmp_path):
    for name, array in lookup.build_spec.samples[0].items():
        np.save(tmp_path / name, array)
    assert message in run_on_arm(lookup.program, *arguments.split(), status=status, cwd=tmp_path)


def test_missing_qemu_error_names_package(lookup, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(NbuildError, match="apt install qemu-user"):
        lookup.run(lookup.build_spec.samples[0])
