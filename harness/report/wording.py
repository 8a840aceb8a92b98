"""Put figures and verdicts into words that are the same in every output. Our text is ASCII."""

import math
import unicodedata
from collections.abc import Iterable, Sequence

from harness import messages
from harness.datamodel import Interval
from harness.matrix.settings import Settings
from harness.protocol.load import Load
from harness.quality.records import PERPLEXITY_RISE, Quality
from harness.results import metrics
from harness.results.cells import Cell, Column, Results
from harness.results.metrics import METRICS, Estimate, Metric
from harness.results.records import Machine, TargetInfo

UNKNOWN = "-"
_MOST_LISTED = 4
_WIDEST = 2.5  # as the ratio of an interval's ends
_BIDI_CONTROLS = set("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def plain(text: str) -> str:
    """Return one line of text that cannot move a terminal's cursor or reorder nearby text."""
    if text.isprintable():
        return text
    return "".join(
        " "
        if character in _BIDI_CONTROLS or unicodedata.category(character) in ("Cc", "Zl", "Zp")
        else character
        for character in text
    )


def figure(value: float | None) -> str:
    """Format a number to three significant figures, with no exponent."""
    if value is None:
        return UNKNOWN
    rounded = float(f"{value:.3g}")
    decimals = max(0, 2 - math.floor(math.log10(abs(rounded)))) if rounded else 0
    return f"{rounded:.{decimals}f}"


def bounds(interval: Interval | None) -> str:
    shown = informative(interval)
    return f"({figure(shown[0])}-{figure(shown[1])})" if shown else ""


def informative(interval: Interval | None) -> Interval | None:
    """Return None for an interval so wide that it says nothing, as one from two trials is."""
    return interval if interval and interval[1] <= _WIDEST * interval[0] else None


def estimate(value: float | None, interval: Interval | None, unit: str = "") -> str:
    return " ".join(part for part in (figure(value), unit, bounds(interval)) if part)


def times(ratio: float) -> str:
    """Format a ratio that stands beside its interval. For a sentence, use `messages.times`."""
    return f"{figure(ratio)}x"


def megabytes(size: float | None) -> str:
    if size is None:
        return UNKNOWN
    return f"{size / 1e6:.1f}" if size < 1e7 else f"{size / 1e6:.0f}"


def error(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:.1e}" if value else "0"


def number(metric: Metric, value: float | None) -> str:
    """Format a metric's value without its unit."""
    if value is None:
        return UNKNOWN
    if metric.number_format:
        return (
            "0"
            if value == 0 and "e" in metric.number_format
            else format(value, metric.number_format)
        )
    if metric.unit == "%":
        return f"{100 * value:.1f}"
    return megabytes(value) if metric.unit == "bytes" else figure(value)


def adjusted_number(metric: Metric, cell: Cell) -> str:
    """Format a cell's value with the machine's drift taken out, as ratios and ranks have it."""
    measured = metric.adjusted(cell)
    return number(metric, measured.value if measured else None)


def unit_of(metric: Metric) -> str:
    return {"bytes": "MB", "%": "points"}.get(metric.unit, metric.unit)


def amount(metric: Metric, measured: Estimate | None, hide_wide: bool = False) -> str:
    """Format a value with its unit and its interval, as in "12.5 ms (12.1-12.9)"."""
    if measured is None:
        return "unknown"
    interval = informative(measured.interval) if hide_wide else measured.interval
    between = " to " if metric.unit == "%" else "-"
    ends = f"({between.join(number(metric, end) for end in interval)})" if interval else ""
    return " ".join(filter(None, [number(metric, measured.value), unit_of(metric), ends]))


def summary(cell: Cell, objective: Metric, hide_wide: bool = False) -> str:
    """List a chosen cell's main figures, with the objective's first."""
    facts = [amount(objective, objective.adjusted(cell), hide_wide)]
    for metric in METRICS.values():
        if metric.in_summary and metric is not objective and (measured := metric.adjusted(cell)):
            facts.append(metric.in_summary.format(amount(metric, Estimate(measured.value, None))))
    # The tail follows the latency, which is the first or the second figure.
    after = 1 if objective.name == "latency" else 2
    return ", ".join([*facts[:after], *_tail(cell), *facts[after:]])


def _tail(cell: Cell) -> list[str]:
    """Give the cell's highest percentile, where that says something."""
    tail = [f"{name} {figure(value)} ms" for name, value in cell.percentiles_ms.items()][1:]
    if cell.spec.load.under_load:
        return tail[-1:]
    return [f"{tail[-1]} with no queue"] if "p99" in cell.percentiles_ms else []


def listed(names: Sequence[str], most: int = _MOST_LISTED) -> Sequence[str]:
    """Return the names that a listing spells out. It only counts the rest."""
    return names[: most - 1] if len(names) > most else names


def listing(names: Sequence[str], most: int = _MOST_LISTED) -> str:
    shown = listed(names, most)
    if rest := len(names) - len(shown):
        names = [*shown, f"{rest} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))


def batch(size: int | None) -> str:
    return "mixed batches" if size is None else f"batch {size}"


def dims(sizes: dict[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def system(machine: Machine, working: Iterable[TargetInfo]) -> str:
    """Describe a machine, including GPUs that only a runtime sees, as in WSL or a container."""
    runtime_gpus = (spec.device_name or spec.device for spec in working if ":" in spec.device)
    cores = f"{machine.cores} cores, " if machine.cores else ""
    gpus = [
        gpu.name
        + (f", {gpu.memory_bytes / 2**30:.0f} GiB" if gpu.memory_bytes else "")
        + (f", driver {gpu.driver}" if gpu.driver else "")
        for gpu in machine.gpus
    ]
    return "; ".join(
        [
            f"{machine.cpu}, {cores}{machine.usable_cpus} usable CPUs",
            f"{machine.memory_bytes / 2**30:.1f} GiB",
            *(gpus or dict.fromkeys(runtime_gpus) or ["no GPU"]),
            machine.os,
            f"Python {machine.python}",
        ]
    )


def system_in(results: Results, machine: Machine) -> str:
    ran = (cell.spec for cell in results.cells if cell.machine == machine.id and cell.trials)
    return system(machine, ran)


def versions(cells: Iterable[Cell]) -> list[str]:
    """List the runtimes of these cells, as in "PyTorch 2.9.1"."""
    pairs = ((cell.spec.title, cell.actual.version or cell.spec.version) for cell in cells)
    return [f"{title} {version}" for title, version in dict.fromkeys(pairs) if version]


def place(column: Column) -> str:
    """Name a column within its model's grid, as in "batch 4, concurrency 2"."""
    parts = batch(column.batch_size), column.load.qualifier, "as served" * column.load.served
    return ", ".join(filter(None, parts))


def heading(metric: Metric) -> str:
    """Return a metric's heading, as in "Latency (ms)"."""
    return f"{metric.name.capitalize()} ({metric.unit})"


def caption(load: Load) -> str:
    """Return the caption of a load's grid."""
    title = heading(METRICS[load.metric]) + " as served" * load.served
    return " at ".join(filter(None, [title, load.qualifier]))


def headline(cell: Cell) -> tuple[str, str]:
    """Format the figure that the grid shows for a cell, and its interval."""
    estimate = metrics.headline(cell)
    return (figure(estimate.value), bounds(estimate.interval)) if estimate else (UNKNOWN, "")


def unit(load: Load) -> str:
    """Return the unit of the figures in a load's grid."""
    return METRICS[load.metric].unit


def cost(value: float, objective: Metric) -> str:
    """Format a cost from `cost_series` in the objective's unit."""
    if objective.unit == "bytes":
        return f"{megabytes(value)} MB"
    return f"{figure(1000 / value if objective.higher_is_better else value)} {objective.unit}"


def price(cell: Cell) -> str:
    """Format the cost of a million requests, in the currency of the machine's hourly cost."""
    return figure(cell.cost_per_million)


def method(settings: Settings) -> str:
    return (
        f"mean of the last {settings.average_last} of {settings.runs} runs; "
        f"trials {settings.trials}; mode {settings.mode}; schedule {settings.schedule}; "
        f"seed {settings.seed}"
    )


def quality(cell: Cell) -> str:
    """Format a cell's score, as in "accuracy 83.3%"."""
    return f"{cell.quality.metric} {cell.quality.score:.1%}" if cell.quality else UNKNOWN


def against_reference(quality: Quality) -> str:
    """Say what a score stands against, as in "the reference has 84.1%"."""
    if quality.metric == PERPLEXITY_RISE:
        return f"it chooses the reference's token at {quality.scores['agreement']:.1%} of steps"
    return f"the reference has {quality.reference_score:.1%}"


def standing(cell: Cell) -> str:
    """Describe a measured cell relative to the fastest of its column."""
    if cell.ratio is None:
        return "WRONG" if cell.status != "ok" else "OVERLOADED" if cell.overloaded else "UNRANKED"
    if not cell.has_rivals:
        return ""
    if cell.standing in ("fastest", "tied"):
        return cell.standing
    return messages.slower(cell.ratio) + ("?" if cell.standing == "undecided" else "")


def choice_mark(cell: Cell) -> str:
    """Say that a cell is recommended or ruled out, unless being the fastest says it all."""
    if cell.status == "ok" and cell.ruled_out:
        return state(cell)
    return (
        "recommended" if cell.recommended and (cell.quality or cell.standing != "fastest") else ""
    )


def state(cell: Cell) -> str:
    """Return a cell's status, or what is wrong with its quality."""
    if cell.status != "ok" or not cell.ruled_out:
        return cell.status
    return f"quality {cell.quality.verdict if cell.quality else 'unproven'}"


def explanations(results: Results) -> list[str]:
    """List how the trials of each workload and load differ from the usual."""
    kinds = dict.fromkeys(
        (c.run, kind) for c in results.cells for kind in (c.spec.workload, c.spec.load)
    )
    settings = {run.id: run.settings for run in results.runs}
    texts = (kind.explain(settings[run]) for run, kind in kinds)
    return list(filter(None, dict.fromkeys(texts)))
