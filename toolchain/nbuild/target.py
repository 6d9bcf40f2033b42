"""The description of a board, and the target files that define it."""

import math
import os
import platform
import re
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Literal

from nbuild.errors import NbuildError
from nbuild.tables import decode_toml_path, format_suggestion, from_table, read_toml

MAX_CORES = 64
_MAX_CACHE_LEVELS, _CACHE_LINE_BYTES = 4, 64  # as the profiler models them
_MAX_EXTENDS_DEPTH = 16

Feature = Literal["dotprod", "fp16"]  # extensions of ARMv8.0

# The name of each feature in /proc/cpuinfo.
CPUINFO_FLAGS: dict[Feature, str] = {"dotprod": "asimddp", "fp16": "asimdhp"}


def _require_positive(instance: object, *keys: str) -> None:
    for key in keys:
        if not 0 < (value := getattr(instance, key)) < math.inf:
            raise NbuildError(f"{key} must be positive and finite, not {value}.")


@dataclass(frozen=True)
class CacheSpec:
    kib: int
    miss_cycles: float  # the stall per line that is fetched from the next level
    ways: int = 4

    def __post_init__(self) -> None:
        _require_positive(self, "kib", "miss_cycles", "ways")
        if self.ways * _CACHE_LINE_BYTES > self.kib << 10:
            raise NbuildError(f"a cache of {self.kib} KiB cannot have {self.ways} ways.")


@dataclass(frozen=True)
class CoreSpec:
    """The parameters of the cost model."""

    vector_pipes: float = 1  # 128-bit multiply-adds issued per cycle
    load_pipes: float = 1  # 128-bit loads issued per cycle
    fma_latency: int = 7
    caches: tuple[CacheSpec, ...] = (CacheSpec(32, 2, 2), CacheSpec(1024, 16, 16))  # L1 first
    ghz: float = 1.8

    def __post_init__(self) -> None:
        _require_positive(self, "vector_pipes", "load_pipes", "fma_latency", "ghz")
        if not 1 <= len(self.caches) <= _MAX_CACHE_LEVELS:
            raise NbuildError(
                f"core.caches must list from 1 to {_MAX_CACHE_LEVELS} caches, "
                f"not {len(self.caches)}."
            )


@dataclass(frozen=True)
class Target:
    name: str
    arch: Literal["aarch64", "x86_64"] = "aarch64"
    system: Literal["linux", "baremetal"] = "linux"
    cpu: str = "generic"  # the value of Clang's -mcpu
    qemu_cpu: str = "cortex-a53"
    features: frozenset[Feature] = frozenset()
    cores: int = 4
    backends: tuple[str, ...] = ("neon", "ref")
    core: CoreSpec = CoreSpec()
    description: str = ""
    machine: Literal["virt", "raspi3b"] | None = None  # QEMU's name for a bare-metal board

    def __post_init__(self) -> None:
        if not 1 <= self.cores <= MAX_CORES:
            raise NbuildError(f"cores must be from 1 to {MAX_CORES}, not {self.cores}.")
        for key, value in (("cpu", self.cpu), ("qemu_cpu", self.qemu_cpu)):
            if not re.fullmatch(r"\w[\w.-]*", value, re.ASCII):
                raise NbuildError(
                    f"{key} must be the name of a core, such as 'cortex-a72', not {value!r:.60}."
                )
        if not self.backends:
            raise NbuildError("backends must name at least one backend.")
        if (self.system == "baremetal") != (self.machine is not None):
            raise NbuildError(
                "machine must be set if system is 'baremetal', and only then; "
                f"got system {self.system!r} and machine {self.machine!r}."
            )


def list_target_names() -> list[str]:
    file_names = (entry.name for entry in files("nbuild.targets").iterdir())
    return sorted(name.removesuffix(".toml") for name in file_names if name.endswith(".toml"))


def load_target(name_or_path: str | os.PathLike[str]) -> Target:
    """Load a built-in target by its name, or a target file by its path."""
    file = _find_target_file(os.fspath(name_or_path), Path())
    table = {"name": Path(file.name).stem, **_read_target_table(file, ())}
    return from_table(Target, table, file, other_keys=["extends"])


def parse_cpu_features(cpuinfo: str) -> frozenset[Feature]:
    """Return the features that all the cores in the text of /proc/cpuinfo share."""
    cores = [line.split() for line in re.findall(r"^Features\s*:(.*)", cpuinfo, re.MULTILINE)]
    flags = set.intersection(*map(set, cores)) if cores else set()
    return frozenset(feature for feature, flag in CPUINFO_FLAGS.items() if flag in flags)


def _find_target_file(name_or_path: str, directory: Path) -> Traversable:
    if name_or_path in list_target_names():
        return files("nbuild.targets") / f"{name_or_path}.toml"
    if name_or_path.endswith(".toml") or os.sep in name_or_path:
        return directory / name_or_path
    suggestion = format_suggestion(name_or_path, list_target_names())
    raise NbuildError(f"there is no target {name_or_path!r}. {suggestion}")


def _read_target_table(file: Traversable, derived_files: tuple[str, ...]) -> dict[str, Any]:
    """Return the table of `file`, merged over that of the file that it extends."""
    real_path = os.path.realpath(str(file))
    if real_path in derived_files or len(derived_files) > _MAX_EXTENDS_DEPTH:
        raise NbuildError(
            f"{file} extends itself, or is extended through more than {_MAX_EXTENDS_DEPTH} files."
        )
    if not (table := read_toml(file)):
        raise NbuildError(f'{file} is empty. Start it with a line such as extends = "rpi4".')
    base: dict[str, Any] = {}
    if (extends := table.pop("extends", None)) is not None:
        base_file = _find_target_file(decode_toml_path(str(extends)), Path(str(file)).parent)
        base = _read_target_table(base_file, (*derived_files, real_path))
        base.pop("name", None)
    if table.get("arch") == "native":
        del table["arch"]
        base |= _detect_host()
    if isinstance(table.get("core"), dict) and isinstance(base.get("core"), dict):
        table["core"] = base["core"] | table["core"]
    return base | table


def _detect_host() -> dict[str, Any]:
    if platform.system() != "Linux":
        raise NbuildError("the target 'host' needs Linux. Choose another: see `nbuild targets`.")
    table = {"arch": platform.machine(), "cores": min(os.cpu_count() or 1, MAX_CORES)}
    if table["arch"] != "aarch64":
        return table | {"backends": ["ref"]}
    features = parse_cpu_features(Path("/proc/cpuinfo").read_text("utf-8"))
    return table | {"features": sorted(features), "qemu_cpu": "max"}
