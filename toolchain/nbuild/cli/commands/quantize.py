"""nbuild quantize"""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nbuild.cli import params

if TYPE_CHECKING:
    from nbuild.quantizer.pipeline import QuantizationResult

_EXAMPLES = """\b
Examples:
  nbuild quantize net.onnx --calibration samples.npz -o net_int8.onnx
  nbuild quantize net.onnx --calibration photos/ --mean 127.5 --scale 1/127.5
  nbuild quantize net.onnx --calibration samples.npz --max-error 2%
"""

_MAX_LISTED_LAYERS = 5


@click.command("quantize", epilog=_EXAMPLES)
@click.argument("model", type=params.PATH)
@click.option(
    "-c",
    "--calibration",
    type=params.PATH,
    required=True,
    help="An .npz of many samples, or a directory of .npz, .npy or image files.",
)
@click.option("-o", "--out", "--output", type=params.PATH, help="Default: MODEL_int8.onnx.")
@click.option(
    "--max-error",
    metavar="2%",
    help="Leave the fewest layers in float that meet it. Without it, over 20% is a failure.",
)
@click.option(
    "--keep-float",
    metavar="GLOB",
    multiple=True,
    help="Leave layers in float, by name or operator.",
)
@params.graph_options
@params.make_color_options("Required for images.", "Required for images.")
@params.json_option
def command(
    model: Path,
    calibration: Path,
    out: Path | None,
    max_error: str | None,
    keep_float: tuple[str, ...],
    as_json: bool,
    **values: Any,
) -> None:
    """Quantize a float model to int8.

    It reports the error on held-out samples, and the layers that cause it.
    """
    from nbuild.cli import terminal
    from nbuild.driver.project import merge_project_options
    from nbuild.quantizer.pipeline import quantize_model
    from nbuild.quantizer.request import QUANTIZE_OPTION_KEYS, make_quantize_request

    table = merge_project_options({"model": model} | params.drop_unset(values))
    table = {key: value for key, value in table.items() if key in QUANTIZE_OPTION_KEYS}
    job = make_quantize_request(model, calibration, out, max_error, keep_float, table)
    with terminal.show_progress(quiet=as_json) as report_progress:
        result = quantize_model(job, report_progress)
    if as_json:
        return terminal.print_json(
            asdict(result) | {"path": str(result.path), "error": result.error}
        )
    _print_result(result)
    if result.error > 0.05 and max_error is None:
        terminal.print_message(
            "For a smaller error, pass more samples, or a budget such as --max-error 5%."
        )
    terminal.print_message(f"Next: nbuild build {shlex.quote(str(result.path))} --target rpi5")


def _print_result(result: "QuantizationResult") -> None:
    from nbuild.cli import terminal

    float_layers = [layer for layer in result.layers if layer.precision != "int8"]
    int8_count = len(result.layers) - len(float_layers)
    layers = terminal.format_count(len(result.layers), "layer")
    samples = terminal.format_count(result.calibration_samples, "sample")
    terminal.print_message(
        f"Wrote {result.path}: {int8_count} of {layers} in int8, calibrated on {samples}",
        style="bold",
    )
    if result.held_out_samples:
        terminal.print_message(
            f"Error on {terminal.format_count(result.held_out_samples, 'other sample')}:"
        )
    else:
        terminal.print_message(
            "With one sample, none is held out, and this error is too low:", style="yellow"
        )
    terminal.print_table(
        ["", ">", ">", ""],
        (
            (
                output.output,
                f"{output.error:.2%}",
                ""
                if output.variation_error is None
                else f"{output.variation_error:.1%} of its variation",
                "" if output.same_choice is None else f"same top class on {output.same_choice:.0%}",
            )
            for output in result.outputs
        ),
    )
    terminal.print_message("The layers with the largest error, each quantized alone:")
    terminal.print_table(
        ["", ">", ""],
        (
            (
                f"{layer.operator} {terminal.shorten_name(layer.name)}",
                f"{layer.error:.2%}",
                "left in float" if layer in float_layers else "",
            )
            for index, layer in enumerate(result.layers)
            if index < _MAX_LISTED_LAYERS or layer in float_layers
        ),
    )
