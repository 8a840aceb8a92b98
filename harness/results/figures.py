"""Compute a measured cell's figures from the samples of its trials."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from harness.matrix.settings import Settings
from harness.protocol.load import Load
from harness.quality.records import lower_precision_of
from harness.results.cells import Cell, Shape, TrialResult
from harness.results.records import GroupInfo, TargetInfo, Trial, WorkloadRecord
from harness.results.verdicts import stored_scores
from harness.stats.comparisons import interval
from harness.stats.percentiles import Floats, percentile, percentiles

ONE_GROUP = (GroupInfo(dims={}),)
Fields = dict[str, Any]  # of a Cell

_PHASES = ("import", "load", "prepare", "first_run")
_MEMORY_PHASES = ("load", "prepare", "execute", "peak")


@dataclass(frozen=True)
class MeasuredRuns:
    """Holds a trial's counted runs in milliseconds, with a row per cycle and a column per group."""

    trial: Trial
    total: Floats
    execute: Floats | None
    shares: Floats  # of the figure, by group
    traffic: Floats  # each group's share of the requests that were made

    @classmethod
    def of(
        cls, trial: Trial, groups: Sequence[GroupInfo], settings: Settings, spec: TargetInfo
    ) -> "MeasuredRuns":
        load, settings = spec.load, spec.workload.method(settings)
        groups = groups if groups and not load.mixes_shapes else ONE_GROUP

        def keep(samples_ns: list[int]) -> Floats:
            cycles = len(samples_ns) // len(groups)
            table = np.array(samples_ns[: cycles * len(groups)], float).reshape(cycles, len(groups))
            table /= 1e6
            return table[load.measured(settings)]

        weights = np.array([group.weight for group in groups])
        execute = keep(trial.execute_ns) if trial.execute_ns else None
        traffic = np.array(load.traffic(weights.tolist()), float)
        shares = weights / weights.sum(), traffic / traffic.sum()
        return cls(trial, keep(trial.samples_ns), execute, *shares)

    @property
    def cycles_ms(self) -> Floats:
        cycles: Floats = self.total @ self.shares
        return cycles

    @property
    def mean_ms(self) -> float:
        # A run may be shorter than a tick of the clock, and zero has no logarithm.
        return max(float(self.cycles_ms.mean()), 1e-6)

    @property
    def requests_per_s(self) -> float | None:
        """Return the total rate of all clients, or None for a single stream."""
        trial = self.trial
        return trial.requests_per_s or (trial.pacing.achieved_rate if trial.pacing else None)

    @property
    def with_extra_ms(self) -> Floats:
        """Return the counted runs followed by the extra runs, which serve only comparisons."""
        extra = np.reshape(self.trial.extra_ns, (-1, len(self.shares))) / 1e6 @ self.shares
        runs: Floats = np.maximum(np.concatenate([self.cycles_ms, extra]), 1e-6)
        return runs

    @property
    def execute_ms(self) -> float | None:
        return None if self.execute is None else float((self.execute @ self.shares).mean())


def figures(
    measured: Sequence[MeasuredRuns], spec: TargetInfo, workload: WorkloadRecord | None, cpus: int
) -> Fields:
    trials = [runs.trial for runs in measured]
    groups = (workload.groups if workload else None) or ONE_GROUP
    return {
        **_latency(measured),
        **_throughput(measured, items_per_run(groups, spec.load), *_costs(spec, workload)),
        **_accuracy(trials),
        "scores": stored_scores(trials, spec, workload),
        "lower_precision": lower_precision_of(
            spec.precision, trials[-1].actual.precision, workload.precision if workload else "fp32"
        ),
        **_phases(measured),
        **_memory(trials),
        **_pacing(trials),
        **_calls(measured),
        **spec.workload.cell_figures(list(measured), spec),
        "bits_per_weight": trials[-1].bits_per_weight,
        "actual": trials[-1].actual,
        "shapes": _shapes(measured, groups) if len(measured[0].shares) > 1 else [],
        "trials": [trial_result(runs, spec, cpus) for runs in measured],
    }


def items_per_run(groups: Sequence[GroupInfo], load: Load) -> float:
    """Return the batch size, averaged over the groups if it varies."""
    weights = load.traffic([group.weight for group in groups])
    return fmean([group.items for group in groups], weights)


def _latency(measured: Sequence[MeasuredRuns]) -> Fields:
    means = [runs.mean_ms for runs in measured]
    table = np.concatenate([runs.total for runs in measured])
    runs, shares = table.ravel(), np.tile(measured[0].shares, len(table))
    tables = [runs.total for runs in measured]
    values, intervals = percentiles(tables, measured[0].shares)
    return {
        "mean_ms": fmean(means),
        "interval_ms": interval(means),
        "median_ms": percentile(tables, measured[0].shares, [50])[0],
        "min_ms": runs.min(),
        "stdev_ms": np.sqrt(np.cov(runs, aweights=shares)) if len(table) > 1 else None,
        "percentiles_ms": values,
        "percentile_intervals_ms": intervals,
    }


def _costs(spec: TargetInfo, workload: WorkloadRecord | None) -> tuple[int | None, int | None]:
    """Return one run's operations, and its bytes in the data types that this target was given."""
    if workload is None:
        return None, None
    if spec.precision in (workload.precision, "tf32", "auto"):
        return workload.flops, workload.moved_bytes
    return workload.flops, workload.half_moved_bytes if spec.precision in ("fp16", "bf16") else None


def _throughput(
    measured: Sequence[MeasuredRuns], items: float, flops: int | None, moved: int | None
) -> Fields:
    if rates := _known(runs.requests_per_s for runs in measured):
        runs_per_s, bounds = fmean(rates), interval(rates)
    else:
        means = [runs.mean_ms for runs in measured]
        runs_per_s, times = 1000 / fmean(means), interval(means)
        bounds = times and (1000 / times[1], 1000 / times[0])
    return {
        "items_per_s": items * runs_per_s,
        "items_per_s_interval": bounds and (items * bounds[0], items * bounds[1]),
        "gflop_per_s": flops * runs_per_s / 1e9 if flops else None,
        "gb_per_s": moved * runs_per_s / 1e9 if moved else None,
    }


def _pacing(trials: Sequence[Trial]) -> Fields:
    if not (paced := [trial.pacing for trial in trials if trial.pacing]):
        return {}
    confirmed = _known(trial.requests_per_s for trial in trials)
    confirmed = confirmed if len(confirmed) == len(trials) else []
    return {
        "achieved_rate": fmean(pacing.achieved_rate for pacing in paced),
        "execute_ms": fmean(pacing.service_ms for pacing in paced),
        "cpu_ms": _mean(pacing.cpu_ms for pacing in paced),
        "capacity_per_s": _mean(confirmed),
        "capacity_interval": interval(confirmed),
    }


def _calls(measured: Sequence[MeasuredRuns]) -> Fields:
    if not (calls := [runs.trial.calls for runs in measured if runs.trial.calls]):
        return {}
    means = {name: _mean(c.reported.get(name) for c in calls) for name in calls[-1].reported}
    parts = {name: means[name] or 0 for name in ("preprocess", "queue", "model") if name in means}
    other = fmean(runs.mean_ms for runs in measured) - sum(parts.values())
    return {
        "served_ms": parts and parts | {"other": max(0, other)},
        "mean_batch": means.get("batch"),
        "failed_requests": sum(own.failed for own in calls),
        "client_cpu_ms": fmean(own.client_cpu_ms for own in calls),
    }


def cost_per_million(
    cell: Cell, workload: WorkloadRecord | None, hourly: float | None
) -> float | None:
    """Return the cost of a million requests on a dedicated machine, at its rate or maximum."""
    if hourly is None or not (workload and cell.items_per_s and cell.is_valid):
        return None
    rate = cell.items_per_s / items_per_run(workload.groups, cell.spec.load)
    return hourly / 3600 / (cell.spec.load.fixed_rate or rate) * 1e6


def _accuracy(trials: Sequence[Trial]) -> Fields:
    """Return the fields on correctness, taking the worst value of all trials."""
    checks = [trial.check for trial in trials]
    mismatch = next((check.mismatch for check in checks if check.mismatch), None)
    against_old = [trial.scores_against_old for trial in trials if trial.scores_against_old]
    return {
        "scores_against_old": against_old[-1] if against_old else None,
        "unscored_error": max(_known(check.unscored_error for check in checks), default=None),
        "status": "mismatch" if mismatch else "ok",
        "reason": mismatch,
        "error": max(_known(check.error for check in checks), default=None),
        "cosine": min(_known(check.cosine for check in checks), default=None),
        "top1_agreement": min(_known(check.top1_agreement for check in checks), default=None),
        "tolerance": checks[-1].tolerance,
        "checked_rows": checks[-1].rows,
        "worst_batch_error": max(_known(c.worst_batch_error for c in checks), default=None),
        "output_shapes": trials[-1].output_shapes,
    }


def _phases(measured: Sequence[MeasuredRuns]) -> Fields:
    trials = [runs.trial for runs in measured]
    split = [
        (runs.mean_ms, execute) for runs in measured if (execute := runs.execute_ms) is not None
    ]
    return {
        "execute_ms": _mean(execute for _, execute in split),
        "io_ms": _mean(max(0, total - execute) for total, execute in split),
        "phases_ms": {name: _mean(t.phases_ms.get(name) for t in trials) for name in _PHASES},
        "combined": trials[-1].combined,
        "cold_start_ms": _mean(trial.cold_start_ms for trial in trials),
    }


def _memory(trials: Sequence[Trial]) -> Fields:
    def net(trial: Trial, phase: str) -> int | None:
        used, baseline = trial.rss_bytes.get(phase), trial.rss_bytes.get("baseline")
        return None if used is None or baseline is None else max(0, used - baseline)

    return {
        "net_rss_bytes": {name: _bytes(net(t, name) for t in trials) for name in _MEMORY_PHASES},
        "peak_rss_bytes": _bytes(trial.rss_bytes.get("peak") for trial in trials),
        "device_memory_bytes": _bytes(trial.device_memory_bytes for trial in trials),
    }


def _shapes(measured: Sequence[MeasuredRuns], groups: Sequence[GroupInfo]) -> list[Shape]:
    by_group = np.array([runs.total.mean(axis=0) for runs in measured]).T.tolist()
    return [
        Shape(
            dims=group.dims,
            weight=group.weight,
            mean_ms=fmean(samples),
            interval_ms=interval(samples),
        )
        for group, samples in zip(groups, by_group, strict=True)
    ]


def trial_result(measured: MeasuredRuns, spec: TargetInfo, cpus: int) -> TrialResult:
    trial, runs = measured.trial, measured.with_extra_ms
    copied = TrialResult.model_fields.keys() & Trial.model_fields.keys()
    return TrialResult(
        **{name: getattr(trial, name) for name in copied},
        mean_ms=measured.mean_ms,
        extended_ms=float(runs.mean()) if trial.extra_ns else None,
        paired_ms=runs.tolist() if trial.block else [],
        disturbed=trial.was_disturbed(cpus),
        kept=measured.total.size,
        on_cpu=spec.on_cpu,
        **spec.workload.trial_figures(measured),
    )


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and np.isfinite(value)]


def _mean(values: Iterable[float | None]) -> float | None:
    return fmean(known) if (known := _known(values)) else None


def _bytes(values: Iterable[int | None]) -> int | None:
    return None if (mean := _mean(values)) is None else round(mean)
