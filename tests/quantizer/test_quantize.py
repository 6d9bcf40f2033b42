import json

import nbuild
import numpy as np
import onnx
import pytest
from PIL import Image
from support.commands import (
    DIGITS,
    random_normal,
    run_cli,
    run_onnx_runtime,
    write_conv_model,
    write_model,
)

NETWORK = """net (float[1, 3, 8, 8] x) => (float[1, 5] y) {
    c1 = Conv <pads = [1, 1, 1, 1]> (x, w1)
    n1 = BatchNormalization(c1, gain, shift, shift, gain)
    r1 = Relu(n1)
    c2 = Conv <pads = [1, 1, 1, 1], group = 8> (r1, w2, shift)
    s2 = Sigmoid(c2)
    m2 = Mul(c2, s2)
    sum = Add(m2, r1)
    small = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (sum)
    large = Resize <mode = "nearest"> (small, , twice)
    both = Concat <axis = 1> (large, r1)
    c3 = Conv(both, w3)
    r3 = Relu(c3)
    mean = GlobalAveragePool(r3)
    row = Flatten(mean)
    scores = Gemm <transB = 1, alpha = 0.5, beta = 3.0> (row, w4, one)
    y = Softmax(scores)
}"""
WEIGHTS = {
    "w1": random_normal(8, 3, 3, 3) / 5,
    "gain": np.linspace(0.1, 2, 8, dtype=np.float32),
    "shift": random_normal(8) / 4,
    "w2": random_normal(8, 1, 3, 3) / 3,
    "twice": np.float32([1, 1, 2, 2]),
    "w3": random_normal(6, 16, 1, 1) / 4,
    "w4": random_normal(5, 6),
    "one": random_normal(1, 5) / 3,
}
CHAIN = """net (float[1, 16] x) => (float[1, 16] y) {
    [a] t1 = MatMul(x, w1)
    [b] t2 = MatMul(t1, w2)
    [c] t3 = MatMul(t2, w3)
    [d] y = MatMul(t3, w4)
}"""


def measure_error(model, quantized_model, samples):
    expected, actual = (
        [run_onnx_runtime(path, x=x)["y"] for x in samples] for path in (model, quantized_model)
    )
    return np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("network") / "net.onnx", NETWORK, 12, **WEIGHTS)
    proto = onnx.load(model)  # before opset 13, Resize cannot leave out its region
    (resize,) = (node for node in proto.graph.node if node.op_type == "Resize")
    resize.input[1] = "region"
    proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([]), "region"))
    onnx.save(proto, model)
    return model, nbuild.quantize(model, {"x": random_normal(40, 3, 8, 8)})


def test_output_is_standard_qdq_between_all_layers(network):
    model = onnx.load(network[1].path)
    onnx.checker.check_model(model, full_check=True)
    nodes, initializers = model.graph.node, {x.name: x for x in model.graph.initializer}
    producers = {name: node for node in nodes for name in node.output}
    assert {node.domain for node in nodes} == {""}
    operators = [node.op_type for node in nodes]
    # The first Relu stays, since Concat gives its result the range of a signed tensor.
    assert (operators.count("Relu"), operators.count("BatchNormalization")) == (1, 0)
    unquantized_edges = {
        (producers[name].op_type, node.op_type)
        for node in nodes
        for name in node.input
        if name in producers and "uantize" not in producers[name].op_type + node.op_type
    }
    assert unquantized_edges == {("Conv", "Relu"), ("Sigmoid", "Mul")}  # each pair is one layer
    for node in (node for node in nodes if node.op_type in ("Conv", "Gemm")):
        quantized, scales, zero_points = (
            onnx.numpy_helper.to_array(initializers[x]) for x in producers[node.input[1]].input
        )
        assert (
            quantized.dtype == np.int8
            and scales.shape == quantized.shape[:1]
            and not zero_points.any()
        )


def test_error_is_measured_on_held_out_samples(network):
    model, result = network
    assert (result.calibration_samples, result.held_out_samples) == (32, 8)
    measured = measure_error(model, result.path, random_normal(40, 3, 8, 8)[4::5, None])
    assert result.error == pytest.approx(measured, rel=1e-3) and result.error < 0.02


def test_nbuild_runs_the_result(network):
    assert nbuild.verify(nbuild.build(network[1].path, "rpi5"), {"x": random_normal(3, 3, 8, 8)})


def test_held_out_samples_do_not_set_the_ranges(work_dir):
    model, samples = write_conv_model(work_dir / "net.onnx"), random_normal(10, 3, 6, 8)
    first = nbuild.quantize(model, {"x": samples}).path.read_bytes()
    samples[4::5] *= 50
    result = nbuild.quantize(model, {"x": samples}, max_error="99%")
    assert result.path.read_bytes() == first and result.error > 0.1


def test_budget_leaves_only_sensitive_layers_in_float(work_dir):
    rotations = [np.linalg.qr(random_normal(16, 16, seed=seed))[0] for seed in range(4)]
    spike = np.float32([300, *[1] * 15])  # one large channel between b and c sets the scale
    weights = {
        "w1": rotations[0],
        "w2": rotations[1] * spike,
        "w3": rotations[2] / spike[:, None],
        "w4": rotations[3],
    }
    model, samples = write_model(work_dir / "net.onnx", CHAIN, **weights), random_normal(200, 1, 16)
    np.savez("data.npz", x=samples)
    assert "above the limit of 20%" in run_cli("quantize", model, "-c", "data.npz", status=1)
    assert not (work_dir / "net_int8.onnx").exists()
    report = json.loads(
        run_cli("quantize", model, "-c", "data.npz", "--max-error", "99%", "--json")
    )
    assert report["error"] > 0.3 and {layer["name"] for layer in report["layers"][:2]} == {"b", "c"}

    result = nbuild.quantize(model, "data.npz", max_error="5%")
    assert {layer.name for layer in result.layers if layer.precision == "fp32"} == {"b", "c"}
    assert measure_error(model, result.path, random_normal(50, 1, 16, seed=1)) < 0.05
    before = result.path.read_bytes()
    assert "no layer is left" in run_cli(
        "quantize", model, "-c", "data.npz", "--max-error", "0.01%", status=1
    )
    assert result.path.read_bytes() == before


@pytest.mark.parametrize(("low", "high"), [(0, 1), (1, 2), (-2, -1), (-1, 1), (0, 100)])
def test_clip_keeps_its_bounds(work_dir, low, high):
    text = "net (float[1, 16] x) => (float[1, 16] y) { a = MatMul(x, w) y = Clip(a, low, high) }"
    bounds = {"low": np.float32(low), "high": np.float32(high)}
    model = write_model(work_dir / "net.onnx", text, w=random_normal(16, 16) / 3, **bounds)
    samples = random_normal(100, 1, 16)
    assert measure_error(model, nbuild.quantize(model, {"x": samples}).path, samples) < 0.03


def test_shared_weights_unusual_matmuls_and_consumed_outputs(work_dir):
    text = """net (float[1, 4, 4, 4] x) => (float[1, 4, 4, 4] y, float[1, 4, 4, 4] exact) {
        exact = Sin(x)
        [up] a = ConvTranspose <group = 2> (exact, w, bias)
        [down] b = Conv <group = 2> (a, w, bias)
        c = MatMul(square, b)
        d = MatMul(c, square)
        y = MatMul(d, a)
    }"""
    weights = {
        "w": random_normal(4, 2, 1, 1),
        "bias": random_normal(4),
        "square": random_normal(4, 4),
    }
    model, samples = (
        write_model(work_dir / "net.onnx", text, **weights),
        random_normal(60, 1, 4, 4, 4),
    )
    result = nbuild.quantize(model, {"x": samples}, keep_float=["down"])
    assert sorted(layer.precision for layer in result.layers) == ["fp32"] + ["int8"] * 4
    assert measure_error(model, result.path, samples) < 0.05
    assert {x.output: x.error for x in result.outputs}["exact"] == 0


def test_tensor_names_do_not_conflict_with_scale_names(work_dir):
    text = """net (float[1, 8] x, float[1] x_scale) => (float[1, 8] y, float[1, 8] y_scale) {
        y = MatMul(x, w)
        a = Mul(y, w_scale)
        y_scale = Mul(a, x_scale)
    }"""
    model = write_model(
        work_dir / "net.onnx", text, w=random_normal(8, 8), w_scale=random_normal(8)
    )
    result = nbuild.quantize(model, {"x": random_normal(200, 8), "x_scale": random_normal(200)})
    onnx.checker.check_model(result.path, full_check=True)
    feed = {"x": random_normal(1, 8), "x_scale": random_normal(1)}
    expected, actual = run_onnx_runtime(model, **feed), run_onnx_runtime(result.path, **feed)
    for name in ("y", "y_scale"):
        np.testing.assert_allclose(
            actual[name], expected[name], atol=0.05 * np.abs(expected[name]).max()
        )


def test_images_calibrate_like_their_arrays(work_dir):
    images = np.uint8(np.load(DIGITS / "samples.npz")["image"][:20] * 255)
    (work_dir / "photos").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image[0]).save(f"photos/{index:02}.png")
    np.savez("data.npz", image=(images - 8.0) / 256)
    quantize = ("quantize", DIGITS / "digits.onnx", "--calibration")
    run_cli(*quantize, "photos", "--mean", 8, "--scale", "1/256", "-o", "a.onnx")
    assert "Error on 4 other samples" in run_cli(*quantize, "data.npz", "-o", "b.onnx")
    assert onnx.load("a.onnx").graph == onnx.load("b.onnx").graph


def test_builds_use_the_stored_preprocessing(work_dir):
    model = write_conv_model(work_dir / "net.onnx")
    pixels = np.random.default_rng(0).integers(0, 256, (10, 6, 8, 3), np.uint8)
    (work_dir / "photos").mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(f"photos/{index}.png")
    options = {"mean": [90, 120, 150], "scale": "1/70", "channels": "bgr"}
    path = nbuild.quantize(model, "photos", **options).path
    x = np.float32((pixels[:1, ..., ::-1] - np.array(options["mean"])) / 70).transpose(0, 3, 1, 2)
    expected = run_onnx_runtime(model, x=x)["y"]
    for arguments in (["--pixels", "rgb"], []):
        run_cli("build", path, "--target", "host", *arguments)
        run_cli("run", "out", "--input", "photos/0.png", "--output", "y.npz")
        assert np.linalg.norm(np.load("y.npz")["y"] - expected) < 0.1 * np.linalg.norm(expected)
    report = run_cli("build", path, "--target", "host", "--pixels", "rgb", "--scale", "1/4")
    assert "(pixel - 90,120,150) * 0.25, in BGR order" in " ".join(report.split())


def test_duplicates_are_not_held_out(work_dir):
    samples = random_normal(10, 3, 6, 8).repeat(5, axis=0)
    result = nbuild.quantize(write_conv_model(work_dir / "net.onnx"), {"x": samples})
    assert (result.calibration_samples, result.held_out_samples) == (8, 2)


def test_zero_state_is_rejected(work_dir):
    text = """net (float[1, 8] x, float[1, 8] state) => (float[1, 8] y) {
        a = MatMul(x, w)
        [recurrence] b = MatMul(state, w)
        y = Sub(a, b)
    }"""
    model = write_model(work_dir / "net.onnx", text, w=random_normal(8, 8))
    samples = {"x": random_normal(50, 8), "state": np.zeros((50, 8))}
    with pytest.raises(nbuild.NbuildError, match="'state' of layer 'recurrence' is zero"):
        nbuild.quantize(model, samples)
    assert nbuild.quantize(model, samples, keep_float=["recurrence"]).error < 0.05


def test_constant_outputs_are_rejected(work_dir):
    text = "net (float[1, 8] x) => (float[1, 8] y) { a = Gemm(x, w, bias) y = Sigmoid(a) }"
    model = write_model(
        work_dir / "net.onnx", text, w=random_normal(8, 8), bias=np.full(8, 200, np.float32)
    )
    with pytest.raises(nbuild.NbuildError, match="same outputs on every sample"):
        nbuild.quantize(model, {"x": random_normal(20, 8)})


# In each, `signal` is lost: its first 15 channels share one int8 scale with a far larger one.
@pytest.mark.parametrize(
    ("output", "nodes"),
    [
        ("float[1, 15] y", "y = Cos(signal)"),
        ("float[1, 31] y", "boxes = Sinh(x) y = Concat <axis = 1> (boxes, signal)"),
        ("bool[1, 15] y", "y = Greater(signal, threshold)"),
    ],
    ids=["constant offset", "concatenated parts", "sparse mask"],
)
def test_error_hidden_by_the_norm_is_rejected(work_dir, output, nodes):
    text = f"""net (float[1, 16] x) => ({output}) {{
        wide = MatMul(x, w)
        signal = Slice(wide, start, stop, axis)
        {nodes}
    }}"""
    weights = {"w": np.diag(np.float32([0.05] * 15 + [1000])), "threshold": np.float32(0.08)}
    model = write_model(work_dir / "net.onnx", text, **weights, start=[0], stop=[15], axis=[1])
    with pytest.raises(nbuild.NbuildError, match="of its variation"):
        nbuild.quantize(model, {"x": random_normal(100, 16)})
    assert not (work_dir / "net_int8.onnx").exists()
    (result,) = nbuild.quantize(model, {"x": random_normal(100, 16)}, max_error="90%").outputs
    assert result.error < 0.1 and result.variation_error > 0.8


def test_dynamic_axes_are_inferred_and_preserved(work_dir):
    text = "net (float[n, 3, h, w] x) => (float[n, 4, h, w] y) { y = Conv(x, k) }"
    model = write_model(work_dir / "net.onnx", text, k=random_normal(4, 3, 1, 1))
    result = nbuild.quantize(model, {"x": random_normal(10, 3, 9, 9)})
    assert measure_error(model, result.path, random_normal(1, 2, 3, 5, 7) / 2) < 0.05


def test_samples_of_different_lengths_calibrate_one_model(work_dir):
    text = """net (float[n, t, 8] x) => (float[n, t, 4] y, int64[n, t] labels) {
        a = MatMul(x, w1)
        b = Relu(a)
        y = MatMul(b, w2)
        labels = ArgMax <axis = 2, keepdims = 0> (y)
    }"""
    weights = {"w1": random_normal(8, 16), "w2": random_normal(16, 4)}
    model = write_model(work_dir / "net.onnx", text, **weights)
    samples = [{"x": random_normal(1, length, 8, seed=length)} for length in range(2, 32)]
    result = nbuild.quantize(model, samples, dim={"t": "1..64"})
    assert [layer.precision for layer in result.layers] == ["int8"] * 2
    assert 0 < result.outputs[0].error < result.outputs[0].variation_error < 0.05
    assert measure_error(model, result.path, random_normal(3, 1, 50, 8, seed=99)) < 0.05
    with pytest.raises(nbuild.NbuildError, match=r"2\.\.20"):
        nbuild.quantize(model, samples, dim={"t": "2..20"})


def test_inputs_cut_the_written_model(work_dir):
    text = "net (float[1, t, 8] raw) => (float[1, t, 4] y) { x = Tanh(raw) y = MatMul(x, w) }"
    model = write_model(work_dir / "net.onnx", text, w=(weights := random_normal(8, 4)))
    samples = [{"x": random_normal(1, length, 8, seed=length)} for length in range(20, 30)]
    result = nbuild.quantize(model, samples, inputs=["x"])
    x = random_normal(1, 50, 8) / 2
    np.testing.assert_allclose(run_onnx_runtime(result.path, x=x)["y"], x @ weights, atol=0.15)


def test_error_is_measured_on_both_sides_of_a_data_dependent_selection(work_dir):
    text = """net (float[200, 8] x) => (float[n, 4] y) {
        scores = MatMul(x, w1)
        is_kept = Greater(scores, zero)
        rows = Compress <axis = 0> (x, is_kept)
        noise = RandomNormalLike(rows)
        noisy = Add(rows, noise)
        y = MatMul(noisy, w2)
    }"""
    weights = {"w1": random_normal(8), "w2": random_normal(8, 4), "zero": np.float32(0)}
    model = write_model(work_dir / "net.onnx", text, **weights)
    result = nbuild.quantize(model, {"x": random_normal(20, 200, 8)})
    assert [output.output for output in result.outputs] == ["y", "scores"]
    assert all(0.002 < output.error < 0.03 for output in result.outputs)
    assert [value.name for value in onnx.load(result.path).graph.output] == ["y"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-c", "nan.npz"], "NaN"),
        (["-c", "inf.npz"], "samples with infinities"),
        (["-c", "empty"], "contains no"),
        (["-c", "zeros.npz"], "one constant value"),
        (["-c", "copies.npz"], "3 samples are identical"),
        (["-c", "a.png"], "both --mean and --scale"),
        (["-c", "a.png", "--mean", "0"], "both --mean and --scale"),
        (["-c", "a.png", "--scale", "1"], "both --mean and --scale"),
        (["-c", "data.npz", "--max-error", "2"], "such as 2%"),
        (["-c", "data.npz", "--keep-float", "frist"], "matches no layer"),
        (["-c", "data.npz", "-o", "net.onnx"], "is also an input"),
    ],
)
def test_invalid_arguments_are_rejected(work_dir, arguments, cause):
    before = write_conv_model(work_dir / "net.onnx").read_bytes()
    np.savez("data.npz", x=random_normal(3, 3, 6, 8))
    np.savez("nan.npz", x=random_normal(3, 3, 6, 8) * np.nan)
    np.savez("inf.npz", x=random_normal(3, 3, 6, 8) * np.inf)
    np.savez("zeros.npz", x=np.zeros((3, 3, 6, 8)))
    np.savez("copies.npz", x=random_normal(1, 3, 6, 8).repeat(3, axis=0))
    Image.effect_mandelbrot((8, 6), (-2, -1, 1, 1), 9).save("a.png")
    (work_dir / "empty").mkdir()
    assert cause in run_cli("quantize", "net.onnx", *arguments, status=1)
    assert [path.read_bytes() for path in work_dir.glob("*.onnx")] == [before]


def test_quantized_model_is_rejected(network):
    with pytest.raises(nbuild.NbuildError, match="quantized already"):
        nbuild.quantize(network[1].path, {"x": random_normal(3, 3, 8, 8)})


def test_default_output_replaces_only_an_earlier_result(work_dir):
    model, samples = write_conv_model(work_dir / "net.onnx"), {"x": random_normal(3, 3, 6, 8)}
    assert nbuild.quantize(model, samples).path == nbuild.quantize(model, samples).path
    foreign_model = write_conv_model(work_dir / "net_int8.onnx").read_bytes()
    with pytest.raises(nbuild.NbuildError, match="did not write it"):
        nbuild.quantize(model, samples)
    assert (work_dir / "net_int8.onnx").read_bytes() == foreign_model


def test_directory_as_model_is_rejected(work_dir):
    assert "not an ONNX file" in run_cli("quantize", ".", "-c", "data.npz", status=1)
