"""The options that depend on the model: globs, the patterns of --state, the shapes of --sample."""

import numpy as np
import pytest
from nbuild.driver.build_cache import compute_fingerprint
from nbuild.driver.model_import import import_request
from nbuild.driver.request import make_request
from nbuild.errors import NbuildError
from PIL import Image
from support.commands import write_model

DECODER = """
net (float[1, n, 2] x, float[1, p, 2] "past.0.key", float[1, p, 2] "past.1.value")
    => (y, "present.0.key", "present.1.value") {
    hidden = Neg(x)
    "present.0.key" = Concat<axis = 1>("past.0.key", hidden)
    "present.1.value" = Concat<axis = 1>("past.1.value", hidden)
    y = Add("present.0.key", "present.1.value")
}
"""
RANGES = {"n": "1..4", "p": "0..8"}
STATE = {"present.0.key": "past.0.key", "present.1.value": "past.1.value"}


def make_model_request(work_dir, text, **options):
    model = write_model(work_dir / "net.onnx", text)
    return make_request({"model": model, "target": "rpi5", **options}, "test")


def resolve_request(work_dir, text, **options):
    return import_request(make_model_request(work_dir, text, **options))[1]


def resolve_input_shape(work_dir, declared, sample, **options):
    text = f"net (float[{declared}] x) => (y) {{ y = Neg(x) }}"
    return resolve_request(work_dir, text, sample=sample, **options).options.shape.get("x")


@pytest.mark.parametrize("state", [{"present.*": "past.*"}, {"present.*.*": "past.*.*"}])
def test_state_pattern_repeats_each_star_in_order(work_dir, state):
    assert resolve_request(work_dir, DECODER, dim=RANGES, state=state).options.state == STATE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"past.*": "present.*"}}, r"write --state present\.\*=past\.\*"),
        ({"state": {"present.*.*": "past.*"}}, r"same number of \*"),
        ({"state": {"future.*": "past.*"}}, "no output 'future"),
        ({"state": {"present.*": "old.*"}}, "no input 'old.0.key'"),
        ({"state": {"present.*": "past.*", "present.0.key": "x"}}, "two inputs"),
        ({"state": {"y": "past.0.key", **STATE}}, "two outputs"),
        ({"state": STATE, "dim": {"n": 1, "p": 0}}, "give its axis a range"),
    ],
)
def test_invalid_state_is_rejected(work_dir, options, message):
    with pytest.raises(NbuildError, match=message):
        resolve_request(work_dir, DECODER, **{"dim": RANGES, **options})


def test_globs_become_exact_names(work_dir):
    constants = {"past.*": [[[1, 2]]], "past.1.value": [[[3, 4]]]}
    request = resolve_request(
        work_dir, DECODER, dim={"n": "1..4"}, const=constants, inputs="hid*", outputs="present.*"
    )
    assert (request.options.inputs, request.options.outputs) == (("hidden",), tuple(STATE))
    assert {name: x.max() for name, x in request.constants.items()} == {
        "past.0.key": 2,
        "past.1.value": 4,
    }


@pytest.mark.parametrize(
    ("declared", "shapes", "expected"),
    [
        ("n, t, 2", [(1, 5, 2), (3, 9, 2)], ((1, 3), (5, 9), 2)),
        ("n, t, 2", [(7, 1, 5, 2)], (1, 5, 2)),
        ("1, t, 2", [(7, 5, 2), (6, 2)], (1, (5, 6), 2)),
        ("n, 2", [(7, 2)], None),
    ],
)
def test_samples_supply_open_axes(work_dir, declared, shapes, expected):
    (work_dir / "samples").mkdir()
    for index, shape in enumerate(shapes):
        np.save(f"samples/{index}.npy", np.zeros(shape))
    for sample in ("samples", [{"x": np.zeros(shape)} for shape in shapes]):
        assert resolve_input_shape(work_dir, declared, sample) == expected


@pytest.mark.parametrize(
    ("declared", "expected"),
    [("n, 3, h, w", (1, 3, (10, 20), (30, 40))), ("n, 5, w, 3", (1, 5, (10, 15), 3))],
)
def test_pictures_supply_height_and_width(work_dir, declared, expected):
    (work_dir / "pictures").mkdir()
    for size in ((30, 10), (40, 20)):
        Image.new("RGB", size).save(f"pictures/{size[0]}.png")
    assert resolve_input_shape(work_dir, declared, "pictures") == expected


def test_unnamed_sample_belongs_to_the_input_that_remains(work_dir):
    np.save("sample.npy", np.zeros((1, 5, 2)))
    request = resolve_request(work_dir, DECODER, outputs="hidden", sample="sample.npy")
    assert request.options.shape == {"x": (1, 5, 2)}
    text = "net (float[1, n, 2] x) => (y) { hidden = Neg(x) y = Abs(hidden) }"
    request = resolve_request(work_dir, text, inputs="hid*", sample="sample.npy")
    assert request.options.shape == {"hidden": (1, 5, 2)}


def test_each_option_changes_the_fingerprint(work_dir):
    samples = [{"x": np.zeros((1, 2, 2))}]
    variants = [{}, {"dim": {"n": "1..4"}}, {"dim": {"n": "1..5"}}, {"max_extent": 4}]
    variants += [{"inputs": "hidden"}, {"sample": samples}, {"sample": 2 * samples}]
    requests = [make_model_request(work_dir, DECODER, **options) for options in variants]
    assert len(set(map(compute_fingerprint, requests))) == len(variants)


@pytest.mark.parametrize(
    ("axis", "flag"), [("p", "--dim p=0..256$"), ("?", "--shape past.1.value=1x0..256x2$")]
)
def test_suggested_range_of_a_state_starts_empty(work_dir, axis, flag):
    with pytest.raises(NbuildError, match=f"--dim n=1..256 .*{flag}"):
        resolve_request(work_dir, DECODER.replace(" p,", f" {axis},"), state={"present*": "past*"})
