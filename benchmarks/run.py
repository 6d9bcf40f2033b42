"""Runs the benchmarks, and regenerates the documented results. See README.md in this directory."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import click
from measurement import BenchmarkResult, load_results, measure_model, save_results
from nbuild import NbuildError
from report import format_details, format_summary, update_document

BenchmarkJob = tuple[Path, str, str]  # model, target, precision


@click.command()
@click.argument("paths", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("-t", "--target", "targets", multiple=True, default=["rpi5", "rpi4"])
@click.option("--precision", type=click.Choice(["fp32", "fp16"]), default="fp32")
@click.option("--threaded/--no-threaded", default=True, help="Also profile on four threads.")
@click.option(
    "--results",
    "results_path",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A JSON file of results to update. The output covers all of it.",
)
@click.option("--refresh", is_flag=True, help="Measure exactly the rows of --results again.")
@click.option("--chart", "chart_path", type=click.Path(path_type=Path), help="An .svg or a .png.")
@click.option(
    "--document",
    "document_paths",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Markdown file whose generated sections to update.",
)
def main(
    paths: Sequence[Path],
    targets: Sequence[str],
    precision: str,
    threaded: bool,
    results_path: Path | None,
    refresh: bool,
    chart_path: Path | None,
    document_paths: Sequence[Path],
) -> None:
    """Build, verify and profile each .onnx file in PATHS, which may be directories."""
    models = [
        model
        for path in paths
        for model in (sorted(path.glob("*.onnx")) if path.is_dir() else [path])
    ]
    stored = load_results(results_path) if results_path and results_path.exists() else []
    if refresh:
        jobs = _list_refresh_jobs(stored, models)
    else:
        jobs = [(model, target, precision) for target in targets for model in models]
    if not (jobs or stored):
        raise click.UsageError("pass .onnx files or directories, or an existing --results file.")

    results_by_key = {result.key: result for result in stored}
    has_failed = False
    for model, target, job_precision in jobs:
        click.echo(f"{model.stem} on {target}, {job_precision}...", err=True)
        try:
            result = measure_model(model, target, job_precision, threaded)
        except NbuildError as error:
            click.echo(f"  failed: {error}", err=True)
            has_failed = True
            continue
        results_by_key[result.key] = result
        if results_path:
            save_results(results_by_key.values(), results_path)
    if results := list(results_by_key.values()):
        _write_reports(results, chart_path, document_paths)
    sys.exit(has_failed)


def _list_refresh_jobs(
    stored: Sequence[BenchmarkResult], models: Iterable[Path]
) -> list[BenchmarkJob]:
    paths = {model.stem: model for model in models}
    if missing := sorted({result.model for result in stored} - paths.keys()):
        raise click.UsageError(f"--refresh needs these models in PATHS: {', '.join(missing)}.")
    # A quantized model computes in int8 at the default precision.
    return [
        (paths[result.model], result.target, "fp16" if result.arithmetic == "fp16" else "fp32")
        for result in stored
    ]


def _write_reports(
    results: Sequence[BenchmarkResult], chart_path: Path | None, document_paths: Iterable[Path]
) -> None:
    click.echo(f"{format_details(results)}\n\n{format_summary(results)}")
    for path in document_paths:
        if not update_document(path, results):
            raise click.ClickException(f"--document {path} has no generated section.")
    if chart_path:
        from chart import draw_chart  # imports matplotlib, an optional dependency

        if not any(result.baselines for result in results):
            raise click.ClickException("--chart needs a model that is in baselines.csv.")
        draw_chart(results, chart_path)


if __name__ == "__main__":
    main()
