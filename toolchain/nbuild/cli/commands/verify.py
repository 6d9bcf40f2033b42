"""nbuild verify"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nbuild.cli import params
from nbuild.errors import NbuildError

if TYPE_CHECKING:
    from nbuild.bundle.bundle import Bundle
    from nbuild.verification.verdict import Verdict

_MAX_LISTED_EXTENTS = 12

_EXAMPLES = """\b
Examples:
  nbuild verify out
  nbuild verify out --input samples/ --junit results.xml
  nbuild verify out --against float.onnx --tolerance 2%
"""


@click.command("verify", epilog=_EXAMPLES)
@params.bundle_argument
@params.make_input_option(
    "As for `run`, or a directory of samples. Default: those of the build, and other sizes."
)
@click.option(
    "--against",
    type=params.PATH,
    metavar="MODEL",
    help="The reference model, such as the float original. Default: the bundle's own.",
)
@click.option(
    "--tolerance", metavar="1%", help="The maximum relative error. It replaces the default limits."
)
@click.option("--junit", type=params.PATH, help="Write the result as JUnit XML.")
@params.color_options
@params.board_option
@params.device_option
@params.json_option
def command(
    out: Path,
    input_arguments: tuple[str, ...],
    against: Path | None,
    tolerance: str | None,
    junit: Path | None,
    board: str | None,
    device: str | None,
    as_json: bool,
    **color_values: Any,
) -> None:
    """Check a bundle's files and self-test, and compare its outputs with ONNX Runtime.

    If the outputs differ, it names the first layer that does. A failure exits with 1.
    """
    from nbuild.bundle.bundle import Bundle
    from nbuild.cli import inputs, terminal
    from nbuild.cli.junit import record_errors, write_junit_report
    from nbuild.data.output_files import check_output_path
    from nbuild.driver.verify import verify_bundle
    from nbuild.verification.comparison import VerificationCriteria, parse_tolerance

    with record_errors(junit, out.name):
        bundle = Bundle(out, device)
    inputs.check_command_output(bundle, input_arguments, junit)
    check_output_path([against] if against else [], junit)
    with record_errors(junit, out.name):
        criteria = VerificationCriteria(against, parse_tolerance(tolerance))
        samples = inputs.read_input_samples(bundle, input_arguments, color_values)
        runner = params.make_board(board)
        with terminal.show_progress(quiet=as_json) as report_progress:
            verdict = verify_bundle(bundle, samples, runner, report_progress, criteria)
            milliseconds = runner.milliseconds(bundle) if runner and verdict.outputs else None
    if junit:
        write_junit_report(junit, f"{bundle.name}.{bundle.target.name}", verdict)

    if as_json:
        timing = {"milliseconds": milliseconds}
        terminal.print_json(
            {"passed": bool(verdict), "cause": verdict.cause} | asdict(verdict) | timing
        )
    else:
        terminal.print_table(
            ["Output", ">Largest error", ">Overall", ">Allowed", ""],
            (
                (
                    output.output,
                    f"{output.largest_error:.3g}",
                    f"{output.relative_error:.4%}",
                    output.allowed,
                    terminal.make_text("ok", "green")
                    if output.passed
                    else terminal.make_text("differs", "red"),
                )
                for output in verdict.outputs
            ),
        )
        for output in (output for output in verdict.outputs if output.only_nan):
            terminal.print_message(
                f"ONNX Runtime gives only NaN for {output.output!r}, which proves little. "
                "Pass real inputs with --input, or with --sample to the build.",
                style="yellow",
            )
        for output in (output for output in verdict.outputs if output.excused_mismatches):
            element_count = terminal.format_count(output.excused_mismatches, "element")
            terminal.print_message(
                f"On its worst sample, {output.output!r} differs in {element_count} "
                "excused as near-ties: rounding alone can change them.",
                style="yellow",
            )
        for output in (output for output in verdict.outputs if output.only_empty):
            terminal.print_message(
                f"{output.output!r} is empty on every sample, so its values are not checked. "
                "Pass real inputs with --input, or with --sample to the build.",
                style="yellow",
            )
        if verdict.decision_inputs:
            tensors = terminal.format_count(len(verdict.decision_inputs), "tensor")
            terminal.print_message(
                f"A second build exposed the {tensors} before its data-dependent decisions. The "
                "reference checked them, and continued from their values."
            )
        _print_extents(bundle, verdict, expects_bounds=not samples)
        if milliseconds is not None:
            terminal.print_message(f"One run takes {milliseconds:.3f} ms on {runner}.")
        if verdict:
            sample_count = terminal.format_count(verdict.samples, "sample")
            message = f"PASS: {out} agrees with {verdict.reference} on {sample_count}"
            if any(output.excused_mismatches for output in verdict.outputs):
                message += ", except at near-ties"
            if verdict.unchecked:
                terminal.print_message(f"{message}, but only on its CPU plan.", style="bold yellow")
                terminal.print_message(verdict.unchecked, style="yellow")
            else:
                plans = f", on the plans {' and '.join(verdict.plans)}" if verdict.plans[1:] else ""
                terminal.print_message(f"{message}{plans}.", style="bold green")
    if not verdict:
        raise NbuildError(f"{out} fails verification. {verdict.cause}")


def _print_extents(bundle: "Bundle", verdict: "Verdict", expects_bounds: bool) -> None:
    from nbuild.cli import terminal
    from nbuild.data.schema import collect_dim_bounds

    bounds = collect_dim_bounds(bundle.inputs)
    for name, extents in verdict.extents.items():
        listed = ", ".join(map(str, extents))
        if len(extents) > _MAX_LISTED_EXTENTS:
            listed = f"{len(extents)} extents from {extents[0]} to {extents[-1]}"
        terminal.print_message(f"Checked {name} at {listed}.")
        if expects_bounds and (missing := [n for n in bounds.get(name, ()) if n not in extents]):
            terminal.print_message(
                f"No generated input ran with {name} at {' or '.join(map(str, missing))}. To check "
                "such a size, pass it with --input.",
                style="yellow",
            )
