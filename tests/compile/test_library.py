import re
import shutil
import zipfile
from pathlib import Path

import nbuild
import numpy as np
import pytest
from nbuild.compile import cache, zig
from support import networks
from support.c_tools import ARM_GCC, WARNING_FLAGS, capture_output, run_on_arm

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"


@pytest.fixture(scope="module")
def first():
    return nbuild.build(networks.make_conv_network(0), "rpi5", name="first")


@pytest.fixture(scope="module")
def second():
    return nbuild.build(
        networks.make_conv_network(1), "aarch64", name="second", backends="ref", threads=3
    )


def get_archive(bundle):
    return bundle.path / f"lib/lib{bundle.name}.a"


def list_symbols(bundle, *options):
    listing = capture_output(
        "aarch64-linux-gnu-nm", "--format=just-symbols", *options, get_archive(bundle)
    )
    return set(listing.split())


def test_needs_only_threads_from_the_system(first):
    needed = list_symbols(first, "--undefined-only") - list_symbols(first, "--defined-only")
    allowed = {"getauxval", "pthread_create", "pthread_join", "pthread_sigmask", "sigfillset"}
    allowed |= {"pthread_atfork", "pthread_once"}
    assert needed <= allowed | {"syscall", "memcpy", "memset", "strlen"}


def test_exported_symbols_are_prefixed(first):
    names = list_symbols(first, "--defined-only", "--extern-only")
    assert "first_model" in names
    assert all(name.startswith(("nb_", "first_")) for name in names)


def test_has_no_selftest_data_or_profiling_code(first):
    sample = first.build_spec.samples[0]["x"].tobytes()
    assert sample in first.program.read_bytes()
    assert sample not in get_archive(first).read_bytes()
    assert not any("observe" in name for name in list_symbols(first))


@pytest.mark.parametrize(
    "compiler",
    [
        [ARM_GCC, "-std=c11", "-pedantic", "-pie"],
        ["aarch64-linux-gnu-g++", "-std=c++11", "-pedantic"],
        [zig.INSTALL_DIRECTORY / "zig", "cc", "-target", "aarch64-linux-musl", "-s"],
    ],
    ids=["glibc", "glibc and C++", "musl"],
)
def test_two_bundles_work_side_by_side(first, second, compiler, tmp_path):
    bundles, program = (first, second), tmp_path / "program"
    includes = [f"-I{bundle.path}/include" for bundle in bundles]
    inputs = [HERE / "side_by_side.c", get_archive(second), get_archive(first)]
    capture_output(*compiler, "-O2", *WARNING_FLAGS, *includes, *inputs, "-pthread", "-o", program)
    feed = first.build_spec.samples[0]
    lines = run_on_arm(program, cpu="cortex-a76", input=feed["x"].tobytes()).splitlines()
    for bundle, line in zip(bundles, lines, strict=True):
        threads, *values = line.split()
        assert int(threads) == bundle.report["threads"]
        np.testing.assert_array_equal(np.float32(values), bundle.run(feed, threads=1)["y"][0])


def test_links_into_a_shared_library(first, tmp_path):
    whole_archive = ["-Wl,--whole-archive", get_archive(first), "-Wl,--no-whole-archive"]
    assert (
        capture_output(ARM_GCC, "-shared", "-Wl,-z,text", *whole_archive, "-o", tmp_path / "lib.so")
        == ""
    )


def test_stack_use_is_within_documented_bound(first, tmp_path):
    inputs = [HERE / "stack_depth.c", get_archive(first)]
    capture_output(ARM_GCC, "-static", f"-I{first.path}/include", *inputs, "-o", tmp_path / "depth")
    (documented,) = re.findall(r"uses under (\d+) KiB", (DOCS / "c-api.md").read_text())
    assert 0 < int(run_on_arm(tmp_path / "depth", cpu="cortex-a76")) < int(documented) << 10


def test_build_is_independent_of_directory_and_cache(second, tmp_path, monkeypatch):
    empty_cache = tmp_path / "cache"
    empty_cache.mkdir()
    # The C library takes a minute to build, so only its archives are copied.
    for entry in next(cache._iterate_directories()).glob("*"):
        if zipfile.is_zipfile(entry):
            shutil.copy(entry, empty_cache)
    monkeypatch.setattr(cache, "_iterate_directories", lambda: [empty_cache])
    monkeypatch.chdir(tmp_path)
    options = {"name": "second", "backends": "ref", "threads": 3}
    rebuilt = nbuild.build(networks.make_conv_network(1), "aarch64", "some 'path', $é", **options)
    assert rebuilt.report["files"] == second.report["files"]


def test_new_weights_change_the_c_that_includes_them(second):
    other = nbuild.build(
        networks.make_conv_network(2), "aarch64", name="second", backends="ref", threads=3
    )
    files, others = second.report["files"], other.report["files"]
    assert files["src/model/weights.c"] != others["src/model/weights.c"]
    assert nbuild.verify(other)


def test_cmake_build_type_keyword_is_valid_name(tmp_path):
    bundle = nbuild.build(networks.make_gather_network(), "host", name="optimized")
    capture_output("cmake", "-S", bundle.path / "src", "-B", tmp_path)
    capture_output("cmake", "--build", tmp_path)
    assert "PASS" in capture_output(tmp_path / "bin/optimized", "--selftest")
