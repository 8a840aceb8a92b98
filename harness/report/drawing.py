"""Draw bar charts, line plots and traces as inline SVG.

Each is as wide as a phone. Text is left as text with no colour of its own, so that it follows the
page into dark mode. Layout is by arithmetic: matplotlib's layout engines would triple the time.
"""

import io
import math
import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from harness.datamodel import Interval
from harness.report.wording import figure, plain
from harness.stats.percentiles import Floats

_WIDTH, _MARGIN, _LINE = 340, 14, 14  # in points
_LINE_CHARS = 54  # that fit on a line
_MAX_POINTS = 120  # of a trace
_GREY = "#808080"  # shows on white and on black
_MARKERS = "osD^vPX*<>ph"
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "joined": {},
    "scattered": {"linestyle": "", "alpha": 0.8},
    "front": {"marker": "o", "markersize": 12, "fillstyle": "none", "markeredgewidth": 1, "lw": 1},
}
_STYLE = {
    "font.size": 9.5,
    "svg.fonttype": "none",
    "text.parse_math": False,  # a name may hold dollar signs
    "lines.markersize": 7,
    "lines.markeredgewidth": 0,
    "svg.hashsalt": "harness",  # the same results give the same bytes
}


@dataclass(frozen=True)
class Bar:
    start: float
    end: float
    opacity: float = 1


@dataclass(frozen=True)
class Row:
    label: str
    value: str
    colour: str
    bars: list[Bar]
    interval: Interval | None = None


@dataclass(frozen=True)
class Line:
    label: str
    colour: str
    points: list[tuple[float, float]]
    style: Literal["joined", "scattered", "front"] = "joined"


@dataclass(frozen=True)
class Strip:
    label: str
    colour: str
    traces: list[tuple[Floats, int]]  # values in order, and how many of the last are marked


Tick = tuple[float, str]


@contextmanager
def styled() -> Iterator[None]:
    """Apply our style in place of the user's matplotlibrc. Draw inside this context."""
    defaults: Any = {
        key: mpl.rcParamsDefault[key] for key in mpl.rcParamsDefault if key != "backend"
    }
    with mpl.rc_context(defaults | _STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw it
        yield


def bars(rows: Sequence[Row], unit: str) -> Markup:
    """Draw horizontal bars from zero, each row below its label."""
    thickness = 10
    pitch = _LINE + thickness + 8
    bottom = pitch * len(rows)
    canvas = _Canvas(bottom + 2 * _LINE + 6)
    longest = max(bar.end for row in rows for bar in row.bars)
    furthest = max((row.interval[1] for row in rows if row.interval), default=0)
    ticks = ticks_from_zero(max(longest, min(furthest, 2 * longest)))
    limit = ticks[-1][0]

    def x(value: float) -> float:
        return _MARGIN + min(value / limit, 1) * (_WIDTH - 2 * _MARGIN)

    for number, row in enumerate(rows):
        top = number * pitch + _LINE
        canvas.caption(row.label, row.value, top - 4)
        canvas.rules([[(x(at), top - 1), (x(at), top + thickness + 1)] for at, _ in ticks])
        for bar in row.bars:
            canvas.box(x(bar.start), x(bar.end), top, top + thickness - 1, row.colour, bar.opacity)
        if row.interval:
            low, high = row.interval
            canvas.whisker(x(low), x(high), top + 4.5, open_end=high > limit)
    for at, label in ticks:
        canvas.text(x(at), bottom + 8, label, "center")
    canvas.text(_WIDTH / 2, bottom + 8 + _LINE, unit, "center")
    return canvas.svg()


def plot(lines: Sequence[Line], ticks: Sequence[Tick], across: str, up: str) -> Markup:
    """Draw lines with markers over a vertical axis from zero, with a legend below."""
    left, right, top, bottom = 48, _WIDTH - _MARGIN, 24, 170
    key = bottom + 3 * _LINE + 6
    canvas = _Canvas(key + _LINE * len(lines) - 8)
    levels = ticks_from_zero(max(value for line in lines for _, value in line.points))
    first, last = ticks[0][0], ticks[-1][0]

    def x(value: float) -> float:
        return left + 16 + (value - first) / (last - first) * (right - left - 32)

    def y(value: float) -> float:
        return bottom - value / levels[-1][0] * (bottom - top)

    canvas.text(_MARGIN, 10, up)
    canvas.text((left + right) / 2, bottom + 2 * _LINE, across, "center")
    for at, label in levels:
        canvas.rules([[(left, y(at)), (right, y(at))]])
        canvas.text(left - 4, y(at) + 3, label, "right")
    for at, label in ticks:
        canvas.rules([[(x(at), top), (x(at), bottom)]])
        canvas.text(x(at), bottom + _LINE, label, "center")
    for number, line in enumerate(lines):
        style: Any = {"color": line.colour, "marker": _MARKERS[number % len(_MARKERS)]}
        style |= _LINE_STYLES[line.style]
        canvas.axes.plot(*zip(*[(x(a), y(b)) for a, b in line.points], strict=True), **style)
        canvas.axes.plot([left], [key + number * _LINE - 3], **style)
        canvas.text(left + 10, key + number * _LINE, _shorten(line.label, _LINE_CHARS - 8))
    return canvas.svg()


def strips(rows: Sequence[Strip], unit: str) -> Markup:
    """Draw each strip's traces on its own log scale, with the marked part shaded."""
    height, pitch = 40, 40 + _LINE + 8
    canvas = _Canvas(pitch * len(rows) + _LINE)
    for number, strip in enumerate(rows):
        top = number * pitch + _LINE
        low = max(min(float(values.min()) for values, _ in strip.traces), 1e-6)
        high = max(*(float(values.max()) for values, _ in strip.traces), low)
        canvas.caption(strip.label, f"{figure(low)} to {figure(high)} {unit}", top - 4)
        span = max(math.log(high / low), 0.2)  # or a steady trial would look wild
        for index, (values, marked) in enumerate(strip.traces):
            step = (_WIDTH - 2 * _MARGIN) / len(values)
            if not index:
                edge = _WIDTH - _MARGIN
                canvas.box(edge - marked * step, edge, top, top + height, strip.colour, 0.18)
            at = _extremes(values)
            rise = np.log(np.maximum(values[at], low) / math.sqrt(low * high)) / span
            xs, ys = _MARGIN + (at + 0.5) * step, top + height / 2 - rise * (height - 4)
            canvas.stroke(np.column_stack([xs, ys]).round(1), strip.colour, 1)
    canvas.caption("first run", "last run", pitch * len(rows) + 8)
    return canvas.svg()


def ticks_from_zero(most: float) -> list[Tick]:
    values = MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, most or 1)
    return [(float(value), _tick_label(float(value))) for value in values]


def _tick_label(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= 10 * size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def _extremes(values: Floats) -> np.ndarray[Any, Any]:
    """Downsample to the indices of each bucket's minimum and maximum, which keeps spikes."""
    if len(values) <= _MAX_POINTS:
        return np.arange(len(values))
    parts = np.array_split(np.arange(len(values)), _MAX_POINTS // 2)
    return np.unique([part[[values[part].argmin(), values[part].argmax()]] for part in parts])


def _shorten(text: str, room: int) -> str:
    """Elide the middle of a long text, since target names differ at their ends."""
    text, half = plain(text).encode(errors="replace").decode(), max(room, 12) // 2
    return text if len(text) <= 2 * half else f"{text[: half - 1]}…{text[-half:]}"


class _Canvas:
    """Wraps a figure whose coordinates are points from its top left corner."""

    def __init__(self, height: float) -> None:
        self._figure = Figure((_WIDTH / 72, height / 72), frameon=False)
        self.axes: Axes = self._figure.add_axes((0, 0, 1, 1), xlim=(0, _WIDTH), ylim=(height, 0))
        self.axes.set_axis_off()
        self._boxes: dict[tuple[str, float], list[Any]] = {}
        self._strokes: dict[tuple[str, float, float], list[Any]] = {}

    def text(self, x: float, y: float, text: str, align: str = "left") -> None:
        self.axes.text(x, y, text, ha=align)

    def caption(self, label: str, value: str, y: float) -> None:
        self.text(_MARGIN, y, _shorten(label, _LINE_CHARS - len(value)))
        self.text(_WIDTH - _MARGIN, y, value, "right")

    def box(self, x0: float, x1: float, y0: float, y1: float, colour: str, alpha: float) -> None:
        corners = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
        self._boxes.setdefault((colour, alpha), []).append(np.round(corners, 1))

    def stroke(self, points: Any, colour: str, width: float, alpha: float = 1) -> None:
        self._strokes.setdefault((colour, width, alpha), []).append(np.round(points, 1))

    def rules(self, segments: list[list[tuple[float, float]]]) -> None:
        for segment in segments:
            self.stroke(segment, _GREY, 0.6, 0.4)

    def whisker(self, low: float, high: float, y: float, open_end: bool) -> None:
        arrow = [(high - 4, y - 3), (high, y), (high - 4, y + 3)]
        end = arrow if open_end else [(high, y - 3), (high, y + 3)]
        for points in ([(low, y - 3), (low, y + 3)], [(low, y), (high, y)], end):
            self.stroke(points, "black", 1.1)

    def svg(self) -> Markup:
        for (colour, alpha), boxes in self._boxes.items():
            filled = PolyCollection(boxes, facecolors=colour, alpha=alpha, linewidths=0)
            self.axes.add_collection(filled, autolim=False)
        for (colour, width, alpha), paths in self._strokes.items():
            drawn = LineCollection(paths, colors=colour, alpha=alpha, linewidths=width, zorder=1.5)
            self.axes.add_collection(drawn, autolim=False)
        for artist in self.axes.get_children():
            artist.set_clip_on(False)
        file = io.StringIO()
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        self._figure.savefig(file, format="svg", metadata=metadata)
        return Markup(_inline(file.getvalue()))  # matplotlib has escaped the text


def _inline(document: str) -> str:
    """Remove an SVG's style sheet and fonts, and make its ids unique within a page."""
    id_prefix = f"{zlib.crc32(document.encode()):x}"

    def tidied(tag: re.Match[str]) -> str:
        text = re.sub(
            r'(?<=^<g) id="[^"]*"|font[\w-]*: [^;"]*;? ?| xmlns[:\w]*="[^"]*"', "", tag[0]
        )
        text = re.sub(r'( id="|href="#)', rf"\g<1>{id_prefix}", text)
        return " ".join(text.replace("stroke: #000000", "stroke: currentColor").split())

    svg = re.sub(r"<defs>\s*<style.*?</defs>", "", document[document.index("<svg") :], flags=re.S)
    return re.sub(r">\s+<", "><", re.sub(r"<[^>]*>", tidied, svg))
