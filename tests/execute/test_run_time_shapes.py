"""Run-time shapes through Python, `nbuild run`, bin/NAME, a bare-metal image and the profiler."""

import json

import nbuild
import numpy as np
import pytest
from nbuild import NbuildError
from nbuild.profile import profile
from support.c_tools import capture_output
from support.commands import random_normal, run_cli, write_model
from support.tools import require_system_emulator

MODEL = """
net (float[1, n, 4] x, bool[n] keep) => (y, kept, noise) {
    y = MatMul(x, w)
    kept = Compress<axis = 1>(y, keep)
    noise = RandomUniform<shape = [3]>()
}
"""
WEIGHTS = random_normal(4, 5)


def make_feed(*keep):
    return {"x": random_normal(1, len(keep), 4), "keep": np.array(keep, bool)}


FEEDS = [make_feed(1, 0, 1), make_feed(), make_feed(0, 0), make_feed(*[1] * 8)]


def build_bundle(directory, target):
    model = write_model(directory / "net.onnx", MODEL, w=WEIGHTS)
    return nbuild.build(model, target, directory / "out", sample=FEEDS, selftest=False)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return build_bundle(tmp_path_factory.mktemp("linux"), "host")


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    require_system_emulator()
    return build_bundle(tmp_path_factory.mktemp("baremetal"), "qemu-virt")


def assert_outputs_match(outputs, feed):
    y = feed["x"] @ WEIGHTS
    for name, expected in (("y", y), ("kept", y[:, feed["keep"]])):
        np.testing.assert_allclose(outputs[name], expected, atol=1e-5, strict=True)


def run_program(bundle, directory, feed, *options, status=0):
    for name, array in feed.items():
        np.save(directory / name, array)
    paths = [f"{spec.name}.npy" for spec in (*bundle.inputs, *bundle.outputs)]
    output = capture_output(bundle.program, *options, *paths, status=status, cwd=directory)
    names = () if status else [spec.name for spec in bundle.outputs]
    return {name: np.load(directory / f"{name}.npy") for name in names} or output


def test_bundle_records_bounds_and_ragged_samples(bundle):
    spec, entry = bundle.inputs[0], bundle.report["inputs"][0]
    assert (spec.min_shape, spec.shape) == ((1, 0, 4), (1, 8, 4))
    assert (entry["axis_names"], entry["bytes"]) == ([None, "n", None], 128)
    for stored, feed in zip(bundle.samples, FEEDS, strict=True):
        np.testing.assert_array_equal(stored["x"], feed["x"], strict=True)


def test_summaries_show_ranges(bundle, work_dir):
    run_cli("inspect", bundle.path, "--html", "page.html")
    for text in (run_cli("inspect", bundle.path), (work_dir / "page.html").read_text()):
        assert all(x in text for x in ("float32[1, 0..8, 4]", "n=0..8", "at the upper bounds"))
    assert "x: float32 (1, 0..8, 4)" in capture_output(bundle.program, "--info")


def test_samples_of_different_sizes_run_in_one_session(bundle):
    results = bundle.run_many(FEEDS, seed=5)
    with bundle.session(seed=5) as session:
        for outputs, feed in zip(results, FEEDS, strict=True):
            assert_outputs_match(outputs, feed)
            np.testing.assert_equal(session.run(feed), outputs)
    draws = [*results, bundle.run(FEEDS[0])]
    assert len({outputs["noise"].tobytes() for outputs in draws}) == len(draws)


def test_bare_metal_image_matches_linux(bundle, image):
    results = (each.run_many(FEEDS, seed=2**64 - 1) for each in (image, bundle))
    for outputs, expected, feed in zip(*results, FEEDS, strict=True):
        assert_outputs_match(outputs, feed)
        np.testing.assert_array_equal(outputs["noise"], expected["noise"])


def test_run_command_takes_a_directory(bundle, work_dir):
    (work_dir / "in").mkdir()
    for index, feed in enumerate(FEEDS):
        np.savez(f"in/{index}.npz", **feed)
    run_cli("run", bundle.path, "-i", "in", "-o", "out.npz", "--seed", "5")
    stored = np.load("out.npz")
    for index, feed in enumerate(FEEDS):
        assert_outputs_match({name: stored[f"{name}[{index}]"] for name in ("y", "kept")}, feed)
    np.testing.assert_array_equal(stored["noise"][0], bundle.run(FEEDS[0], seed=5)["noise"])
    outputs = json.loads(run_cli("run", bundle.path, "-i", "in/2.npz", "--json"))["outputs"]
    assert outputs["kept"]["shape"] == [1, 0, 5]


@pytest.mark.parametrize("feed", FEEDS)
def test_program_takes_shapes_from_files(bundle, tmp_path, feed):
    outputs = run_program(bundle, tmp_path, feed | {"x": np.asfortranarray(feed["x"])}, "--seed=7")
    assert_outputs_match(outputs, feed)
    np.testing.assert_array_equal(outputs["noise"], bundle.run(feed, seed=7)["noise"])


def test_program_stacks_frames_only_of_one_shape(bundle, tmp_path):
    feeds = [make_feed(1, 0, 1), make_feed(0, 1, 1) | {"x": random_normal(1, 3, 4, seed=1)}]
    frames = {name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]}
    outputs = run_program(bundle, tmp_path, frames, "--frames=2")
    for index, feed in enumerate(feeds):
        assert_outputs_match({name: x[index] for name, x in outputs.items()}, feed)
    frames["keep"][1] = True
    message = run_program(bundle, tmp_path, frames, "--frames=2", status=1)
    assert "kept is 2 in frame 0 and 3 in frame 1" in message


@pytest.mark.parametrize(
    ("feed", "python_message", "program_parts"),
    [
        (
            make_feed(*[1] * 9),
            r"\[1, 0\.\.8, 4\], not \[1, 9, 4\]\. Build again with a wider range",
            ["(1, 9, 4)", "(1, 0..8, 4)"],
        ),
        (
            make_feed(1, 1, 1) | {"keep": np.ones(6, bool)},
            "on n: it is 3 on axis 1 of 'x', and 6 on axis 0 of 'keep'",
            ["keep", " 3", " 6"],
        ),
    ],
)
def test_invalid_shape_error_names_values(bundle, tmp_path, feed, python_message, program_parts):
    with pytest.raises(NbuildError, match=python_message):
        bundle.run(feed)
    message = run_program(bundle, tmp_path, feed, status=1)
    assert all(part in message for part in program_parts)


@pytest.mark.parametrize("seed", [-1, 2**64, 1.5])
def test_invalid_seed_is_rejected(bundle, seed):
    with pytest.raises(NbuildError, match="seed must be an integer"):
        bundle.run(FEEDS[0], seed=seed)
    assert "--seed takes" in capture_output(bundle.program, f"--seed={seed}", status=2)


@pytest.mark.parametrize("fixture", ["bundle", "image"])
def test_profile_is_at_the_shapes_of_its_input(request, fixture):
    result = profile(request.getfixturevalue(fixture), FEEDS[0])
    assert result.dims["n"] == 3 and sorted(result.dims.values()) == [2, 3]
    assert sum(stage.multiply_adds for stage in result.stages) == 3 * 4 * 5
    assert any(stage.shapes.endswith("1x2x5") for stage in result.stages)
