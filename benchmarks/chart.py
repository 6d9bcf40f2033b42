"""Draws nbuild's speed-up over the baseline engines."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from measurement import BenchmarkResult, group_results
from report import format_group_title

_STYLE: dict[Any, Any] = {"font.size": 9, "svg.hashsalt": "nbuild", "svg.fonttype": "none"}
_BAR_COLOR, _LINE_COLOR = "#9cc3ee", "#222222"


def draw_chart(results: Sequence[BenchmarkResult], path: Path) -> None:
    """Draw one panel per target and arithmetic. Models without a baseline are omitted."""
    panels = group_results(result for result in results if result.baselines)
    targets = list(dict.fromkeys(target for target, _ in panels))
    arithmetics = list(dict.fromkeys(arithmetic for _, arithmetic in panels))
    heights = [
        1 + max(len(panels.get((target, arithmetic), ())) for target in targets)
        for arithmetic in arithmetics
    ]
    engines = sorted({engine for result in results for engine in result.baselines}, key=str.lower)
    markers = dict(zip(engines, cycle("os^D")))

    with rc_context(_STYLE):
        figure = Figure((4.4 * len(targets), 0.25 * sum(heights) + 1.3), layout="constrained")
        axes_grid = figure.subplots(
            len(arithmetics), len(targets), squeeze=False, sharex=True, height_ratios=heights
        )
        handles_by_label: dict[str, Any] = {}
        for arithmetic, height, axes_row in zip(arithmetics, heights, axes_grid, strict=True):
            for target, axes in zip(targets, axes_row, strict=True):
                if (target, arithmetic) not in panels:
                    axes.set_axis_off()
                    continue
                _draw_panel(axes, panels[target, arithmetic], markers)
                axes.set_ylim(height - 1.4, -0.6)
                axes.set_title(format_group_title(target, arithmetic), loc="left", fontsize=9)
                handles, labels = axes.get_legend_handles_labels()
                handles_by_label.update(zip(labels, handles, strict=True))
        figure.suptitle(
            "Speed-up over the best baseline, on one thread\nin modelled cycles, not board times"
        )
        labels = ["nbuild", *engines]
        handles = [handles_by_label[label] for label in labels]
        figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_panel(axes: Axes, results: Sequence[BenchmarkResult], markers: dict[str, str]) -> None:
    speedups = [result.speedup or 0 for result in results]
    axes.barh([result.model for result in results], speedups, 0.7, color=_BAR_COLOR, label="nbuild")
    for row_index, speedup in enumerate(speedups):
        axes.text(max(speedup, 1) + 0.04, row_index, f"{speedup:.2f}x", va="center")
    for engine, marker in markers.items():
        points = [
            (min(result.baselines.values()) / result.baselines[engine], row_index)
            for row_index, result in enumerate(results)
            if engine in result.baselines
        ]
        if points:
            x, y = zip(*points, strict=True)
            axes.plot(x, y, marker, ms=4, mfc="white", mec=_LINE_COLOR, label=engine)
    axes.axvline(1, color=_LINE_COLOR, linewidth=0.6, zorder=1)
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", labelbottom=True)
