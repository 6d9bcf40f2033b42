"""Arguments and options that several commands share."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)


def combine_options(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def drop_unset(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that the command line sets."""
    return {key: value for key, value in values.items() if value not in (None, {})}


def reserve_stdout(as_json: bool) -> AbstractContextManager[object]:
    """With --json, send what the block prints, such as the IR, to standard error."""
    return redirect_stdout(sys.stderr) if as_json else nullcontext()


def make_board(address: str | None) -> Any:
    """Return the `Board` for the value of --board, or None."""
    if address is None:
        return None
    from nbuild.deploy.board import Board

    return Board(address)


def _parse_pairs(
    ctx: click.Context, param: click.Parameter, arguments: tuple[str, ...]
) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for argument in arguments:
        name, equals, value = argument.rpartition("=")
        if not (name and equals):
            raise click.BadParameter(f"expected {param.metavar}, got {argument!r:.80}.")
        if pairs.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r:.80} has two different values.")
    return pairs


def _join_lists(
    ctx: click.Context, param: click.Parameter, arguments: tuple[str, ...]
) -> str | None:
    return ",".join(arguments) or None


def _complete_target(ctx: click.Context, param: click.Parameter, prefix: str) -> list[str]:
    from nbuild.target import list_target_names

    files = map(str, Path().glob("*.toml"))
    return [name for name in (*list_target_names(), *files) if name.startswith(prefix)]


def _make_pair_option(name: str, metavar: str, help_text: str) -> Callable[[F], F]:
    return click.option(name, metavar=metavar, multiple=True, callback=_parse_pairs, help=help_text)


def _make_list_option(name: str, help_text: str) -> Callable[[F], F]:
    return click.option(name, metavar="A,B", multiple=True, callback=_join_lists, help=help_text)


def make_input_option(help_text: str) -> Callable[[F], F]:
    path_type = click.Path(readable=False)
    return click.option(
        "-i",
        "--input",
        "input_arguments",
        metavar="[NAME=]FILE",
        type=path_type,
        multiple=True,
        help=help_text,
    )


bundle_argument = click.argument("out", type=PATH)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
board_option = click.option(
    "--board", metavar="ssh://USER@HOST", help="Run on this board instead of under QEMU."
)
device_option = click.option(
    "--device",
    metavar="TEXT",
    help="For OpenCL: gpu, cpu, an index, a substring of a name, or none.",
)
graph_options = combine_options(
    _make_pair_option(
        "--shape", "NAME=1x3x16..64", "Set an input's shape. An axis is a number or a range."
    ),
    _make_pair_option("--dim", "NAME=1..256", "Set every axis of this name, likewise."),
    click.option(
        "--max-extent",
        type=click.IntRange(1),
        metavar="N",
        help="Bound each data-dependent extent that the graph does not bound.",
    ),
    _make_pair_option("--const", "NAME=VALUE", "Fix an input to a literal or an .npy file."),
    _make_list_option("--inputs", "Start the graph at these tensors."),
    _make_list_option("--outputs", "End the graph at these tensors."),
)


def make_color_options(mean_help: str, scale_help: str) -> Callable[[Any], Any]:
    return combine_options(
        click.option(
            "--mean", metavar="M[,M,M]", help=f"The model takes (pixel - M) * S. {mean_help}"
        ),
        click.option("--scale", metavar="S[,S,S]", help=f"See --mean. {scale_help}"),
        click.option(
            "--channels",
            type=click.Choice(["rgb", "bgr"], case_sensitive=False),
            help="The color order of the model, --mean and --scale. Default: as stored, or rgb.",
        ),
    )


color_options = make_color_options(
    "Default: as stored in the model, or 0.", "Default: as stored in the model, or 1/255."
)

model_options = combine_options(
    click.option(
        "-t",
        "--target",
        metavar="NAME|FILE",
        shell_complete=_complete_target,
        help="A name from `nbuild targets`, or a target file.",
    ),
    graph_options,
    click.option(
        "--sample", type=PATH, help="Real inputs for verify, fp16 and the axes that no option sets."
    ),
    _make_list_option("--backends", "In order of preference. Default: the target's."),
    _make_pair_option("--place", "GLOB=BACKEND", "Pin the nodes whose name or operator matches."),
    click.option("--precision", type=click.Choice(["fp32", "fp16"]), help="Default: fp32."),
    click.option(
        "--threads",
        type=click.IntRange(1),
        metavar="N",
        help="The maximum thread count. Default: the target's core count.",
    ),
    _make_pair_option(
        "--state",
        "OUTPUT=INPUT",
        "Keep an output for the next run. A * on the left is repeated on the right.",
    ),
    click.option(
        "--pixels",
        metavar="[NAME=]rgb|bgr|gray",
        is_flag=False,
        flag_value="rgb",
        help="Make the image input take uint8 HWC pixels in this format.",
    ),
    color_options,
    click.option(
        "--dump-ir/--no-dump-ir",
        default=None,
        help="Print the IR after each pass that changes it; with --json, to standard error.",
    ),
)
