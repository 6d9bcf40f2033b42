"""Tracing with each kind and release of QEMU."""

import os
import shutil
from importlib.resources import files

import nbuild
import pytest
from elftools.elf.elffile import ELFFile
from nbuild.profile import llvm_mca, profile
from nbuild.profile.qemu_plugin import build_plugin
from support import networks
from support.tools import require_system_emulator


def write_fake_qemu(directory, output):
    """Return a qemu-aarch64 that prints `output`, whatever its arguments."""
    path = directory / "qemu-aarch64"
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize("backends", ["neon,ref", "opencl,neon,ref"])
def test_system_emulation_matches_user_emulation(backends, tmp_path, monkeypatch):
    require_system_emulator()
    monkeypatch.setattr(llvm_mca, "_LLVM_VERSIONS", ())
    bundle = nbuild.build(networks.make_conv_network(), "rpi5", backends=backends)
    expected = profile(bundle, threads=2, modelled=True)
    write_fake_qemu(tmp_path, "usage: qemu-aarch64 [options] program")
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    actual = profile(bundle, threads=2, modelled=True)
    assert actual.busiest_instructions > 100_000
    for stage, expected_stage in zip(actual.stages, expected.stages, strict=True):
        assert stage.calls == expected_stage.calls
        assert stage.cost == pytest.approx(expected_stage.cost, abs=20)
    actual_cycles, expected_cycles = (
        sum(stage.counts.miss_cycles for stage in result.stages) for result in (actual, expected)
    )
    assert actual_cycles == pytest.approx(expected_cycles, rel=0.2)


def test_missing_plugin_support_names_remedy(conv_bundle, tmp_path, monkeypatch):
    write_fake_qemu(tmp_path, "usage: qemu-aarch64 [options] program")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(nbuild.NbuildError, match=r"no plugin support.*apt install qemu-system-arm"):
        profile(conv_bundle, modelled=True)


@pytest.mark.parametrize(
    ("release", "expected"), [("8.2.2", 1), ("9.0.0", 2), ("11.0.3", 2), ("11.1.0", 7), ("12.0", 7)]
)
def test_plugin_exports_api_version_of_release(release, expected, tmp_path):
    shutil.copytree(str(files("nbuild.runtime_c") / "profile"), tmp_path / "runtime/profile")
    qemu = write_fake_qemu(tmp_path, f"qemu-aarch64 version {release} (Debian 1:{release}+ds-1)")
    with ELFFile.load_from_path(str(tmp_path / build_plugin(str(qemu), tmp_path))) as elf:
        (symbol,) = elf.get_section_by_name(".dynsym").get_symbol_by_name("qemu_plugin_version")
        elf.stream.seek(next(elf.address_offsets(symbol["st_value"])))
        assert int.from_bytes(elf.stream.read(4), "little") == expected
