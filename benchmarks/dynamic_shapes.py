"""Compares the modelled cycles of one dynamic build with those of a static build for each size."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import nbuild
from nbuild.cli import params
from nbuild.data.arrays import NamedArrays, read_npz
from nbuild.profile import profile

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command()
@click.argument("model", type=_EXISTING_FILE)
@click.argument("input_paths", metavar="INPUT.npz...", type=_EXISTING_FILE, nargs=-1, required=True)
@click.option("-t", "--target", default="rpi5")
@click.option("--precision", type=click.Choice(["fp32", "fp16"]))
@params.graph_options
def main(model: Path, input_paths: Sequence[Path], **values: Any) -> None:
    """Build MODEL with the given ranges, and with the shapes of each INPUT.npz. Profile both."""
    feeds = list(map(read_npz, input_paths))
    options = params.drop_unset(values) | {"threads": 1, "selftest": False}
    try:
        dynamic = nbuild.build(model, sample=feeds, **options)
        click.echo("| Input | Static cycles | Dynamic cycles | Ratio |\n| --- | --: | --: | --: |")
        for path, feed in zip(input_paths, feeds, strict=True):
            shapes = {spec.name: feed[spec.name].shape for spec in dynamic.inputs}
            static = nbuild.build(model, sample=feed, **options | {"shape": shapes})
            baseline, cycles = (_measure_cycles(bundle, feed) for bundle in (static, dynamic))
            click.echo(f"| {path.stem} | {baseline:,} | {cycles:,} | {cycles / baseline:.3f} |")
    except nbuild.NbuildError as error:
        raise click.ClickException(str(error)) from None


def _measure_cycles(bundle: nbuild.Bundle, feed: NamedArrays) -> int:
    result = profile(bundle, feed, modelled=True)
    if result.unit != "modelled cycles":
        raise nbuild.NbuildError(result.method)
    return round(result.total)


if __name__ == "__main__":
    main()
