"""A short run of `make fuzz-onnx`, in a subprocess because it sets a memory limit."""

import os
import subprocess
import sys
from pathlib import Path


def test_mutated_models_are_lowered_or_rejected():
    process = subprocess.run(
        [sys.executable, "-m", "support.mutants", "--count", "2500"],
        env=os.environ
        | {"PYTHONPATH": str(Path(__file__).parents[1]), "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
