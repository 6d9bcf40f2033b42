"""--dump-ir, on the command line, in nbuild.toml and in Python."""

import json
import re
import shutil

import nbuild
import pytest
from click.testing import CliRunner
from nbuild.cli import cli
from support.commands import read_tree, run_cli, write_conv_model


@pytest.fixture
def model(work_dir):
    return write_conv_model(work_dir / "net.onnx")


def split_dump(output):
    """Return the graphs at the start of `output` by their step, and the remaining text."""
    pattern = r"# after (.+)\n(graph.*\n(?:  .*\n)*})\n\n"
    dump = re.match(f"(?:{pattern})*", output)[0]
    return dict(re.findall(pattern, dump)), output.removeprefix(dump)


def test_build_dumps_each_step_and_writes_the_same_bundle(work_dir, model, conv_bundle):
    graphs, remainder = split_dump(run_cli(model, "-t", "aarch64", "--dump-ir"))
    imported, fused = graphs["import"], graphs["fusion.fuse_epilogues"]
    assert imported.count("= conv(") == fused.count("= conv(") == 3
    assert "= map(" in imported and "= map(" not in fused and "epilogue=tanh" in fused
    assert "backend=neon" in list(graphs.values())[-1]
    assert remainder.startswith("Built out")  # no progress line interrupts or follows the dump
    assert read_tree(work_dir / "out") == read_tree(conv_bundle.path)


def test_up_to_date_bundle_is_dumped_and_not_rebuilt(work_dir, model, conv_bundle):
    shutil.copytree(conv_bundle.path, "out")
    (work_dir / "nbuild.toml").write_text("target = 'aarch64'\ndump_ir = true")
    graphs, remainder = split_dump(run_cli("build"))
    assert graphs and remainder.startswith("out for aarch64 is up to date")
    assert list(graphs) == list(split_dump(run_cli("inspect", model))[0])
    assert "# after" not in run_cli("build", "--no-dump-ir")


@pytest.mark.parametrize("command", ["build", "inspect"])
def test_json_moves_dump_to_standard_error(model, conv_bundle, command):
    shutil.copytree(conv_bundle.path, "out")
    arguments = [command, str(model), "-t", "aarch64", "--dump-ir", "--json"]
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    graphs, remainder = split_dump(result.stderr)
    assert graphs and not remainder
    assert json.loads(result.stdout)["operators"]["Conv"] == 3


def test_python_keyword_dumps_to_standard_output(model, conv_bundle, capsys):
    shutil.copytree(conv_bundle.path, "out")
    nbuild.inspect(model)
    assert not capsys.readouterr().out
    nbuild.inspect(model, dump_ir=True)
    inspected, remainder = split_dump(capsys.readouterr().out)
    nbuild.build(model, out="out", dump_ir=True)
    built, _ = split_dump(capsys.readouterr().out)
    assert list(built) == list(inspected) and built["import"] == inspected["import"]
    assert not remainder


def test_inspect_rejects_it_for_a_bundle(conv_bundle):
    stderr = run_cli("inspect", conv_bundle.path, "--dump-ir", status=2)
    assert "--dump-ir applies to a model" in stderr
