import re
import subprocess
from dataclasses import replace

import nbuild
import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from nbuild import NbuildError
from nbuild.execute.baremetal import boot_image
from nbuild.target import load_target
from support import networks
from support.c_tools import build_with_cmake, capture_output
from support.tools import require_system_emulator

UNDEFINED_INSTRUCTION, INFINITE_LOOP, UNMAPPED_LOAD = "00000000", "00000014", "0020c0d2000040f9"


@pytest.fixture(scope="module", params=["qemu-virt", "rpi3-baremetal"])
def bundle(request):
    require_system_emulator()
    return nbuild.build(networks.make_conv_network(), request.param)


def patch_image(bundle, symbol, code, directory):
    """Copy the image with `code` at `symbol`. Return the copy and the symbol's address."""
    with ELFFile.load_from_path(bundle.program) as elf:
        address = elf.get_section_by_name(".symtab").get_symbol_by_name(symbol)[0]["st_value"]
        offset = address - elf["e_entry"]
    image = bytearray(bundle.program.with_suffix(".img").read_bytes())
    image[offset : offset + len(code)] = code
    (directory / "patched.img").write_bytes(image)
    return directory / "patched.img", address


def test_agrees_with_onnx_runtime(bundle):
    assert nbuild.verify(bundle)


@pytest.mark.parametrize("suffix", [".img", ".elf"])
def test_selftest_passes_without_semihosting(bundle, suffix):
    machine = ["-M", bundle.target.machine, "-cpu", "cortex-a53", "-nodefaults"]
    command = ["timeout", "120", "qemu-system-aarch64", *machine, "-display", "none"]
    command += ["-serial", "stdio", "-kernel", bundle.program.with_suffix(suffix)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as qemu:
        line = qemu.stdout.readline()
        qemu.terminate()
    assert re.match(rb"PASS in \d+\.\d{3} ms", line)


def test_fails_its_selftest_on_damaged_weights(bundle, tmp_path):
    image, _ = patch_image(bundle, "net_weights", bytes(2048), tmp_path)
    with pytest.raises(NbuildError, match=r"output y differs.*\nthe weights differ.*\nFAIL in"):
        boot_image(image, bundle.target, tmp_path)


def test_reports_an_exception(bundle, tmp_path):
    image, address = patch_image(bundle, "nb_run", bytes.fromhex(UNDEFINED_INSTRUCTION), tmp_path)
    with pytest.raises(NbuildError, match=f"FAIL: undefined instruction at pc 0x{address:08x}"):
        boot_image(image, bundle.target, tmp_path)
    image, _ = patch_image(bundle, "nb_run", bytes.fromhex(UNMAPPED_LOAD), tmp_path)
    with pytest.raises(NbuildError, match=r"FAIL: data abort .* FAR 0x10000000000\)"):
        boot_image(image, bundle.target, tmp_path)


def test_hang_times_out(bundle, tmp_path, monkeypatch):
    image, _ = patch_image(bundle, "nb_run", bytes.fromhex(INFINITE_LOOP), tmp_path)
    monkeypatch.setenv("NBUILD_TIME_LIMIT", "0.5")
    with pytest.raises(NbuildError, match=r"within 0\.5 s"):
        boot_image(image, bundle.target, tmp_path)


def test_frames_of_every_type_match_linux():
    bare, linux = (
        nbuild.build(networks.make_gather_network(), target) for target in ("qemu-virt", "aarch64")
    )
    frames = [{"rows": [0, 6, 2], "scale": 0.5}, {"rows": [-1, 3, 3], "scale": -2}]
    for actual, expected in zip(bare.run_many(frames), linux.run_many(frames), strict=True):
        for name, array in expected.items():
            np.testing.assert_array_equal(actual[name], array, strict=True)
    with pytest.raises(NbuildError, match="Gather pick: an index is out of range"):
        bare.run({"rows": [0, 7, 1], "scale": 1})


def test_cmake_builds_a_library_that_needs_no_libc(tmp_path):
    built = nbuild.build(networks.make_gather_network(), "qemu-virt")
    build_with_cmake(built.path / "src", tmp_path, "CMAKE_SYSTEM_NAME=Generic")
    listing = capture_output("aarch64-linux-gnu-nm", "-uj", tmp_path / "libnet.a").split()
    external = {name for name in listing if not name.startswith(("nb_", "net_"))}
    assert external <= {"memcpy", "memset"}


def test_missing_cpu_features_are_reported(tmp_path):
    baseline = load_target("qemu-virt")
    newer = replace(baseline, cpu="cortex-a76", qemu_cpu="cortex-a76")
    image = (built := nbuild.build(networks.make_gather_network(), newer)).program.with_suffix(
        ".img"
    )
    assert boot_image(image, built.target, tmp_path).startswith("PASS")
    with pytest.raises(NbuildError, match="this CPU lacks dotprod, fp16"):
        boot_image(image, baseline, tmp_path)


def test_model_larger_than_ram_is_rejected():
    text = "net (float[1] x) => (float[300000000] y) <int64[1] n = {300000000}> {y = Expand (x, n)}"
    with pytest.raises(NbuildError, match="do not fit in the board's RAM"):
        nbuild.build(networks.parse_network(text), "rpi3-baremetal", selftest=False)
