"""Choose the page's charts, leaving out any that would show nothing."""

import math
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
from markupsafe import Markup

from harness import registry
from harness.quality.records import LOWER_IS_BETTER
from harness.report import drawing, tuning, wording
from harness.report.drawing import Bar, Line, Row, Strip
from harness.results.cells import Cell, Column, TrialResult
from harness.results.metrics import METRICS
from harness.results.profiles.records import ProfiledCell
from harness.results.records import Search
from harness.stats.percentiles import Floats

_MOST_ROWS = 12
_MOST_TRACES = 8
_STARTUP = {"import": "import", "load": "load", "prepare": "prepare", "first_run": "first run"}
_MEMORY = {"interpreter and runtime": 0.4, "model and its runs": 1.0, "device": 0.7}
_LEAST_ERROR = 1e-8
_SCALES = {"bytes": 1e6}
_SHADES = (0.25, 0.5, 0.75, 1.0)


@dataclass(frozen=True)
class Chart:
    title: str
    note: str
    draw: Callable[[], Markup]  # called only if the page has room
    key: Sequence[tuple[str, float]] = ()  # what each opacity stands for


def colour(runtime: str) -> str:
    return registry.runtime(runtime).colour


def of_model(columns: list[Column]) -> list[Chart]:
    """List one model's charts on one machine, the most informative first."""
    measured = [(wording.place(column), *_shown(column)) for column in columns]

    def each(kind: Callable[[list[Cell]], Chart | None]) -> Iterator[Chart]:
        for where, cells, left_out in measured:
            if cells and (chart := kind(cells)):
                yield Chart(f"{chart.title}, {where}", chart.note + left_out, chart.draw, chart.key)

    return [
        *_against_rate(columns),
        *each(_latency),
        *_throughput(columns),
        *(
            chart
            for kind in (_quality, _error, _startup, _memory, _runs, _shapes)
            for chart in each(kind)
        ),
    ]


def _shown(column: Column) -> tuple[list[Cell], str]:
    cells = [cell for cell in column.cells if cell.mean_ms is not None and not cell.unranked]
    cells.sort(key=lambda cell: (cell.status != "ok", cell.ratio or 0, cell.adjusted_ms))
    left_out = f" The tables have {len(cells) - _MOST_ROWS} more." if cells[_MOST_ROWS:] else ""
    return cells[:_MOST_ROWS], left_out


def _label(cell: Cell) -> str:
    if cell.status != "ok":
        return f"{cell.target} (WRONG)"
    return f"{cell.target} ({wording.state(cell)})" if cell.ruled_out else cell.target


def _row(cell: Cell, value: str, bars: list[Bar]) -> Row:
    return Row(_label(cell), value, colour(cell.spec.runtime), bars)


def _line(cell: Cell, points: list[tuple[float, float]]) -> Line:
    return Line(_label(cell), colour(cell.spec.runtime), points)


def _latency(cells: list[Cell]) -> Chart | None:
    if len(cells) < 2:
        return None
    rows = [
        Row(
            _label(cell),
            wording.estimate(cell.adjusted_ms, cell.adjusted_interval_ms, "ms"),
            colour(cell.spec.runtime),
            [Bar(0, cell.adjusted_ms or 0, 1 if cell.status == "ok" else 0.3)],
            wording.informative(cell.adjusted_interval_ms),
        )
        for cell in cells
    ]
    whiskers = any(cell.adjusted_interval_ms for cell in cells)
    note = "Whiskers are 95% intervals." if whiskers else "One trial gives no interval."
    return Chart("Latency", f"Shorter is faster. {note}", partial(drawing.bars, rows, "ms"))


def _throughput(columns: list[Column]) -> Iterator[Chart]:
    by_target: dict[str, list[Cell]] = {}
    for cell in (cell for column in columns for cell in column.cells):
        if cell.status == "ok" and cell.batch_size and not cell.spec.load.has_queue:
            by_target.setdefault(cell.target, []).append(cell)
    if all(len(cells) < 2 for cells in by_target.values()):
        return
    lines = [
        _line(cells[0], sorted((math.log(c.batch_size or 1), _items_per_s(c)) for c in cells))
        for cells in by_target.values()
    ]
    lines.sort(key=lambda line: -max(rate for _, rate in line.points))
    sizes = sorted({cell.batch_size or 1 for cells in by_target.values() for cell in cells})
    ticks = _spaced([(math.log(size), str(size)) for size in sizes])
    draw = partial(drawing.plot, lines[:_MOST_ROWS], ticks, "batch size", "items/s")
    left_out = f" The best {_MOST_ROWS} of {len(lines)} are drawn." if lines[_MOST_ROWS:] else ""
    yield Chart("Throughput against batch size", "Higher is better." + left_out, draw)


def _items_per_s(cell: Cell) -> float:
    throughput = METRICS["throughput"].adjusted(cell)
    return throughput.value if throughput else 0


def _against_rate(columns: list[Column]) -> Iterator[Chart]:
    """Chart each stack as a line through its rates, up to its capacity."""
    queued = [c for column in columns if column.load.has_queue for c in column.cells if c.is_valid]
    for size in dict.fromkeys(cell.batch_size for cell in queued):
        cells = [cell for cell in queued if cell.batch_size == size]
        tail = all("p99" in cell.percentiles_ms for cell in cells)
        lines: dict[str, Line] = {}
        for cell in cells:
            stack = cell.target.replace(f"-{cell.spec.load.suffix}", "")
            stack += f", concurrency {cell.spec.concurrency}" if cell.spec.concurrency else ""
            rate = cell.capacity_per_s or cell.spec.load.fixed_rate
            point = rate, cell.percentiles_ms["p99"] if tail else cell.adjusted_ms or 0
            insort(
                lines.setdefault(stack, Line(stack, colour(cell.spec.runtime), [])).points, point
            )
        if len(cells) > 1:
            ticks = drawing.ticks_from_zero(max(line.points[-1][0] for line in lines.values()))
            up = "p99, ms" if tail else "mean, ms"
            draw = partial(drawing.plot, [*lines.values()][:_MOST_ROWS], ticks, "requests/s", up)
            note = "Lower is faster. A rate that overloads a target is left out."
            yield Chart(f"Latency against rate, {wording.batch(size)}", note, draw)


def _spaced(ticks: list[drawing.Tick]) -> list[drawing.Tick]:
    """Keep the first and last ticks, and those between them whose labels have room."""
    room = (ticks[-1][0] - ticks[0][0]) * (max(len(label) for _, label in ticks) + 2) / 42
    kept = ticks[:1]
    for tick in ticks[1:-1]:
        if min(tick[0] - kept[-1][0], ticks[-1][0] - tick[0]) >= room:
            kept.append(tick)
    return [*kept, ticks[-1]]


def _quality(cells: list[Cell]) -> Chart | None:
    scored = [(cell, 100 * cell.quality.score) for cell in cells if cell.quality]
    if len(scored) < 2 or not (first := scored[0][0].quality):
        return None
    scores = [score for _, score in scored]
    low, high = max(0, math.floor(min(scores) - 0.5)), math.ceil(max(scores) + 0.5)
    high, better = (high, "left") if first.metric in LOWER_IS_BETTER else (min(100, high), "right")
    ticks = _spaced([(percent, f"{percent}%") for percent in range(low, high + 1)])
    lines = [_line(cell, [(score, cell.adjusted_ms or 0)]) for cell, score in scored]
    note = (
        f"Lower is faster, and {better} is better. The reference has {first.reference_score:.1%}."
    )
    draw = partial(drawing.plot, lines, ticks, wording.plain(first.metric), "ms")
    return Chart("Speed against quality", note, draw)


def _error(cells: list[Cell]) -> Chart | None:
    checked = [cell for cell in cells if cell.error is not None]
    powers = [math.log10(cell.error) for cell in checked if cell.error]
    if len(checked) < 2 or not powers:
        return None
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    ticks: list[drawing.Tick] = [(power, f"1e{power}") for power in range(low, high + 1)]
    zero = low - max(1, (high - low) / 5)  # it has no logarithm, so it gets a place apart
    if len(powers) < len(checked):
        ticks.insert(0, (zero, "exact"))
    lines = [
        _line(cell, [(math.log10(cell.error) if cell.error else zero, cell.adjusted_ms or 0)])
        for cell in checked
    ]
    draw = partial(drawing.plot, lines, _spaced(ticks), "relative error of the output", "ms")
    return Chart("Speed against error", "Lower is faster, and left is nearer the reference.", draw)


def of_search(search: Search) -> list[Chart]:
    """Chart every candidate's speed against its quality."""
    if len(placed := tuning.placed(search)) < 2:
        return []
    scored, objective = placed[0][0].score is not None, METRICS[search.goal.objective]
    points = {
        candidate: (
            -100 * loss if scored else math.log10(max(loss, _LEAST_ERROR)),
            1000 / cost if objective.higher_is_better else cost / _SCALES.get(objective.unit, 1),
        )
        for candidate, cost, loss in placed
    }
    across = [x for x, _ in points.values()]
    steps = range(math.floor(min(across) - 0.01), math.ceil(max(across)) + 1)
    ticks = _spaced([(step, f"{step}%" if scored else f"1e{step}") for step in steps])
    lines = [
        Line(registry.runtime(name).title, colour(name), runtime_points, "scattered")
        for name in dict.fromkeys(point.runtime for point in points)
        for runtime_points in [
            [point for candidate, point in points.items() if candidate.runtime == name]
        ]
    ]
    lines.append(Line("the front", "#808080", [points[c] for c in tuning.front(search)], "front"))
    quality = "score on the samples held back" if scored else "relative error of the output"
    unit = "MB" if objective.unit == "bytes" else objective.unit
    note = (
        "Nothing beats a candidate on the front in both. These figures are from screening rounds."
    )
    draw = partial(drawing.plot, lines, ticks, quality, unit)
    return [Chart(f"{objective.name.capitalize()} against quality", note, draw)]


def _startup(cells: list[Cell]) -> Chart | None:
    rows = []
    for cell in cells:
        ends = list(accumulate((cell.phases_ms.get(name) or 0 for name in _STARTUP), initial=0.0))
        if ends[-1]:
            bars = list(map(Bar, ends, ends[1:], _SHADES))
            rows.append(_row(cell, f"{wording.figure(ends[-1])} ms", bars))
    if not rows:
        return None
    key = list(zip(_STARTUP.values(), _SHADES, strict=True))
    return Chart("Start-up", "Paid once a process.", partial(drawing.bars, rows, "ms"), key)


def _memory(cells: list[Cell]) -> Chart | None:
    rows = []
    for cell in cells:
        if whole := METRICS["memory"].value(cell):
            host, net = cell.peak_rss_bytes or 0, cell.net_rss_bytes.get("peak")
            ends = [0, *(size / 1e6 for size in (host - (net or 0), host, whole))]
            bars = [
                bar for bar in map(Bar, ends, ends[1:], _MEMORY.values()) if bar.start < bar.end
            ]
            rows.append(_row(cell, f"{wording.megabytes(whole)} MB", bars))
    if not rows:
        return None
    key = list(_MEMORY.items())[: 3 if any(cell.device_memory_bytes for cell in cells) else 2]
    note = "The whole process at its peak."
    return Chart("Memory", note, partial(drawing.bars, rows, "MB"), key)


def _runs(cells: list[Cell]) -> Chart | None:
    rows = [
        Strip(_label(cell), colour(cell.spec.runtime), traces)
        for cell in cells
        for traces in [[_trace(cell, trial) for trial in cell.trials[:_MOST_TRACES]]]
        if len(traces[0][0]) > 1
    ]
    if not rows:
        return None
    many = any(cell.trials[_MOST_TRACES:] for cell in cells)
    which = f"each of the first {_MOST_TRACES} trials" if many else "each trial"
    note = f"A line for {which}, on a logarithmic scale. The shaded runs are the measured ones."
    return Chart("Every run in order", note, partial(drawing.strips, rows, "ms"))


def _trace(cell: Cell, trial: TrialResult) -> tuple[Floats, int]:
    """Return each run's milliseconds, weighted over shapes, and the number of runs that count."""
    weights = [shape.weight for shape in cell.shapes] or [1]
    whole = len(trial.samples_ns) // len(weights) * len(weights)
    cycles = np.reshape(np.array(trial.samples_ns[:whole], float), (-1, len(weights))) / 1e6
    return np.average(cycles, axis=1, weights=weights), trial.kept // len(weights)


def _shapes(cells: list[Cell]) -> Chart | None:
    shaped = [cell for cell in cells if cell.shapes]
    if not shaped:
        return None
    lines = [_line(cell, list(enumerate(s.mean_ms for s in cell.shapes))) for cell in shaped]
    shapes = shaped[0].shapes
    ticks = _spaced([(at, "×".join(map(str, s.dims.values()))) for at, s in enumerate(shapes)])
    draw = partial(drawing.plot, lines, ticks, wording.plain(" × ".join(shapes[0].dims)), "ms")
    return Chart("Latency by shape", "Lower is faster.", draw)


def of_profile(cells: list[ProfiledCell], runtimes: dict[str, str]) -> list[Chart]:
    """Chart each target's time by operator family, on one scale. `runtimes` is keyed by target."""
    timed = [cell for cell in cells if cell.families][:4]
    families = sorted(
        ((cell, family) for cell in timed for family in cell.families), key=lambda f: -f[1].mean_ms
    )
    order = list(dict.fromkeys(family.name for _, family in families))[:4]
    rows = [
        Row(
            f"{name}: {cell.target}",
            f"{wording.figure(spent)} ms" if spent else "none",
            colour(cell.runtime or runtimes.get(cell.target, "")),
            [Bar(0, spent)],
        )
        for name in order
        for cell in timed
        for spent in [sum(family.mean_ms for family in cell.families if family.name == name)]
    ]
    note = "Measured under the profiler, which slows a run."
    draw = partial(drawing.bars, rows, "ms")
    return [Chart("The costliest families of operator", note, draw)] if len(rows) > 1 else []
