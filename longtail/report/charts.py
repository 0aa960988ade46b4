"""The report's charts, as SVG. They take plain figures, and know nothing of runs."""

import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

P = ParamSpec("P")
Series = Mapping[str, Sequence[float] | np.ndarray]

COLORS = {"rare": "#d1495b", "common": "#edae49", "frequent": "#00798c", "all": "#30343f"}
COLORS |= {"correct": "#5b9a68", "loose box": "#edae49", "wrong class": "#d1495b"}
COLORS |= {"duplicate": "#8d6cab", "background": "#4c86b5", "missed": "#b9bec7"}
_STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#9aa0aa",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 10,
    "grid.color": "#eceef1",
    "legend.columnspacing": 1,
    "legend.frameon": False,
    "legend.handlelength": 1,
    "legend.handletextpad": 0.4,
    "svg.fonttype": "none",
    "svg.hashsalt": "longtail",
    "text.parse_math": False,
}


def _chart(draw: Callable[P, Axes]) -> Callable[P, bytes]:
    @wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> bytes:
        with matplotlib.rc_context(_STYLE):
            axes, file = draw(*args, **kwargs), io.BytesIO()
            if axes.get_legend_handles_labels()[0]:
                axes.figure.legend(loc="outside upper center", ncols=5)
            axes.figure.savefig(file, format="svg", metadata={"Date": None})  # type: ignore[union-attr]
        return file.getvalue()

    return render


def _axes(x: str, y: str, height: float = 3.1) -> Axes:
    axes = Figure((5.6, height), layout="constrained").add_subplot()
    axes.set(xlabel=x, ylabel=y)
    return axes


@_chart
def bars(names: Sequence[str], series: Series, y: str) -> Axes:
    axes, width = _axes("", y), 0.8 / max(len(series), 1)
    for number, (label, values) in enumerate(series.items()):
        x = np.arange(len(names)) - 0.4 + width * (number + 0.5)
        drawn = axes.bar(x, values, width * 0.92, label=label, color=COLORS[label])
        axes.bar_label(drawn, fmt="%.1f", fontsize=8, padding=2)
    axes.set_xticks(range(len(names)), names)
    axes.grid(axis="x", visible=False)
    axes.margins(y=0.12)
    return axes


@_chart
def lines(
    series: Mapping[str, tuple[np.ndarray, np.ndarray]],
    x: str,
    y: str,
    marks: Mapping[str, int] | None = None,
) -> Axes:
    """`marks` name the places on the x axis where something begins."""
    axes = _axes(x, y)
    for label, (xs, ys) in series.items():
        axes.plot(
            xs,
            ys,
            label=label,
            color=COLORS[label],
            linewidth=2,
            marker="o" if len(xs) < 12 else "",
            markersize=3,
        )
    for name, at in (marks or {}).items():
        axes.axvline(at, color="#9aa0aa", linewidth=0.8, linestyle=":")
        axes.text(
            at,
            0.02,
            f" {name}",
            transform=axes.get_xaxis_transform(),
            color="#666c78",
            fontsize=8,
            rotation=90,
            va="bottom",
            ha="left",
        )
    axes.set_ylim(bottom=0)
    return axes


@_chart
def scatter(series: Mapping[str, tuple[np.ndarray, np.ndarray]], x: str, y: str) -> Axes:
    """With a logarithmic x axis."""
    axes = _axes(x, y)
    size = 8 if sum(len(xs) for xs, _ in series.values()) > 300 else 22
    for label, (xs, ys) in series.items():
        axes.scatter(xs, ys, size, COLORS[label], label=label, alpha=0.75, linewidths=0)
    axes.axhline(0, color="#9aa0aa", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.xaxis.set_minor_formatter("")
    return axes


@_chart
def shares(names: Sequence[str], series: Series, x: str) -> Axes:
    """Bars that each add up to 100."""
    axes, left = _axes(x, "", 2.4), np.zeros(len(names))
    for label, values in series.items():
        drawn = axes.barh(names, values, 0.66, left, label=label, color=COLORS[label])
        axes.bar_label(
            drawn, [f"{v:.0f}" if v >= 4 else "" for v in values], label_type="center", fontsize=8
        )
        left = left + values
    axes.set_xlim(0, 100)
    axes.invert_yaxis()
    axes.grid(visible=False)
    return axes
