import numpy as np
import pytest
from nbuild.driver.pipeline import Compilation
from nbuild.driver.request import make_request
from support.commands import random_normal, run_cli, write_model

MODEL_TEXT = """net (float[2] x) => (float[2] y) {
    [square] a = Mul(x, x)
    b = Neg(a)
    [back] y = Div(b, x)
}"""


def test_fp16_ranges_cover_all_samples(work_dir):
    table = {
        "model": write_model(work_dir / "net.onnx", MODEL_TEXT),
        "target": "rpi5",
        "precision": "fp16",
    }
    sample = {"x": np.float32([[1, 2], [-300, 0]])}
    ranges = Compilation(make_request(table | {"sample": sample}, "test")).lower().settings.ranges
    assert ranges == pytest.approx({"x": 300, "square": 9e4, "b": 9e4, "back": 300})


def test_inspect_reports_fp32_layers_with_reasons(work_dir):
    text = """net (float[1, 16] x) => (float[1, 16] y, float[1, 16] z) {
        [mild] a = MatMul(x, w)
        [odds] y = Softmax(a)
        [loud] z = MatMul(a, large)
    }"""
    write_model(
        work_dir / "net.onnx", text, w=random_normal(16, 16), large=np.full((16, 16), 1e5, "f4")
    )
    inspect = ("inspect", "net.onnx", "--target", "rpi5", "--precision", "fp16")
    notes = [line for line in run_cli(*inspect).splitlines() if "Stays in fp32" in line]
    assert len(notes) == 2 and "(Softmax odds)" in "".join(notes)
    assert "(MatMul loud). Stays in fp32: its largest weight is 1e+05." in "".join(notes)
    run_cli(*inspect, "--html", "page.html")
    assert "its largest weight is 1e+05" in (work_dir / "page.html").read_text()


def test_fp16_is_rejected_for_target_without_it(work_dir):
    write_model(work_dir / "net.onnx", MODEL_TEXT)
    assert "no fp16 arithmetic" in run_cli("-t", "rpi4", "--precision", "fp16", status=1)
