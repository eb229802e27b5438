"""Line charts and heat maps as SVG."""

import math
from html import escape
from typing import NamedTuple

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 288, 8, 158
_MOST_POINTS = 600


class Series(NamedTuple):
    label: str
    color: str
    points: list[tuple[int, float]]


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:.4g}"


def line_chart(series: list[Series]) -> str:
    xs, ys = (_ticks([point[axis] for each in series for point in each.points], whole=not axis) for axis in (0, 1))

    def x(step: float) -> float:
        return round(_LEFT + (step - xs[0]) / (xs[-1] - xs[0]) * (_RIGHT - _LEFT), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (value - ys[0]) / (ys[-1] - ys[0]) * (_BOTTOM - _TOP), 1)

    parts = [f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y(tick)}" y2="{y(tick)}"/>' for tick in ys]
    parts += [_text(_LEFT - 5, y(tick) + 4, number(tick), "end") for tick in ys]
    parts += [_text(x(tick), _BOTTOM + 15, number(tick)) for tick in xs] + [
        _text((_LEFT + _RIGHT) / 2, _BOTTOM + 29, "step")
    ]
    for label, color, points in series:
        line = " ".join(f"{x(step)},{y(value)}" for step, value in _thinned(points))
        dots = "".join(f'<circle cx="{x(s)}" cy="{y(v)}" r="2.5"/>' for s, v in points) if len(points) <= 20 else ""
        parts.append(
            f'<g fill="{color}"><title>{escape(label)}</title><polyline stroke="{color}" points="{line}"/>{dots}</g>'
        )
    return f'<svg viewBox="0 0 304 192" role="img">{"".join(parts)}</svg>'


def heat_map(load: list[list[float]]) -> str:
    """A row for each layer. 1 is white, and the colors are full at a quarter and at 4."""
    experts = max(map(len, load))
    width, height = 540 / experts, min(max(240 / len(load), 4), 18)
    parts = []
    for layer, row in enumerate(load):
        for expert, share in enumerate(row):
            level = math.log2(min(max(share, 0.25), 4)) / 2
            color = "".join(
                f"{round(246 + (full - 246) * abs(level)):02x}"
                for full in ((178, 24, 43) if level > 0 else (33, 102, 172))
            )
            place = f'x="{40 + expert * width:.1f}" y="{layer * height:.1f}" '
            place += f'width="{width + 0.1:.1f}" height="{height + 0.1:.1f}"'
            parts.append(
                f'<rect {place} fill="#{color}"><title>layer {layer}, expert {expert}: {share:.2f}</title></rect>'
            )
    bottom = len(load) * height
    parts += [_text(35, (n + 0.5) * height + 4, str(n), "end") for n in range(0, len(load), math.ceil(14 / height))]
    parts += [_text(40 + (n + 0.5) * width, bottom + 14, str(n)) for n in range(0, experts, math.ceil(experts / 16))]
    parts += [
        _text(310, bottom + 28, "expert"),
        f'<g transform="translate(11 {bottom / 2}) rotate(-90)">{_text(0, 0, "layer")}</g>',
    ]
    return f'<svg viewBox="0 -4 584 {bottom + 38}" role="img">{"".join(parts)}</svg>'


def _ticks(values: list[float], whole: bool) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values), max(values)
    span = max(high - low, 0.01 * abs(high), 1e-30) if high or low else 1.0
    power = 10.0 ** math.floor(math.log10(span / 4))
    step = max(next(power * factor for factor in (1, 2, 5, 10) if power * factor * 4 >= span * 0.999), int(whole))
    first = math.floor(low / step)
    return [tick * step for tick in range(first, max(math.ceil(high / step), first + 1) + 1)]


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """The lowest and the highest of each stretch, so that no spike is lost."""
    size = math.ceil(2 * len(points) / _MOST_POINTS)
    stretches = (points[start : start + size] for start in range(0, len(points), size))
    return sorted({pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)})


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'
