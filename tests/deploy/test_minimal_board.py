"""board.sh on the host's sh, with only the tools and options of Yocto's default BusyBox."""

import os
import shutil

import nbuild
import pytest

from deploy import bundles
from deploy.bundles import run_command

# For each tool, a shell pattern of the options and operands with `=` that it accepts.
SUPPORTED_OPTIONS = {
    "cat": "-",
    "chmod": "-R",
    "dd": "bs=*|count=*|if=*|of=*",
    "df": "-Pk",
    "ln": "-s",
    "ls": "-ln",
    "mkdir": "-p",
    "mktemp": "-d",
    "mv": "-f",
    "readlink": "-f",
    "rm": "-f|-rf",
    "rmdir": "-p",
    "sha256sum": "-c",
    "sync": "-",
    "uname": "-m",
}
WRAPPER = """#!/bin/sh
for argument; do
    case $argument in {options}) ;; -*|*=*) echo "$0: invalid option $argument" >&2; exit 1 ;; esac
done
exec {tool} "$@"
"""


def write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def local_ssh(tmp_path, monkeypatch):
    """Replace ssh by a local shell. Its input comes in 1,000-byte writes, so reads are short."""
    for name, options in SUPPORTED_OPTIONS.items():
        tool = shutil.which("true" if name == "sync" else name)
        write_script(tmp_path / "tools" / name, WRAPPER.format(options=options, tool=tool))
    login = f"#!/bin/sh\ndd bs=1000 2>/dev/null | PATH={tmp_path}/tools /bin/sh\n"
    write_script(tmp_path / "bin/ssh", login)
    monkeypatch.setenv("PATH", f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}")


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    return [
        bundles.build_offset_bundle(tmp_path_factory.mktemp("host"), "host", seed)
        for seed in range(2)
    ]


def test_flash_rollback_and_verify(versions, tmp_path):
    url, program = f"ssh://board{tmp_path}/net", tmp_path / "net/current/bin/net"
    for bundle in (*versions, *versions):
        nbuild.flash(bundle, url)
        assert program.read_bytes() == bundle.program.read_bytes()
    nbuild.flash(None, url, rollback=True)
    assert program.read_bytes() == versions[0].program.read_bytes()
    assert sorted(os.listdir(tmp_path / "net")) == [".nbuild", "current"]
    assert len(os.listdir(tmp_path / "net/.nbuild")) == 1
    with nbuild.Board(f"ssh://board{tmp_path}/scratch") as board:
        assert nbuild.verify(versions[0], on=board)


def test_pruning_backs_up_files_added_to_version(versions, tmp_path):
    url, added = f"ssh://board{tmp_path}/net", {"labels.txt": "1", "bin/.results": "2"}
    nbuild.flash(versions[0], url)
    for name, text in added.items():
        (tmp_path / "net/current" / name).write_text(text)
    nbuild.flash(versions[1], url)
    assert "nbuild-backup" in run_command("flash", versions[0], url).stdout
    (backup,) = (tmp_path / "net/nbuild-backup").iterdir()
    files = (path for path in backup.rglob("*") if path.is_file())
    assert {str(path.relative_to(backup)): path.read_text() for path in files} == added
