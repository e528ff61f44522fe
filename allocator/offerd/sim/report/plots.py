"""Draws the plots, as SVG to go inside a page."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from offerd.sim.timeline import Floats

MOST_SERIES = 9  # With grey for the others, that uses up the colours that can be told apart.

_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9", "lightgrey")
_LONGEST_LABEL = 24
_UNITS_MS = {"days": 86_400_000, "hours": 3_600_000, "minutes": 60_000}


class Waits(NamedTuple):
    starts: int
    mean_ms: float
    p99_ms: float
    longest_ms: float


def svg(draw: Callable[[Axes], None], inches_high: float = 2.8) -> str:
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rc("svg", fonttype="none", hashsalt="offerd")
        mpl.rc("text", parse_math=False)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text.
        figure = Figure(figsize=(11, inches_high))
        # Fixed margins keep the time axes of all plots in line.
        figure.subplots_adjust(0.07, 0.5 / inches_high, 0.79, 1 - 0.2 / inches_high)
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        figure.savefig(text := io.StringIO(), format="svg", metadata={"Date": None})
    return "<svg" + text.getvalue().partition("<svg")[2]


def stacked_shares(edges_ms: Floats, series: Mapping[str, Floats], axes: Axes) -> None:
    times, below = _time_axis(edges_ms, axes), np.zeros(len(edges_ms) - 1)
    for means, colour in zip(series.values(), _COLOURS, strict=False):
        axes.stairs(below + means, times, baseline=below, fill=True, color=colour)
        below = below + means
    _percentages(list(series), below.max(), axes)


def utilization(edges_ms: Floats, series: Mapping[str, Floats], axes: Axes) -> None:
    times = _time_axis(edges_ms, axes)
    for means, colour in zip(series.values(), _COLOURS, strict=False):
        axes.stairs(means, times, baseline=None, color=colour, linewidth=1.3)
    _percentages(list(series), max((means.max() for means in series.values()), default=0), axes)


def queue(edges_ms: Floats, tasks: Floats, axes: Axes) -> None:
    axes.stairs(tasks, _time_axis(edges_ms, axes), fill=True)
    axes.set(ylabel="tasks", ylim=(0, max(tasks.max(), 1) * 1.05))


def waits(by_framework: Mapping[str, Waits], axes: Axes) -> None:
    p99_ms = np.array([each.p99_ms for each in by_framework.values()])
    mean_ms = np.array([each.mean_ms for each in by_framework.values()])
    unit, unit_ms = _unit(p99_ms.max(initial=0))
    rows = np.arange(len(by_framework))
    bars = axes.barh(rows, mean_ms / unit_ms, height=0.6)
    (marks,) = axes.plot(p99_ms / unit_ms, rows, "D", color="C1", markersize=5, clip_on=False)
    axes.set_yticks(rows, [_label(name) for name in by_framework])
    axes.set(xlabel=unit, xlim=(0, None), ylim=(max(len(rows), 1) - 0.5, -0.5))
    axes.figure.subplots_adjust(left=0.2)
    axes.legend([bars, marks], ["mean", "p99"], loc=(1.01, 0), frameon=False)


def _time_axis(edges_ms: Floats, axes: Axes) -> Floats:
    unit, unit_ms = _unit(edges_ms[-1])
    axes.set(xlabel=unit, xlim=(0, edges_ms[-1] / unit_ms))
    return edges_ms / unit_ms


def _percentages(names: Sequence[str], highest: float, axes: Axes) -> None:
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, 1.05 * (highest or 1))
    if names:
        labels = [_label(name) for name in names]
        axes.legend(axes.patches, labels, loc=(1.01, 0), frameon=False, fontsize=9)


def _unit(most_ms: float) -> tuple[str, int]:
    return next((unit for unit in _UNITS_MS.items() if most_ms >= 3 * unit[1]), ("seconds", 1000))


def _label(name: str) -> str:
    return name if len(name) <= _LONGEST_LABEL else f"{name[:12]}…{name[-11:]}"
