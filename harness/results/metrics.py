"""Define the metrics. One row puts a metric in the CSV, the tables, `pick` and the report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from harness.datamodel import Interval
from harness.results.cells import Cell, TrialResult
from harness.stats.comparisons import interval

Unit = Literal["ms", "items/s", "requests/s", "tokens/s", "bytes", "%", ""]
# The tables of the report. "ties" shows what separates targets that are equally fast.
TableName = Literal[
    "queue",
    "served",
    "tokens",
    "cost",
    "closed loop",
    "rates",
    "output",
    "phases",
    "memory",
    "ties",
]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # 95%; None from a single trial


@dataclass(frozen=True)
class Metric:
    """Describes one measured quantity. A path is the dotted name of a field of the cell."""

    name: str  # as `--for` and the budgets have it
    path: str | None  # of its value; None takes the mean of `of_trial`
    unit: Unit
    headings: Mapping[TableName, str] = field(default_factory=dict)  # in the tables that show it
    interval_path: str | None = None  # None takes the interval from `of_trial`
    of_trial: Callable[[TrialResult], float | None] | None = None
    csv_name: str | None = None  # where that is not the last part of the path
    number_format: str | None = None  # where the unit's does not suit it
    in_summary: str | None = None  # its words in the line on a chosen cell, with {} for the value
    worse: str | None = None  # as in "2x slower". Only a metric that has this can be an objective.
    higher_is_better: bool = False
    margin: float = 1  # one trial has no interval, and must meet a budget by this factor

    @property
    def column(self) -> str:
        return self.csv_name or str(self.path).rpartition(".")[2]

    def value(self, cell: Cell) -> float | None:
        """Return None where it was not measured."""
        if self.path:
            value: float | None = _follow(cell, self.path)
            return value
        return fmean(values) if (values := self.trial_values(cell)) else None

    def estimate(self, cell: Cell) -> Estimate | None:
        if self.of_trial and not self.interval_path:
            values = self.trial_values(cell)
            return Estimate(fmean(values), interval(values)) if values else None
        value = self.value(cell)
        bounds = _follow(cell, self.interval_path) if self.interval_path else None
        return None if value is None else Estimate(value, bounds)

    def adjusted(self, cell: Cell) -> Estimate | None:
        """Return the figure that ratios come from, which has the machine's drift taken out."""
        if (plain := self.estimate(cell)) is None:
            return None
        if self.higher_is_better and not cell.spec.load.fixed_rate:
            fitted = cell.speed_fit
            value = plain.value * fitted.mean / fitted.value
        elif self.name in cell.fits:
            fitted = cell.fits[self.name]
            value = fitted.value
        else:
            return plain
        bounds, centre = interval(fitted.counted), fmean(fitted.counted)
        return Estimate(value, bounds and (value * bounds[0] / centre, value * bounds[1] / centre))

    def rank(self, cell: Cell) -> int | None:
        """Return the cell's rank in its column, where the value has `ranks` beside it."""
        owner, _, name = str(self.path).rpartition(".")
        rank: int | None = _follow(cell, f"{owner}.ranks.{name}") if owner else None
        return rank

    def trial_values(self, cell: Cell) -> list[float]:
        """Return nothing unless every trial has a value."""
        values = list(filter(None, map(self.of_trial, cell.trials))) if self.of_trial else []
        return values if len(values) == len(cell.trials) else []


def _follow(value: Any, path: str) -> Any:
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else getattr(value, name, None)
    return value


def _memory(trial: TrialResult) -> int | None:
    """Return the process's peak memory plus its device memory, as a deployment needs both."""
    peak = trial.rss_bytes.get("peak")
    if not (peak and (trial.on_cpu or trial.device_memory_bytes)):
        return None
    return peak + (trial.device_memory_bytes or 0)


def _percentile(name: str, *tables: TableName, **more: Any) -> Metric:
    headings = dict.fromkeys(tables, name)
    return Metric(name, f"percentiles_ms.{name}", "ms", headings, csv_name=f"{name}_ms", **more)


def _token_time(name: str, heading: str, in_summary: str) -> list[Metric]:
    """Make the rows of a token's mean time and of its percentiles."""
    mean = Metric(
        name,
        f"generation.{name}_ms",
        "ms",
        {"tokens": f"{heading}, ms"},
        of_trial=lambda trial: trial.generation.get(f"{name}_ms"),
        in_summary=in_summary,
        worse="slower",
    )
    percentiles = [
        Metric(
            f"{name}-{level}",
            f"generation.{name}_percentiles_ms.{level}",
            "ms",
            {} if level == "p50" else {"tokens": level},
            csv_name=f"{name}_{level}_ms",
        )
        for level in ("p50", "p90", "p99")
    ]
    return [mean, *percentiles]


def _phase(name: str, heading: str) -> Metric:
    return Metric(name, f"phases_ms.{name}", "ms", {"phases": heading}, csv_name=f"{name}_ms")


def _net_memory(phase: str) -> Metric:
    path, column = f"net_rss_bytes.{phase}", f"net_{phase}_bytes"
    return Metric(f"net-{phase}", path, "bytes", {"memory": phase}, csv_name=column)


# A table's columns come in this order.
_ROWS = [
    Metric("achieved-rate", "achieved_rate", "requests/s", {"queue": "achieved"}),
    Metric(
        "latency",
        "mean_ms",
        "ms",
        {"closed loop": "mean", "rates": "ms", "output": "mean ms"},
        interval_path="interval_ms",
        of_trial=lambda trial: trial.mean_ms,
        in_summary="latency {}",
        worse="slower",
        margin=2,
    ),
    Metric("adjusted", "adjusted_ms", "ms", interval_path="adjusted_interval_ms"),
    Metric("median", "median_ms", "ms", {"closed loop": "median"}),
    Metric("min", "min_ms", "ms"),
    Metric("stdev", "stdev_ms", "ms"),
    _percentile("p50", "queue"),
    _percentile("p90", "closed loop"),
    _percentile("p95", "closed loop", "queue"),
    _percentile(
        "p99", "closed loop", "queue", interval_path="percentile_intervals_ms.p99", margin=1.5
    ),
    Metric(
        "throughput",
        "items_per_s",
        "items/s",
        interval_path="items_per_s_interval",
        worse="slower for each item",
        higher_is_better=True,
    ),
    Metric(
        "capacity",
        "capacity_per_s",
        "requests/s",
        interval_path="capacity_interval",
        worse="less capacity",
        higher_is_better=True,
    ),
    *_token_time("ttft", "first token", "first token {}"),
    *_token_time("tpot", "each next", "each next {}"),
    Metric(
        "token-rate",
        "generation.tokens_per_s",
        "tokens/s",
        {"tokens": "tokens/s"},
        interval_path="generation.tokens_per_s_interval",
        in_summary="{}",
        higher_is_better=True,
    ),
    Metric(
        "goodput", "goodput_per_s", "requests/s", {"tokens": "goodput"}, in_summary="goodput {}"
    ),
    Metric(
        "real-time-factor",
        "generation.real_time_factor",
        "",
        {"tokens": "real-time factor"},
        interval_path="generation.real_time_factor_interval",
    ),
    Metric("agreement", "generation.agreement", "", {"tokens": "agreement"}, number_format=".1%"),
    Metric("bits", "bits_per_weight", "", {"tokens": "bits/weight"}, number_format=".1f"),
    Metric("bandwidth", "gb_per_s", "", {"rates": "GB/s"}),
    Metric("arithmetic-rate", "gflop_per_s", "", {"rates": "GFLOP/s"}),
    Metric(
        "memory",
        None,
        "bytes",
        {"ties": "memory"},
        of_trial=_memory,
        csv_name="memory_bytes",
        in_summary="{}",
        worse="the memory",
        margin=1.1,
    ),
    *map(_net_memory, ("load", "prepare", "execute", "peak")),
    Metric("process-memory", "peak_rss_bytes", "bytes", {"memory": "process"}),
    Metric("device-memory", "device_memory_bytes", "bytes", {"memory": "device"}),
    *(_phase(name, name) for name in ("import", "load", "prepare")),
    _phase("first_run", "first"),
    Metric(
        "cold-start",
        "cold_start_ms",
        "ms",
        {"phases": "cold", "ties": "cold start"},
        of_trial=lambda trial: trial.cold_start_ms,
        worse="slower to start",
    ),
    Metric("execute", "execute_ms", "ms", {"phases": "execute", "queue": "service"}),
    Metric("input-output", "io_ms", "ms", {"phases": "I/O"}),
    Metric("cpu-time", "cpu_ms", "ms", {"queue": "CPU"}),
    *(
        Metric(
            f"served-{part}",
            f"served_ms.{part}",
            "ms",
            {"served": part},
            csv_name=f"served_{part}_ms",
        )
        for part in ("preprocess", "queue", "model", "other")
    ),
    Metric("mean-batch", "mean_batch", "", {"served": "mean batch"}, number_format=".1f"),
    Metric("failed", "failed_requests", "", {"served": "failed"}, number_format="d"),
    Metric("client-cpu", "client_cpu_ms", "ms", {"served": "client CPU"}),
    Metric("installed", "spec.installed_bytes", "bytes", {"ties": "installed"}),
    Metric("cost", "cost_per_million", "", {"cost": "cost"}),
    Metric("error", "error", "", {"output": "error"}, number_format=".1e", in_summary="error {}"),
    Metric("worst-error", "worst_batch_error", "", {"output": "worst batch"}, number_format=".1e"),
    Metric("cosine", "cosine", "", {"output": "cosine"}, number_format=".4f"),
    Metric("top-1", "top1_agreement", "", {"output": "top-1 agreement"}, number_format=".0%"),
    Metric("score", "quality.score", "", csv_name="quality_score", number_format=".1%"),
    Metric(
        "drop", "quality.drop", "%", interval_path="quality.drop_interval", csv_name="quality_drop"
    ),
    Metric("changed", "quality.changed", "", csv_name="quality_changed", number_format=".1%"),
]
METRICS = {metric.name: metric for metric in _ROWS}
OBJECTIVES = [metric.name for metric in _ROWS if metric.worse]


def shown_in(table: TableName) -> list[Metric]:
    return [metric for metric in _ROWS if table in metric.headings]


def headline(cell: Cell) -> Estimate | None:
    """Return the figure that the grid shows, which depends on the cell's load."""
    return METRICS[cell.spec.load.metric].adjusted(cell)


def limited_by(budget: str, cell: Cell) -> Metric:
    """Return what a budget limits. Under load, one on a token's time holds for its p90."""
    is_percentile = cell.spec.load.under_load and f"{budget}-p90" in METRICS
    return METRICS[f"{budget}-p90" if is_percentile else budget]
