"""An fp16 build reports each overflow that it causes, and no other."""

import nbuild
import numpy as np
import pytest
from nbuild.ir import ops
from nbuild.ir.dtypes import F16, F32
from nbuild.ir.expr import call, cast, clamp, where
from nbuild.ir.tensor import constant
from support import neon
from support.batch import Batch
from support.commands import random_normal, run_onnx_runtime, write_model
from support.harness import CallFailedError, Library, lower_graph
from support.opencl_drivers import get_layer_test_environment

NB_ERROR_OVERFLOW = 8
SETUPS = [("neon", "rpi5"), ("neon", "rpi4"), ("ref", "host"), ("opencl", "host")]
WINDOW = ops.Window((3, 3), (1, 1), (1, 1), (1, 1))


def make_input(batch, value, shape, dtype=F16):
    return batch.given(np.full(shape, value, dtype))


def add_convolution(batch, x, weight=8, groups=1):
    channel_count = x.shape[-1]
    weights = constant(np.full((channel_count, 3, 3, channel_count // groups), weight, F16))
    return batch.conv(x, weights, None, WINDOW, x.shape[1:3], groups)


def add_layer(batch, name, make_output):
    batch.sources = (ops.Source(name, "Layer"),)
    batch.expect(name, make_output(), tolerance=1e-2)


def build_library(batch, backend, target, directory):
    program = lower_graph(batch.whole(), target, [backend], precision="fp16", run_passes=False)
    return Library(program, directory)


@pytest.mark.parametrize(("backend", "target"), SETUPS)
def test_overflow_in_any_layer_and_thread_names_the_stage(backend, target, tmp_path):
    batch, shape = Batch(), (1, 9, 5, 11)

    def make_x(dtype=F16):
        return make_input(batch, 1, shape, dtype)

    layers = {
        "narrow": lambda: batch.map(lambda x: x * 2, make_x(F32), dtype=F16),
        "square": lambda: batch.map(lambda x: x * x, make_x()),
        "exp": lambda: batch.map(lambda x: call("exp", x / 1000), make_x()),
        "dense": lambda: add_convolution(batch, make_x()),
        "depthwise": lambda: add_convolution(batch, make_x(), groups=shape[-1]),
        "matmul": lambda: batch.matmul(make_x(), make_input(batch, 8, (1, 9, 11, 3))),
        "pool": lambda: batch.pool(batch.map(lambda x: x + 999, make_x()), "add", WINDOW, (9, 5)),
    }
    input_names = {}
    for name, make_output in layers.items():
        input_names[name] = f"x{len(batch.feed)}"
        add_layer(batch, name, make_output)
    library, driver = (
        build_library(batch, backend, target, tmp_path),
        get_layer_test_environment(backend),
    )
    batch.check(library.run(batch.feed, **driver))
    # The caller's thread computes the first row, and a worker the last.
    for index, (name, input_name) in enumerate(input_names.items()):
        values = batch.feed[input_name].copy()
        values[0, -(index % 2), -1, -1] = 60000
        with pytest.raises(
            CallFailedError, match=f"Layer {name}: fp16 overflow.*--sample"
        ) as error:
            library.run(batch.feed | {input_name: values}, **driver)
        assert error.value.status == NB_ERROR_OVERFLOW


@pytest.mark.parametrize(("backend", "target"), SETUPS)
def test_benign_overflow_is_not_reported(backend, target, tmp_path):
    batch, shape, lowest = Batch(), (1, 4, 5, 11), np.finfo(F32).min

    def make_conv_output(weight):
        return add_convolution(batch, make_input(batch, 1, shape), weight)

    def make_mask():
        return batch.given(np.where(np.arange(11) % 2, lowest, 0).astype(F32))

    functions = {
        "logistic": lambda x: 1 / (1 + call("exp", x)),
        "elu": lambda x: where(x < 0, call("expm1", x), x),
        "sigmoid": lambda x: call("sigmoid", -x),
        "tanh": lambda x: call("tanh", x),
        "explicit cast": lambda x: cast(x * 999, F16),
        "cast and clamp": lambda x: clamp(cast(x * 999, F16), 0, 6),
    }
    layers = {
        name: lambda function=function: batch.map(function, make_conv_output(8), dtype=F16)
        for name, function in functions.items()
    } | {
        "padding lanes": lambda: batch.map(
            lambda x: (x - 900) * (x - 900), make_input(batch, 901, (11,))
        ),
        "two masks": lambda: batch.map(
            lambda x, a, b: x + a + b, make_conv_output(1), make_mask(), make_mask(), dtype=F32
        ),
        "masked softmax": lambda: batch.map(
            lambda x: x,
            batch.softmax(
                batch.map(lambda x, m: x + m, make_conv_output(1), make_mask(), dtype=F32), 3
            ),
            dtype=F16,
        ),
        "not finite": lambda: batch.map(
            lambda x: x * 2, batch.given(np.float32([np.nan, np.inf, 1])), dtype=F16
        ),
    }
    for name, make_output in layers.items():
        add_layer(batch, name, make_output)
    with neon.force_cascades():
        program = lower_graph(batch.whole(), target, [backend], precision="fp16")
    batch.check(Library(program, tmp_path).run(batch.feed, **get_layer_test_environment(backend)))


@pytest.mark.parametrize(("backend", "target"), SETUPS)
def test_overflow_of_a_partial_sum_is_never_silent(backend, target, tmp_path):
    """The exact sum is zero, and a clamp would turn an infinite one into six."""
    batch = Batch()
    weights = constant(np.repeat(np.float16([[2] * 8, [-2] * 8]), 8, axis=0))
    product = batch.matmul(make_input(batch, 30000, (4, 16)), weights)
    batch.expect("y", batch.map(lambda x: clamp(x, -6, 6), product))
    library = Library(lower_graph(batch.whole(), target, [backend], precision="fp16"), tmp_path)
    if (backend, target) == ("neon", "rpi5"):
        with pytest.raises(CallFailedError, match="fp16 overflow"):
            library.run(batch.feed)
    else:
        assert not library.run(batch.feed, **get_layer_test_environment(backend))["0: y"].any()


def test_overflow_leaves_the_state_unchanged(tmp_path):
    text = """net (float[1, 16] x, float[1, 16] h) => (float[1, 16] y, float[1, 16] h2) {
        h2 = Add(h, x)  [product] y = MatMul(h2, w) }"""
    model, x = (
        write_model(tmp_path / "net.onnx", text, w=random_normal(16, 16)),
        random_normal(1, 16),
    )
    bundle = nbuild.build(model, "rpi5", precision="fp16", state={"h2": "h"}, sample={"x": x})
    with bundle.session() as session:
        session.run({"x": x})
        with pytest.raises(nbuild.NbuildError, match="MatMul product: fp16 overflow"):
            session.run({"x": x * 1e5})
        np.testing.assert_allclose(
            session.run({"x": x})["y"], run_onnx_runtime(model, x=x, h=x)["y"], atol=0.05
        )


def test_bare_metal_reports_overflow(tmp_path):
    target = tmp_path / "a76.toml"
    target.write_text('extends = "rpi5"\nsystem = "baremetal"\nmachine = "virt"\ncores = 1')
    text = "net (float[1, 16] x) => (float[1, 16] y) { [product] y = MatMul(x, w) }"
    model, x = (
        write_model(tmp_path / "net.onnx", text, w=random_normal(16, 16)),
        random_normal(1, 16),
    )
    bundle = nbuild.build(model, target, precision="fp16", sample={"x": x})
    np.testing.assert_allclose(
        bundle.run({"x": x})["y"], run_onnx_runtime(model, x=x)["y"], atol=0.05
    )
    with pytest.raises(nbuild.NbuildError, match="MatMul product: fp16 overflow"):
        bundle.run({"x": x * 1e5})
