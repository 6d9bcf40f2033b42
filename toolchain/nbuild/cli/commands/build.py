"""nbuild build"""

import shlex
import time
from typing import Any

import click

from nbuild.cli import params

_EXAMPLES = """\b
Examples:
  nbuild --target aarch64          builds by nbuild.toml, or the directory's only model
  nbuild build net.onnx -t rpi5 --precision fp16 --sample in.npz
  nbuild build det.onnx -t rpi4 --shape images=1x3x320x320 --pixels rgb
  nbuild build encoder.onnx -t rpi5 --dim sequence_length=1..256
"""


@click.command("build", epilog=_EXAMPLES)
@click.argument("model", type=params.PATH, required=False)
@click.option("-o", "--out", type=params.PATH, help="The output directory. Default: out.")
@click.option(
    "--name",
    metavar="NAME",
    help="The name of the program and the C symbols. Default: the model's.",
)
@params.model_options
@click.option("--selftest/--no-selftest", default=None, help="Embed a self-test. Default: yes.")
@click.option(
    "--selftest-input",
    type=params.PATH,
    help="A real input for the self-test. It ships in the program. Default: a generated one.",
)
@params.json_option
def command(as_json: bool, **values: Any) -> None:
    """Compile a model into a bundle.

    Every option is also a key of nbuild.toml.
    """
    start_time = time.monotonic()
    from nbuild.cli import summary, terminal
    from nbuild.driver.build import build_bundle
    from nbuild.driver.project import merge_project_options
    from nbuild.driver.request import make_request

    table = merge_project_options(params.drop_unset(values))
    if "target" not in table:
        raise click.UsageError("missing option --target, such as aarch64: see `nbuild targets`.")
    request = make_request(table, "the options")
    with (
        params.reserve_stdout(as_json),
        terminal.show_progress(quiet=as_json or request.dump_ir) as report_progress,
    ):
        bundle, is_rebuilt = build_bundle(request, report_progress)
    if as_json:
        return terminal.print_json(bundle.report)

    subject = f"{request.out} for {request.target.name}"
    seconds = time.monotonic() - start_time
    terminal.print_message(
        f"Built {subject} in {seconds:.1f} s" if is_rebuilt else f"{subject} is up to date",
        style="bold",
    )
    rows = summary.summarize_report(bundle.report, max_lines=3)
    preprocessing = bundle.interface.preprocessing if request.options.pixels else None
    if preprocessing and preprocessing.spec.is_real_valued:
        rows.append(("Pixels", f"the model gets {preprocessing.normalization}"))
    terminal.print_table(["", ""], rows)
    next_command = "verify" if bundle.report["selftest"] else "inspect"
    terminal.print_message(f"Next: nbuild {next_command} {shlex.quote(str(request.out))}")
