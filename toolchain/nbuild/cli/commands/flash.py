"""nbuild flash"""

from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import click

from nbuild.cli import params
from nbuild.errors import NbuildError

_EXAMPLES = """\b
Examples:
  nbuild flash out ssh://pi@left/~/net ssh://root@right:2222/opt/net
  nbuild flash --rollback ssh://pi@left/~/net
  nbuild flash out card.img --firmware firmware/boot
  nbuild flash out /media/me/bootfs
  nbuild flash out /dev/sdb --dry-run
"""


@click.command("flash", epilog=_EXAMPLES)
@click.argument(
    "arguments", metavar="OUT DESTINATION...", nargs=-1, type=click.Path(readable=False)
)
@click.option("--rollback", is_flag=True, help="Restore the previous version. Needs no OUT.")
@click.option(
    "--firmware", type=params.PATH, metavar="DIR", help="Also copy these files to a card."
)
@click.option("--no-selftest", is_flag=True, help="Accept a bundle that has no self-test.")
@click.option("-n", "--dry-run", is_flag=True, help="Run the checks, and print what would change.")
@click.option("-y", "--yes", is_flag=True, help="Erase a card without asking.")
@params.json_option
def command(
    arguments: tuple[str, ...],
    rollback: bool,
    firmware: Path | None,
    no_selftest: bool,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Install a bundle on boards or cards.

    A destination is ssh://[USER@]HOST[:PORT]/PATH for a Linux board. For a board without an
    operating system it is a file named *.img, a mounted boot partition or a card's device.
    """
    from nbuild.bundle.bundle import Bundle
    from nbuild.cli import terminal
    from nbuild.cli.progress_bars import ProgressBars
    from nbuild.deploy.address import SSH_SCHEME
    from nbuild.deploy.destination import FlashOptions
    from nbuild.deploy.flash import flash_destinations

    has_bundle = bool(arguments) and not arguments[0].startswith(SSH_SCHEME)
    destinations = arguments[has_bundle:]
    if not (destinations and (has_bundle or rollback)):
        raise click.UsageError(
            "expected the bundle's directory, and then at least one destination."
        )
    # Opened even for --rollback, so that a mistyped destination is not taken for a bundle.
    bundle = Bundle(arguments[0]) if has_bundle else None
    if rollback:
        bundle = None
    options = FlashOptions(dry_run, firmware, no_selftest)

    def confirm(question: str) -> bool:
        return yes or _prompt_for_confirmation(terminal.escape_text(question))

    outcomes = []
    with (
        closing(ProgressBars(quiet=as_json)) as bars,
        closing(
            flash_destinations(bundle, destinations, options, confirm, bars.update_job)
        ) as pending,
    ):
        for outcome in pending:
            outcomes.append(outcome)
            bars.remove_job(outcome.destination)
            if not as_json and (outcome or len(destinations) > 1):
                status = (
                    terminal.make_text("ok", "green")
                    if outcome
                    else terminal.make_text("FAILED", "red")
                )
                terminal.print_message(status, outcome)
    if as_json:
        terminal.print_json([asdict(outcome) for outcome in outcomes])
    failures = [outcome for outcome in outcomes if not outcome]
    if failures and len(destinations) == 1:
        raise NbuildError(str(failures[0]))
    if failures:
        raise NbuildError(f"{len(failures)} of {len(outcomes)} destinations failed.")


def _prompt_for_confirmation(question: str) -> bool:
    try:
        return click.confirm(question, err=True)
    except click.Abort as abort:
        if isinstance(abort.__context__, EOFError):  # standard input is not interactive
            click.echo(err=True)
            return False
        raise
