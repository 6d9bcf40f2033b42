"""An emulated board: arm64 Linux, BusyBox and Dropbear on a Cortex-A53, behind a loopback port."""

import os
import shlex
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from support.tools import require_program, require_system_emulator

INIT_SCRIPT = """#!/bin/busybox sh
set -e
/bin/busybox --install -s /bin
mkdir -p /dev /proc /tmp /opt
mount -t devtmpfs none /dev
mount -t proc none /proc
for module in virtio_ring virtio virtio_mmio failover net_failover virtio_net; do
    [ ! -e /modules/$module.ko ] || insmod /modules/$module.ko
done
ifconfig eth0 10.0.2.15 up
echo "READY $(dropbearkey -t ed25519 -f /host_key | grep ^ssh-)" >/ready
dropbear -s -r /host_key && cat /ready
exec sleep 1200
"""

# Every host name resolves to the emulated board.
SSH_CONFIG = """
Host *
    HostName 127.0.0.1
    HostKeyAlias board
    User root
    Port {port}
    IdentityFile {directory}/key
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {directory}/known_hosts
    GlobalKnownHostsFile /dev/null
    StrictHostKeyChecking yes
    BatchMode yes
    KexAlgorithms curve25519-sha256
"""


class EmulatedBoard:
    def __init__(self, directory):
        require_system_emulator()
        require_program("ssh", package="openssh-client")
        require_program("cpio", package="cpio")
        require_program("apt-get", package="apt")
        self.directory = directory
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        subprocess.run(
            ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", directory / "key"], check=True
        )
        (directory / "config").write_text(SSH_CONFIG.format(port=self.port, directory=directory))
        # ssh locates its configuration through /etc/passwd, not $HOME, so a wrapper passes -F.
        self.ssh = directory / "bin" / "ssh"
        self.ssh.parent.mkdir()
        self.ssh.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {directory}/config "$@"\n')
        self.ssh.chmod(0o755)

    @contextmanager
    def boot(self):
        system_directory = _fetch_system_files()
        command = f"""qemu-system-aarch64 -M virt -cpu cortex-a53 -m 512 -nographic -no-reboot
            -netdev user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{self.port}-:22
            -device virtio-net-device,netdev=net""".split()
        command += ["-kernel", system_directory / "kernel"]
        command += ["-initrd", self._build_initrd(system_directory)]
        command += ["-append", "quiet panic=-1 cryptomgr.notests"]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as qemu:
            timer = threading.Timer(300, qemu.kill)
            timer.start()
            try:
                while not (line := qemu.stdout.readline()).startswith(b"READY ssh-"):
                    assert line, "the board did not start"
                    print(line.decode(errors="replace"), end="")
                timer.cancel()
                (self.directory / "known_hosts").write_bytes(line.replace(b"READY", b"board"))
                yield self
            finally:
                timer.cancel()
                qemu.kill()

    def run_script(self, script, check=True):
        """Run `script` over a connection that is independent of nbuild's code."""
        multiplexing = [
            "-oControlMaster=auto",
            "-oControlPersist=60",
            f"-oControlPath={self.directory}/s",
        ]
        result = subprocess.run(
            [self.ssh, *multiplexing, "board", script], capture_output=True, text=True, timeout=120
        )
        assert not (check and result.returncode), result.stderr
        return result.stdout.strip()

    def compute_checksum(self, path):
        return self.run_script(f"sha256sum <{shlex.quote(path)}").split()[0]

    def _build_initrd(self, system_directory):
        root = self.directory / "root"
        contents = {
            "init": INIT_SCRIPT,
            "etc/passwd": "root::0:0::/root:/bin/sh\n",
            "root/.ssh/authorized_keys": (self.directory / "key.pub").read_text(),
        }
        for name, text in contents.items():
            (root / name).parent.mkdir(0o700, parents=True, exist_ok=True)
            (root / name).write_text(text)
        archive_command = "chmod -R 755 . && find . | cpio --quiet -o -H newc -R 0:0"
        overlay = subprocess.check_output(archive_command, shell=True, cwd=root)
        (self.directory / "initrd").write_bytes(
            (system_directory / "root.cpio").read_bytes() + overlay
        )
        return self.directory / "initrd"


@contextmanager
def start_board(directory):
    """Boot a board, and put an ssh that connects to it first on the PATH."""
    with EmulatedBoard(directory).boot() as board, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{board.ssh.parent}{os.pathsep}{os.environ['PATH']}")
        yield board


class TcpRelay:
    """Forwards one connection to the board, until `disconnect` or `byte_limit` bytes were sent."""

    def __init__(self, board, byte_limit=float("inf")):
        self._server = socket.create_server(("127.0.0.1", 0))
        self._server.settimeout(60)
        self.port, self._sockets = self._server.getsockname()[1], []
        threading.Thread(
            target=self._serve_connection, args=(board.port, byte_limit), daemon=True
        ).start()

    def disconnect(self):
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _serve_connection(self, port, byte_limit):
        with self._server, self._server.accept()[0] as client, socket.socket() as upstream:
            upstream.connect(("127.0.0.1", port))
            self._sockets = [client, upstream]
            reverse_thread = threading.Thread(
                target=self._forward_bytes, args=(upstream, client, float("inf"))
            )
            reverse_thread.start()
            self._forward_bytes(client, upstream, byte_limit)
            reverse_thread.join()

    def _forward_bytes(self, source, sink, byte_limit):
        with suppress(OSError):
            while (data := source.recv(4096)) and (byte_limit := byte_limit - len(data)) > 0:
                sink.sendall(data)
        self.disconnect()


def _fetch_system_files():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    directory = cache / "nbuild-tests" / "board"
    if not directory.exists():
        subprocess.run([Path(__file__).with_name("fetch_board.sh"), directory], check=True)
    return directory
