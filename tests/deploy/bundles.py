"""Small bundles to flash, and helpers that run the command line."""

import hashlib
import json
import shutil

import nbuild
import numpy as np
import onnx
from click.testing import CliRunner
from nbuild.cli import cli

LENGTH = 20_000  # large enough for an upload of several chunks


def make_offsets(seed):
    return np.random.default_rng(seed).uniform(1, 2, LENGTH).astype(np.float32)


def build_offset_bundle(out, target="aarch64", seed=0, **options):
    """y = x + make_offsets(seed)"""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[{LENGTH}] x) => (float[{LENGTH}] y) {{ y = Add(x, w) }}
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(make_offsets(seed), "w"))
    return nbuild.build(model, target, out, name="net", backends="ref", **options)


def make_miscompiled_copy(bundle, out, seed=0):
    """Return a copy with incorrect weights in its program, and a matching manifest."""
    copy = nbuild.Bundle(shutil.copytree(bundle.path, out))
    program, weights = copy.program.read_bytes(), make_offsets(seed)[:4]
    assert weights.tobytes() in program
    copy.program.write_bytes(program.replace(weights.tobytes(), (-weights).tobytes()))
    copy.report["files"][copy.report["program"]] = compute_checksum(copy)
    (out / "report.json").write_text(json.dumps(copy.report))
    return copy


def compute_checksum(bundle):
    return hashlib.sha256(bundle.program.read_bytes()).hexdigest()


def run_command(*arguments, answer=None, status=0):
    arguments = [str(getattr(argument, "path", argument)) for argument in arguments]
    result = CliRunner().invoke(cli, arguments, input=answer, catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "bug in nbuild" not in result.output
    return result


def get_flash_error(*arguments, answer=None):
    """Run `nbuild flash`, which must exit with status 1, and return its standard error."""
    return run_command("flash", *arguments, answer=answer, status=1).stderr
