"""Runs nbuild's command line, on small models in ONNX's text syntax."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from click.testing import CliRunner
from nbuild.cli import cli

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits"
NBUILD_COMMAND = [sys.executable, "-m", "nbuild"]

CONV_MODEL = """
net (float[batch, 3, 6, 8] x) => (float[batch, 4, 6, 8] y) {
    [first] a = Conv <pads = [1, 1, 1, 1]> (x, w1)
    [squash] b = Tanh(a)
    [second] c = Conv(b, w2)
    [skip] d = Add(c, b)
    [third] y = Conv(d, w3)
}
"""


def random_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def write_model(path, text, opset=17, **weights):
    header = f'<ir_version: 8, opset_import: ["": {opset}, "custom": 1]>'
    model = onnx.parser.parse_model(header + text)
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path)
    return path


def write_conv_model(path, seed=0):
    w1, w2, w3 = (
        random_normal(4, 3, 3, 3) / 4,
        random_normal(4, 4, 1, 1),
        random_normal(4, 4, 1, 1, seed=seed + 1),
    )
    return write_model(path, CONV_MODEL, w1=w1, w2=w2, w3=w3)


def run_onnx_runtime(model, **feed):
    """Run ONNX Runtime directly, independently of nbuild's verification code."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def run_cli(*arguments, status=0):
    """Run a command in this process. Return its standard output, or standard error if it fails."""
    result = CliRunner().invoke(
        cli, [str(argument) for argument in arguments], catch_exceptions=False
    )
    assert result.exit_code == status, result.output
    if status:
        assert "bug in nbuild" not in result.stderr and 0 < len(result.stderr) <= 800
    return result.stderr if status else result.stdout


def spawn_cli(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*NBUILD_COMMAND, *map(str, arguments)], **pipes | options)


def read_tree(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}
