"""Line charts and heat maps, which matplotlib draws as SVG for the page."""

import io
import math
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_MOST_MARKED_POINTS = 20
_GREY = "#59636e"
_STYLE: Any = {
    "svg.fonttype": "none",  # text stays text
    "svg.hashsalt": "moe_parallel",  # the same runs give the same page
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    **dict.fromkeys(("axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), _GREY),
}


class Series(NamedTuple):
    color: str
    points: list[tuple[int, float]]


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


@matplotlib.rc_context(_STYLE)
def line_chart(series: list[Series]) -> Figure:
    axes = (figure := Figure((3.2, 2.0), layout="constrained")).subplots()
    for color, points in series:
        marker = "o" if len(points) <= _MOST_MARKED_POINTS else ""
        axes.plot(*zip(*points, strict=True), color=color, linewidth=1.2, marker=marker, markersize=3)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    axes.ticklabel_format(axis="y", useOffset=False, scilimits=(-3, 6))
    axes.grid(axis="y", color="#e6eaef")
    return figure


@matplotlib.rc_context(_STYLE)
def heat_map(load: list[list[float]]) -> Figure:
    """Draw the experts' load, with a row for each layer.

    An even load is white, and the colours saturate at a quarter of the mean load and at four times the mean. An
    expert with no tokens is black.
    """
    shares = np.full((len(load), max(map(len, load))), math.nan)
    for layer, row in enumerate(load):
        shares[layer, : len(row)] = np.where(np.array(row) > 0, np.clip(row, 0.25, 4), 0.1)
    axes = (figure := Figure((6.0, min(1.2 + 0.12 * len(load), 4.0)), layout="constrained")).subplots()
    colors = matplotlib.colormaps["RdBu_r"].with_extremes(under="black")
    image = axes.imshow(shares, cmap=colors, norm=LogNorm(0.25, 4), aspect="auto", interpolation="none")
    axes.set(xlabel="expert", ylabel="layer")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ticks=[0.25, 0.5, 1, 2, 4], format="{x:g}").minorticks_off()
    return figure


@matplotlib.rc_context(_STYLE)
def as_svg(figure: Figure) -> str:
    """Return the figure as an element for an HTML page, without the header of an SVG file."""
    figure.savefig(file := io.StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return (text := file.getvalue())[text.index("<svg") :]
