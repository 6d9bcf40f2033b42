"""nbuild inspect"""

from pathlib import Path
from typing import Any

import click

from nbuild.cli import params

_EXAMPLES = """\b
Examples:
  nbuild inspect model.onnx --target rpi5
  nbuild inspect out --html stages.html
"""


@click.command("inspect", epilog=_EXAMPLES)
@click.argument("subject", metavar="MODEL|OUT", type=params.PATH)
@params.model_options
@click.option("--html", type=params.PATH, help="Write a page with charts of the stages and memory.")
@params.json_option
def command(subject: Path, html: Path | None, as_json: bool, **values: Any) -> None:
    """Show the operators, their placement with its reasons, and the memory plan.

    A model is planned as `build` would plan it, by default for aarch64.
    """
    from nbuild.cli import terminal
    from nbuild.cli.html_report import write_html_report
    from nbuild.errors import NbuildError

    with params.reserve_stdout(as_json):
        report = _load_report(subject, params.drop_unset(values), html)
    if html:
        if "refusal" in report:
            raise NbuildError(report["refusal"])
        write_html_report(html, report.get("name", subject.stem), report)
    if as_json:
        terminal.print_json(report)
    elif html:
        terminal.print_message(f"Wrote {html}")
    else:
        _print_report(report)


def _load_report(subject: Path, options: dict[str, Any], html: Path | None) -> dict[str, Any]:
    from nbuild.data.output_files import check_output_path

    if subject.is_dir():
        from nbuild.bundle.bundle import Bundle

        if options:
            option = next(iter(options)).replace("_", "-")
            raise click.UsageError(f"--{option} applies to a model, and {subject} is a bundle.")
        bundle = Bundle(subject)
        check_output_path(bundle.files, html)
        return bundle.report
    from nbuild.driver.inspection import inspect_model
    from nbuild.driver.project import merge_project_options
    from nbuild.driver.request import make_request

    table = {"target": "aarch64"} | merge_project_options({"model": subject} | options)
    check_output_path([subject, Path(table.get("sample", subject))], html)
    return inspect_model(make_request(table, "the options"))


def _print_report(report: dict[str, Any]) -> None:
    from nbuild.cli import summary, terminal

    operators = (
        "Operators",
        ", ".join(f"{count} {name}" for name, count in report["operators"].items()),
    )
    if "refusal" in report:
        terminal.print_table(["", ""], [operators, *summary.summarize_interface(report)])
        return terminal.print_message(
            f"The model does not build with these options: {report['refusal']}", style="yellow"
        )
    cost_heading = ">Cost at bounds" if report.get("symbols") else ">Cost"
    for plan in (report, *report["fallback_plans"]):
        terminal.print_message(
            f"Plan on {', '.join(plan['backends']) or 'no backend'}", style="bold"
        )
        total_cycles = sum(stage.get("estimated_cycles", 0) for stage in plan["stages"]) or 1
        terminal.print_table(
            [">#", "Backend", "Kernel", cost_heading, "Result", "Nodes"],
            (
                (
                    index,
                    stage["backend"] or "",
                    stage.get("variant", stage["kernel"]),
                    f"{stage.get('estimated_cycles', 0) / total_cycles:.1%}",
                    *summary.format_stage(stage),
                )
                for index, stage in enumerate(plan["stages"])
            ),
            truncate=True,
        )
        terminal.print_message()
    terminal.print_table(
        ["", ""], [("Target", report["target"]), operators, *summary.summarize_report(report)]
    )
