"""Compute latency percentiles. Intervals come from trials, as queued requests are correlated."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from harness.datamodel import Interval
from harness.protocol.load import SAMPLES_FOR
from harness.stats.comparisons import ALPHA, around, student

Floats = NDArray[np.float64]

_MOST_BLOCKS = 20
# A tail is made of rare, long queues, which a few trials more often lack than have too many of.
# In simulation at 80% load, an even interval covered p99 82% of the time, and this one 92%.
_SKEW = 1.5


def percentile(tables: Sequence[Floats], shares: Floats, levels: Sequence[int]) -> list[float]:
    """Compute percentiles over all trials. A table has a column per shape, weighted by `shares`."""
    table = np.concatenate(tables)
    if not np.ptp(shares):
        return list(np.percentile(table, levels).tolist())
    weights = np.tile(shares, len(table))
    return list(
        np.percentile(table.ravel(), levels, weights=weights, method="inverted_cdf").tolist()
    )


def percentiles(
    tables: Sequence[Floats], shares: Floats
) -> tuple[dict[str, float], dict[str, Interval]]:
    """Return the percentiles that have enough samples, and their 95% intervals."""
    size, count = sum(table.size for table in tables), min(len(tables), _MOST_BLOCKS)
    names = [name for name, least in SAMPLES_FOR.items() if size >= least]
    levels = [int(name[1:]) for name in names]
    values = dict(zip(names, percentile(tables, shares, levels), strict=True))
    if count < 2 or not names:
        return values, {}
    without_one = [
        percentile([t for at, t in enumerate(tables) if at % count != left_out], shares, levels)
        for left_out in range(count)
    ]
    alone = [percentile([table], shares, levels) for table in tables]
    jackknife, scatter = (
        np.log(np.maximum(values, 1e-6)).std(axis=0) for values in (without_one, alone)
    )
    errors = np.maximum(jackknife * math.sqrt(count - 1), scatter / math.sqrt(len(tables) - 1))
    half_widths = (student(ALPHA, count - 1) * errors).tolist()
    return values, {
        name: (around(values[name], half_width)[0], around(values[name], _SKEW * half_width)[1])
        for name, half_width in zip(names, half_widths, strict=True)
    }
