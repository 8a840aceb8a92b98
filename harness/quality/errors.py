"""Measure an output's error against its reference, so large entries do not hide small ones."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from harness.protocol.tensors import Array

_HUGE = 32.0  # smaller entries are never set apart: a probability may dwarf its neighbours
_INFINITE = 1e38  # runtimes write the largest float32 for infinity
_SATURATED = 1e4  # what converters to fp16 make of a mask
_OCTAVES = math.frexp(_INFINITE / _HUGE)[1] + 1
_GAP = 32  # between the typical sizes of two tiers
_SCALE_GAP = 8  # between the peaks of two groups of channels, and the least peak of the upper one
_MIN_SCALE = 0.01  # channels that stay below this may be rounding noise
_MIN_CHANNEL_SIZE, _MAX_CHANNELS = 8, 2048
_LARGEST_LABEL = 2**24  # a larger number that differs was computed wrongly, and did not flip
_MIN_LEVELS = 64  # that a picture or a sound spans


@dataclass(frozen=True)
class Finding:
    """The result of comparing one output. `mismatch` is worded to follow the output's name."""

    error: float | None = None
    cosine: float | None = None
    mismatch: str | None = None


class _Sums(NamedTuple):
    """Sums over some entries, where r is the reference and f is the output under test."""

    entries: float
    nonzero: float  # r
    overflowed: float  # f is infinite, and r is not
    r: float
    rr: float
    ff: float
    fr: float
    distance: float  # squared
    saturated_r: float  # its magnitude
    saturated_rr: float
    saturated_distance: float


class FloatTally:
    """Accumulates sums per power of two of the reference, so chunks may come in any order."""

    def __init__(self) -> None:
        self._sums = np.zeros((_OCTAVES, len(_Sums._fields)))
        self._nan = False

    def add(self, actual: Array, expected: Array) -> None:
        """Add a chunk. `expected` must hold no NaN."""
        self._nan |= bool(np.isnan(actual).any())
        overflowed = np.isinf(actual) & (np.abs(expected) < np.float64(_INFINITE))
        f = actual.astype(np.float64).clip(-_INFINITE, _INFINITE)
        r = expected.astype(np.float64).clip(-_INFINITE, _INFINITE)
        huge = np.abs(r) >= _HUGE
        if huge.any():
            octaves = np.frexp(r[huge] / _HUGE)[1]
            for column, term in enumerate(_terms(f[huge], r[huge], overflowed[huge])):
                self._sums[:, column] += np.bincount(octaves, term, _OCTAVES)
            f, r, overflowed = f[~huge], r[~huge], overflowed[~huge]
        self._sums[0] += [term.sum() for term in _terms(f, r, overflowed)]

    def finding(self, tolerance: float, exact: bool) -> Finding:
        """Report the worst tier's relative L2 error. Unless `exact`, clip masks first."""
        *huge, usual = self._tiers()
        masks = [] if exact else list(filter(_is_mask, huge))
        by_value = [tier for tier in (*huge, usual) if tier not in masks]
        if self._nan or any(tier.overflowed for tier in by_value):
            return Finding(mismatch="holds NaN or infinity where the reference does not")
        errors = [math.sqrt(tier.saturated_distance / tier.saturated_rr) for tier in masks]
        errors += [math.sqrt(tier.distance / tier.rr) for tier in by_value if tier.rr]
        error, norms = max(errors, default=None), math.sqrt(usual.ff) * math.sqrt(usual.rr)
        cosine = max(-1, min(1, usual.fr / norms)) if norms else None
        if error is not None and error > tolerance:
            above = f"has a relative error of {error:.2g}, above the tolerance of {tolerance:g}"
            return Finding(error, cosine, above)
        if not usual.rr and math.sqrt(usual.distance / usual.entries) > tolerance:
            return Finding(mismatch="is not zero where the reference is")
        return Finding(error, cosine)

    def _tiers(self) -> Iterator[_Sums]:
        """Split the entries by magnitude, largest first, where large ones would hide the rest."""
        rows = self._sums[self._sums[:, 0] > 0]
        end = len(rows)
        for start in reversed(range(1, end)):
            upper = _Sums(*rows[start:end].sum(axis=0).tolist())
            if _hides(upper, _Sums(*rows[:start].sum(axis=0).tolist())):
                yield upper
                end = start
        yield _Sums(*rows[:end].sum(axis=0).tolist())


def _terms(f: Array, r: Array, overflowed: Array) -> Iterator[Array]:
    """Yield the terms of _Sums in order, one at a time to save memory."""
    yield from (np.ones(r.size, bool), r != 0, overflowed, r)
    yield from (a * b for a, b in ((r, r), (f, f), (f, r)))
    yield (f - r) ** 2
    f, r = f.clip(-_SATURATED, _SATURATED), r.clip(-_SATURATED, _SATURATED)
    yield np.abs(r)
    yield r * r
    yield (f - r) ** 2


def _hides(upper: _Sums, rest: _Sums) -> bool:
    """Return whether `upper` would mask errors in `rest`, unless `rest` is rounding noise."""
    apart = upper.rr / upper.entries * rest.nonzero >= _GAP**2 * rest.rr and upper.rr >= rest.rr
    filled = _are_alike(upper.entries, upper.saturated_r, upper.saturated_rr)
    return apart and (upper.entries <= rest.nonzero or filled)


def _is_mask(tier: _Sums) -> bool:
    return tier.r < 0 or _are_alike(tier.entries, tier.r, tier.rr)


def _are_alike(count: float, total: float, squares: float) -> bool:
    """Return whether the values deviate by less than about 3% of their mean."""
    return total**2 >= 0.999 * count * squares


def channels_by_scale(values: Array) -> tuple[int, list[list[int]]] | None:
    """Find an axis whose channels have very different scales, as boxes in pixels and scores do.

    Returns the axis and its channels in groups, the largest first. The first axis is the batch.
    """
    magnitudes = np.abs(np.nan_to_num(values.astype(np.float32)))
    for axis, size in enumerate(values.shape):
        if not axis or not 2 <= size <= _MAX_CHANNELS or values.size < size * _MIN_CHANNEL_SIZE:
            continue
        peaks = np.moveaxis(magnitudes, axis, 0).reshape(size, -1).max(axis=1)
        order = np.argsort(-peaks, kind="stable")
        upper, lower = peaks[order[:-1]], peaks[order[1:]]
        gaps = (upper / _SCALE_GAP >= np.maximum(lower, 1)) & (lower >= _MIN_SCALE)
        if gaps.any():
            groups = np.split(order, np.flatnonzero(gaps) + 1)
            return axis, [sorted(group.tolist()) for group in groups]
    return None


class IntegerTally:
    """Accumulates the error of labels, indices or pixels, which rounding may change."""

    def __init__(self, dtype: str, rank: int) -> None:
        self._narrow, self._rank = np.dtype(dtype).itemsize <= 2, rank
        self._size = self._differing = self._large = 0
        self._low, self._high = math.inf, -math.inf
        self._squares = self._excess = 0.0

    def add(self, actual: Array, expected: Array) -> None:
        differs, wanted = actual != expected, expected.astype(np.float64)
        f, r = actual[differs].astype(np.float64), wanted[differs]
        self._size += expected.size
        self._differing += f.size
        self._large += int(np.sum(~(np.maximum(np.abs(f), np.abs(r)) < _LARGEST_LABEL)))
        self._low, self._high = min(self._low, wanted.min()), max(self._high, wanted.max())
        self._squares += np.sum(wanted**2)
        self._excess += np.sum((np.abs(f - r) - 1).clip(0) ** 2)

    def finding(self, tolerance: float, exact: bool) -> Finding:
        """Report the share that differs or, if lower for pixels, the L2 error beyond one level."""
        error = self._differing / self._size
        if self._are_pixels():
            error = min(error, math.sqrt(self._excess / self._squares))
        if error > tolerance or (exact and self._large):
            counts = f"{self._differing:,} of {self._size:,}"
            return Finding(error, mismatch=f"differs in {counts} integers")
        return Finding(error)

    def _are_pixels(self) -> bool:
        fit_a_byte = self._rank >= 3 and self._low >= 0 and self._high <= 255
        return self._high - self._low >= _MIN_LEVELS and (self._narrow or fit_a_byte)
