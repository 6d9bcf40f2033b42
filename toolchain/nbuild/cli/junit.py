"""Writes the result of `verify` as JUnit XML: a test case per output, and per other failure."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from nbuild.cli.terminal import escape_text
from nbuild.data.output_files import write_atomically
from nbuild.errors import NbuildError
from nbuild.verification.verdict import Verdict


def write_junit_report(path: Path, suite_name: str, verdict: Verdict) -> None:
    cases = []
    for output in verdict.outputs:
        cases.append(_make_test_case(suite_name, output.output))
        if not output.passed:
            failure = SubElement(cases[-1], "failure", message=escape_text(output))
            failure.text = escape_text(verdict.cause)
    if verdict.changed_files or verdict.selftest_failure:
        cases.append(_make_test_case(suite_name, "files" if verdict.changed_files else "self-test"))
        SubElement(cases[-1], "failure", message=escape_text(verdict.cause))
    if verdict.unchecked:
        cases.append(_make_test_case(suite_name, "the first plan"))
        SubElement(cases[-1], "skipped", message=escape_text(verdict.unchecked))
    _write_test_suite(path, suite_name, cases)


@contextmanager
def record_errors(path: Path | None, suite_name: str) -> Iterator[None]:
    """Write an NbuildError from the block to `path` as a test error, and re-raise it."""
    try:
        yield
    except NbuildError as error:
        if path:
            case = _make_test_case(suite_name, "verify")
            SubElement(case, "error", message=escape_text(error))
            _write_test_suite(path, suite_name, [case])
        raise


def _make_test_case(suite_name: str, name: str) -> Element:
    return Element("testcase", classname=escape_text(suite_name), name=escape_text(name))


def _write_test_suite(path: Path, name: str, cases: list[Element]) -> None:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=escape_text(name), tests=str(len(cases)))
    suite.extend(cases)
    for attribute, tag in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
    indent(root)
    with write_atomically(path) as temporary_path:
        ElementTree(root).write(temporary_path, encoding="utf-8", xml_declaration=True)
