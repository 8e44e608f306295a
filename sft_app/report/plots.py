"""Small plots as inline SVG. Labels are drawn as given: no mathtext, no markup."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter
from numpy.typing import ArrayLike

from sft_app.console import printable

# Okabe and Ito's colours, which readers with colour blindness can tell apart, then grey.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#555555")
_STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(linestyle=["-", "--"]) * cycler(color=COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919c",
    "axes.axisbelow": True,
    "grid.color": "#e6e8ec",
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays text, and the browser finds a font for any script
    "svg.hashsalt": "sft_app",
    "text.parse_math": False,
    "text.usetex": False,
}
_WIDTH, _HEIGHT = 5.4, 3.0
_LONGEST_LABEL, _POINTS_PER_LINE = 28, 500


def thinned(x: Sequence[float], y: Sequence[float]) -> tuple[ArrayLike, ArrayLike]:
    """Shortens a long curve by averaging equal runs of its points."""
    starts = np.arange(0, len(x), -(-len(x) // _POINTS_PER_LINE))
    sizes = np.diff(starts, append=len(x))
    return np.add.reduceat(x, starts) / sizes, np.add.reduceat(y, starts) / sizes


def line_plot(
    series: Mapping[str, tuple[ArrayLike, ArrayLike]],
    *,
    x_label: str,
    y_label: str,
    log_y: bool = False,
    from_zero: bool = False,
    marks: Sequence[float] = (),
    order: Sequence[str] = (),
    log_x_ticks: Sequence[float] = (),
) -> Markup:
    """One line for each name, from its (x, y). `marks` are x values that get a vertical line.

    A name's place in `order` gives it the same colour in every plot. `log_x_ticks` make that axis logarithmic.
    """
    styles = dict(zip(order or series, cycle(_STYLE["axes.prop_cycle"]), strict=False))
    with _axes(x_label, y_label) as axes:
        lines = [
            axes.plot(x, y, linewidth=1.3, marker="o" if np.size(x) < 30 else "", markersize=3, **styles[name])[0]
            for name, (x, y) in series.items()
        ]
        for mark in marks:
            axes.axvline(mark, color="#b42318", linewidth=0.8, linestyle=":")
        if log_y:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axes.yaxis.set_minor_formatter(NullFormatter())
        elif from_zero:
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if log_x_ticks:
            axes.set_xscale("log")
            axes.set_xticks(log_x_ticks, [f"{tick:g}" for tick in log_x_ticks])
            axes.set_xticks([], minor=True)
        return _svg(axes, lines, list(series))


def histogram_plot(
    edges: ArrayLike,
    series: Mapping[str, ArrayLike],
    *,
    x_label: str,
    y_label: str,
    log_x: bool = False,
    percent_x: bool = False,
    marks: Sequence[float] = (),
) -> Markup:
    """For each name, the heights of the bins between `edges`."""
    with _axes(x_label, y_label) as axes:
        shapes = [axes.stairs(heights, edges, fill=len(series) == 1, linewidth=1.3) for heights in series.values()]
        for mark in marks:
            axes.axvline(mark, color="#b42318", linewidth=1, linestyle=":")
        if log_x:
            axes.set_xscale("log", base=2)
            axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        if percent_x:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        return _svg(axes, shapes, list(series))


def bar_plot(names: Sequence[str], series: Mapping[str, ArrayLike], *, x_label: str, percent: bool = False) -> Markup:
    """A row of horizontal bars for each name, with one bar from each series."""
    with _axes(x_label, "", height=max(_HEIGHT, 0.8 + 0.16 * len(names) * (len(series) + 0.5))) as axes:
        rows, thickness = np.arange(len(names)), 0.8 / len(series)
        bars = [
            axes.barh(rows + (index + 0.5) * thickness - 0.4, values, thickness)
            for index, values in enumerate(series.values())
        ]
        axes.set_yticks(rows, [_label(name) for name in names])
        axes.invert_yaxis()
        axes.grid(visible=False, axis="y")
        if percent:
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        return _svg(axes, bars, list(series))


@contextmanager
def _axes(x_label: str, y_label: str, height: float = _HEIGHT) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE):
        axes = Figure(figsize=(_WIDTH, height), layout="constrained").add_subplot()
        axes.set(xlabel=x_label, ylabel=y_label)
        axes.grid()
        yield axes


def _label(text: str) -> str:
    text = " ".join(printable(text).split())
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 1] + "…"


def _svg(axes: Axes, artists: Sequence[Any], names: Sequence[str]) -> Markup:
    figure = axes.get_figure(root=True)
    assert figure is not None
    if len(names) > 1:
        labels = [_label(name) for name in names]
        columns = max(1, 64 // (max(map(len, labels)) + 7))
        figure.legend(artists, labels, loc="outside upper center", ncols=columns)
    out = io.StringIO()
    figure.savefig(out, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = out.getvalue()
    return Markup(svg[svg.index("<svg") :])  # matplotlib has escaped the labels
