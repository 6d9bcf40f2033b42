"""`inspect --html`: a self-contained page without scripts."""

from pathlib import Path
from typing import Any

import jinja2

from nbuild.cli.summary import format_nodes, format_stage, summarize_report
from nbuild.data.output_files import write_atomically
from nbuild.sizes import format_bytes

# The Okabe-Ito palette, which color-blind readers can distinguish.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
_BUILT_IN_BACKENDS = ("neon", "ref", "opencl")  # each has the same color on every page


def write_html_report(path: Path, name: str, report: dict[str, Any]) -> None:
    plans = [report, *report["fallback_plans"]]
    backends = dict.fromkeys(
        [*_BUILT_IN_BACKENDS, *(backend for plan in plans for backend in plan["backends"])]
    )
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nbuild.templates", "inspect"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(bytes=format_bytes, nodes=format_nodes, stage=format_stage)
    text = environment.get_template("report.html.j2").render(
        name=name,
        report=report,
        plans=plans,
        summary=summarize_report(report, max_lines=0),
        colors={backend: _PALETTE[index % len(_PALETTE)] for index, backend in enumerate(backends)},
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")
