"""Make the tables below a model's grid, with one row for each measured cell."""

from collections.abc import Callable, Iterator

from harness.quality.records import PERPLEXITY_RISE, Quality
from harness.report import wording
from harness.report.blocks import Block, Items, Table
from harness.report.wording import UNKNOWN, figure
from harness.results.cells import Cell
from harness.results.metrics import METRICS, Metric, TableName, shown_in

_Facts = dict[str, Callable[[Cell], object]]  # columns that are not metrics, by heading

_CAPTIONS: dict[TableName, str] = {
    "served": "Over HTTP: a request's parts, and our client's CPU time for it (ms)",
    "queue": "Paced requests (ms; rates a second)",
    "tokens": "Generation (95% interval, #rank)",
    "cost": "The cost of a million requests",
    "closed loop": "Latency under load (ms)",
    "rates": "Memory bandwidth and arithmetic rate",
    "output": "What ran, and its output against the reference",
    "phases": "Start-up and the parts of a run (ms)",
    "memory": "Memory (MB): net of the baseline by phase, then in all",
}
_WITH_INTERVALS = ("queue", "tokens")
_WHAT_RAN: _Facts = {
    "ran in": lambda cell: cell.actual.precision,
    "threads": lambda cell: cell.actual.threads,
    "trials": lambda cell: len(cell.trials),
}
_VERSION: _Facts = {"version": lambda cell: cell.actual.version}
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
    loaded = (cell for cell in cells if cell.spec.load.under_load)
    yield from _table("closed loop", [cell for cell in loaded if not cell.spec.load.has_queue])
    yield from _table("rates", [cell for cell in cells if cell.gb_per_s or cell.gflop_per_s])
    yield from _table("output", cells, _WHAT_RAN | (_VERSION if _mix_versions(cells) else {}))
    yield from _table("phases", cells)
    if combined := _combined(cells):
        yield Items(combined)
    yield from _table("memory", cells)


def traffic(cells: list[Cell]) -> Iterator[Table]:
    """Show what the grid's one figure leaves out: the queue, the tokens and the cost."""
    yield from _table(
        "queue", [cell for cell in cells if cell.achieved_rate and not cell.overloaded]
    )
    yield from _table("served", [cell for cell in cells if cell.client_cpu_ms])
    yield from _table("tokens", [cell for cell in cells if METRICS["ttft"].value(cell)])
    yield from _table("cost", [cell for cell in cells if cell.cost_per_million])


def quality(cells: list[Cell]) -> Iterator[Block]:
    """Show the quality of the scored cells beside their speed, with the fastest first."""
    scored = sorted(
        (c for c in cells if c.quality), key=lambda c: (c.batch_size or 0, c.adjusted_ms)
    )
    if not scored or not (first := scored[0].quality):
        return
    if first.metric == PERPLEXITY_RISE:
        yield _divergence(scored, first)
        return
    others = [
        name for name in first.scores if name not in (first.metric, "agreement", "verbatim_wer")
    ]
    rows = [
        [
            *_key(cell),
            figure(cell.adjusted_ms),
            f"{scores.score:.1%}",
            "{:z.1f} ({:z.1f} to {:z.1f})".format(
                *(100 * x for x in (scores.drop, *scores.drop_interval))
            ),
            f"{scores.changed:.1%}",
            *(_score(name, scores.scores.get(name)) for name in others),
            scores.verdict,
        ]
        for cell in scored
        if (scores := cell.quality)
    ]
    caption = f"Quality on {first.samples:,} samples; the reference has {first.reference_score:.1%}"
    caption += "" if first.labels_fit else ", so the labels prove nothing and `changed` decides"
    header = [
        "target",
        "batch",
        "ms",
        first.metric,
        "drop in points",
        "changed",
        *others,
        "verdict",
    ]
    yield Table(caption, header, rows, keys=2)
    worst = [
        (f"{cell.target}:", f"its worst sample is {scores.worst_sample}, {_points(scores)} worse")
        for cell in scored
        if (scores := cell.quality) and scores.worst_sample and cell.lower_precision
    ]
    if worst:
        yield Items(list(dict.fromkeys(worst)))


def _divergence(cells: list[Cell], first: Quality) -> Table:
    rows = [
        [
            *_key(cell),
            "{:.1%} ({:.1%} to {:.1%})".format(scores.score, *scores.drop_interval),
            f"{scores.scores['kl']:.2g}",
            figure(scores.scores["perplexity"]),
            f"{scores.scores['agreement']:.1%}",
            scores.verdict,
        ]
        for cell in cells
        if (scores := cell.quality)
    ]
    caption = (
        f"Quality on {first.samples:,} of the reference's texts, "
        f"whose perplexity is {figure(first.reference_scores['perplexity'])}"
    )
    header = ["target", "batch", "perplexity rise", "KL", "perplexity", "top-1", "verdict"]
    return Table(caption, header, rows, keys=2)


def _score(name: str, value: float | None) -> str:
    """Format a score. All are fractions, except an error in the labels' own unit."""
    return figure(value) if value is None or name == "mae" else f"{value:.1%}"


def _points(quality: Quality) -> str:
    return f"{100 * (quality.worst_sample_drop or 0):.1f} points"


def _mix_versions(cells: list[Cell]) -> bool:
    return len(wording.versions(cells)) > len({cell.spec.runtime for cell in cells})


def _key(cell: Cell) -> list[str]:
    return [cell.target, str(cell.batch_size or "mixed")]


def _table(name: TableName, cells: list[Cell], facts: _Facts | None = None) -> Iterator[Table]:
    """Give the table, unless it has no cells."""
    metrics, facts = shown_in(name), facts or {}
    rows = [
        [
            *_key(cell),
            *(_entry(metric, cell, name in _WITH_INTERVALS) for metric in metrics),
            *(str(fact(cell) or UNKNOWN) for fact in facts.values()),
        ]
        for cell in cells
    ]
    header = ["target", "batch", *(metric.headings[name] for metric in metrics), *facts]
    if rows:
        yield Table(_CAPTIONS[name], header, rows, keys=2).without_unknown_columns()


def _entry(metric: Metric, cell: Cell, with_interval: bool) -> str:
    if metric.name in cell.combined:  # its time is part of another phase's
        return UNKNOWN
    rank = metric.rank(cell)  # which goes by the figure without drift
    estimate = metric.adjusted(cell) if rank else metric.estimate(cell)
    parts = [wording.number(metric, estimate.value if rank and estimate else metric.value(cell))]
    if with_interval and estimate:
        parts += [wording.bounds(estimate.interval), f"#{rank}" if rank else ""]
    return " ".join(filter(None, parts))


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
