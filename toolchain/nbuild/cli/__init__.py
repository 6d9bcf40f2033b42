"""The command line. Each module of `commands` defines the `command` of its name.

Commands import their dependencies when they run, so that --help and completion start quickly.
"""

import io
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any

import click

from nbuild.errors import NbuildError
from nbuild.version import VERSION

MAX_MESSAGE_LENGTH = 780

_EXAMPLES = """\b
Examples:
  nbuild model.onnx --target rpi5 -o out
  nbuild run out --input in.npz --output out.npz
  nbuild verify out
  nbuild flash out ssh://pi@raspberrypi/~/net
"""


class CommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        modules = iter_modules([str(Path(__file__).with_name("commands"))])
        return [module.name for module in modules]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return import_module(f"{__name__}.commands.{cmd_name}").command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`build` is the default command."""
        if not args:
            is_build = Path("nbuild.toml").exists() and not ctx.resilient_parsing
        elif args[0] in ("-h", "--help", "--version", *self.list_commands(ctx)):
            is_build = False
        else:
            is_build = not args[0].isalpha() or Path(args[0]).is_file()
        return super().parse_args(ctx, ["build", *args] if is_build else args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[Any]:
        completions = super().shell_complete(ctx, incomplete)
        build = self.get_command(ctx, "build")
        assert build is not None
        return completions or build.shell_complete(ctx, incomplete)

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if args[0] not in (names := self.list_commands(ctx)) and not ctx.resilient_parsing:
            from nbuild.tables import format_suggestion

            suggestion = format_suggestion(args[0], names)
            ctx.fail(f"there is no command or file {args[0]!r}. {suggestion}")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            if os.environ.get("NBUILD_DEBUG"):
                raise
            raise click.ClickException(_format_error(error)) from error


def _format_error(error: Exception) -> str:
    if isinstance(error, NbuildError | OSError):
        text = str(error)
    elif isinstance(error, MemoryError):
        text = "out of memory. Check the model's sizes and --shape, or use a larger machine."
    else:
        text = (
            f"{type(error).__name__}: {error}. This is a bug in nbuild: "
            "please report it, with the output of NBUILD_DEBUG=1."
        )
    text = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
    if len(text) > MAX_MESSAGE_LENGTH:  # keep the cause at the start, and the remedy at the end
        text = f"{text[: MAX_MESSAGE_LENGTH - 260]} ... {text[-255:]}"
    return text


@click.group(
    cls=CommandGroup, context_settings={"help_option_names": ["-h", "--help"]}, epilog=_EXAMPLES
)
@click.version_option(VERSION)
def cli() -> None:
    """Compile ONNX models to small, fast C for Arm boards. The default command is `build`."""


def main() -> None:
    # Unwind as for Ctrl-C, which removes temporary files and stops child processes.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    # nbuild does no large matrix products, and starting these threads delays every command.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # the encoding may lack a name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    cli(prog_name="nbuild")
