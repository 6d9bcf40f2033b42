"""nbuild targets"""

import click

from nbuild.cli import params

_EXAMPLES = """\b
Examples:
  nbuild targets
  nbuild targets my-board.toml --json
"""


@click.command("targets", epilog=_EXAMPLES)
@click.argument("names", nargs=-1, metavar="[NAME|FILE]...")
@params.json_option
def command(names: tuple[str, ...], as_json: bool) -> None:
    """List the boards, or check a target file."""
    from nbuild.cli import terminal
    from nbuild.tables import to_table
    from nbuild.target import list_target_names, load_target

    targets = [load_target(name) for name in names or list_target_names()]
    if as_json:
        return terminal.print_json(to_table(targets))
    terminal.print_table(
        ["Name", "CPU", ">Cores", "Features", "Board"],
        (
            (
                target.name,
                target.cpu,
                target.cores,
                " ".join(sorted(target.features)),
                target.description,
            )
            for target in targets
        ),
    )
