"""A damaged or unwritable cache changes neither a build's result nor its success."""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import nbuild
import pytest
from nbuild.compile import cache
from support import networks

CONTENTS = bytes(range(256))
CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[:-1],
    "zeroed": lambda data: bytes(len(data)),
    "bit flip": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/nbuild"


@pytest.fixture
def fallback_directory(tmp_path, monkeypatch):
    """The cache of a user whose HOME cannot be created, not even by root."""
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", "/proc/nonexistent")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"nbuild-cache-{os.geteuid()}"


def fetch_and_count_misses(path, delay_seconds=0):
    misses = []

    def write_contents():
        time.sleep(delay_seconds)
        misses.append(path.write_bytes(CONTENTS))

    path.unlink(missing_ok=True)
    cache.fetch_or_build([b"key"], path, write_contents)
    assert path.read_bytes() == CONTENTS
    return len(misses)


def build_image():
    """Return the digests of a bare-metal bundle, which needs no C library."""
    return nbuild.build(networks.make_gather_network(), "qemu-virt", backends="ref").report["files"]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_damaged_entry_is_replaced(cache_directory, tmp_path, corruption):
    assert fetch_and_count_misses(tmp_path / "file") == 1
    (entry,) = cache_directory.iterdir()
    entry.write_bytes(CORRUPTIONS[corruption](entry.read_bytes()))
    assert [fetch_and_count_misses(tmp_path / "file") for _ in range(2)] == [1, 0]


def test_concurrent_misses_make_the_file_once(cache_directory, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        paths = [tmp_path / name for name in "abc"]
        assert sum(pool.map(fetch_and_count_misses, paths, [0.1] * 3)) == 1


def test_unwritable_home_still_caches(fallback_directory, tmp_path):
    assert [fetch_and_count_misses(tmp_path / "file") for _ in range(2)] == [1, 0]
    assert fallback_directory.stat().st_mode & 0o777 == 0o700


def test_world_writable_fallback_is_not_used(fallback_directory, tmp_path):
    fetch_and_count_misses(tmp_path / "file")
    fallback_directory.chmod(0o777)
    assert fetch_and_count_misses(tmp_path / "file") == 1


def test_build_survives_unwritable_home_and_damaged_entries(fallback_directory, monkeypatch):
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", "/dev/null/zig")
    expected = build_image()
    entries = sorted(fallback_directory.iterdir())
    assert len(entries) > 1
    for entry, data in zip(entries, [entry.read_bytes() for entry in entries[1:]], strict=False):
        entry.write_bytes(data)  # intact, but of another key
    assert build_image() == expected
