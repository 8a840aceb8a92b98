"""A generating cell's figures: the first token, each further one, and the rate of them all."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from harness.results.cells import Cell, Generation
from harness.stats.comparisons import Series, interval

INTERVALS = {
    "ttft_ms": "ttft_interval_ms",
    "tpot_ms": "tpot_interval_ms",
    "tokens_per_s": "tokens_per_s_interval",
    "real_time_factor": "real_time_factor_interval",
}


def of_trial(measured: Any) -> dict[str, float]:
    """Empty for a trial of another scenario."""
    if not (made := measured.trial.generated):
        return {}

    def mean(values: Sequence[int]) -> float:
        """Of the requests that count, which are the last of those that have a sample."""
        table = np.reshape(values[: len(measured.trial.samples_ns)], (-1, len(measured.shares)))
        return float((table[-len(measured.total) :] @ measured.shares).mean())

    whole, first, steps = measured.mean_ms, mean(made.first_token_ns) / 1e6, mean(made.steps)
    found = {
        "new_tokens": steps,
        "ttft_ms": first,
        "tokens_per_s": 1000 * mean(made.tokens) / whole,
    }
    if steps > 1 + 1e-9:
        found["tpot_ms"] = (whole - first) / (steps - 1)
    if made.audio_seconds:
        found["real_time_factor"] = whole / 1000 / float(made.audio_seconds @ measured.shares)
    return found


def of_cell(measured: Sequence[Any]) -> Generation | None:
    if not (made := measured[-1].trial.generated):
        return None
    trials, fields = list(map(of_trial, measured)), dict[str, object]()
    for name, bounds in INTERVALS.items():
        values = [trial[name] for trial in trials if name in trial]
        fields |= {name: fmean(values) if values else None, bounds: interval(values)}
    shares = [each.trial.check.top1_agreement for each in measured]
    return Generation(
        route=made.route,
        new_tokens=fmean(trial["new_tokens"] for trial in trials),
        agreement=min((share for share in shares if share is not None), default=None),
        **fields,
    )


def ranked(cells: list[Cell], alpha: float) -> list[Cell]:
    """A column's cells, with their ranks by each part."""
    from harness.results.ranking import places

    ranks: list[dict[str, int | None]] = [{} for _ in cells]
    for name, power in (("ttft_ms", 1), ("tpot_ms", 1), ("tokens_per_s", -1)):
        if not all(name in trial.generation for cell in cells for trial in cell.trials):
            continue
        costs = [
            Series.of([t.generation[name] ** power for t in c.trials], [t.block for t in c.trials])
            for c in cells
        ]
        for own, place in zip(ranks, places(costs, alpha), strict=True):
            own[name] = place.rank
    return [
        c.replace(generation=c.generation.replace(ranks=own)) if c.generation else c
        for c, own in zip(cells, ranks, strict=True)
    ]
