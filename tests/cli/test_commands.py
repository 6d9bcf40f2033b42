import io
import json
import os
import pty
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
from nbuild.cli import cli
from PIL import Image
from support.commands import (
    NBUILD_COMMAND,
    random_normal,
    read_tree,
    run_cli,
    run_onnx_runtime,
    write_conv_model,
    write_model,
)

COMMANDS = cli.list_commands(None)


def test_default_command_builds_only_model_and_prints_summary(work_dir):
    write_conv_model(work_dir / "2 my-model.onnx")
    output = run_cli("--target", "aarch64")
    for arguments in (
        "Compiling for aarch64",
        "Backends",
        "RAM",
        "Weights",
        "Code",
        "nbuild verify out",
    ):
        assert arguments in output
    assert (work_dir / "out/bin/net_2_my_model").is_file()
    (work_dir / "nbuild.toml").write_text('target = "aarch64"')
    assert "is up to date" in run_cli()


def test_run_writes_and_prints_the_outputs(work_dir, conv_bundle):
    x = random_normal(1, 3, 6, 8)
    expected = run_onnx_runtime(conv_bundle.build_spec.model, x=x)["y"]
    np.savez("in.npz", x=np.asfortranarray(x.astype(">f8")))
    np.save("x.npy", x)
    run_cli("run", conv_bundle.path, "--input", "in.npz", "--output", "result.npz")
    np.testing.assert_allclose(np.load("result.npz")["y"], expected, atol=1e-4)
    output = json.loads(run_cli("run", conv_bundle.path, "-i", "x=x.npy", "--json"))
    np.testing.assert_allclose(output["outputs"]["y"]["values"], expected, atol=1e-4)


@pytest.mark.parametrize(
    "line",
    [
        "run out -i in.npz -o in.npz",
        "run out -i x=x.npy -o link.npy",
        "run out -i in.npz -o out/model/samples.npz",
        "verify out -i . --junit in.npz",
        "profile out --trace out/report.json",
        "inspect net.onnx --html net.onnx",
        "inspect out --html out/report.json",
        "quantize net.onnx -c in.npz -o in.npz",
    ],
)
def test_output_path_cannot_be_an_input(work_dir, conv_bundle, line):
    shutil.copytree(conv_bundle.path, "out")
    write_conv_model(work_dir / "net.onnx")
    np.savez("in.npz", x=random_normal(1, 3, 6, 8))
    np.save("x.npy", random_normal(1, 3, 6, 8))
    os.symlink("x.npy", "link.npy")
    before = read_tree(work_dir)
    assert "is also an input" in run_cli(*line.split(), status=1)
    assert read_tree(work_dir) == before


def test_run_preserves_output_mode_and_rejects_json_suffix(work_dir, conv_bundle):
    np.savez("in.npz", x=random_normal(1, 3, 6, 8))
    (work_dir / "result.npz").touch(0o600)
    run_cli("run", conv_bundle.path, "-i", "in.npz", "-o", "result.npz")
    assert list(np.load("result.npz")) == ["y"] and os.stat("result.npz").st_mode & 0o777 == 0o600
    assert ".npz" in run_cli("run", conv_bundle.path, "-i", "in.npz", "-o", "result.json", status=2)


def test_output_may_be_a_device_or_a_pipe(work_dir, conv_bundle):
    np.savez("in.npz", x=random_normal(1, 3, 6, 8))
    arguments = ("run", conv_bundle.path, "-i", "in.npz", "-o")
    run_cli(*arguments, os.devnull)
    os.mkfifo("pipe.npz")
    reader = os.open("pipe.npz", os.O_RDONLY | os.O_NONBLOCK)
    run_cli(*arguments, "pipe.npz")
    with open(reader, "rb") as pipe:
        assert np.load(io.BytesIO(pipe.read()))["y"].shape == (1, 4, 6, 8)


def test_non_executable_program_suggests_chmod(work_dir, conv_bundle):
    shutil.copytree(conv_bundle.path, "out", copy_function=shutil.copyfile)
    assert "chmod +x" in run_cli("verify", "out", status=1)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_image_without_white_level_is_rejected(work_dir, conv_bundle, dtype):
    Image.fromarray(np.ones((6, 8), dtype)).save("depth.tif")
    assert "Pass an array" in run_cli("run", conv_bundle.path, "-i", "depth.tif", status=1)


def test_missing_qemu_suggests_install_command(work_dir, conv_bundle, monkeypatch):
    monkeypatch.setenv("PATH", str(work_dir))
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert "apt install qemu-user" in run_cli("verify", conv_bundle.path, status=1)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["net.onnx"], 2, "--target"),
        (["verfy", "out"], 2, "Did you mean 'verify'"),
        (["-t", "rpi55"], 1, "Did you mean 'rpi5'"),
        (["-t", "rpi4", "missing.onnx"], 1, "missing.onnx"),
        (["-t", "rpi4", "--shape", "1x3"], 2, "NAME="),
        (["-t", "rpi4", "--name", "a-b"], 1, "C identifier"),
        (["-t", "rpi4", "--backends", "cuda"], 1, "no backend 'cuda'"),
        (["-t", "rpi4", "--outputs", "z" * 5000], 1, "not a tensor"),
        (["-t", "rpi4", "--sample", "missing.npz"], 1, "missing.npz"),
        (["run", "net.onnx"], 1, "not a bundle"),
    ],
)
def test_failure_reports_cause_and_writes_nothing(work_dir, arguments, status, message):
    write_conv_model(work_dir / "net.onnx")
    assert message in run_cli(*arguments, status=status)
    assert os.listdir(work_dir) == ["net.onnx"]


def test_inspect_of_model_matches_inspect_of_bundle(conv_bundle):
    built = json.loads(run_cli("inspect", conv_bundle.path, "--json"))
    planned = json.loads(run_cli("inspect", conv_bundle.build_spec.model, "--json"))
    assert planned["operators"] == {"Conv": 3, "Tanh": 1, "Add": 1}
    assert (planned["placement"], planned["blocks"]) == (built["placement"], built["blocks"])
    assert "Conv second" in run_cli("inspect", conv_bundle.path)


def test_inspect_reports_why_model_is_refused(work_dir):
    write_model(work_dir / "net.onnx", "net (float[n, m] x) => (float[] y) { y = Relu(x) }")
    output = run_cli("inspect", "net.onnx")
    assert "y  float32[...]" in output
    assert "float32[n, m]" in output and "--dim m=" in output


def test_inspect_rejects_unknown_backend(work_dir):
    write_conv_model(work_dir / "net.onnx")
    assert "no backend 'noen'" in run_cli("inspect", "net.onnx", "--backends", "noen", status=1)


def test_unencodable_name_is_escaped(work_dir):
    model, environment = os.fsdecode(b"mod\xe8le.onnx"), os.environ | {"PYTHONIOENCODING": "ascii"}
    write_conv_model(work_dir / model)
    arguments = [*NBUILD_COMMAND, "inspect", model, "--html", "\N{SNOWMAN}.html"]
    assert b"u2603.html" in subprocess.check_output(arguments, env=environment)
    assert "mod\\udce8le" in (work_dir / "\N{SNOWMAN}.html").read_text()


def test_targets_as_json():
    targets = {entry["name"]: entry for entry in json.loads(run_cli("targets", "--json"))}
    assert targets["rpi5"]["features"] == ["dotprod", "fp16"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_has_examples_and_reports_have_json(name):
    output = run_cli(name, "--help")
    assert f"nbuild {name}" in output.partition("Examples:")[2]
    assert "--json" in output or name == "completion"


def list_imports(*arguments):
    command = [sys.executable, "-X", "importtime", *NBUILD_COMMAND[1:], *arguments]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stderr.split())


def test_commands_import_no_unneeded_large_library(conv_bundle):
    large = {"numpy", "rich", "onnx", "onnxruntime", "jinja2", "ml_dtypes"}
    assert "click" in (actual := list_imports("--help")) and not large & actual
    rebuild = (conv_bundle.path.with_name("net.onnx"), "-t", "aarch64", "-o", conv_bundle.path)
    for arguments in (("verify", conv_bundle.path), rebuild):
        assert large & list_imports(*arguments) == {"numpy", "rich"}


@pytest.mark.parametrize(
    ("line", "completion"),
    [("ver", "verify"), ("build --target rpi5", "rpi5"), ("--targ", "--target")],
)
def test_bash_completes(line, completion):
    arguments = ["nbuild", *line.split()]
    script = f"""nbuild() {{ "$PYTHON" -m nbuild "$@"; }}
        env() {{ local -x "${{@:1:3}}"; nbuild; }}
        eval "$(nbuild completion bash)"
        COMP_WORDS=({" ".join(arguments)}) COMP_CWORD={len(arguments) - 1}
        _nbuild_completion nbuild; echo "${{COMPREPLY[@]}}" """
    environment = os.environ | {"PYTHON": sys.executable}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == [
        completion
    ]


def run_in_terminal(*arguments, **variables):
    master, slave = pty.openpty()
    environment = {key: x for key, x in os.environ.items() if key != "NO_COLOR"} | variables
    output = b""
    with subprocess.Popen(
        [*NBUILD_COMMAND, *arguments], stdout=slave, env=environment | {"TERM": "xterm"}
    ):
        os.close(slave)
        with suppress(OSError):  # a closed pseudoterminal fails with EIO
            while chunk := os.read(master, 4096):
                output += chunk
    os.close(master)
    return output


def test_color_needs_a_terminal_and_honors_no_color(conv_bundle):
    arguments = ("verify", conv_bundle.path)
    assert b"\x1b[32mok" in run_in_terminal(*arguments)
    plain = run_in_terminal(*arguments, NO_COLOR="1")
    assert b"PASS" in plain and b"\x1b" not in plain
    piped = subprocess.check_output([*NBUILD_COMMAND, *arguments])
    assert b"PASS" in piped and b"\x1b" not in piped
