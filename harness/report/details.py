"""The tables below a model's grid: one row for each measured cell."""

from collections.abc import Callable, Iterator
from functools import partial

from harness.quality.records import Quality
from harness.report import wording
from harness.report.blocks import Block, Items, Table
from harness.report.wording import UNKNOWN, figure, megabytes
from harness.results.cells import Cell
from harness.workloads.generation.figures import INTERVALS

_Columns = dict[str, Callable[[Cell], str]]

_COMBINED = {
    "prepare": "prepare is part of load",
    "io": "I/O is part of execute",
    "compile": "compiling is part of the first run",
}


def tables(cells: list[Cell]) -> Iterator[Block]:
    yield from quality(cells)
    if shaped := [cell for cell in cells if cell.shapes]:
        yield _shapes(shaped)
    yield from traffic(cells)
    if loaded := [c for c in cells if c.spec.scenario.under_load and not c.spec.rate]:
        yield _table("Latency under load (ms)", loaded, _LATENCY)
    if rated := [cell for cell in cells if cell.gb_per_s or cell.gflop_per_s]:
        yield _table("Memory bandwidth and arithmetic rate", rated, _RATES)
    if cells:
        columns = _OUTPUT | (_VERSION if _mix_versions(cells) else {})
        yield _table("What ran, and its output against the reference", cells, columns)
        yield _table("Start-up and the parts of a run (ms)", cells, _PHASES)
        if combined := _combined(cells):
            yield Items(combined)
        yield _table("Memory (MB): net of the baseline by phase, then in all", cells, _MEMORY)


def traffic(cells: list[Cell]) -> Iterator[Table]:
    """What the grid's one figure leaves out, for paced requests, generation and cost."""
    if paced := [cell for cell in cells if cell.achieved_rate and not cell.overloaded]:
        yield _table("Paced requests (ms; rates a second)", paced, _PACED)
    if generating := [cell for cell in cells if cell.generation]:
        yield _table("Generation (95% interval, #rank)", generating, _GENERATION)
    if priced := [cell for cell in cells if cell.cost_per_million]:
        yield _table("The cost of a million requests", priced, {"cost": wording.price})


def quality(cells: list[Cell]) -> Iterator[Block]:
    """Beside speed, and fastest first. Nothing where no cell was scored."""
    scored = sorted((c for c in cells if c.quality), key=lambda c: (c.batch_size or 0, c.mean_ms))
    if not scored or not (first := scored[0].quality):
        return
    rows = [
        [
            *_key(cell),
            figure(cell.mean_ms),
            f"{found.score:.1%}",
            "{:z.1f} ({:z.1f} to {:z.1f})".format(
                *(100 * x for x in (found.drop, *found.drop_interval))
            ),
            f"{found.changed:.1%}",
            found.verdict,
        ]
        for cell in scored
        if (found := cell.quality)
    ]
    caption = f"Quality on {first.samples:,} samples; the reference has {first.reference_score:.1%}"
    caption += "" if first.labels_fit else ", so the labels prove nothing and `changed` decides"
    header = ["target", "batch", "ms", first.metric, "drop in points", "changed", "verdict"]
    yield Table(caption, header, rows, keys=2)
    worst = [
        (f"{cell.target}:", f"its worst sample is {found.worst_sample}, {_points(found)} worse")
        for cell in scored
        if (found := cell.quality) and found.worst_sample and cell.lower_precision
    ]
    if worst:
        yield Items(list(dict.fromkeys(worst)))


def _points(quality: Quality) -> str:
    return f"{100 * (quality.worst_sample_drop or 0):.1f} points"


def _mix_versions(cells: list[Cell]) -> bool:
    return len(wording.versions(cells)) > len({cell.spec.runtime for cell in cells})


def _key(cell: Cell) -> list[str]:
    return [cell.target, str(cell.batch_size or "mixed")]


def _table(caption: str, cells: list[Cell], columns: _Columns) -> Table:
    rows = [[*_key(cell), *(entry(cell) for entry in columns.values())] for cell in cells]
    return Table(caption, ["target", "batch", *columns], rows, keys=2).without_unknown_columns()


def _shapes(cells: list[Cell]) -> Table:
    rows = [
        [
            *_key(cell),
            wording.dims(shape.dims),
            f"{shape.weight:g}",
            wording.estimate(shape.mean_ms, shape.interval_ms),
        ]
        for cell in cells
        for shape in cell.shapes
    ]
    return Table("Latency by shape (ms)", ["target", "batch", "shape", "weight", "ms"], rows, 3)


def _combined(cells: list[Cell]) -> list[tuple[str, str]]:
    targets: dict[str, dict[str, None]] = {}
    for cell in cells:
        if text := "; ".join(_COMBINED.get(step, step) for step in cell.combined):
            targets.setdefault(text, {})[cell.target] = None
    return [(f"{', '.join(names)}:", text) for text, names in targets.items()]


def _percentile(name: str, cell: Cell) -> str:
    return figure(cell.percentiles_ms.get(name))


def _generated(name: str, cell: Cell) -> str:
    made = cell.generation
    if not made or getattr(made, name) is None:
        return UNKNOWN
    rank = made.ranks.get(name)
    return wording.estimate(getattr(made, name), getattr(made, INTERVALS[name])) + (
        f" #{rank}" if rank else ""
    )


def _phase(name: str, cell: Cell) -> str:
    return UNKNOWN if name in cell.combined else figure(cell.phases_ms.get(name))


def _net_memory(name: str, cell: Cell) -> str:
    return megabytes(cell.net_rss_bytes.get(name))


def _top1(cell: Cell) -> str:
    return UNKNOWN if cell.top1_agreement is None else f"{cell.top1_agreement:.0%}"


_LATENCY: _Columns = {
    "mean": lambda cell: figure(cell.mean_ms),
    "median": lambda cell: figure(cell.median_ms),
    **{name: partial(_percentile, name) for name in ("p90", "p95", "p99")},
}
_PACED: _Columns = {
    "achieved": lambda cell: figure(cell.achieved_rate),
    **{name: partial(_percentile, name) for name in ("p50", "p95")},
    "p99": lambda cell: wording.estimate(
        cell.percentiles_ms.get("p99"), cell.percentile_intervals_ms.get("p99")
    ),
    "service": lambda cell: figure(cell.execute_ms),
    "CPU": lambda cell: figure(cell.cpu_ms),
}
_GENERATION: _Columns = {
    "first token, ms": partial(_generated, "ttft_ms"),
    "each next, ms": partial(_generated, "tpot_ms"),
    "tokens/s": partial(_generated, "tokens_per_s"),
    "real-time factor": partial(_generated, "real_time_factor"),
    "agreement": lambda cell: (
        UNKNOWN if cell.top1_agreement is None else f"{cell.top1_agreement:.1%}"
    ),
}
_RATES: _Columns = {
    "ms": lambda cell: figure(cell.mean_ms),
    "GB/s": lambda cell: figure(cell.gb_per_s),
    "GFLOP/s": lambda cell: figure(cell.gflop_per_s),
}
_OUTPUT: _Columns = {
    "ms": lambda cell: figure(cell.mean_ms),
    "error": lambda cell: wording.error(cell.error),
    "worst batch": lambda cell: wording.error(cell.worst_batch_error),
    "cosine": lambda cell: UNKNOWN if cell.cosine is None else f"{cell.cosine:.4f}",
    "top-1 agreement": _top1,
    "ran in": lambda cell: cell.actual.precision or UNKNOWN,
    "threads": lambda cell: str(cell.actual.threads or UNKNOWN),
    "trials": lambda cell: str(len(cell.trials)),
}
_VERSION: _Columns = {"version": lambda cell: cell.actual.version or UNKNOWN}
_PHASES: _Columns = {
    **{name: partial(_phase, name) for name in ("import", "load", "prepare")},
    "first": partial(_phase, "first_run"),
    "cold": lambda cell: figure(cell.cold_start_ms),
    "execute": lambda cell: figure(cell.execute_ms),
    "I/O": lambda cell: figure(cell.io_ms),
}
_MEMORY: _Columns = {
    **{name: partial(_net_memory, name) for name in ("load", "prepare", "execute", "peak")},
    "process": lambda cell: megabytes(cell.peak_rss_bytes),
    "device": lambda cell: megabytes(cell.device_memory_bytes),
}
