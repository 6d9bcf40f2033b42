"""A missing optional tool skips a test, except under .ci/run."""

import pytest
from support.commands import ROOT
from support.tools import REQUIRE_ALL_VARIABLE, require_file, require_program


@pytest.mark.parametrize(("setting", "expected"), [("", pytest.skip), ("1", pytest.fail)])
def test_missing_tool_skips_or_fails(setting, expected, monkeypatch):
    monkeypatch.setenv(REQUIRE_ALL_VARIABLE, setting)
    for require in (require_program, require_file):
        with pytest.raises((pytest.skip.Exception, pytest.fail.Exception)) as raised:
            require("/nonexistent/tool", package="tools")
        assert raised.type is expected.Exception
        assert "/nonexistent/tool is not installed (Debian package tools)" in str(raised.value)


def test_ci_requires_all_tools():
    assert f"\n{REQUIRE_ALL_VARIABLE}=1 make test\n" in (ROOT / ".ci/run").read_text()
