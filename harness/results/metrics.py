"""The metrics: all that cells are ranked by, picked for, and held to."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from harness.datamodel import Interval
from harness.results.cells import Cell, TrialResult
from harness.stats.comparisons import interval

Unit = Literal["ms", "items/s", "requests/s", "bytes", "%", ""]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: Interval | None  # 95%; None from a single trial


@dataclass(frozen=True)
class Metric:
    """Its value is the cell's own where `of_cell` is given, and else the mean of the trials'."""

    name: str  # as `pick --for` takes it
    unit: Unit
    of_trial: Callable[[TrialResult], float | None] | None = None
    of_cell: Callable[[Cell], tuple[float | None, Interval | None]] | None = None
    worse: str | None = None  # as in "2x slower". With None, it is a budget and no objective.
    higher_is_better: bool = False
    spare: float = 1  # one trial has no interval, and meets a budget with this factor to spare

    def estimate(self, cell: Cell) -> Estimate | None:
        """None where it was not measured."""
        if self.of_cell:
            value, bounds = self.of_cell(cell)
            return None if value is None else Estimate(value, bounds)
        values = self.trial_values(cell)
        return Estimate(fmean(values), interval(values)) if values else None

    def trial_values(self, cell: Cell) -> list[float]:
        """Empty unless every trial has one."""
        values = list(filter(None, map(self.of_trial, cell.trials))) if self.of_trial else []
        return values if len(values) == len(cell.trials) else []


def _memory(trial: TrialResult) -> int | None:
    """What a deployment must provide: the whole process at its peak, and the device's memory."""
    peak = trial.rss_bytes.get("peak")
    return peak and peak + (trial.device_memory_bytes or 0)


def _drop(cell: Cell) -> tuple[float | None, Interval | None]:
    return (cell.quality.drop, cell.quality.drop_interval) if cell.quality else (None, None)


def _p99(cell: Cell) -> tuple[float | None, Interval | None]:
    return cell.percentiles_ms.get("p99"), cell.percentile_intervals_ms.get("p99")


METRICS = {
    metric.name: metric
    for metric in (
        Metric(
            "latency",
            "ms",
            of_trial=lambda trial: trial.mean_ms,
            of_cell=lambda cell: (cell.mean_ms, cell.interval_ms),
            worse="slower",
            spare=2,
        ),
        Metric(
            "throughput",
            "items/s",
            of_cell=lambda cell: (cell.items_per_s, cell.items_per_s_interval),
            worse="slower an item",
            higher_is_better=True,
        ),
        Metric(
            "capacity",
            "requests/s",
            of_cell=lambda cell: (cell.capacity_per_s, cell.capacity_interval),
            worse="less capacity",
            higher_is_better=True,
        ),
        Metric("ttft", "ms", lambda trial: trial.generation.get("ttft_ms"), worse="slower"),
        Metric("tpot", "ms", lambda trial: trial.generation.get("tpot_ms"), worse="slower"),
        Metric("p99", "ms", of_cell=_p99, spare=1.5),
        Metric("memory", "bytes", of_trial=_memory, worse="the memory", spare=1.1),
        Metric("cold-start", "ms", lambda trial: trial.cold_start_ms, worse="slower to start"),
        Metric("error", "", of_cell=lambda cell: (cell.error, None)),
        Metric("drop", "%", of_cell=_drop),
    )
}
OBJECTIVES = [name for name, metric in METRICS.items() if metric.worse]


def headline(cell: Cell) -> Estimate | None:
    """The figure that the grid shows: the metric of the cell's scenario."""
    return METRICS[cell.spec.scenario.metric].estimate(cell)
