from dataclasses import replace

import nbuild
import pytest
from nbuild import NbuildError
from nbuild.execute.baremetal import boot_image
from support import networks


def test_checks_the_ram_of_the_board_at_boot(tmp_path):
    """QEMU's raspi3ap is a Pi 3 A+, with 512 MiB."""
    text = "net (float[1] x) => (float[120000000] y) <int64[1] n = {120000000}> {y = Expand (x, n)}"
    large = nbuild.build(networks.parse_network(text), "rpi3-baremetal", selftest=False)
    small = nbuild.build(networks.make_gather_network(), "rpi3-baremetal")
    board = replace(small.target, machine="raspi3ap")
    assert boot_image(small.program.with_suffix(".img"), board, tmp_path).startswith("PASS")
    image = bytearray(large.program.with_suffix(".img").read_bytes())
    image[16:24] = len(image).to_bytes(8, "little")  # or QEMU refuses the size in the header
    (tmp_path / "large.img").write_bytes(image)
    with pytest.raises(NbuildError, match=r"needs 45\d MiB of RAM, and this board .* 448 MiB"):
        boot_image(tmp_path / "large.img", board, tmp_path)
