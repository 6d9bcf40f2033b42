"""The benchmark script, and the sections of the docs that it generates."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import networks
from support.c_tools import capture_output
from support.tools import require_llvm_mca

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "benchmarks/run.py"


def test_script_measures_refreshes_and_draws_results(tmp_path):
    require_llvm_mca()
    text = """net (float[1, n, 64] x) => (float[1, n, 64] y) { y = MatMul (x, w) }"""
    onnx.save(networks.parse_network(text, w=(64, 64)), tmp_path / "product.onnx")
    np.savez(tmp_path / "product.inputs.npz", x=np.ones((1, 96, 64), "f4"))
    results, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    output = capture_output(sys.executable, SCRIPT, tmp_path, "-t", "rpi5", "--results", results)
    assert "| product |" in output
    (row,) = json.loads(results.read_text())
    assert row["cycles"] > 96 * 64 * 64 / 8  # the Cortex-A76's arithmetic limit
    assert 0.25 <= row["busiest_share"] < 0.4

    results.write_text(json.dumps([row | {"cycles": 1}]))
    capture_output(
        sys.executable, SCRIPT, tmp_path, "--results", results, "--refresh", "--no-threaded"
    )
    (refreshed,) = json.loads(results.read_text())
    assert refreshed["cycles"] == pytest.approx(row["cycles"], rel=0.05)

    results.write_text(json.dumps([row | {"baselines": {"other": 3 * row["cycles"]}}]))
    assert "3.00x" in capture_output(sys.executable, SCRIPT, "--results", results, "--chart", chart)
    assert all(label in chart.read_text() for label in ("3.00x", "modelled cycles", "other"))


def test_summary_reports_lowest_median_and_geometric_mean(tmp_path):
    row = json.loads((ROOT / "benchmarks/results.json").read_text())[0] | {"cycles": 100}
    baselines = {"a": {"x": 100, "y": 900}, "b": {"x": 200}, "c": {"x": 3200}, "d": {}}
    rows = [row | {"model": name, "baselines": cycles} for name, cycles in baselines.items()]
    (tmp_path / "results.json").write_text(json.dumps(rows))
    output = capture_output(sys.executable, SCRIPT, "--results", tmp_path / "results.json")
    assert "| 3 | 1.00x | 2.00x | 4.00x |" in output


@pytest.mark.parametrize("name", ["README.md", "docs/performance.md"])
def test_document_matches_stored_results(name, tmp_path):
    copy = Path(shutil.copy(ROOT / name, tmp_path))
    results = ROOT / "benchmarks/results.json"
    capture_output(sys.executable, SCRIPT, "--results", results, "--document", copy)
    assert copy.read_text() == (ROOT / name).read_text()
