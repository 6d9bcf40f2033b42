"""Builds are reproducible, and a changed request never reuses a stale bundle."""

import os
import shutil

import nbuild
import numpy as np
import onnx
import pytest
from support.commands import (
    random_normal,
    read_tree,
    run_cli,
    run_onnx_runtime,
    spawn_cli,
    write_conv_model,
    write_model,
)

BUILD_ARGUMENTS = ("net.onnx", "--target", "aarch64")


def test_build_is_reproducible_across_directories_and_hash_seeds(work_dir, conv_bundle):
    model = write_conv_model(
        work_dir / "a $directory's nam\N{LATIN SMALL LETTER E WITH ACUTE}/net.onnx"
    )
    environment = os.environ | {"PYTHONHASHSEED": "7", "TZ": "Asia/Tokyo"}
    with spawn_cli(
        *BUILD_ARGUMENTS, "-o", "../elsewhere", cwd=model.parent, env=environment
    ) as build:
        assert build.communicate()[1] == ""
    assert read_tree(work_dir / "elsewhere") == read_tree(conv_bundle.path)


def test_bundle_is_rebuilt_only_after_a_change(work_dir, conv_bundle):
    shutil.copytree(conv_bundle.path, "out")
    write_conv_model(work_dir / "net.onnx")
    assert "is up to date" in run_cli(*BUILD_ARGUMENTS)
    (work_dir / "out/bin/net").unlink()
    assert "Built" in run_cli(*BUILD_ARGUMENTS)
    assert "Built" in run_cli(*BUILD_ARGUMENTS, "--threads", 1)


def test_non_ascii_paths_in_files_work_under_ascii_locale(work_dir):
    name = "r\N{LATIN SMALL LETTER E WITH ACUTE}seau"
    text = "net (float[2] x, float[2] k) => (float[2] y) { a = Mul(x, w) y = Add(a, k) }"
    model = onnx.load(write_model(work_dir / "net.onnx", text, w=np.float32([2, 3])))
    options = {"location": f"{name}.data", "size_threshold": 0}
    onnx.save(model, f"{name}.onnx", save_as_external_data=True, **options)
    np.save(f"{name}.npy", np.float32([10, 20]))
    (work_dir / f"{name}.toml").write_text("extends = 'host'", "utf-8")
    (work_dir / "board.toml").write_text(f"extends = '{name}.toml'", "utf-8")
    project = (
        f"model = '{name}.onnx'\ntarget = 'board.toml'\nout = '{name}'\nconst.k = '{name}.npy'"
    )
    (work_dir / "nbuild.toml").write_text(project, "utf-8")
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    for expected in ("Built", "is up to date"):
        with spawn_cli("--no-selftest", env=environment) as build:
            stdout, stderr = build.communicate()
        assert stderr == "" and expected in stdout
    assert nbuild.Bundle(name).run({"x": [1, 1]})["y"].tolist() == [12, 23]


@pytest.mark.parametrize("is_external", [False, True])
def test_changed_weights_with_same_size_and_mtime_trigger_rebuild(work_dir, is_external):
    x = random_normal(1, 3, 6, 8)
    for seed in (0, 1):
        plain = write_conv_model(work_dir / "plain.onnx", seed)
        (work_dir / "net.data").unlink(missing_ok=True)
        options = {"location": "net.data", "size_threshold": 0}
        onnx.save(onnx.load(plain), "net.onnx", save_as_external_data=is_external, **options)
        for path in work_dir.glob("net.*"):
            os.utime(path, (1, 1))
        actual = nbuild.build("net.onnx", "aarch64", "out").run({"x": x})
        np.testing.assert_allclose(actual["y"], run_onnx_runtime(plain, x=x)["y"], atol=1e-4)
    for path in work_dir.glob("net.*"):
        path.unlink()
    assert nbuild.verify("out")  # from its own copy of the model
