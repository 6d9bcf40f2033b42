import os
import re

import pytest
from nbuild.deploy.address import SshAddress

from deploy.bundles import get_flash_error, run_command


@pytest.fixture
def ssh_argument_log(tmp_path, monkeypatch):
    """Install a fake ssh that makes no connection. Return the file that logs its arguments."""
    (tmp_path / "ssh").write_text(
        f'#!/bin/sh\nprintf "%s\\n" "$@" >{tmp_path}/arguments\nexit 255\n'
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return tmp_path / "arguments"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("ssh://board", SshAddress("board")),
        ("ssh://pi@board.local:2222/opt/net/", SshAddress("board.local", "pi", 2222, "/opt/net")),
        ("ssh://me@work@Board_1/~/net", SshAddress("Board_1", "me@work", None, "./net")),
        ("ssh://board/~", SshAddress("board", directory=".")),
        ("ssh://board:/~net", SshAddress("board", directory="/~net")),
        ("ssh://[fe80::1%eth0]:22/a", SshAddress("fe80::1%eth0", None, 22, "/a")),
        ("ssh://board/a%20b?c#d@e:f", SshAddress("board", directory="/a%20b?c#d@e:f")),
    ],
)
def test_url_is_parsed(url, expected):
    assert SshAddress.parse(url) == expected


@pytest.mark.parametrize(
    "authority",
    [
        "-V",
        "-oUser=x",
        "pi@-V",
        "-V@board",
        "[-V]",
        "a b",
        "a;b",
        "$(a)",
        "`a`@b",
        "a\n",
        "",
        "a:x",
    ],
)
def test_authority_cannot_inject_option_or_command(linux_bundle, ssh_argument_log, authority):
    assert "invalid board address" in get_flash_error(linux_bundle, f"ssh://{authority}/opt/net")
    assert (
        "address"
        in run_command("verify", linux_bundle, f"--board=ssh://{authority}", status=1).stderr
    )
    assert not ssh_argument_log.exists()


@pytest.mark.parametrize(
    ("url", "expected_message"),
    [
        ("ssh://board:70000/net", "1 to 65535"),
        ("ssh://board", "needs a directory"),
        ("ssh://pi:hunter2@board/net", "no password"),
        ("ssh://pi:hunter2/3@board/net", "no password"),
        ("sftp://pi:hunter2@board/net.img", "ssh://USER@HOST/PATH"),
        ("pi@board:/opt/net", "ssh://USER@HOST/PATH"),
    ],
)
def test_invalid_address_aborts_all_destinations(
    linux_bundle, ssh_argument_log, url, expected_message
):
    message = get_flash_error(linux_bundle, "ssh://board/opt/net", url)
    assert expected_message in message
    assert "hunter2" not in message
    assert not ssh_argument_log.exists()


def test_ssh_receives_no_path_or_host_key_option(linux_bundle, ssh_argument_log):
    assert "cannot log in to board" in get_flash_error(linux_bundle, "ssh://pi@board:2222/opt/net")
    *options, user_flag, user, port_flag, port, dashes, host, shell = (
        ssh_argument_log.read_text().split()
    )
    assert [user_flag, user, port_flag, port] == ["-l", "pi", "-p", "2222"]
    assert [dashes, host, shell] == ["--", "board", "sh"]
    assert not [option for option in options if re.search("key|host", option, re.IGNORECASE)]


def test_rollback_does_not_skip_mistyped_address(ssh_argument_log):
    assert "not a bundle" in get_flash_error(
        "--rollback", "pi@left:/opt/net", "ssh://board/opt/net"
    )
    assert not ssh_argument_log.exists()


def test_missing_ssh_is_reported(linux_bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "openssh-client" in get_flash_error(linux_bundle, "ssh://board/opt/net")


@pytest.mark.parametrize("arguments", [[], ["out"], ["ssh://board/net"], ["--rollback"]])
def test_missing_destination_is_usage_error(ssh_argument_log, arguments):
    assert "at least one destination" in run_command("flash", *arguments, status=2).stderr
