"""nbuild run"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nbuild.cli import params

if TYPE_CHECKING:
    import numpy as np

_EXAMPLES = """\b
Examples:
  nbuild run out --input in.npz --output out.npz
  nbuild run out -i ids=ids.npy -i mask=mask.npy --json
  nbuild run out -i cat.jpg --mean 127.5 --scale 1/127.5
"""

_MAX_PRINTED_VALUES = 12


@click.command("run", epilog=_EXAMPLES)
@params.bundle_argument
@params.make_input_option(
    "An .npz with the ONNX names as keys, an .npy, an image, or a directory of them."
)
@click.option("-o", "--output", type=params.PATH, help="An .npz, or for one output an .npy.")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Use fewer threads.")
@click.option(
    "--seed",
    type=click.IntRange(0, 2**64 - 1),
    default=0,
    metavar="N",
    help="For the model's random operators. Default: 0.",
)
@params.color_options
@params.board_option
@params.device_option
@params.json_option
def command(
    out: Path,
    input_arguments: tuple[str, ...],
    output: Path | None,
    threads: int | None,
    seed: int,
    board: str | None,
    device: str | None,
    as_json: bool,
    **color_values: Any,
) -> None:
    """Run a bundle natively, under QEMU or on a board."""
    import numpy as np

    from nbuild.bundle.bundle import Bundle
    from nbuild.cli import inputs, terminal
    from nbuild.data.arrays import stack_samples, write_npz
    from nbuild.data.output_files import write_atomically

    bundle = Bundle(out, device)
    inputs.check_command_output(bundle, input_arguments, output)
    suffix = output.suffix.lower() if output else ""
    if suffix not in ("", ".npy", ".npz"):
        raise click.UsageError(f"--output writes an .npz or an .npy file, not {suffix!r:.40}.")
    is_npy = suffix == ".npy"
    if is_npy and len(bundle.outputs) != 1:
        raise click.UsageError(
            f"the model has {len(bundle.outputs)} outputs: --output must be an .npz file."
        )
    runner = params.make_board(board)
    if inputs.is_sample_directory(input_arguments):
        samples = inputs.read_input_samples(bundle, input_arguments, color_values)
        results = stack_samples(bundle.run_many(samples, threads, runner, seed))
    else:
        arrays = inputs.read_input_arrays(bundle, input_arguments, color_values)
        results = bundle.run_from_reset(arrays, threads, runner, seed)
    if is_npy and len(results) != 1:
        raise click.UsageError(
            "the output's shape differs between samples: --output must be an .npz file."
        )
    if output:
        with write_atomically(output) as temporary_path:
            if is_npy:
                with temporary_path.open("wb") as file:
                    np.save(file, results[bundle.outputs[0].name])
            else:
                write_npz(temporary_path, results)

    milliseconds = runner and runner.milliseconds(bundle)
    if as_json:
        outputs = {
            name: {"type": array.dtype.name, "shape": array.shape}
            | ({} if output else {"values": array.tolist()})
            for name, array in results.items()
        }
        return terminal.print_json({"outputs": outputs, "milliseconds": milliseconds})
    rows = [
        (name, f"{array.dtype}{list(array.shape)}", _summarize_values(array))
        for name, array in results.items()
    ]
    terminal.print_table(["", "", ""], rows)
    if runner:
        terminal.print_message(f"One run takes {milliseconds:.3f} ms on {runner}.")


def _summarize_values(array: "np.ndarray") -> str:
    values = array.astype(float).ravel()
    text = (
        " ".join(
            f"{value:.4g}" if isinstance(value, float) else str(value)
            for value in array.ravel().tolist()
        )
        if values.size <= _MAX_PRINTED_VALUES
        else f"from {values.min():.4g} to {values.max():.4g}"
    )
    return text + (f"; largest at {values.argmax()}" if values.size > 1 else "")
