"""Environment variables that select an OpenCL driver."""

import os
import subprocess
from pathlib import Path

from support.tools import require_file

_ICD = "usr/lib/oclgrind/liboclgrind-rt-icd.so"


def get_oclgrind_environment(root=Path("/")):
    """Select the simulator, which reports data races, out-of-bounds accesses and API misuse."""
    require_file(f"/{_ICD}", "oclgrind")
    checks = ("DATA_RACES", "UNIFORM_WRITES", "CHECK_API")
    return {"OCL_ICD_VENDORS": str(root / _ICD)} | {f"OCLGRIND_{check}": "1" for check in checks}


def get_layer_test_environment(backend):
    """Select Oclgrind for `opencl`, unless LAYER_DRIVER=system asks for this machine's driver."""
    is_simulated = backend == "opencl" and os.environ.get("LAYER_DRIVER") != "system"
    return get_oclgrind_environment() if is_simulated else {}


def get_arm64_oclgrind_environment():
    """Select the arm64 build of Oclgrind, for QEMU. The first call downloads it."""
    require_file(f"/{_ICD}", "oclgrind")  # a distribution has both builds, or neither
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nbuild-tests/opencl")
    if not root.exists():
        fetch = Path(__file__).with_name("fetch_arm64.sh")
        subprocess.run([fetch, root, "oclgrind", "ocl-icd-libopencl1"], check=True)
    return get_oclgrind_environment(root) | {"QEMU_LD_PREFIX": str(root)}
