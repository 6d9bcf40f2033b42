"""Parsing of nbuild.toml, and its merging with the command line."""

import numpy as np
import pytest
from nbuild.driver.project import merge_project_options
from nbuild.driver.request import make_request, parse_constants
from nbuild.driver.shape_syntax import parse_shape
from nbuild.errors import NbuildError

MODEL = "r\N{LATIN SMALL LETTER E WITH ACUTE}seau.onnx"
PROJECT = f"""\
model = "{MODEL}"
target = "rpi5"
backends = ["ref"]
scale = "1/128"
[shape]
"input:0" = "1x3x8x8"
[const]
rate = 16000
[place]
"Conv*" = "ref"
"*" = "neon"
"""


def load_request(**value):
    return make_request(merge_project_options(value), "test")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_byte_order_mark_and_any_newline_are_accepted(work_dir, encoding, newline):
    (work_dir / "nbuild.toml").write_text(PROJECT, encoding, newline=newline)
    actual = load_request()
    assert (actual.model.name, actual.target.name) == (MODEL, "rpi5")
    assert actual.options.shape == {"input:0": (1, 3, 8, 8)}
    assert (actual.options.scale, actual.constants) == ((1 / 128,), {"rate": 16000})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (PROJECT.encode("utf-16"), "UTF-8"),
        (PROJECT.encode("cp1252"), "UTF-8"),
        (b'traget = "rpi5"', "Did you mean 'target'"),
        (b"\ntarget = rpi5", "line 2.*'target = rpi5'"),
        ('target =\N{NO-BREAK SPACE}"rpi5"'.encode(), "xa0"),
        (b'threads = "two"', "threads must be an integer"),
        (b'precision = "fp61"', "Did you mean 'fp16'"),
        (b"threads = true", "threads must be an integer, not True"),
        (b"outputs = ['y', 3]", "outputs must be a quoted string, not 3"),
        (b"backends = 3", "backends must be a list in square brackets, not 3"),
        (b"place.Conv = 3", "place must be a table of quoted strings, not {'Conv': 3}"),
        (b"shape = '1x3'", "shape must be a table of names and values, not '1x3'"),
        (b"const = 3", "const must be a table of names and values, not 3"),
        (b"model = 3", "model must be a quoted string, not 3"),
        (b"dump_ir = 'yes'", "dump_ir must be true or false, not 'yes'"),
        (b"dump-ir = true", "Did you mean 'dump_ir'"),
        (b"format = 2", "Upgrade"),
        (b'format = "2"', "Upgrade"),
        (b"format = 0", "must be 1, not 0. Write format = 1"),
        (b"format = true", "must be 1, not True. Write format = 1"),
        (b'format = "onnx"', "must be 1, not 'onnx'. Write format = 1"),
    ],
)
def test_invalid_file_reports_cause(work_dir, data, message):
    (work_dir / "nbuild.toml").write_bytes(data)
    with pytest.raises(NbuildError, match=f"nbuild.toml.*{message}"):
        load_request()


@pytest.mark.parametrize("value", ["1", '"1"', "1.0", "'1.0'"])
def test_format_version_may_be_quoted(work_dir, value):
    (work_dir / "camera.toml").write_text(f"format = {value}\nextends = 'rpi4'\ncores = 2")
    (work_dir / "nbuild.toml").write_text(f"format = {value}\ntarget = 'camera.toml'")
    assert load_request(model="net.onnx").target.cores == 2


def test_command_line_overrides_file(work_dir):
    (work_dir / "nbuild.toml").write_text(PROJECT, "utf-8")
    actual = load_request(target="rpi4", place={"Conv*": "opencl"})
    assert actual.target.name == "rpi4"
    assert list(actual.options.place.items()) == [("*", "neon"), ("Conv*", "opencl")]


def test_another_model_does_not_inherit_shapes(work_dir):
    (work_dir / "nbuild.toml").write_text(PROJECT, "utf-8")
    actual = load_request(model="other.onnx")
    assert (actual.target.name, actual.options.shape, actual.constants) == ("rpi5", {}, {})


def test_default_model_must_be_unique(work_dir):
    for name in ("a.onnx", "._a.onnx"):
        (work_dir / name).touch()
    assert load_request(target="rpi4").model.name == "a.onnx"
    (work_dir / "b.ONNX").touch()
    with pytest.raises(NbuildError, match=r"a\.onnx, b\.ONNX"):
        load_request(target="rpi4")


@pytest.mark.parametrize("text", ["1x0x8", "1X0X8", "1, 0, 8", "[1,0,8]", "(1, 0, 8,)", [1, 0, 8]])
def test_shape_syntax_variants(text):
    assert parse_shape(text) == (1, 0, 8)


@pytest.mark.parametrize("text", ["1x-1x8", "1xNx8", "1.5", "1xx2"])
def test_invalid_shape_is_rejected(text):
    with pytest.raises(NbuildError, match="shape must be non-negative integers"):
        parse_shape(text)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("16000", 16000),
        ("True", True),
        ("1,2", [1, 2]),
        ("[[1], [2]]", [[1], [2]]),
        (".5", 0.5),
        ("+2.", 2.0),
        ("-inf", -np.inf),
    ],
)
def test_constant_syntax_variants(text, value):
    np.testing.assert_array_equal(parse_constants({"c": text})["c"], value, strict=True)


def test_dotted_name_needs_no_quotes(work_dir):
    (work_dir / "nbuild.toml").write_text("[shape]\ninput.1 = '1x3'\n[state]\nrnn.h.out = 'rnn.h'")
    table = merge_project_options({"model": "net.onnx"})
    assert (table["shape"], table["state"]) == ({"input.1": "1x3"}, {"rnn.h.out": "rnn.h"})


def test_tilde_expands_to_home_directory(work_dir, monkeypatch):
    monkeypatch.setenv("HOME", str(work_dir))
    (work_dir / "nbuild.toml").write_text("model = '~/net.onnx'\nout = '~/out'")
    assert merge_project_options({}) == {"model": f"{work_dir}/net.onnx", "out": f"{work_dir}/out"}


@pytest.mark.parametrize("name", ["shape", "const"])
def test_option_below_table_header_gets_hint(work_dir, name):
    (work_dir / "nbuild.toml").write_text(f"[{name}]\nx = [1]\nprecision = 'fp16'")
    with pytest.raises(NbuildError, match="precision is an option, move it above"):
        merge_project_options({})


@pytest.mark.parametrize(
    "value",
    [
        "1x3x0..80",
        "1,3,0..80",
        "[1, 3, 0 .. 80]",
        " 1 X 3..3 X 0..80 ",
        [1, 3, "0..80"],
        [1, "3", [0, 80]],
        (np.int64(1), 3, range(81)),
    ],
)
def test_range_syntax_variants(value):
    assert parse_shape(value) == (1, 3, (0, 80))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("80..2", r"lower bound first: 2\.\.80"),
        *((x, "a range such as") for x in ("1..", "..8", "1-8", "1...8", "-1..8", "", "9" * 30)),
        *((x, "a range such as") for x in (1.5, True, [1, 2, 3], range(0, 8, 2))),
    ],
)
def test_invalid_range_is_rejected(value, message):
    with pytest.raises(NbuildError, match=message):
        make_request({"model": "m", "target": "rpi5", "dim": {"n": value}}, "test")


def test_run_time_shape_keys_merge_with_command_line(work_dir):
    (work_dir / "nbuild.toml").write_text(
        "max_extent = 9\ninputs = 'a, b*'\n[dim]\nn = '1..8'\npast.length = [0, 4]\nk = 64"
    )
    options = load_request(model="net.onnx", target="rpi5", dim={"n": "2..3"}).options
    assert options.dim == {"n": (2, 3), "past.length": (0, 4), "k": 64}
    assert (options.max_extent, options.inputs) == (9, ("a", "b*"))
