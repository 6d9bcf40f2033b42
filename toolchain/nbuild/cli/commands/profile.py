"""nbuild profile"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nbuild.cli import params

if TYPE_CHECKING:
    from nbuild.profile import Profile, StageProfile

_EXAMPLES = """\b
Examples:
  nbuild profile out
  nbuild profile out --top 10 --trace trace.json
  nbuild profile out --board ssh://pi@raspberrypi --json
"""

_MAX_NODES_WIDTH = 40


@click.command("profile", epilog=_EXAMPLES)
@params.bundle_argument
@params.make_input_option("As for `run`. Default: the build's first sample.")
@click.option(
    "--threads",
    type=click.IntRange(1),
    metavar="N",
    help="Default: the bundle's for measured times, and 1 for modeled cycles.",
)
@click.option("--top", type=click.IntRange(1), metavar="N", help="Show the N costliest stages.")
@click.option("--trace", type=params.PATH, help="Write a trace for ui.perfetto.dev.")
@click.option("--modelled", is_flag=True, help="Model the cycles even if the bundle runs natively.")
@params.color_options
@params.board_option
@params.device_option
@params.json_option
def command(
    out: Path,
    input_arguments: tuple[str, ...],
    threads: int | None,
    top: int | None,
    trace: Path | None,
    modelled: bool,
    board: str | None,
    device: str | None,
    as_json: bool,
    **color_values: Any,
) -> None:
    """Measure the cost of each stage.

    It reports measured times where the bundle runs natively, and modeled cycles under QEMU.
    """
    from nbuild.bundle.bundle import Bundle
    from nbuild.cli import inputs, terminal
    from nbuild.data.output_files import write_atomically
    from nbuild.profile import profile

    bundle = Bundle(out, device)
    inputs.check_command_output(bundle, input_arguments, trace)
    feed = (
        inputs.read_input_arrays(bundle, input_arguments, color_values) if input_arguments else None
    )
    with terminal.show_progress(quiet=as_json) as report_progress:
        result = profile(bundle, feed, threads, params.make_board(board), modelled, report_progress)
    if trace:
        with write_atomically(trace) as temporary_path:
            temporary_path.write_text(json.dumps(result.as_trace()), "utf-8")
    if as_json:
        return terminal.print_json(result.as_json())

    stages = [stage for stage in result.stages if stage.calls]
    if top:
        stages = sorted(stages, key=lambda stage: -stage.cost)[:top]
    rows = [_format_row(result, stage) for stage in stages]
    headings = [key for key in (rows[0] if rows else ()) if any(row[key] for row in rows)]
    terminal.print_table(headings, ([row[key] for key in headings] for row in rows))
    terminal.print_message(
        f"{_format_total(result)} on {terminal.format_count(result.threads, 'thread')}.",
        style="bold",
    )
    if result.dims:
        values = (f"{terminal.shorten_name(name)}={x}" for name, x in result.dims.items())
        terminal.print_message(f"Run-time extents: {', '.join(values)}.")
    terminal.print_message(result.method)


def _format_row(result: "Profile", stage: "StageProfile") -> dict[str, str]:
    def format_optional(value: float | None, format_spec: str) -> str:
        return "" if value is None else format(value, format_spec)

    counts, is_timed = stage.counts, result.unit == "nanoseconds"
    core_cycles = counts.core_cycles if counts else None
    modeled_counts = counts if core_cycles else None
    operators = "+".join(dict.fromkeys(node["operator"] for node in stage.nodes))
    nodes = f"{operators} {stage.nodes[0]['name']}" if stage.nodes else ""
    return {
        ">Stage": str(stage.index),
        ">Calls": format_optional(stage.calls if stage.calls > 1 else None, ","),
        ">Share": f"{stage.share:.1%}",
        ">Microseconds": format_optional(stage.cost / 1e3 if is_timed else None, ",.2f"),
        ">Cycles": format_optional(stage.cost if core_cycles else None, ",.0f"),
        ">Core": format_optional(core_cycles, ",.0f"),
        ">Misses": format_optional(modeled_counts.miss_cycles if modeled_counts else None, ",.0f"),
        ">Instructions": format_optional(counts.instructions if counts else None, ","),
        ">Vector": format_optional(counts.vector_share if counts else None, ".0%"),
        ">MAC/cycle": format_optional(stage.multiply_adds_per_cycle, ".2f"),
        ">Of peak": format_optional(stage.share_of_peak, ".0%"),
        "Kernel": stage.kernel.removeprefix(f"{result.name}_"),
        "Shapes": stage.shapes,
        "Nodes": nodes if len(nodes) <= _MAX_NODES_WIDTH else f"{nodes[: _MAX_NODES_WIDTH - 3]}...",
    }


def _format_total(result: "Profile") -> str:
    if result.unit == "nanoseconds":
        return f"{result.milliseconds:.4g} ms"
    text = f"{result.total:,.0f} {result.unit}"
    if result.milliseconds is None:
        return text
    counts = [stage.counts for stage in result.stages if stage.counts]
    miss_cycles = sum(stage_counts.miss_cycles for stage_counts in counts)
    miss_share = miss_cycles / max(
        miss_cycles + sum(stage_counts.core_cycles or 0 for stage_counts in counts), 1
    )
    duration = f"{result.milliseconds:.4g} ms at {result.ghz} GHz"
    return f"{text} ({miss_share:.0%} in cache misses), or {duration}"
