"""Each C example's README has a block of commands, then a block with the end of their output."""

import re
import shutil
from pathlib import Path

import pytest
from support.c_tools import capture_output

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize("name", ["two_bundles", "streaming"])
def test_readme_commands_print_expected_output(name, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("out"))
    commands, expected_output = re.findall(
        r"```\w*\n(.*?)```", (tmp_path / name / "README.md").read_text(), re.S
    )
    assert capture_output("sh", "-ec", commands, cwd=tmp_path / name).endswith(expected_output)
