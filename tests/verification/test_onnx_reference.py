import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "module", ["nbuild.verification.onnx_reference.worker", "nbuild.quantizer.pipeline"]
)
def test_telemetry_is_off_before_onnx_runtime_loads(module):
    script = f"""
import os, sys
def check(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
        os._exit(0)
sys.addaudithook(check)
import {module}
"""
    environment = {
        key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"
    }
    assert subprocess.check_output([sys.executable, "-c", script], env=environment) == b"1\n"
