"""A generating cell's figures: the first token, each further one, and the rate of them all."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from harness.results.cells import Cell, Generation
from harness.results.figures import MeasuredRuns
from harness.results.metrics import METRICS
from harness.results.ranking import places, series_of
from harness.results.records import TargetInfo
from harness.stats.comparisons import Series, interval
from harness.stats.percentiles import Floats, percentile, percentiles
from harness.workloads.generation.limits import within_limits

_INTERVALS = {
    "ttft_ms": "ttft_interval_ms",
    "tpot_ms": "tpot_interval_ms",
    "tokens_per_s": "tokens_per_s_interval",
    "real_time_factor": "real_time_factor_interval",
}


def of_trial(measured: MeasuredRuns) -> dict[str, float]:
    made = measured.trial.generated
    assert made
    first_ns, steps = (
        float((_counted(measured, column) @ measured.shares).mean())
        for column in (made.first_token_ns, made.steps)
    )
    tokens = float((_counted(measured, made.tokens) @ measured.traffic).mean())
    whole, first = measured.mean_ms, first_ns / 1e6
    figures = {
        "new_tokens": steps,
        "ttft_ms": first,
        "tokens_per_s": tokens * (measured.requests_per_s or 1000 / whole),
    }
    if steps > 1 + 1e-9 and made.streamed:
        figures["tpot_ms"] = (whole - first) / (steps - 1)
    if made.audio_seconds:
        figures["real_time_factor"] = whole / 1000 / float(made.audio_seconds @ measured.shares)
    return figures


def of_cell(measured: Sequence[MeasuredRuns]) -> Generation:
    trials, fields = list(map(of_trial, measured)), dict[str, object]()
    for name, bounds in _INTERVALS.items():
        values = [trial[name] for trial in trials if name in trial]
        fields |= {name: fmean(values) if values else None, bounds: interval(values)}
    first, further = zip(*map(_token_times, measured), strict=True)
    agreements = [runs.trial.check.top1_agreement for runs in measured]
    last = measured[-1].trial.generated
    assert last
    return Generation(
        route=last.route,
        new_tokens=fmean(trial["new_tokens"] for trial in trials),
        agreement=min((share for share in agreements if share is not None), default=None),
        ttft_percentiles_ms=_percentiles(first, measured[0].shares),
        tpot_percentiles_ms=_percentiles(further, measured[0].shares),
        **fields,
    )


def goodput(measured: Sequence[MeasuredRuns], spec: TargetInfo) -> float | None:
    """Return the requests a second that meet the target's limits, if it has any."""
    if not (spec.max_ttft or spec.max_tpot):
        return None
    rates = []
    for runs in measured:
        made = runs.trial.generated
        assert made
        if spec.max_tpot and not made.streamed:
            return None
        first, steps = _counted(runs, made.first_token_ns) / 1e6, _counted(runs, made.steps)
        met = within_limits(runs.total, first, steps, spec.max_ttft, spec.max_tpot)
        met &= _counted(runs, made.tokens) > 0  # a failed request has none
        # Few arrivals may come faster or slower than the rate by chance, so they do not set it.
        offered = 0 if runs.trial.overloaded else spec.load.fixed_rate
        rate = offered or runs.requests_per_s or 1000 / runs.mean_ms
        rates.append(rate * float((met @ runs.traffic).mean()))
    return fmean(rates)


def _counted(measured: MeasuredRuns, column: Sequence[int]) -> Floats:
    """Select the requests that count, which are the last of those that have a sample."""
    table = np.reshape(column[: len(measured.trial.samples_ns)], (-1, len(measured.shares)))
    return table[-len(measured.total) :].astype(np.float64)


def _token_times(measured: MeasuredRuns) -> tuple[Floats, Floats]:
    """Return each request's milliseconds to its first token, and for each further one or NaN."""
    made = measured.trial.generated
    assert made
    first, steps = _counted(measured, made.first_token_ns) / 1e6, _counted(measured, made.steps)
    return first, (measured.total - first) / np.where(
        (steps > 1) & made.streamed, steps - 1, np.nan
    )


def _percentiles(tables: Sequence[Floats], shares: Floats) -> dict[str, float]:
    """The median is always given, and the others where there are enough requests."""
    if any(np.isnan(table).any() for table in tables):  # some requests made one token only
        tables, shares = [table[~np.isnan(table), None] for table in tables], np.ones(1)
    if not all(table.size for table in tables):
        return {}
    return {"p50": percentile(tables, shares, [50])[0]} | percentiles(tables, shares)[0]


def with_ranks(column: list[Cell], alpha: float) -> list[Cell]:
    ranks: list[dict[str, int | None]] = [{} for _ in column]
    for name, objective in (("ttft_ms", "ttft"), ("tpot_ms", "tpot"), ("tokens_per_s", None)):
        if not all(name in trial.generation for cell in column for trial in cell.trials):
            continue
        costs = [
            series_of(cell.fits[objective], cell.trials) if objective else _time_per_token(cell)
            for cell in column
        ]
        for cell_ranks, place in zip(ranks, places(costs, alpha), strict=True):
            cell_ranks[name] = place.rank
    return [
        cell.replace(generation=cell.generation and cell.generation.replace(ranks=cell_ranks))
        for cell, cell_ranks in zip(column, ranks, strict=True)
    ]


def _time_per_token(cell: Cell) -> Series:
    fitted, rate = cell.speed_fit, METRICS["token-rate"].adjusted(cell)
    assert rate
    return series_of(fitted, cell.trials, fitted.value * rate.value)
