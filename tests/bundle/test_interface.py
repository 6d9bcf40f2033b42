"""--pixels and --state."""

import nbuild
import numpy as np
import pytest
from PIL import Image
from support.commands import random_normal, run_cli, run_onnx_runtime, write_conv_model, write_model

MEAN, SCALE = np.float32([100, 120, 140]), np.float32([0.01, 0.02, 0.03])
RNN_MODEL = """net (float[1, 4] x, float[1, 4] h, int32[2] n) => (float[1, 4] y, float[1, 4] h2) {
    mixed = Gemm(h, w, x)
    h2 = Tanh(mixed)
    y = Mul(h2, x)
}"""


@pytest.mark.parametrize(
    ("pixel_format", "channels"), [("rgb", "rgb"), ("bgr", "rgb"), ("bgr", "bgr")]
)
def test_pixel_input_matches_float_input(work_dir, pixel_format, channels):
    model = write_conv_model(work_dir / "net.onnx")
    bundle = nbuild.build(
        model, out="out", pixels=pixel_format, channels=channels, mean=MEAN, scale=SCALE
    )
    rgb = np.random.default_rng(0).integers(0, 256, (1, 6, 8, 3), np.uint8)
    pixels_by_order = {"rgb": rgb, "bgr": rgb[..., ::-1]}
    x = ((pixels_by_order[channels] - MEAN) * SCALE).transpose(0, 3, 1, 2)
    expected = run_onnx_runtime(model, x=x)["y"]
    np.testing.assert_array_equal(
        bundle.input_schema.convert_samples({"x": x})[0]["x"], pixels_by_order[pixel_format]
    )
    with pytest.raises(nbuild.NbuildError, match="Check --mean"):
        nbuild.verify(bundle, {"x": 9 * x})

    np.testing.assert_allclose(
        bundle.run({"x": pixels_by_order[pixel_format]})["y"], expected, atol=2e-4
    )
    Image.fromarray(rgb[0]).save("photo.png")
    run_cli("run", "out", "-i", "photo.png", "-o", "y.npy")
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=2e-4)
    assert nbuild.verify(bundle)


@pytest.mark.parametrize(
    ("mean", "scale", "input_scale", "zero_point"),
    [(MEAN, SCALE, 0.0313, -11), (0, 1 / 255, 1 / 255, -128)],
)
def test_pixels_and_images_are_quantized_for_int8_input(
    work_dir, mean, scale, input_scale, zero_point
):
    text = """net (int8[1, 6, 8, 3] x) => (float[1, 4, 6, 8] y) {
        planes = Transpose <perm = [0, 3, 1, 2]> (x)
        real = DequantizeLinear(planes, step, zero)
        y = Conv(real, w)
    }"""
    input_scale, zero_point = np.float32(input_scale), np.int8(zero_point)
    model = write_model(
        work_dir / "net.onnx", text, step=input_scale, zero=zero_point, w=random_normal(4, 3, 1, 1)
    )
    rgb = np.random.default_rng(0).integers(0, 256, (1, 6, 8, 3), np.uint8)
    x = np.clip(np.rint((rgb - mean) * scale / input_scale) + zero_point, -128, 127).astype(np.int8)
    expected = run_onnx_runtime(model, x=x)["y"]
    Image.fromarray(rgb[0]).save("photo.png")
    for pixels in (None, "bgr"):
        bundle = nbuild.build(
            model, out="out", pixels=pixels, mean=mean, scale=scale, sample={"x": x}
        )
        run_cli("run", "out", "-i", "photo.png", "-o", "y.npy")
        np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-4)
        assert nbuild.verify(bundle)
    np.testing.assert_allclose(bundle.run({"x": rgb[..., ::-1]})["y"], expected, atol=1e-4)
    assert nbuild.verify(bundle, {"x": rgb}).outputs[0].largest_error < 1e-4


def test_pixels_are_only_transposed_for_uint8_input(work_dir):
    text = "net (uint8[1, 3, 6, 8] x) => (float[1, 4, 6, 8] y) { a = Cast<to=1>(x) y = Conv(a, w) }"
    model = write_model(work_dir / "net.onnx", text, w=random_normal(4, 3, 1, 1) / 255)
    x = np.random.default_rng(0).integers(0, 256, (1, 3, 6, 8), np.uint8)
    bundle, bgr = nbuild.build(model, pixels="bgr"), x.transpose(0, 2, 3, 1)[..., ::-1]
    np.testing.assert_allclose(
        bundle.run({"x": bgr})["y"], run_onnx_runtime(model, x=x)["y"], atol=1e-4
    )
    np.testing.assert_array_equal(bundle.input_schema.convert_samples({"x": x})[0]["x"], bgr)
    assert nbuild.verify(bundle)
    assert "Omit --mean" in run_cli("-t", "rpi4", "--pixels", "rgb", "--mean", "9", status=1)


def test_pixel_options_must_match_channel_count(work_dir):
    write_conv_model(work_dir / "net.onnx")
    assert "image of 1 channel" in run_cli("-t", "rpi4", "--pixels", "gray", status=1)
    assert "each of the 3" in run_cli("-t", "rpi4", "--pixels", "rgb", "--mean", "1,2", status=1)


def test_state_matches_onnx_runtime_across_frames(work_dir):
    model = write_model(work_dir / "net.onnx", RNN_MODEL, w=random_normal(4, 4) / 3)
    bundle = nbuild.build(model, state={"h2": "h"}, const={"n": [0, 0]})
    assert [spec.name for spec in (*bundle.inputs, *bundle.outputs)] == ["x", "y"]
    frames, h = random_normal(30, 1, 4), np.zeros((1, 4), np.float32)
    for x, y in zip(frames, bundle.run({"x": frames})["y"], strict=True):
        expected = run_onnx_runtime(model, x=x, h=h, n=np.zeros(2, np.int32))
        np.testing.assert_allclose(y, expected["y"], atol=1e-5)
        h = expected["h2"]
    assert nbuild.verify(bundle, {"x": frames})
    with pytest.raises(nbuild.NbuildError, match="'h' starts at zero"):
        bundle.run({"x": frames[0], "h": h})


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["h=h2"], "write --state h2=h"),
        (["h3=h"], "no output 'h3'"),
        (["h2=n"], "same type and shape"),
        (["h2=h", "y=h"], "two outputs"),
        (["h2=h", "y=x"], "no output"),
    ],
)
def test_invalid_state_pair_is_rejected(work_dir, pairs, message):
    write_model(work_dir / "net.onnx", RNN_MODEL, w=random_normal(4, 4))
    assert message in run_cli("-t", "rpi4", *(f"--state={pair}" for pair in pairs), status=1)
