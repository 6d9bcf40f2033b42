"""Bundles, configuration files, card images and board directories of release 0.1.0 still work.

released/artifacts/README.md describes the files.
"""

import json
import shutil
import subprocess
from pathlib import Path

import nbuild
import numpy as np
import onnx
import pytest
from deploy.bundles import compute_checksum, run_command
from deploy.card_images import extract_card_files, read_program_image
from deploy.emulated_board import start_board
from support.tools import require_program, require_system_emulator

ARTIFACTS = Path(__file__).parent / "released/artifacts"
ARCHIVE = ARTIFACTS / "artifacts.tar.xz"
MEAN, SCALE, DECAY = np.array([123.7, 116.3, 103.5]), 1 / 58, 0.5  # as in nbuild.toml


@pytest.fixture(autouse=True)
def extract_artifacts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run(["tar", "-xf", ARCHIVE], check=True)
    shutil.copy("linux/model/model.onnx", "net.onnx")


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    with start_board(tmp_path_factory.mktemp("board")) as board:
        yield board


def compute_next_total(image, total):
    """The model in NumPy, for one float image of shape [3, 4, 4]."""
    weights = onnx.numpy_helper.to_array(onnx.load("net.onnx").graph.initializer[0])
    patches = np.lib.stride_tricks.sliding_window_view(image, (3, 3), axis=(1, 2))
    return np.einsum("cyxij,fcij->fyx", patches, weights).mean((1, 2)) + DECAY * total


def assert_camera_stream_is_correct(bundle_path):
    frames = np.random.default_rng(1).integers(0, 256, (3, 1, 4, 4, 3), dtype=np.uint8)
    np.savez("frames.npz", image=frames)
    run_command("run", bundle_path, "--input", "frames.npz", "--output", "result.npz")
    total = 0
    for bgr, scores in zip(frames[:, 0], np.load("result.npz")["scores"], strict=True):
        total = compute_next_total(((bgr[..., ::-1] - MEAN) * SCALE).transpose(2, 0, 1), total)
        np.testing.assert_allclose(scores[0], np.tanh(total), atol=1e-5)


@pytest.mark.parametrize("name", ["linux", "baremetal"])
def test_run_matches_reference(name):
    if name == "baremetal":
        require_system_emulator()
    rng = np.random.default_rng(0)
    image, total = rng.random((1, 3, 4, 4), np.float32), rng.random((1, 4), np.float32)
    np.savez("inputs.npz", image=image, total=total)
    run_command("run", name, "--input", "inputs.npz", "--output", "result.npz")
    expected, actual = compute_next_total(image[0], total), np.load("result.npz")
    np.testing.assert_allclose(actual["next_total"], expected, atol=1e-5)
    np.testing.assert_allclose(actual["scores"], np.tanh(expected), atol=1e-5)


def test_run_applies_pixels_and_state():
    assert_camera_stream_is_correct("camera")


@pytest.mark.parametrize("name", ["linux", "camera", "baremetal"])
def test_verify_passes_until_a_file_is_modified(name):
    if name == "baremetal":
        require_system_emulator()
    run_command("verify", name)
    Path(name, "lib/libnet.a").write_bytes(b"modified")
    assert "lib/libnet.a" in run_command("verify", name, status=1).output


@pytest.mark.parametrize("name", ["linux", "camera"])
def test_selftest_passes(name):
    arguments = ["qemu-aarch64", "-cpu", "cortex-a53", f"{name}/bin/net", "--selftest"]
    assert subprocess.check_output(arguments, text=True).startswith("PASS")


@pytest.mark.parametrize("name", ["linux", "camera"])
def test_inspect_reports_stored_stages(name):
    stored = json.loads(Path(name, "report.json").read_text())
    assert json.loads(run_command("inspect", name, "--json").stdout)["stages"] == stored["stages"]
    assert "Tanh" in run_command("inspect", name).stdout
    run_command("inspect", name, "--html", "page.html")
    assert "Tanh" in Path("page.html").read_text()


def test_profile_links_with_stored_runtime():
    stages = json.loads(run_command("profile", "camera", "--modelled", "--json").stdout)["stages"]
    assert len(stages) == len(nbuild.Bundle("camera").report["stages"])
    assert all(stage["calls"] == 1 and stage["cost"] > 0 for stage in stages)


def test_rebuild_from_stored_configuration_replaces_bundle():
    for path in ARTIFACTS.glob("*.toml"):
        shutil.copy(path, ".")
    Path("camera/notes.txt").write_text("user data")
    old = nbuild.Bundle("camera")
    old_settings = old.build_spec.target, old.build_spec.options
    run_command("build")
    new = nbuild.Bundle("camera")
    assert (new.build_spec.target, new.build_spec.options) == old_settings
    assert new.report["fingerprint"] != old.report["fingerprint"]
    files = {
        str(path.relative_to("camera")) for path in Path("camera").rglob("*") if path.is_file()
    }
    assert files == {"notes.txt", "report.json", *new.report["files"]}
    assert_camera_stream_is_correct("camera")


def test_flash_and_verify_on_board(board):
    assert "PASS" in run_command("flash", "camera", "ssh://board/opt/new").stdout
    expected = compute_checksum(nbuild.Bundle("camera"))
    assert board.compute_checksum("/opt/new/current/bin/net") == expected
    run_command("verify", "camera", "--board", "ssh://board")


@pytest.fixture
def board_url(board):
    """A directory to which 0.1.0 flashed `linux` and then `camera`."""
    archive = subprocess.check_output(["tar", "-cf", "-", "board"])
    script = "rm -rf /opt/board && tar -C /opt -xf -"
    subprocess.run([board.ssh, "board", script], input=archive, check=True)
    return "ssh://board/opt/board"


def assert_is_current(board, bundle_path):
    expected = compute_checksum(nbuild.Bundle(bundle_path))
    assert board.compute_checksum("/opt/board/current/bin/net") == expected


def test_rollback_of_released_board_directory(board, board_url):
    assert "up to date" in run_command("flash", "camera", board_url).stdout
    run_command("flash", "--rollback", board_url)
    assert_is_current(board, "linux")


def test_upgrade_and_rollback_of_released_board_directory(board, board_url):
    nbuild.build("net.onnx", out="upgrade", shape={"image": "1x3x5x5"}, const={"decay": DECAY})
    run_command("flash", "upgrade", board_url)
    assert_is_current(board, "upgrade")
    assert board.run_script("ls -A /opt/board").split() == [".nbuild", "current"]
    assert len(board.run_script("ls /opt/board/.nbuild").split()) == 2
    run_command("flash", "--rollback", board_url)
    assert_is_current(board, "camera")


def test_released_card_image_is_updated_without_prompt(tmp_path):
    require_program("mcopy", package="mtools")
    Path("notes.txt").write_bytes(b"user data")
    subprocess.run(["mcopy", "-i", "card.img@@4M", "notes.txt", "::"], check=True)
    run_command("flash", "baremetal", "card.img")
    files = extract_card_files("card.img", tmp_path)
    assert b"arm_64bit=1" in files.pop("config.txt")
    expected_image = read_program_image(nbuild.Bundle("baremetal"))
    assert files == {"kernel8.img": expected_image, "notes.txt": b"user data"}
