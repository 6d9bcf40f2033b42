"""Flashing and --board, against an emulated Linux board."""

import itertools
import json
import shlex
import shutil
import threading

import nbuild
import numpy as np
import onnx
import pytest
from nbuild.deploy import remote_directory
from nbuild.deploy.destination import FlashOptions
from nbuild.deploy.flash import flash_destinations
from nbuild.deploy.remote_shell import RemoteShell

from deploy import bundles
from deploy.bundles import compute_checksum, get_flash_error, run_command
from deploy.emulated_board import TcpRelay, start_board


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    with start_board(tmp_path_factory.mktemp("board")) as board:
        yield board


@pytest.fixture(scope="module")
def newer_bundle(tmp_path_factory):
    return bundles.build_offset_bundle(tmp_path_factory.mktemp("newer"), seed=1)


@pytest.fixture(scope="module")
def first_flash(board, linux_bundle):
    run_command("flash", linux_bundle, "ssh://board/opt/first")


class FlashedDirectory:
    """A small file system on the board, with `linux_bundle` flashed to it."""

    path, url = "/opt/net", "ssh://board/opt/net"

    def __init__(self, board):
        self.board = board

    def is_current(self, bundle):
        script = "cd /opt/net/current && sha256sum bin/net && bin/net --selftest"
        digest, _, status, *_ = self.board.run_script(script).split()
        return (digest, status) == (compute_checksum(bundle), "PASS")

    def count_versions(self):
        return len(self.board.run_script("ls /opt/net/.nbuild").split())

    def fill_disk(self):
        self.board.run_script("cat /dev/zero >/opt/net/filling", check=False)


@pytest.fixture
def directory(board, first_flash):
    board.run_script("mkdir -p /opt/net && mount -t tmpfs -o size=8m none /opt/net")
    board.run_script("cp -a /opt/first/. /opt/net")
    yield FlashedDirectory(board)
    board.run_script("umount -l /opt/net")


def flash_with_fault(bundle, url, step, inject_fault):
    """Return the result of a flash or rollback that calls `inject_fault` when `step` starts."""
    pending = [inject_fault]

    def on_progress(name, current_step, fraction):
        if current_step == step and pending:
            pending.pop()()

    (result,) = flash_destinations(bundle, [url], FlashOptions(), lambda prompt: False, on_progress)
    assert not pending
    return result


def test_update_and_rollback(directory, linux_bundle, newer_bundle):
    assert directory.is_current(linux_bundle)
    assert "no previous version" in get_flash_error("--rollback", directory.url)
    assert "PASS" in run_command("flash", newer_bundle, directory.url).stdout
    assert directory.is_current(newer_bundle)
    assert "already" in run_command("flash", newer_bundle, directory.url).stdout
    assert (
        "would roll back" in run_command("flash", "--rollback", directory.url, "--dry-run").stdout
    )
    assert directory.is_current(newer_bundle)
    run_command("flash", newer_bundle, directory.url, "--rollback")
    assert directory.is_current(linux_bundle)
    assert "no previous version" in get_flash_error("--rollback", directory.url)


def test_two_versions_and_user_files_are_kept(board, directory, linux_bundle, newer_bundle):
    board.run_script("echo mine >/opt/net/notes")
    nbuild.flash(newer_bundle, directory.url)
    nbuild.flash(linux_bundle, directory.url)
    assert directory.count_versions() == 2
    assert board.run_script("cat /opt/net/notes") == "mine"
    assert board.run_script("find /opt/net -name '*.onnx'") == ""


def test_running_process_survives_update(board, directory, newer_bundle):
    start = "/opt/net/current/bin/net /tmp/pipe /tmp/out.npy </dev/null >/dev/null 2>&1 & echo $!"
    process = board.run_script(f"mkfifo /tmp/pipe; {start}")
    nbuild.flash(newer_bundle, directory.url)
    assert board.compute_checksum(f"/proc/{process}/exe") != compute_checksum(newer_bundle)
    board.run_script(f"kill {process}; rm /tmp/pipe")


def test_disconnect_before_each_command_preserves_current_version(
    board, directory, linux_bundle, newer_bundle, monkeypatch
):
    """Each attempt is allowed one more command, until the flash succeeds."""
    call, interrupted_commands = RemoteShell.call, []

    def call_or_disconnect(shell, *arguments, **options):
        if next(countdown) == 0:
            interrupted_commands.append(arguments[0])
            relay.disconnect()
        return call(shell, *arguments, **options)

    monkeypatch.setattr(RemoteShell, "call", call_or_disconnect)
    for command_limit in itertools.count():
        relay, countdown = TcpRelay(board), itertools.count(command_limit, -1)
        (result,) = flash_destinations(
            newer_bundle, [f"ssh://board:{relay.port}/opt/net"], FlashOptions(), bool
        )
        if result:
            break
        assert "was lost" in result.message
        assert directory.is_current(linux_bundle)
    expected_commands = {"uname", "print_free_space", "receive_file", "sha256sum"}
    expected_commands |= {"run_version", "activate_version"}
    assert expected_commands <= set(interrupted_commands)
    assert directory.is_current(newer_bundle)
    assert directory.count_versions() == 2


@pytest.mark.parametrize("byte_limit", [1_000, 100_000], ids=["login", "upload"])
def test_disconnect_during_transfer_preserves_current_version(
    board, directory, linux_bundle, newer_bundle, byte_limit
):
    get_flash_error(newer_bundle, f"ssh://board:{TcpRelay(board, byte_limit).port}/opt/net")
    assert directory.is_current(linux_bundle)


def test_disconnect_during_rollback_preserves_current_version(
    board, directory, linux_bundle, newer_bundle
):
    nbuild.flash(newer_bundle, directory.url)
    relay = TcpRelay(board)
    assert not flash_with_fault(
        None, f"ssh://board:{relay.port}/opt/net", "Activating", relay.disconnect
    )
    assert directory.is_current(newer_bundle)
    nbuild.flash(None, directory.url, rollback=True)
    assert directory.is_current(linux_bundle)


def test_activation_is_atomic(board, directory, linux_bundle, newer_bundle):
    watch = "while [ ! -e stop ]; do [ -x current/bin/net ] || echo >>gaps; done"
    board.run_script(f"cd /opt/net; ({watch}; echo >watched) </dev/null >/dev/null 2>&1 &")
    nbuild.flash(newer_bundle, directory.url)
    nbuild.flash(None, directory.url, rollback=True)
    names = board.run_script(
        "cd /opt/net; touch stop; until [ -e watched ]; do usleep 10000; done; ls"
    )
    assert names.split() == ["current", "stop", "watched"]


def test_full_disk_is_refused(directory, linux_bundle, newer_bundle):
    directory.fill_disk()
    assert "0 B of free space" in get_flash_error(newer_bundle, directory.url)
    assert directory.is_current(linux_bundle)


def test_disk_full_during_upload_preserves_current_version(directory, linux_bundle, newer_bundle):
    result = flash_with_fault(newer_bundle, directory.url, "Uploading", directory.fill_disk)
    assert not result
    assert "disk full" in result.message
    assert directory.is_current(linux_bundle)
    assert directory.count_versions() == 1


def test_corrupt_upload_is_rejected(board, directory, linux_bundle, newer_bundle):
    def corrupt_upload():
        board.run_script("cd /opt/net/.nbuild; set -- */current; echo >>${1%/*}/bin/net")

    result = flash_with_fault(newer_bundle, directory.url, "Verifying the upload", corrupt_upload)
    assert not result
    assert "checksum differs" in result.message
    assert directory.is_current(linux_bundle)
    assert directory.count_versions() == 1


def test_failing_selftest_is_rejected(directory, linux_bundle, tmp_path):
    message = get_flash_error(
        bundles.make_miscompiled_copy(linux_bundle, tmp_path / "wrong"), directory.url
    )
    assert "the self-test failed: output y differs" in message
    assert directory.is_current(linux_bundle)
    assert directory.count_versions() == 1


def test_selftest_times_out(board, directory, linux_bundle, newer_bundle, monkeypatch):
    def replace_with_sleep():
        board.run_script("cd /opt/net/.nbuild; set -- */current; echo 'sleep 5' >${1%/*}/bin/net")

    monkeypatch.setattr(remote_directory, "SELFTEST_TIMEOUT_SECONDS", 0.5)
    result = flash_with_fault(
        newer_bundle, directory.url, "Running the self-test", replace_with_sleep
    )
    assert not result
    assert "timed out" in result.message
    assert directory.is_current(linux_bundle)


def test_corrupt_version_is_never_activated(board, directory, newer_bundle):
    nbuild.flash(newer_bundle, directory.url)
    board.run_script("for program in /opt/net/.nbuild/*/bin/net; do echo >>$program; done")
    assert "is corrupt" in get_flash_error("--rollback", directory.url)
    nbuild.flash(newer_bundle, directory.url)
    assert directory.is_current(newer_bundle)


def test_later_of_two_concurrent_flashes_wins(directory, newer_bundle, tmp_path):
    latest = bundles.build_offset_bundle(tmp_path, seed=2)
    result = flash_with_fault(
        newer_bundle, directory.url, "Activating", lambda: nbuild.flash(latest, directory.url)
    )
    assert not result
    assert "superseded" in result.message
    assert directory.is_current(latest)


def test_bundle_without_selftest_needs_option(board, directory, tmp_path):
    untested = bundles.build_offset_bundle(tmp_path, selftest=False)
    assert "--no-selftest" in get_flash_error(untested, directory.url)
    assert (
        "has no self-test" in run_command("flash", untested, directory.url, "--no-selftest").stdout
    )
    assert board.compute_checksum("/opt/net/current/bin/net") == compute_checksum(untested)


def test_missing_cpu_features_are_refused(directory, linux_bundle, tmp_path):
    message = get_flash_error(bundles.build_offset_bundle(tmp_path, "rpi5"), directory.url)
    assert "lacks dotprod and fp16" in message
    assert "--target aarch64" in message
    assert directory.is_current(linux_bundle)


def test_program_modified_after_build_is_refused(board, linux_bundle, tmp_path):
    copy = nbuild.Bundle(shutil.copytree(linux_bundle.path, tmp_path / "out"))
    copy.program.write_bytes(copy.program.read_bytes()[:-1])
    assert "since the build" in get_flash_error(copy, "ssh://board/opt/changed")


def test_foreign_current_symlink_is_preserved(board, linux_bundle):
    board.run_script("mkdir -p /opt/site/v1 && ln -s v1 /opt/site/current")
    assert "not created by nbuild" in get_flash_error(linux_bundle, "ssh://board/opt/site")
    assert board.run_script("readlink /opt/site/current; ls -A /opt/site").split() == [
        "v1",
        "current",
        "v1",
    ]


def test_dry_run_writes_nothing(board, directory, newer_bundle):
    listing = "find /opt /tmp | xargs stat -c '%n %s %y'"
    before = board.run_script(listing)
    lines = run_command(
        "flash", newer_bundle, directory.url, "ssh://board/opt/a/b", "--dry-run"
    ).stdout
    assert lines.count("would upload") == 2
    assert board.run_script(listing) == before


def test_special_characters_in_path_are_literal(board, linux_bundle, newer_bundle):
    name = """-a b 'c' "d" $HOME $(touch x) `touch x`; * %20 ?#\\ é\n"""
    url = f"ssh://root@board:{board.port}/~/{name}"
    nbuild.flash(linux_bundle, url)
    nbuild.flash(newer_bundle, url)
    nbuild.flash(None, url, rollback=True)
    assert board.compute_checksum(f"/root/{name}/current/bin/net") == compute_checksum(linux_bundle)
    assert board.run_script(f"rm -r /root/{shlex.quote(name)} && ls /root") == ""


def test_one_failed_destination_does_not_stop_others(board, linux_bundle):
    urls = ["ssh://board/opt/left", "ssh://board/init/net", "ssh://board/opt/right"]
    result = run_command("flash", linux_bundle, *urls, status=1)
    statuses = {line.split()[1].rstrip(":"): line.split()[0] for line in result.stdout.splitlines()}
    assert statuses == dict(zip(urls, ["ok", "FAILED", "ok"], strict=True))
    assert board.compute_checksum("/opt/right/current/bin/net") == compute_checksum(linux_bundle)


def test_destinations_are_written_in_parallel(board, linux_bundle):
    barrier = threading.Barrier(2, timeout=60)

    def on_progress(name, step, fraction):
        if step == "Activating":
            barrier.wait()

    urls = ["ssh://board/opt/one", "ssh://board/opt/two"]
    assert all(
        flash_destinations(linux_bundle, urls, FlashOptions(), lambda prompt: False, on_progress)
    )


def test_changed_host_key_is_refused(board, linux_bundle):
    known_hosts = board.directory / "known_hosts"
    original = known_hosts.read_text()
    known_hosts.write_text(f"board {(board.directory / 'key.pub').read_text()}")
    try:
        assert "Host key verification failed" in get_flash_error(
            linux_bundle, "ssh://board/opt/never"
        )
    finally:
        known_hosts.write_text(original)


def test_interactive_ssh_settings_are_ignored(board, linux_bundle):
    config = board.directory / "config"
    config.write_text(f"{config.read_text()}\nHost chatty\nRequestTTY force\nRemoteCommand top\n")
    nbuild.flash(linux_bundle, "ssh://chatty/opt/chatty")
    assert board.compute_checksum("/opt/chatty/current/bin/net") == compute_checksum(linux_bundle)


def test_run_on_board(board, linux_bundle, tmp_path):
    x = np.random.default_rng(5).normal(size=bundles.LENGTH).astype(np.float32)
    np.savez(tmp_path / "in.npz", x=x)
    files = ["--input", tmp_path / "in.npz", "--output", tmp_path / "result.npz"]
    result = run_command("run", linux_bundle, *files, "--board", "ssh://board", "--json")
    np.testing.assert_array_equal(
        np.load(tmp_path / "result.npz")["y"], x + bundles.make_offsets(0)
    )
    assert json.loads(result.stdout)["milliseconds"] > 0
    assert "nbuild" not in board.run_script("ls /tmp")


def test_verify_on_board(board, linux_bundle, tmp_path):
    with nbuild.Board("ssh://board/opt/trials") as machine:
        assert nbuild.verify(linux_bundle, on=machine)
        assert not nbuild.verify(
            bundles.make_miscompiled_copy(linux_bundle, tmp_path / "wrong"), on=machine
        )
    assert board.run_script("ls /opt/trials") == ""


def test_state_persists_across_frames_on_board(board, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[1] x, float[1] sum) => (float[1] y, float[1] next) {
            next = Add(x, sum)
            y = Neg(next)
        }
    """)
    bundle = nbuild.build(model, out=tmp_path, backends="ref", state={"next": "sum"})
    with nbuild.Board("ssh://board") as machine:
        results = bundle.run_many([{"x": np.float32([x])} for x in (1, 2, 4)], on=machine)
    assert [result["y"].item() for result in results] == [-1, -3, -7]


def test_run_time_shapes_on_board(board, tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[n] x, float[m] past) => (float[k] y, float[k] next) {
            next = Concat<axis = 0>(past, x)
            y = Neg(next)
        }
    """)
    options = {"dim": {"n": "0..3", "m": "0..4"}, "state": {"next": "past"}}
    bundle = nbuild.build(model, out=tmp_path, backends="ref", **options)
    frames = [{"x": x} for x in ([], [1, 2], [3])]
    with nbuild.Board("ssh://board") as machine:
        results = bundle.run_many(frames, on=machine)
        with pytest.raises(nbuild.NbuildError, match="5"):
            bundle.run_many(2 * frames, on=machine)
    assert [result["y"].tolist() for result in results] == [[], [-1, -2], [-1, -2, -3]]
    assert "PASS" in run_command("flash", bundle, "ssh://board/opt/ranges").stdout


def test_profile_on_board(board, linux_bundle):
    profile = json.loads(
        run_command("profile", linux_bundle, "--board", "ssh://board", "--json").stdout
    )
    assert profile["unit"] == "nanoseconds"
    assert "on board" in profile["method"]
    assert len(profile["stages"]) == len(linux_bundle.report["stages"])


def test_noexec_directory_is_reported(board, linux_bundle):
    board.run_script("mkdir /opt/data && mount -t tmpfs -o noexec none /opt/data")
    result = run_command("verify", linux_bundle, "--board", "ssh://board/opt/data", status=1)
    assert "permits execution" in result.stderr
