"""The output directory is always the old bundle or the new one, and keeps users' files."""

import os
import resource
import shutil
import signal

import nbuild
import pytest
from nbuild.bundle import atomic_directory
from support.commands import read_tree, run_cli, spawn_cli, write_conv_model

BUILD_ARGUMENTS = ("net.onnx", "--target", "aarch64")


@pytest.fixture
def old_files(work_dir, conv_bundle):
    """The contents of a bundle in `out`, whose model has changed since."""
    shutil.copytree(conv_bundle.path, work_dir / "out")
    write_conv_model(work_dir / "net.onnx", seed=1)
    return read_tree(work_dir / "out")


def test_invalid_model_keeps_old_bundle(work_dir, old_files):
    (work_dir / "net.onnx").write_bytes(b"\x08junk")
    run_cli(*BUILD_ARGUMENTS, status=1)
    assert read_tree(work_dir / "out") == old_files
    assert sorted(os.listdir(work_dir)) == ["net.onnx", "out"]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_signal_keeps_old_bundle_and_leaves_no_temporary_files(work_dir, old_files, signal_number):
    def restore_sigint():  # a shell starts background jobs with SIGINT ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with spawn_cli(*BUILD_ARGUMENTS, start_new_session=True, preexec_fn=restore_sigint) as build:
        next(line for line in build.stdout if line.startswith("Compiling"))
        os.killpg(build.pid, signal_number)
        _, stderr = build.communicate()
    assert build.returncode != 0 and "Traceback" not in stderr
    assert read_tree(work_dir / "out") == old_files
    if signal_number == signal.SIGKILL:
        run_cli(*BUILD_ARGUMENTS)
    assert sorted(os.listdir(work_dir)) == ["net.onnx", "out"]


def test_write_error_keeps_old_bundle(work_dir, old_files):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    with spawn_cli(*BUILD_ARGUMENTS, preexec_fn=limit_file_size) as build:
        _, stderr = build.communicate()
    assert build.returncode == 1 and "File too large" in stderr
    assert read_tree(work_dir / "out") == old_files
    assert sorted(os.listdir(work_dir)) == ["net.onnx", "out"]


def test_concurrent_builds_leave_one_complete_bundle(work_dir, old_files):
    builds = [spawn_cli(*BUILD_ARGUMENTS, "--name", name) for name in ("one", "two", "three")]
    assert [(build.communicate()[1], build.returncode) for build in builds] == [("", 0)] * 3
    bundle = nbuild.Bundle("out")
    assert os.listdir("out/bin") == [bundle.name]
    assert not bundle.list_changed_files() and nbuild.verify(bundle)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_rebuild_keeps_user_files_and_removes_stale_files(
    work_dir, old_files, monkeypatch, can_exchange
):
    if not can_exchange:
        monkeypatch.setattr(atomic_directory, "_RENAME_EXCHANGE", 1 << 20)  # fails with EINVAL
    user_files = {"notes.txt": b"1", "src/model/custom.c": b"2", "data/deep/result.npz": b"3"}
    for name, data in user_files.items():
        (work_dir / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        (work_dir / "out" / name).write_bytes(data)
    (work_dir / "out/empty").mkdir()
    (work_dir / "out/link").symlink_to("nowhere")
    run_cli(*BUILD_ARGUMENTS, "--name", "other")
    assert user_files.items() <= read_tree(work_dir / "out").items()
    assert (work_dir / "out/empty").is_dir() and os.readlink("out/link") == "nowhere"
    assert os.listdir("out/bin") == ["other"]


def test_user_file_is_not_overwritten(work_dir, old_files):
    (work_dir / "out/bin/other").write_text("custom")
    assert "out/bin/other was not written by nbuild" in run_cli(
        *BUILD_ARGUMENTS, "--name", "other", status=1
    )
    assert read_tree(work_dir / "out") == old_files | {"bin/other": b"custom"}


@pytest.mark.parametrize("name", ["src/model/model.c", "include/net.h", "lib/libnet.a"])
def test_modified_generated_file_stops_rebuild(work_dir, old_files, name):
    modified = old_files[name] + b"/* edited */"
    (work_dir / "out" / name).write_bytes(modified)
    assert f"modified: out/{name}." in run_cli(*BUILD_ARGUMENTS, status=1)
    assert read_tree(work_dir / "out") == old_files | {name: modified}


def test_modified_report_stops_rebuild(work_dir, old_files):
    modified = old_files["report.json"].replace(b"{", b'{"release": "r7",', 1)
    (work_dir / "out/report.json").write_bytes(modified)
    assert "out/report.json, which was modified" in run_cli(*BUILD_ARGUMENTS, status=1)
    assert read_tree(work_dir / "out") == old_files | {"report.json": modified}


def test_remedy_for_corrupt_options_file_works(work_dir, old_files):
    (work_dir / "out/model/options.json").write_text("{")
    assert "Delete it if it exists, and build" in run_cli("run", "out", status=1)
    assert "modified: out/model/options.json." in run_cli(*BUILD_ARGUMENTS, status=1)
    (work_dir / "out/model/options.json").unlink()
    assert "Built" in run_cli(*BUILD_ARGUMENTS)


def test_report_format_is_checked(work_dir, old_files):
    def open_with_format(value):
        report = old_files["report.json"].replace(b'"format": 1,', b'"format": %s,' % value, 1)
        (work_dir / "out/report.json").write_bytes(report)
        return nbuild.Bundle("out")

    assert open_with_format(b'"1"').name == "net"
    for value, expected in ((b"2", "has format 2.*Upgrade"), (b"null", "must be 1, not None")):
        with pytest.raises(nbuild.NbuildError, match=expected):
            open_with_format(value)


def test_generated_file_replaced_by_symlink_stops_rebuild(work_dir, old_files):
    (work_dir / "out/include/net.h").rename(work_dir / "net.h")
    (work_dir / "out/include/net.h").symlink_to(work_dir / "net.h")
    assert "modified: out/include/net.h." in run_cli(*BUILD_ARGUMENTS, status=1)
    assert (work_dir / "out/include/net.h").is_symlink()


def test_file_modified_during_build_is_kept(work_dir, old_files):
    header = work_dir / "out/include/net.h"
    with (
        pytest.raises(nbuild.NbuildError, match="were modified"),
        atomic_directory.stage_directory(work_dir / "out"),
    ):
        header.write_text("edited")
    assert header.read_text() == "edited"


def test_deleted_and_truncated_files_are_regenerated(work_dir, old_files):
    (work_dir / "out/include/net.h").unlink()
    (work_dir / "out/lib/libnet.a").write_bytes(b"")
    run_cli(*BUILD_ARGUMENTS)
    assert not nbuild.Bundle("out").list_changed_files()


@pytest.mark.parametrize(
    ("out", "message"), [("net.onnx", "is a file"), (".", "current directory")]
)
def test_irreplaceable_output_path_is_rejected(work_dir, old_files, out, message):
    before = read_tree(work_dir)
    assert message in run_cli(*BUILD_ARGUMENTS, "-o", out, status=1)
    assert read_tree(work_dir) == before
