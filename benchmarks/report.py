"""Formats benchmark results as Markdown, and updates the generated sections of the docs."""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from measurement import THREAD_COUNT, BenchmarkResult, group_results
from nbuild.target import load_target

_SECTION_PATTERN = re.compile(
    r"(<!-- benchmarks/run.py: (\w+) -->\n).*?(<!-- end of \2 -->)", re.DOTALL
)
_DETAIL_HEADINGS = (
    *("Model", "Mcycles", "Best baseline", "Its Mcycles", "Speed-up", "Arena KiB", "Code KiB"),
    *("Build CPU s", f"Busiest of {THREAD_COUNT} threads"),
)


def update_document(path: Path, results: Sequence[BenchmarkResult]) -> int:
    """Regenerate the marked `summary` and `details` sections of `path`, and return their count."""
    sections = {"summary": format_summary(results), "details": format_details(results)}
    text, section_count = _SECTION_PATTERN.subn(
        lambda match: f"{match[1]}\n{sections[match[2]]}\n\n{match[3]}", path.read_text()
    )
    path.write_text(text)
    return section_count


def format_summary(results: Sequence[BenchmarkResult]) -> str:
    rows = []
    for (target, arithmetic), group in group_results(results).items():
        if speedups := [result.speedup for result in group if result.speedup]:
            aggregates = (min, statistics.median, statistics.geometric_mean)
            cells = (f"{aggregate(speedups):.2f}x" for aggregate in aggregates)
            rows.append((format_group_title(target, arithmetic), str(len(speedups)), *cells))
    table = _format_table(("Build", "Models", "Lowest", "Median", "Geometric mean"), rows)
    code_kib = _format_range(result.code_bytes / 1024 for result in results)
    arena_kib = _format_range(result.arena_bytes / 1024 for result in results)
    return f"{table}\n\nThese models take {code_kib} KiB of code and {arena_kib} KiB of RAM."


def format_details(results: Sequence[BenchmarkResult]) -> str:
    open_instructions = _format_range(result.open_instructions for result in results)
    paragraphs = [f"On one thread, `nb_open` executes {open_instructions} instructions."]
    for key, group in group_results(results).items():
        paragraphs.append(f"### {format_group_title(*key)}")
        paragraphs.append(_format_table(_DETAIL_HEADINGS, map(_format_detail_row, group)))
    return "\n\n".join(paragraphs)


def format_group_title(target: str, arithmetic: str) -> str:
    return f"{load_target(target).cpu.title()} ({target}), {arithmetic}"


def _format_detail_row(result: BenchmarkResult) -> tuple[str, ...]:
    comparison = ("", "", "")
    if engine := result.best_baseline:
        comparison = (engine, f"{result.baselines[engine] / 1e6:.4g}", f"{result.speedup:.2f}x")
    return (
        result.model,
        f"{result.cycles / 1e6:.4g}",
        *comparison,
        f"{result.arena_bytes / 1024:,.0f}",
        f"{result.code_bytes / 1024:.0f}",
        f"{result.build_seconds:.1f}",
        f"{result.busiest_share:.1%}" if result.busiest_share else "",
    )


def _format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    alignments = ("---", *["--:"] * (len(headings) - 1))
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, alignments, *rows))


def _format_range(values: Iterable[float]) -> str:
    rounded = sorted(map(round, values))
    return " to ".join(dict.fromkeys((f"{rounded[0]:,}", f"{rounded[-1]:,}")))
